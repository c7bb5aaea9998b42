"""Run a Lightning script for a few steps, without a card, and report what would be slow or would fail on one."""

import argparse
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from lightning_hpu._check.script_runner import ScriptRunner
from lightning_hpu._core import settings
from lightning_hpu._core.processes import in_forks

_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    settings.add_arguments(parser)
    parser.add_argument("--steps", type=int, default=30, metavar="N", help="batches of each stage (default: 30)")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("-m", dest="is_module", action="store_true", help="the script is a module, as in `python -m`")
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own")
    parser.epilog = "Exit status: 0 for a clean script, 1 for findings, 2 if no step could be checked."


def main(arguments: argparse.Namespace) -> int:
    if arguments.steps < 1:
        raise ValueError(f"--steps must be at least 1, but is {arguments.steps}.")
    if not arguments.is_module and not Path(arguments.script).is_file():
        raise FileNotFoundError(f"There is no script at {arguments.script}. For a module, use -m.")
    environment = settings.environment(arguments, os.environ)
    scratch = Path(tempfile.mkdtemp(prefix="check-"))
    runner = ScriptRunner(
        arguments.script, arguments.arguments, is_module=arguments.is_module, steps=arguments.steps, scratch=scratch
    )
    # However the run ends, the user's files are put back.
    handlers = {name: signal.signal(name, lambda number, _: sys.exit(128 + number)) for name in _ENDINGS}
    try:
        (report,) = in_forks(runner.run, [environment])
    finally:
        restored = _undo(runner, scratch)
        for name, handler in handlers.items():
            signal.signal(name, handler)
    if restored:
        more = f" and {len(restored) - 1} more" if restored[1:] else ""
        report.note(f"The script changed {restored[0]}{more}. Everything was put back.")
    print(report.to_json() if arguments.json else report)
    return 2 if not report.steps else int(bool(report.findings))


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
