"""What users may rely on. `public_api.txt` lists every public name, with the arguments and defaults that it takes.

A released line may gain arguments with defaults at its end, and is otherwise never changed or removed. A new name is
added by hand, on purpose.
"""

import importlib
import inspect
import pickle
import typing
from pathlib import Path

import pytest
from lightning.fabric.strategies import STRATEGY_REGISTRY
from lightning.pytorch.strategies import StrategyRegistry

from lightning_hpu import GaudiConfig
from tests.processes import ROOT

LISTED = Path(__file__).with_name("public_api.txt").read_text().splitlines()
PUBLIC = {}
for line in LISTED:
    module, _, name = line.partition("(")[0].rpartition(".")
    PUBLIC.setdefault(module, []).append(name)

# Where release 0.1.0 defined the classes that its configs and pickles can name.
RELEASED_CLASSES = {
    "lightning_hpu": """accelerator.HPUAccelerator checkpoint.HPUCheckpointIO config.GaudiConfig loss_scaling.LossScaler
        precision.HPUPrecisionPlugin profiler.HPUProfiler callbacks.check.GaudiCheck callbacks.memory.MemoryMonitor
        callbacks.recompilation.RecompilationMonitor callbacks.throughput.ThroughputMeter data.batch.StaticBatch
        data.buckets.LengthBuckets data.loader.StaticLoader diagnostics.report.Finding diagnostics.report.Report
        gradients.averager.GradientAverager graphs.cache.GraphCache pytorch.HPUDataModule pytorch.HPUParallelStrategy
        strategies.cluster.OpenMPIEnvironment strategies.ddp.HPUDDPStrategy strategies.ddp.HPUFastDDPStrategy
        strategies.deepspeed.HPUDeepSpeedStrategy strategies.fast_ddp.FastDDPStrategy strategies.fsdp.HPUFSDPStrategy
        strategies.launcher.SupervisingLauncher strategies.sharded_precision.HPUDeepSpeedPrecisionPlugin
        strategies.sharded_precision.HPUFSDPPrecision strategies.single.SingleHPUStrategy""",
    "lightning_hpu_recipes.common": """checkpoints.LastCheckpoint cli.RecipeCLI data.TextDataModule errors.RecipeError
        module.RecipeModule options.RecipeOptions outputs.RunFolder predictions.PredictionWriter presets.Preset
        report.Report sources.Source""",
}
TRAINER_STRATEGIES = """fast_ddp hpu_single hpu_fast_ddp hpu_ddp hpu_parallel hpu_ddp_find_unused_parameters_true
    hpu_ddp_find_unused_parameters_false hpu_fsdp hpu_deepspeed hpu_deepspeed_stage_1 hpu_deepspeed_stage_2
    hpu_deepspeed_stage_2_offload hpu_deepspeed_stage_3 hpu_deepspeed_stage_3_offload
    hpu_deepspeed_stage_3_offload_nvme""" + "".join(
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


@pytest.mark.parametrize("package", RELEASED_CLASSES)
def test_released_class_paths_unpickle(package):
    for path in RELEASED_CLASSES[package].split():
        module, _, name = f"{package}.{path}".rpartition(".")
        assert pickle.loads(f"c{module}\n{name}\n.".encode()).__name__ == name


def test_a_config_is_stored_under_its_public_path():
    assert b"lightning_hpu.config\nGaudiConfig" in pickle.dumps(GaudiConfig(), protocol=0)
