"""Low-rank adapters on every linear layer but the head, by PEFT."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..common.errors import RecipeError


def add_adapters(model: Any, rank: int, alpha: float) -> Any:
    try:
        from peft import LoraConfig, get_peft_model
        from peft.utils.integrations import gather_params_ctx
    except ImportError as error:
        raise RecipeError("`--model.lora_rank` needs PEFT: pip install peft.") from error
    config = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=alpha, target_modules="all-linear")
    model = get_peft_model(model, config)
    # PEFT's own start, made again: under ZeRO-3 it has written to empty placeholders. On the host, any device agrees.
    generator = torch.Generator().manual_seed(torch.initial_seed())
    for _, layer in _adapted(model):
        down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        with gather_params_ctx([down, up]), torch.no_grad():
            draws = torch.rand(down.shape, generator=generator, dtype=torch.float32, device="cpu")
            down.copy_((2 * draws - 1) / down.shape[1] ** 0.5)
            up.zero_()
    return model


def save(model: Any, state: dict[str, Tensor], folder: Path) -> None:
    """A plain model with the adapters merged in, and the adapters alone in `adapter/`. `state` has whole weights."""
    model.save_pretrained(folder / "adapter", state_dict=state, save_embedding_layers=False)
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
