"""`GaudiConfig`: every speed-up as one switch."""

import difflib
import hashlib
import json
import os
import tempfile
from collections.abc import Container, MutableMapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Final, Literal

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.fabric.utilities.rank_zero import rank_zero_warn

from lightning_hpu._core import bridge

# `--gaudi-config` and `--recommended` hand their switches, as JSON, to the strategies that were given no config.
VARIABLE = "LIGHTNING_HPU_GAUDI_CONFIG"

AUTO: Final = "auto"

_FILE_NAME = "gaudi_config.json"
# What "auto" stands for, in eager mode and in lazy mode. Where it stays "auto", the model or the call decides.
_AUTOMATIC: dict[str, tuple[bool | str, bool | str]] = {
    "use_hpu_graphs": (False, AUTO),
    "torch_compile": (True, False),
    "pipelining_fwd_bwd": (False, True),
    "use_fused_clip_norm": (False, AUTO),  # eager mode compiles its clipping
    "use_fused_rms_norm": (AUTO, AUTO),
    "use_fused_experts": (AUTO, AUTO),
}
_LISTS = {"autocast_bf16_ops": bridge.BF16_OPS, "autocast_fp32_ops": bridge.FP32_OPS}
_OLD_KEYS = {
    "use_habana_mixed_precision": "use_torch_autocast",
    "hmp_bf16_ops": "autocast_bf16_ops",
    "hmp_fp32_ops": "autocast_fp32_ops",
}
# `disable_autocast` chose the bridge's older kind of mixed precision, which is gone.
_KEYS_WITHOUT_EFFECT = {"disable_autocast", "hmp_is_verbose", "transformers_version", "optimum_version"}


@dataclass(kw_only=True)
class GaudiConfig:
    """The switches of an HPU strategy: `HPUFastDDPStrategy(gaudi_config=GaudiConfig.recommended())`.

    A switch that is `True` is refused where it cannot work. One that is `"auto"` is on only where it suits.

    Args:
        use_hpu_graphs: Replay the model's modules from HPU graphs: in both `"training"` and `"inference"`, or in
            the one named. `"auto"` replays in inference, and only modules that run none of your own code.
            Lazy mode only.
        max_hpu_graphs: The most graphs kept. Each holds its activations; further shapes run without a graph.
        torch_compile: Compile the model with `hpu_backend`, repeated blocks once. Eager mode only.
        pipelining_fwd_bwd: In lazy mode, launch the forward pass while the host prepares the backward pass.
        non_blocking_data_copy: Do not wait for a batch's copy to the card. The loader must not reuse its tensors.
        use_fused_adam: Step `torch.optim.AdamW` with the card's fused kernel.
        use_fused_clip_norm: Clip the gradient norm with the card's fused kernel.
        use_fused_attention: Run `scaled_dot_product_attention` with the card's fused kernel, where that is right.
        recompute_attention: Have that kernel work out the scores again in the backward pass, in place of keeping them.
        use_fused_rms_norm: Run the model's RMSNorm layers with the card's fused kernel.
        use_fused_experts: Run the experts of a Transformers mixture of experts with the card's fused kernel.
        autocast_policy: `"safe"` rounds float32 down only for matrix products, convolutions and attention. `"vendor"`
            is the bridge's own list, which adds norms, `softmax`, `mul` and `mean`. `autocast_bf16_ops` overrides both.
        autocast_bf16_ops: The operators that autocast runs in 16 bits, in place of the bridge's list.
        autocast_fp32_ops: The operators that autocast runs in float32, in place of the bridge's list.
        use_torch_autocast: The model is meant for mixed precision. Only `precision=...` turns that on;
            this makes a float32 run warn.
    """

    use_hpu_graphs: bool | Literal["training", "inference", "auto"] = False
    max_hpu_graphs: int = 32
    torch_compile: bool | Literal["auto"] = False
    pipelining_fwd_bwd: bool | Literal["auto"] = False
    non_blocking_data_copy: bool = False
    use_fused_adam: bool = False
    use_fused_clip_norm: bool | Literal["auto"] = False
    use_fused_attention: bool = True
    recompute_attention: bool = True
    use_fused_rms_norm: bool | Literal["auto"] = False
    use_fused_experts: bool | Literal["auto"] = False
    autocast_policy: Literal["safe", "vendor"] = "safe"
    autocast_bf16_ops: list[str] | None = None
    autocast_fp32_ops: list[str] | None = None
    use_torch_autocast: bool = False

    def __post_init__(self) -> None:
        for field in fields(self):
            if expected := _expected_instead(field.name, getattr(self, field.name)):
                raise ValueError(f"`{field.name}` must be {expected}, but is {getattr(self, field.name)!r}.")
        for name in _LISTS:
            if (ops := getattr(self, name)) is not None:
                setattr(self, name, _operator_names(name, ops))

    @classmethod
    def recommended(cls, **overrides: Any) -> "GaudiConfig":
        """Turn on every switch that suits the mode, the strategy and the model, and changes at most the rounding.

        These are set to `"auto"`, and the strategy decides on each. `overrides` sets any field as usual.
        """
        switches: dict[str, Any] = dict.fromkeys(_AUTOMATIC, AUTO)
        return cls(**switches | overrides)

    @classmethod
    def from_pretrained(cls, name_or_path: str | os.PathLike[str]) -> "GaudiConfig":
        """Read optimum-habana's `gaudi_config.json` from a file, a folder or a Hugging Face repository."""
        path = _locate(name_or_path)
        return cls(**vars(from_json(path.read_bytes(), str(path))))


