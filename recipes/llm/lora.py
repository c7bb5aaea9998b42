"""Low-rank adapters, by PEFT."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.utils import find_adapter_config_file

from ..common.errors import RecipeError

_NOT_PLAIN = (
    "use_dora",
    "modules_to_save",
    "target_parameters",
    "lora_bias",
    "layer_replication",
    "trainable_token_indices",
)


def _peft() -> Any:
    try:
        import peft
    except ImportError as error:
        raise RecipeError("Adapters need PEFT: pip install peft.") from error
    return peft


def read_config(name: str) -> Any:
    """None unless this is an adapter's folder or hub name."""
    if Path(name, "config.json").exists() or Path(name).is_file() or not find_adapter_config_file(name):
        return None
    return _peft().PeftConfig.from_pretrained(name)


def is_plain(config: Any) -> bool:
    """Whether the adapter is two matrices for each of some linear layers, and nothing else."""
    targets = str(getattr(config, "target_modules", ""))
    has_more = any(getattr(config, name, None) for name in _NOT_PLAIN) or getattr(config, "bias", "none") != "none"
    return config.peft_type == "LORA" and not has_more and not re.search("embed|wte|lm_head", targets)


def merged(model: Any, adapter: str) -> Any:
    return _peft().PeftModel.from_pretrained(model, adapter, torch_device="cpu").merge_and_unload()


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
    return _peft().LoraConfig(task_type="CAUSAL_LM", **options)


def add_adapters(model: Any, config: Any, adapter: str | None = None) -> Any:
    """New ones, or those that are saved in `adapter`."""
    from peft.utils.integrations import gather_params_ctx

    config.inference_mode, config.init_lora_weights = False, True
    model = _peft().get_peft_model(model, config)
    if Path(base := config.base_model_name_or_path or "").is_dir() and base:
        config.base_model_name_or_path = str(Path(base).resolve())
    saved = adapter and _peft().load_peft_weights(adapter, device="cpu")
    # PEFT's own start, made again: under ZeRO-3 it has written to empty placeholders. On the host, any device agrees.
    generator = torch.Generator().manual_seed(torch.initial_seed())
    for name, layer in _adapted(model):
        down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        with gather_params_ctx([down, up]), torch.no_grad():
            if saved:
                down.copy_(saved[f"{name}.lora_A.weight"])
                up.copy_(saved[f"{name}.lora_B.weight"])
            else:
                draws = torch.rand(down.shape, generator=generator, dtype=torch.float32, device="cpu")
                down.copy_((2 * draws - 1) / down.shape[1] ** 0.5)
                up.zero_()
    return model


def save_adapter(model: Any, state: dict[str, Tensor], folder: Path) -> None:
    """`state` has whole weights."""
    model.save_pretrained(folder, state_dict=state, save_embedding_layers=False)


def save_merged(model: Any, state: dict[str, Tensor], folder: Path) -> None:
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
