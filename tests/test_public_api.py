"""What users may rely on. `public_api.txt` lists every public name, with the arguments and defaults that it takes.

A released line may gain arguments with defaults at its end, and is otherwise never changed or removed. A new name is
added by hand, on purpose.
"""

import importlib
import inspect
import typing
from pathlib import Path

from lightning.fabric.strategies import STRATEGY_REGISTRY
from lightning.pytorch.strategies import StrategyRegistry

from lightning_hpu import GaudiConfig
from lightning_hpu.data import LengthBuckets, StaticBatch, StaticLoader
from tests.processes import ROOT

LISTED = Path(__file__).with_name("public_api.txt").read_text().splitlines()
PUBLIC = {}
for line in LISTED:
    module, _, name = line.partition("(")[0].rpartition(".")
    PUBLIC.setdefault(module, []).append(name)

TRAINER_STRATEGIES = """fast_ddp hpu_single hpu_fast_ddp hpu_ddp hpu_parallel hpu_ddp_find_unused_parameters_true
    hpu_ddp_find_unused_parameters_false hpu_fsdp hpu_deepspeed hpu_deepspeed_stage_1 hpu_deepspeed_stage_2
    hpu_deepspeed_stage_2_offload hpu_deepspeed_stage_3 hpu_deepspeed_stage_3_offload
    hpu_deepspeed_stage_3_offload_nvme hpu_model_parallel hpu_fsdp_cpu_offload""" + "".join(
    f" hpu_ddp_{start}{search}"
    for start in ("spawn", "fork", "notebook")
    for search in ("", "_find_unused_parameters_true", "_find_unused_parameters_false")
)


def public_modules():
    """Those that have `__all__`, and no leading underscore in their path."""
    for top, package in (("lightning_hpu", "lightning_hpu"), ("recipes", "lightning_hpu_recipes")):
        for path in sorted((ROOT / top).rglob("*.py")):
            parts = [part for part in path.relative_to(ROOT / top).with_suffix("").parts if part != "__init__"]
            if "\n__all__ = " in path.read_text() and not any(part[0] == "_" or part == "sdk" for part in parts):
                yield importlib.import_module(".".join([package, *parts]))


def describe(module, name):
    item = getattr(module, name)
    if typing.get_origin(item) or not (inspect.isclass(item) or inspect.isfunction(item)):
        return f"{module.__name__}.{name}"
    arguments = []
    for argument in inspect.signature(item).parameters.values():
        is_plain = isinstance(argument.default, bool | int | float | str | None) or argument.default is argument.empty
        arguments.append(argument.replace(annotation=argument.empty, default=argument.default if is_plain else ...))
    return f"{module.__name__}.{name}{inspect.Signature(arguments)}".replace("Ellipsis", "...")


def offered():
    """Each function or class with its signature at the first path that has it, and by name alone at the others."""
    seen = set()
    for module in sorted(public_modules(), key=lambda module: (module.__name__.count("."), module.__name__)):
        for name in sorted(module.__all__):
            item = getattr(module, name)
            yield f"{module.__name__}.{name}" if id(item) in seen else describe(module, name)
            seen.add(id(item))


def test_the_public_names_are_those_listed():
    assert list(offered()) == LISTED


def test_the_names_of_the_strategies():
    ours = {name for name in StrategyRegistry if "hpu" in name or "fast" in name}
    assert ours == set(TRAINER_STRATEGIES.split())
    assert {name for name in ours if "deepspeed" not in name} <= set(STRATEGY_REGISTRY)


def test_what_a_checkpoint_may_hold_is_pickled_under_the_path_that_it_was_released_with():
    """A module's hyper-parameters hold such objects, and a pickle names its class by the module that defines it."""
    paths = [f"{kind.__module__}.{kind.__name__}" for kind in (GaudiConfig, LengthBuckets, StaticBatch, StaticLoader)]
    released = "config.GaudiConfig data.buckets.LengthBuckets data.batch.StaticBatch data.loader.StaticLoader"
    assert paths == [f"lightning_hpu.{path}" for path in released.split()]
