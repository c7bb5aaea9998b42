"""Entry point of `lightning-hpu`.

It lies outside the package because importing that imports torch, which may load the bridge. The command must work
when the bridge is broken, and must not load it before the settings are made.
"""

import os
import sys


def main() -> int:
    given = dict(os.environ)
    os.environ.update(TORCH_DEVICE_BACKEND_AUTOLOAD="0", LIGHTNING_HPU_EMULATE="0")
    from lightning_hpu import command

    os.environ.clear()
    os.environ.update(given)
    return command.main()


if __name__ == "__main__":
    sys.exit(main())
