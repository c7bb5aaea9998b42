"""Run a Lightning script briefly in each mode and with each switch, and write the fastest to gaudi_config.json."""

import argparse
import itertools
import json
import math
import os
import shlex
import signal
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

from lightning_hpu._command import scripts
from lightning_hpu._core import atomic, settings
from lightning_hpu._tune.report import Report, describe
from lightning_hpu._tune.search import LEAST_TIMED, LEAST_WARMUP, Search
from lightning_hpu._tune.trials import Trials

_FILE = Path("gaudi_config.json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=int, default=30, metavar="N", help="optimizer steps to time (default: 30)")
    parser.add_argument("--warmup", type=int, default=5, metavar="N", help="optimizer steps before those (default: 5)")
    parser.add_argument("--budget", type=float, default=1800, metavar="S", help="seconds in all (default: 1800)")
    parser.add_argument("--overwrite", action="store_true", help=f"replace an existing {_FILE}")
    scripts.add_arguments(parser)
    parser.epilog = "--lazy or --eager keeps the choice to that mode. Exit status: 0 if there is a winner; otherwise 2."


def main(arguments: argparse.Namespace) -> int:
    for option, least in (("steps", LEAST_TIMED), ("warmup", LEAST_WARMUP), ("budget", 1)):
        if not least <= (value := getattr(arguments, option)) < math.inf:
            raise ValueError(f"--{option} must be at least {least}, but is {value:g}.")
    environment = settings.environment(arguments, os.environ)
    tell = partial(print, file=sys.stderr, flush=True)
    mode = {"0": "eager", "1": "lazy"}.get(arguments.mode)
    with scripts.runners(arguments) as new_runner:
        trials = Trials(new_runner, environment)
        search = Search(trials.measure, arguments.warmup, arguments.steps, arguments.budget, tell, describe, mode)
        report, status = Report(search, []), 0
        try:
            search.run()
        except (KeyboardInterrupt, SystemExit) as ending:  # a signal arrives as the latter
            status = int(getattr(ending, "code", 128 + signal.SIGINT))
            report.notes.append("The search was interrupted.")
    if not status and search.best is not None:
        _keep(report, arguments)
    elif not status:
        status, failure = 2, search.rows[0].failure
        if failure is not None and failure.output:
            tell(f"\nThe output of {search.rows[0].candidate.name} ends with:\n{failure.output}\n")
    print(report.to_json() if arguments.json else report)
    return status


def _keep(report: Report, arguments: argparse.Namespace) -> None:
    """Write the winner's config, and add the file and the command to the report."""
    try:
        path = _write(json.dumps(report.config, indent=2) + "\n", overwrite=arguments.overwrite)
    except OSError as error:
        report.notes.append(f"The config could not be written: {error}")
        return
    if path != _FILE:
        report.notes.append(f"{_FILE} exists and was left as it is. `--overwrite` replaces it.")
    best = report.search.best
    assert best is not None and best.measurement is not None
    words = ["lightning-hpu", "run", f"--{best.candidate.mode}", "--gaudi-config", str(path)]
    if report.is_emulated:
        words += ["--emulate", str(arguments.emulate or best.measurement.ranks)]
        words += ["--card", arguments.card] if arguments.card else []
    words += [*["-m"] * arguments.is_module, arguments.script, *arguments.arguments]
    report.file, report.command = str(path), shlex.join(words)


def _write(text: str, *, overwrite: bool) -> Path:
    """Write to the usual name, or else to the first free one beside it. A file that has this text already will do."""
    if overwrite and not _FILE.is_dir():
        with atomic.replacing(_FILE) as new:
            new.write_text(text)
        return _FILE
    for number in itertools.count():
        path = _FILE.with_stem(f"{_FILE.stem}-{number}") if number else _FILE
        with suppress(FileExistsError), path.open("x") as file:
            file.write(text)
            break
        with suppress(OSError):
            if path.is_file() and path.read_bytes() == text.encode():
                break
    return path
