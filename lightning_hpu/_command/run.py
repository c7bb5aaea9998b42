"""Run a Lightning script with Gaudi settings. The script need not import the plugin."""

import argparse
import os
import sys
from pathlib import Path
from typing import NoReturn

from lightning_hpu._core import settings

SCRIPT = "LIGHTNING_HPU_SCRIPT"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    settings.add_arguments(parser)
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own")


def main(arguments: argparse.Namespace) -> NoReturn:
    if not arguments.script.is_file():
        raise FileNotFoundError(f"There is no script at {arguments.script}.")
    variables = settings.environment(arguments) | {SCRIPT: str(arguments.script.absolute())}
    os.execve(sys.executable, [sys.executable, "-m", "lightning_hpu._command.script", *arguments.arguments], variables)
