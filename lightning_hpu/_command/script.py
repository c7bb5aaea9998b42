"""Runs the user's script as `__main__`, after the plugin has registered.

Lightning and multiprocessing start further processes by the spec of `__main__`. The script gets this module's spec,
so they too come through here.
"""

import os
import sys
import types
from pathlib import Path

from lightning_hpu._command.run import SCRIPT
from lightning_hpu._core import bridge


def run_script() -> None:
    script = Path(os.environ[SCRIPT])
    if bridge.is_installed():
        bridge.load()  # in lazy mode nothing else would, before the script uses the card
    sys.argv[0], sys.path[0] = str(script), str(script.resolve().parent)
    code = compile(script.read_bytes(), str(script), "exec")
    if __name__ == "__mp_main__":  # multiprocessing copies these globals into the worker's `__main__`
        globals()["__file__"] = str(script)
        exec(code, globals())
        return
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__spec__, main.__file__ = __spec__, str(script)
    exec(code, vars(main))


if __name__ in ("__main__", "__mp_main__"):
    run_script()