def from_json(text: str | bytes, source: str) -> GaudiConfig:
    """Read the contents of a `gaudi_config.json`. An error names their `source`."""
    try:
        return GaudiConfig(**_current_keys(json.loads(text)))
    except ValueError as error:
        raise ValueError(f"{source} is no valid Gaudi config: {error}") from None


def resolve(config: GaudiConfig | str | os.PathLike[str] | None) -> GaudiConfig:
    if config is None:
        return GaudiConfig(**json.loads(os.environ.get(VARIABLE, "{}")))
    if isinstance(config, GaudiConfig):
        return config
    if isinstance(config, str | os.PathLike):
        return GaudiConfig.from_pretrained(config)
    raise TypeError(f"`gaudi_config` is a GaudiConfig, a path or a repository name, but got {config!r}.")


def decide(name: str, refused: Container[str]) -> bool | str:
    """Return what "auto" means for this switch in the bridge's mode, under a strategy that refuses these."""
    return name not in refused and _AUTOMATIC[name][bridge.is_lazy()]


def changes(config: GaudiConfig) -> dict[str, Any]:
    """Return the fields that differ from their defaults. As JSON, they are a file that `from_pretrained` reads."""
    return {name: value for name, value in vars(config).items() if value != getattr(GaudiConfig, name)}


def export_autocast_lists(config: GaudiConfig, environment: MutableMapping[str, str], *, too_late: bool) -> None:
    """Write the lists to files and name those in `environment`, where the bridge looks when it loads."""
    for name, variable in _LISTS.items():
        if (ops := getattr(config, name)) is None:
            continue
        if variable in environment:
            theirs = Path(environment[variable])
            if not theirs.is_file() or set(theirs.read_text().split()) != set(ops):
                raise MisconfigurationException(
                    f"`{name}` differs from the list in {variable}={theirs}. Unset the variable, or drop `{name}`."
                )
        elif too_late:
            raise MisconfigurationException(
                f"It is too late to set `{name}`. {bridge.TOO_LATE} Put the list in a {_FILE_NAME} and pass that as"
                f" `--gaudi-config`, or name a file with one operator per line in {variable}."
            )
        else:
            environment[variable] = str(_write_list(ops))


