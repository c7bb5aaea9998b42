"""Which linear layers of a model can multiply in FP8, and why the others stay wide."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.fabric.utilities.rank_zero import rank_zero_info, rank_zero_warn
from torch import Tensor, nn


def choose(model: nn.Module, keep_wide: Sequence[str] = ()) -> dict[str, nn.Module]:
    """The layers to convert, by name. It says in one line what it chose."""
    layers = {name: part for name, part in model.named_modules() if isinstance(part, nn.Linear) or _is_conv1d(part)}
    heads = _heads(model, [layer for name, layer in layers.items() if "lora_" not in name])
    unused = {part.out_proj for part in model.modules() if isinstance(part, nn.MultiheadAttention)}
    chosen, left = {}, defaultdict(list)
    for name, layer in layers.items():
        if any(_matches(name, pattern) for pattern in keep_wide):
            left["named in `keep_wide`"].append(name)
        elif "lora_" in name:
            left["LoRA adapters"].append(name)
        elif layer in heads:
            left["output head"].append(name)
        elif layer in unused:
            left["within MultiheadAttention"].append(name)
        elif "forward" in vars(layer) or not (type(layer).forward is nn.Linear.forward or _is_conv1d(layer)):
            left["with a `forward` of their own"].append(name)
        else:
            chosen[name] = layer
    reasons = ", ".join(f"{names[0] if len(names) == 1 else len(names)} ({reason})" for reason, names in left.items())
    say = rank_zero_info if chosen else rank_zero_warn
    say(f"FP8: converted {len(chosen)} of {len(layers)} linear layers." + f" These stay wide: {reasons}." * bool(left))
    return chosen


def require_matches(models: Iterable[nn.Module], keep_wide: Sequence[str]) -> None:
    names = [name for model in models for name, _ in model.named_modules()]
    for pattern in keep_wide:
        if not any(_matches(name, pattern) for name in names):
            raise MisconfigurationException(
                f"`keep_wide` has {pattern!r}, which names no layer of the model. Names look like {names[-1]!r}."
            )


def matrix(layer: Any) -> Tensor:
    """The weight as [outputs, inputs]."""
    return layer.weight.t() if _is_conv1d(layer) else layer.weight


def _is_conv1d(layer: nn.Module) -> bool:
    """The linear layer of GPT-2, whose weight is transposed."""
    return type(layer).__name__ == "Conv1D" and type(layer).__module__.startswith("transformers.")


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _heads(model: nn.Module, layers: list[nn.Module]) -> set[nn.Module]:
    """Those that a Transformers model declares, and those tied to an embedding. Without either, the last layer."""
    parts: list[Any] = list(model.modules())
    declared = [part.get_output_embeddings() for part in parts if hasattr(part, "get_output_embeddings")]
    heads = {layer for head in declared if isinstance(head, nn.Module) for layer in head.modules()}
    embeddings = {id(part.weight) for part in parts if isinstance(part, nn.Embedding)}
    return heads | {layer for layer in layers if id(layer.weight) in embeddings} or set(layers[-1:])
