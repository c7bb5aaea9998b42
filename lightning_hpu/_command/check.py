"""Run a Lightning script for a few steps, without a card, and report what would be slow or would fail on one."""

import argparse
import os

from lightning_hpu._check.checking import Checking
from lightning_hpu._command import scripts
from lightning_hpu._core import settings
from lightning_hpu._core.processes import for_ranks, in_forks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=int, default=30, metavar="N", help="batches of each stage (default: 30)")
    scripts.add_arguments(parser)
    parser.epilog = "Exit status: 0 for a clean script, 1 for findings, 2 if no step could be checked."


def main(arguments: argparse.Namespace) -> int:
    if arguments.steps < 1:
        raise ValueError(f"--steps must be at least 1, but is {arguments.steps}.")
    environment = settings.environment(arguments, os.environ)
    with scripts.runners(arguments) as new_runner:
        for ranks in (1, 2):  # only the script can tell how many it needs
            with new_runner() as runner:
                report, *others = in_forks(Checking(runner, arguments.steps).run, for_ranks(environment, ranks))
            if report is not None:
                break
    assert report is not None
    known = {(finding.kind, finding.file, finding.line) for finding in report.findings}
    for finding in (finding for other in others if other for finding in other.findings):
        if (finding.kind, finding.file, finding.line) not in known:
            report.add(finding)
    print(report.to_json() if arguments.json else report)
    return 2 if not report.steps else int(bool(report.findings))
