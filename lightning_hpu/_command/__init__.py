"""The `lightning-hpu` command."""

import argparse
import sys
from collections.abc import Sequence

from lightning.fabric.utilities.exceptions import MisconfigurationException

from lightning_hpu import __version__
from lightning_hpu._command import check, doctor, estimate, run, selftest, tune
from lightning_hpu._core.processes import ProcessError

# Each has `add_arguments(parser)` and `main(arguments) -> exit status`; its docstring is its help.
_SUBCOMMANDS = {"run": run, "doctor": doctor, "check": check, "estimate": estimate, "tune": tune, "selftest": selftest}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="lightning-hpu", description="Intel Gaudi support for PyTorch Lightning.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="subcommand", required=True)
    for name, module in _SUBCOMMANDS.items():
        module.add_arguments(subparsers.add_parser(name, help=module.__doc__, description=module.__doc__))
    arguments = parser.parse_args(argv)
    try:
        return int(_SUBCOMMANDS[arguments.subcommand].main(arguments))
    except (MisconfigurationException, OSError, ProcessError, ValueError) as error:
        print(f"lightning-hpu {arguments.subcommand}: {error}", file=sys.stderr)
        return 2
