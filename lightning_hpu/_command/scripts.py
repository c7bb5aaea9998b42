"""The arguments of the commands that run a script, and runs that cannot change the user's files."""

import argparse
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from lightning_hpu._check.overlay import overlay
from lightning_hpu._check.program import Program
from lightning_hpu._check.script_runner import ScriptRunner
from lightning_hpu._core import settings

_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_STILL_REAL = "The script's file writes are discarded. Its network and database writes and model downloads are real."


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
def runners(arguments: argparse.Namespace) -> Iterator[Callable[[], AbstractContextManager[ScriptRunner]]]:
    """Give a maker of runners. Each runs the script once, on a private copy of the user's files."""
    found = program(arguments)

    @contextmanager
    def new_runner() -> Iterator[ScriptRunner]:
        with files.run() as scratch:
            yield ScriptRunner(found, arguments.arguments, files, scratch)

    handlers = {name: signal.signal(name, lambda number, _: sys.exit(128 + number)) for name in _ENDINGS}
    try:
        with overlay() as files:
            print(_STILL_REAL, file=sys.stderr, flush=True)
            yield new_runner
    finally:
        for name, handler in handlers.items():
            signal.signal(name, handler)
