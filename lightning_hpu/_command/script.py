"""Runs the user's program as `__main__`, after the plugin has registered. Further ranks come through here too."""

import json
import os
import sys

from lightning_hpu._check.program import Program
from lightning_hpu._command.run import PROGRAM
from lightning_hpu._core import bridge

_NO_CARD = "lightning_hpu: this machine has no Gaudi software, so the script finds no card. `--emulate 1` gives it one."


def run_program() -> None:
    program = Program(*json.loads(os.environ[PROGRAM]))
    if bridge.is_installed():
        bridge.load()  # in lazy mode nothing else would, before the script uses the card
    if __name__ == "__mp_main__":  # multiprocessing copies these globals into the worker's `__main__`
        program.run_in_worker(globals())
    else:
        if not bridge.is_installed():
            print(_NO_CARD, file=sys.stderr)
        del sys.path[0]  # the working folder, which `python -m` has put there for this module
        program.run(restart_by=__spec__)


if __name__ in ("__main__", "__mp_main__"):
    run_program()
