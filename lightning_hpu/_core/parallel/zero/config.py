"""Reads a user's DeepSpeed JSON, and reconciles it with the Trainer."""

import copy
import difflib
import json
import os
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.fabric.utilities.rank_zero import rank_zero_warn

from lightning_hpu._core.parallel.zero import adam

_PRECISIONS = {"bf16": ("bf16-mixed", "bf16-true", "fp8"), "fp16": ("16-mixed",)}
_WITHOUT_DEFAULTS = ("optimizer", "scheduler")
# Those for which DeepSpeed's config module has no constant.
_OTHER_KEYS = {
    *("zero_optimization", "activation_checkpointing", "aio", "autotuning", "comms_logger", "compile", "datastates"),
    *("tensorboard", "wandb", "csv_monitor", "comet", "flops_profiler", "hybrid_engine", "pipeline", "timers"),
    *("data_efficiency", "tensor_parallel", "expert_parallel", "sequence_parallel_size", "weight_quantization"),
}


def read(config: str | os.PathLike[str] | dict[str, Any]) -> dict[str, Any]:
    """Return a copy without the `"auto"` entries of Transformers' configs, which the Trainer or a default fills."""
    if not isinstance(config, dict):
        config = _parse(Path(config).expanduser())
    for section in _WITHOUT_DEFAULTS:
        if section in config and _without_auto(config[section]) != config[section]:
            raise MisconfigurationException(
                f'The DeepSpeed config has "auto" under "{section}", which only Transformers\' own Trainer fills in.'
                " Write the numbers, or remove the section to use `configure_optimizers`."
            )
    values: dict[str, Any] = _without_auto(config)
    if "bfloat16" in values:  # its former name
        values.setdefault("bf16", values.pop("bfloat16"))
    _refuse_misspelt_keys(values)
    zero = values.get("zero_optimization", {})
    if not isinstance(zero, dict) or zero.get("stage", 0) not in (0, 1, 2, 3):
        raise MisconfigurationException(
            f'"zero_optimization" is an object whose "stage" is a number from 0 to 3, but it is {json.dumps(zero)}.'
        )
    return values


def _refuse_misspelt_keys(config: dict[str, Any]) -> None:
    """Refuse a key that is close to a known one. DeepSpeed passes over it at the top level and in a few sections."""
    from deepspeed.runtime import config as module

    known = {value for name, value in vars(module).items() if name.isupper() and isinstance(value, str)}
    sections = {name: config.get(name) for name in _WITHOUT_DEFAULTS}
    for section in (config, *(section for section in sections.values() if isinstance(section, dict))):
        for key in set(map(str, section)) - known - _OTHER_KEYS:
            if meant := difflib.get_close_matches(key.lower(), sorted(known | _OTHER_KEYS), n=1, cutoff=0.75):
                raise MisconfigurationException(f'DeepSpeed has no setting "{key}". Did you mean "{meant[0]}"?')
            rank_zero_warn(f'The DeepSpeed config has the key "{key}", which DeepSpeed may not know.')


def validate(config: dict[str, Any]) -> None:
    """Check a config by DeepSpeed's own rules, once the ranks are known."""
    from deepspeed.runtime.config import DeepSpeedConfig
    from pydantic import ValidationError

    try:
        DeepSpeedConfig(copy.deepcopy(config))
    except ValidationError as error:
        faults = "; ".join(f'"{".".join(map(str, fault["loc"]))}": {_cause(fault)}' for fault in error.errors())
        raise MisconfigurationException(f"Correct the DeepSpeed config. {faults}.") from None
    except (AssertionError, ValueError) as error:
        raise MisconfigurationException(f"Correct the DeepSpeed config. DeepSpeed said: {error}") from None


def _cause(fault: Any) -> str:
    return "there is no such key in that section" if fault["type"] == "extra_forbidden" else str(fault["msg"])


def _parse(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no DeepSpeed config at {path}.")
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"The DeepSpeed config {path} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"The DeepSpeed config {path} must hold one JSON object.")
    return config


def _without_auto(value: Any) -> Any:
    if not isinstance(value, dict):
        return copy.deepcopy(value)
    return {key: _without_auto(item) for key, item in value.items() if item != "auto"}


def stage_of(config: dict[str, Any]) -> int:
    return int(config.get("zero_optimization", {}).get("stage", 0))


def offload_device(config: dict[str, Any], what: str) -> str | None:
    """Tell where `"optimizer"` or `"param"` is offloaded to, if anywhere."""
    zero = config.get("zero_optimization", {})
    if zero.get("cpu_offload" if what == "optimizer" else "cpu_offload_param"):  # the former spelling
        return "cpu"
    device = (zero.get(f"offload_{what}") or {}).get("device", "none")
    return None if device == "none" else str(device)


def reconcile(config: dict[str, Any], trainer: Any, loss_scaling: dict[str, Any]) -> None:
    """Fill in what the Trainer knows, and refuse what contradicts it. `loss_scaling` is for float16."""
    for section, precisions in _PRECISIONS.items():
        wanted = trainer.precision in precisions
        if wanted:
            config.setdefault(section, dict(loss_scaling) if section == "fp16" else {})
        if section in config and (theirs := config[section].setdefault("enabled", wanted)) != wanted:
            remedy = f'pass `precision="{"32-true" if wanted else precisions[0]}"`'
            raise _contradiction(f"{section}.enabled", theirs, f"precision={trainer.precision!r}", remedy)
    steps = trainer.accumulate_grad_batches
    if (theirs := config.setdefault("gradient_accumulation_steps", steps)) != steps:
        remedy = f"pass `accumulate_grad_batches={theirs}`"
        raise _contradiction("gradient_accumulation_steps", theirs, f"accumulate_grad_batches={steps}", remedy)
    clip = None if trainer.gradient_clip_algorithm == "value" else trainer.gradient_clip_val
    if (theirs := config.setdefault("gradient_clipping", clip or 0.0)) != clip and clip is not None:
        raise _contradiction("gradient_clipping", theirs, f"gradient_clip_val={clip}", "leave that out")
    if not (isinstance(theirs, int | float) and theirs >= 0):
        raise MisconfigurationException(
            f'The DeepSpeed config sets "gradient_clipping" to {json.dumps(theirs)}. Give a norm, or 0 for no clipping.'
        )
    if "train_batch_size" not in config:
        config.setdefault("train_micro_batch_size_per_gpu", 1)  # only for DeepSpeed's logs; the loader decides
    if stage_of(config) == 1:
        # With overlap it would average only the gradients that a step's last batch has added to.
        config["zero_optimization"]["overlap_comm"] = False
    if not offload_device(config, "optimizer"):
        adam.prefer_pytorchs(config.get("optimizer", {}))
    # Take the optimizer that the module returns, also when it steps on the host.
    config.setdefault("zero_allow_untested_optimizer", True)
    config.setdefault("zero_force_ds_cpu_optimizer", False)
    config.setdefault("timers", {"throughput": {"enabled": False}})  # it waits for the card twice in every step


def _contradiction(key: str, value: Any, argument: str, remedy: str) -> Exception:
    return MisconfigurationException(
        f'The DeepSpeed config sets "{key}" to {json.dumps(value)}, but the Trainer has `{argument}`.'
        f' Set it to "auto", or {remedy}.'
    )
