import os
from pathlib import Path


def environment_at_start() -> dict[str, str]:
    """The variables that the user gave this process.

    The bridge adds to `os.environ` as it loads, which can be during `import torch`, before we can look.
    """
    listing = Path("/proc/self/environ")
    if not listing.exists():
        return dict(os.environ)
    return dict(entry.split("=", 1) for entry in os.fsdecode(listing.read_bytes()).split("\0") if "=" in entry)
