"""Estimate, without a card, whether a Lightning script fits Gaudi 2 and Gaudi 3, and how long its step takes."""

import argparse
import os

from lightning_hpu._check.estimating import Estimating
from lightning_hpu._command import scripts
from lightning_hpu._core import settings
from lightning_hpu._core.processes import for_ranks, in_forks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    scripts.add_arguments(parser)
    parser.epilog = "Exit status: 0 if there is an estimate, whether or not the script fits; otherwise 2."


def main(arguments: argparse.Namespace) -> int:
    with scripts.runners(arguments) as new_runner, new_runner() as runner:
        (estimate,) = in_forks(Estimating(runner).run, for_ranks(settings.environment(arguments, os.environ), 1))
    if isinstance(estimate, str):
        raise ValueError(f"there is no estimate. {estimate}")
    estimate.program = [*["-m"] * arguments.is_module, arguments.script, *arguments.arguments]
    print(estimate.to_json() if arguments.json else estimate)
    return 0
