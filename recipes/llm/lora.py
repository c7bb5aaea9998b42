"""New low-rank adapters, by PEFT, and their merging from weights that were gathered."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.pytorch_utils import Conv1D

from ..common.errors import RecipeError


def peft() -> Any:
    """Import PEFT, which only adapters need."""
    try:
        import peft
    except ImportError as error:
        raise RecipeError("Adapters need PEFT: pip install peft.") from error
    return peft


def new_config(model: Any, rank: int, alpha: float, dropout: float, targets: list[str] | None) -> Any:
    """By default, for every linear layer but the head. The stacked weights of experts are no layers."""
    head = model.get_output_embeddings()
    names = [name for name, part in model.named_modules() if isinstance(part, nn.Linear | Conv1D) and part is not head]
    kinds = sorted({name.rpartition(".")[2] for name in names})
    for target in targets or ():
        if not any(f".{name}".endswith(f".{target}") for name in names):
            raise RecipeError(f"`--model.lora_targets` has {target!r}, but the model's linear layers are {kinds}.")
    # As a pattern, since PEFT would read some names in a list as those of experts.
    pattern = rf"(.*\.)?({'|'.join(map(re.escape, targets or kinds))})"
    options = {"r": rank, "lora_alpha": alpha, "lora_dropout": dropout, "target_modules": pattern}
    return peft().LoraConfig(task_type="CAUSAL_LM", **options)


def wrap(model: Any, config: Any) -> Any:
    """Give the model trainable adapters, whose config names the model wherever it is read."""
    config.inference_mode = False
    # To make adapters float32, PEFT would replace the parameters that ZeRO-3 has split.
    adapted = peft().get_peft_model(model, config, autocast_adapter_dtype=not is_deepspeed_zero3_enabled())
    if Path(base := config.base_model_name_or_path or "").is_dir() and base:
        config.base_model_name_or_path = str(Path(base).resolve())
    return adapted


def add_adapters(model: Any, config: Any) -> Any:
    """Give the model new adapters, which start the same on every rank and device."""
    from peft.utils.integrations import gather_params_ctx

    model = wrap(model, config)
    # PEFT's own start, made again: under ZeRO-3 it has written to empty placeholders. On the host, any device agrees.
    generator = torch.Generator().manual_seed(torch.initial_seed())
    for _, layer in _adapted(model):
        down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        with gather_params_ctx([down, up]), torch.no_grad():
            draws = torch.rand(down.shape, generator=generator, dtype=torch.float32, device="cpu")
            down.copy_((2 * draws - 1) / down.shape[1] ** 0.5)
            up.zero_()
    return model


def unusual_layers(model: Any) -> list[str]:
    """Name the layers with LoRA that `save_merged` is not made for: the head, and all that are not linear."""
    base = model.get_base_model()
    head = base.get_output_embeddings()
    layers = _adapted(base)
    return [name for name, one in layers if one is head or not isinstance(one.get_base_layer(), nn.Linear | Conv1D)]


def wraps_vocabulary(model: Any) -> bool:
    """Tell whether PEFT has put a layer of its own in place of the embedding or the head."""
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    return any(type(layer).__module__.startswith("peft.") for layer in layers)


def save_merged(model: Any, state: dict[str, Tensor], folder: Path) -> None:
    """Merge plain LoRA within `state`, which has whole weights. PEFT merges only a model that is whole itself."""
    base = model.get_base_model()
    state = {name.removeprefix("base_model.model."): tensor for name, tensor in state.items()}
    for name, layer in _adapted(base):
        down, up = (state.pop(f"{name}.lora_{part}.default.weight").float() for part in "AB")
        change = layer.scaling["default"] * (up @ down)
        weight = state[key := f"{name}.base_layer.weight"]
        state[key] = (weight + (change.T if layer.fan_in_fan_out else change)).to(weight.dtype)
    base.save_pretrained(folder, state_dict={name.replace(".base_layer.", "."): value for name, value in state.items()})


def _adapted(model: Any) -> list[tuple[str, Any]]:
    return [(name, layer) for name, layer in model.named_modules() if hasattr(layer, "lora_A")]
