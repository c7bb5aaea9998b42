"""Entry point of `lightning-hpu`.

It installs as `lightning_hpu_command`, outside the package, because importing that imports torch, which may load the
bridge. The command must work when the bridge is broken, and must not load it before the settings are made.
"""

import importlib.util
import os
import runpy
import sys
from pathlib import Path


def main() -> int:
    if sys.argv[1:2] == ["doctor"]:  # it must answer even when torch cannot be imported
        package = importlib.util.find_spec("lightning_hpu")
        assert package is not None and package.origin is not None
        return int(runpy.run_path(str(Path(package.origin).parent / "_command" / "doctor.py"))["run_alone"]())
    given = dict(os.environ)
    os.environ.update(TORCH_DEVICE_BACKEND_AUTOLOAD="0", LIGHTNING_HPU_EMULATE="0")
    from lightning_hpu import _command

    os.environ.clear()
    os.environ.update(given)
    return _command.main()
