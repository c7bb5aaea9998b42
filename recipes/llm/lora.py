"""Low-rank adapters on every linear layer but the head, by PEFT."""

from pathlib import Path
from typing import Any

from torch import Tensor

from ..common.errors import RecipeError


def add_adapters(model: Any, rank: int, alpha: float) -> Any:
    try:
        from peft import LoraConfig, get_peft_model
    except ImportError as error:
        raise RecipeError("`--model.lora_rank` needs PEFT: pip install peft.") from error
    return get_peft_model(
        model, LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=alpha, target_modules="all-linear")
    )


def save(model: Any, state: dict[str, Tensor], folder: Path) -> None:
    """A plain model with the adapters merged in, and the adapters alone in `adapter/`. `state` has whole weights."""
    model.save_pretrained(folder / "adapter", state_dict=state, save_embedding_layers=False)
    base = model.get_base_model()
    state = {name.removeprefix("base_model.model."): tensor for name, tensor in state.items()}
    for name, layer in base.named_modules():
        if hasattr(layer, "lora_A"):
            down, up = (state.pop(f"{name}.lora_{part}.default.weight").float() for part in "AB")
            change = layer.scaling["default"] * (up @ down)
            weight = state[key := f"{name}.base_layer.weight"]
            state[key] = (weight + (change.T if layer.fan_in_fan_out else change)).to(weight.dtype)
    base.save_pretrained(folder, state_dict={name.replace(".base_layer.", "."): value for name, value in state.items()})