def check_against_bridge(config: GaudiConfig) -> None:
    """Refuse what the loaded bridge cannot do."""
    if late := bridge.late_settings():
        raise MisconfigurationException(f"{' and '.join(late)} was set too late to take effect. {bridge.TOO_LATE}")
    if config.use_hpu_graphs and config.torch_compile:
        raise MisconfigurationException(
            f"`use_hpu_graphs` needs lazy mode ({bridge.MODE}=1) and `torch_compile` needs eager mode"
            f" ({bridge.MODE}=0). Turn one of them off."
        )
    if config.use_hpu_graphs and not bridge.is_lazy():
        raise MisconfigurationException(
            f"`use_hpu_graphs` needs lazy mode, but the bridge is in eager mode. Start with {bridge.MODE}=1 or"
            " `lightning-hpu run --lazy`, or use `torch_compile` instead."
        )
    if config.torch_compile and bridge.is_lazy():
        raise MisconfigurationException(
            f"`torch_compile` needs eager mode, but the bridge is in lazy mode. Start with {bridge.MODE}=0 or"
            " `lightning-hpu run --eager`, or use `use_hpu_graphs` instead."
        )


def _expected_instead(name: str, value: Any) -> str | None:
    if name in _LISTS:
        valid = value is None or (isinstance(value, list | tuple) and all(isinstance(op, str) for op in value))
        return None if valid else "a list of operator names"
    if name == "autocast_policy":
        return None if value in ("safe", "vendor") else '"safe" or "vendor"'
    if name == "max_hpu_graphs":
        return None if type(value) is int and value > 0 else "a positive whole number"
    if isinstance(value, bool):
        return None
    if name == "use_hpu_graphs":
        return None if value in ("training", "inference", AUTO) else 'true, false, "training", "inference" or "auto"'
    if name in _AUTOMATIC:
        return None if value == AUTO else 'true, false or "auto"'
    return "true or false"


def _operator_names(setting: str, ops: list[str]) -> list[str]:
    names = [op.strip() for op in ops if op.strip()]  # the bridge trims nothing
    # The vendor's own lists have these two, which are no operators either.
    if unknown := [op for op in names if op not in ("iadd", "truediv") and not hasattr(torch.ops.aten, op)]:
        rank_zero_warn(f"`{setting}` lists {unknown}, which the bridge ignores: `torch.ops.aten` has no such names.")
    return names


def _write_list(ops: list[str]) -> Path:
    text = "".join(f"{op}\n" for op in ops)
    folder = Path(tempfile.gettempdir()) / f"lightning_hpu-lists-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    path = folder / f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.txt"
    path.touch()
    with path.open("r+") as file:  # other ranks may be reading the same text, so it is never truncated
        file.write(text)
    return path


def _locate(name_or_path: str | os.PathLike[str]) -> Path:
    path = Path(name_or_path).expanduser()
    if path.is_dir():
        path /= _FILE_NAME
    if path.is_file():
        return path
    if path.suffix == ".json" or path.is_absolute() or not isinstance(name_or_path, str):
        raise FileNotFoundError(f"There is no Gaudi config at {path}.")
    try:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(name_or_path, _FILE_NAME))
    except (ImportError, OSError, ValueError) as error:
        raise FileNotFoundError(
            f"{name_or_path!r} is no file or folder, and no {_FILE_NAME} came from a hub repository of that name"
            f" (which needs `huggingface_hub`): {error}"
        ) from None


def _current_keys(saved: Any) -> dict[str, Any]:
    if not isinstance(saved, dict):
        raise ValueError("it must hold one JSON object.")
    values = {key: value for key, value in saved.items() if value is not None and key not in _KEYS_WITHOUT_EFFECT}
    for old, new in _OLD_KEYS.items():
        if old in values:
            values.setdefault(new, values.pop(old))
    if values.pop("hmp_opt_level", "O1") != "O1":
        rank_zero_warn("`hmp_opt_level` O2 is gone from the bridge; the lists apply as in O1. `bf16-true` is closest.")
    if values.pop("use_dynamic_shapes", False):
        rank_zero_warn("`use_dynamic_shapes` is not applied. To have it, set PT_HPU_ENABLE_REFINE_DYNAMIC_SHAPES=1.")
    if values.pop("log_device_mem_alloc", False):
        rank_zero_warn("`log_device_mem_alloc` is not applied. To log memory, add the callback `MemoryMonitor`.")
    known = [field.name for field in fields(GaudiConfig)]
    if unknown := sorted(values.keys() - known):
        key = unknown[0]
        close = difflib.get_close_matches(key, known, n=1)
        raise ValueError(f"unknown key {key!r}. " + (f"Did you mean {close[0]!r}?" if close else f"Known: {known}."))
    return values
