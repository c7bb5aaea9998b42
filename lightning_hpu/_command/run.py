"""Run a Lightning script, module or installed program with Gaudi settings. It need not import the plugin."""

import argparse
import json
import os
import sys
from typing import NoReturn

from lightning_hpu._command import scripts
from lightning_hpu._core import settings

PROGRAM = "LIGHTNING_HPU_PROGRAM"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    scripts.add_arguments(parser, with_json=False)


def main(arguments: argparse.Namespace) -> NoReturn:
    variables = settings.environment(arguments) | {PROGRAM: json.dumps(scripts.program(arguments))}
    os.execve(sys.executable, [sys.executable, "-m", "lightning_hpu._command.script", *arguments.arguments], variables)
