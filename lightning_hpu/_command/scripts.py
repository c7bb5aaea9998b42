"""The arguments of the commands that run a script, and a run after which the user's files are as they were."""

import argparse
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from lightning_hpu._check.program import Program
from lightning_hpu._check.script_runner import ScriptRunner
from lightning_hpu._core import settings

_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def add_arguments(parser: argparse.ArgumentParser, *, with_json: bool = True) -> None:
    settings.add_arguments(parser)
    if with_json:
        parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("-m", dest="is_module", action="store_true", help="the script is a module, as in `python -m`")
    parser.add_argument("script", help="a file, or the name of an installed program such as litgpt")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own")


def program(arguments: argparse.Namespace) -> Program:
    return Program.find(arguments.script, is_module=arguments.is_module)


@contextmanager
def undone(arguments: argparse.Namespace, note: Callable[[str], None]) -> Iterator[ScriptRunner]:
    """However the run ends, the user's files are put back. `note` is told if any had changed."""
    found = program(arguments)
    scratch = Path(tempfile.mkdtemp(prefix="check-"))
    runner = ScriptRunner(found, arguments.arguments, scratch)
    handlers = {name: signal.signal(name, lambda number, _: sys.exit(128 + number)) for name in _ENDINGS}
    try:
        yield runner
    finally:
        restored = _undo(runner, scratch)
        for name, handler in handlers.items():
            signal.signal(name, handler)
    if restored:
        more = f" and {len(restored) - 1} more" if restored[1:] else ""
        note(f"The script changed {restored[0]}{more}. Everything was put back.")


def _undo(runner: ScriptRunner, scratch: Path) -> list[Path]:
    for name in _ENDINGS:
        signal.signal(name, signal.SIG_IGN)
    try:
        restored = runner.files.undo()
    except OSError as error:
        raise OSError(
            f"Could not put back the files that the script changed. Copies are in {scratch}: {error}"
        ) from None
    shutil.rmtree(scratch, ignore_errors=True)
    return restored
