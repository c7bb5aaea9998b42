"""The options that must be in the environment before the bridge loads. `run` and the recipes share them."""

import argparse
import dataclasses
import json
from collections.abc import Mapping

from lightning_hpu._core import bridge, config
from lightning_hpu._core.config import GaudiConfig
from lightning_hpu._core.environment import environment_at_start


def add_arguments(parser: argparse.ArgumentParser, *, with_config: bool = True) -> None:
    group = parser.add_argument_group("Gaudi settings")
    group.add_argument("--emulate", type=int, choices=range(1, 9), metavar="N", help="emulate N cards, 1 to 8")
    group.add_argument("--card", choices=("gaudi2", "gaudi3"), help="the card to emulate; by default, gaudi2")
    mode = group.add_mutually_exclusive_group()
    mode.add_argument("--lazy", dest="mode", action="store_const", const="1", help="lazy mode, for HPU graphs")
    mode.add_argument("--eager", dest="mode", action="store_const", const="0", help="eager mode, for torch.compile")
    if with_config:
        where = "a gaudi_config.json, its folder, its hub repository, or the JSON itself"
        switches = group.add_mutually_exclusive_group()
        switches.add_argument("--recommended", action="store_true", help="turn on every speed-up that suits the run")
        switches.add_argument("--gaudi-config", "--gaudi_config", metavar="F", help=where)


def environment(arguments: argparse.Namespace, given: Mapping[str, str] | None = None) -> dict[str, str]:
    """The environment for a new process: the user's own, with the settings."""
    variables = dict(environment_at_start() if given is None else given)
    if arguments.emulate:
        variables["LIGHTNING_HPU_EMULATE"] = str(arguments.emulate)
    if arguments.card:
        variables["LIGHTNING_HPU_EMULATE_CARD"] = arguments.card
    if arguments.mode:
        variables[bridge.MODE] = arguments.mode
    if switches := _switches(arguments):
        config.export_autocast_lists(switches, variables, too_late=False)
        variables[config.VARIABLE] = json.dumps(dataclasses.asdict(switches))
    return variables


def _switches(arguments: argparse.Namespace) -> GaudiConfig | None:
    if getattr(arguments, "recommended", False):
        return GaudiConfig.recommended()
    source = getattr(arguments, "gaudi_config", None)
    if source and source.startswith("{"):
        return config.from_json(source, "`--gaudi-config`")
    return GaudiConfig.from_pretrained(source) if source else None
