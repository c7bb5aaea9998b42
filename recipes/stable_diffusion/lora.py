"""Merges LoRA weights into a pipeline, and makes and saves new ones.

Diffusers loads its own files and Kohya's, and PEFT its own. Both pass over weights that fit no layer, so what they
have loaded is compared with the file.
"""

import math
import pickle
import textwrap
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import huggingface_hub
import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from ..common.errors import RecipeError
from .families import Family

DIFFUSERS_FILE = "pytorch_lora_weights.safetensors"
PEFT_CONFIG = "adapter_config.json"

_OPTION = "`--model.lora_weights`"
_NAME = "default"
_PARTS = ("unet", "transformer", "text_encoder", "text_encoder_2")
_SUFFIXES = (".safetensors", ".bin", ".pt", ".ckpt")
_ATTENTION = ["to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"]
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # these leave the model's own weights as they are
_REPEATABLE_STARTS = ("pissa", "olora")  # these change them, and do so again when the adapter is loaded
_LOADING_ERRORS = (OSError, ValueError, TypeError, LookupError, RuntimeError, AttributeError, EOFError)


@dataclass(frozen=True)
class Lora:
    """One entry of `lora_weights`, with its strength."""

    source: str
    scale: float

    def refusal(self, cause: str) -> RecipeError:
        return RecipeError(f"{_OPTION} {self.source}: {cause}")


def pair_up(sources: str | list[str] | None, scales: float | list[float]) -> list[Lora]:
    """Give each source its strength, and refuse a path that does not exist."""
    sources = [sources] if isinstance(sources, str) and sources else list(sources or [])
    if not sources and scales != 1:
        raise RecipeError(f"`--model.lora_scale` needs {_OPTION}.")
    scales = list(scales) if isinstance(scales, Sequence) else [scales] * len(sources)
    if len(scales) != len(sources) or not all(map(math.isfinite, scales)):
        raise RecipeError(f"`--model.lora_scale` is one finite number, or one for each of the {len(sources)} LoRAs.")
    loras = [Lora(source, scale) for source, scale in zip(sources, scales, strict=True)]
    for lora in loras:
        may_be_on_hub = lora.source.count("/") == 1 and lora.source[0] not in "/.~"
        if not (may_be_on_hub or (lora.source and Path(lora.source).expanduser().exists())):
            raise lora.refusal("there is no such file or folder.")
    return loras


def locate(lora: Lora) -> list[Path]:
    """Return the LoRA's file of weights, or its folders that PEFT saved. Those on the hub are downloaded."""
    path = Path(lora.source).expanduser()
    if path.is_file():
        is_of_peft = path.name == PEFT_CONFIG or (path.stem == "adapter_model" and path.with_name(PEFT_CONFIG).exists())
        return [path.parent if is_of_peft else path]
    if path.is_dir():
        chosen = _choose(lora, [file.relative_to(path) for file in (*path.glob("*"), *path.glob("*/*"))])
    else:
        try:
            chosen = _choose(lora, list(map(PurePath, huggingface_hub.list_repo_files(lora.source))))
            wanted = [str(file.with_name("adapter_*") if file.name == PEFT_CONFIG else file) for file in chosen]
            path = Path(huggingface_hub.snapshot_download(lora.source, allow_patterns=wanted))
        except RecipeError:
            raise
        except Exception as error:  # those of the hub's HTTP client share no base with its own
            raise lora.refusal(
                f"there is no such file or folder here, and none came from the hub ({_summary(error)}). Check the"
                " spelling and the network. For a private or gated one, log in with `hf auth login`."
            ) from None
    return [path / (file.parent if file.name == PEFT_CONFIG else file) for file in chosen]


def _choose(lora: Lora, files: list[PurePath]) -> list[PurePath]:
    """Pick from a folder's files those that Diffusers or PEFT names, or else its only file of weights."""
    for file in (file for file in files if file.stem == "adapter_model" and str(file.parent) in _PARTS):
        if file.with_name(PEFT_CONFIG) not in files:
            raise lora.refusal(f"{file.parent} has weights, but not the {PEFT_CONFIG} that PEFT saved with them.")
    for names in (
        [DIFFUSERS_FILE],
        ["pytorch_lora_weights.bin"],
        [PEFT_CONFIG],
        [f"{p}/{PEFT_CONFIG}" for p in _PARTS],
    ):
        if found := [PurePath(name) for name in names if PurePath(name) in files]:
            return found
    if PurePath("model", DIFFUSERS_FILE) in files:
        raise lora.refusal(f"this is the folder of a run. Give its model, {Path(lora.source, 'model')}.")
    if PurePath("model_index.json") in files:
        raise lora.refusal("this is a whole model. Give it as `--model.model_name_or_path`.")
    for suffix in _SUFFIXES:
        found = sorted(file for file in files if file.suffix == suffix and len(file.parts) == 1 and file.name[0] != ".")
        if len(found) > 1:
            raise lora.refusal(f"it holds {_some(map(str, found))}. Give the path of the file that you want.")
        if found:
            return found
    raise lora.refusal("it holds no LoRA weights.")


def merge(family: Family, loras: Sequence[tuple[Lora, list[Path]]]) -> None:
    """Add the located LoRAs into the model's own weights, so that they cost nothing per step."""
    components = family.pipeline.components
    parts = {name: components[name] for name in _PARTS if components.get(name) is not None}
    for lora, paths in loras:
        for part in parts.values():
            part.float()  # 16 bits would round much of a small change away
        try:
            for path in paths:
                (_merge_folder if path.is_dir() else _merge_file)(family, parts, lora, path, len(loras) == 1)
        except RecipeError:
            raise
        except (SafetensorError, pickle.UnpicklingError):
            raise lora.refusal("this is no whole file of weights. Download or copy it again.") from None
        except _LOADING_ERRORS as error:
            raise lora.refusal(
                f"it does not load into this {type(family.pipeline).__name__} ({_summary(error)}). Check"
                " that it is a LoRA, and which model it was trained on."
            ) from None


def _merge_folder(family: Family, parts: dict[str, Any], lora: Lora, folder: Path, is_alone: bool) -> None:
    """Merge what PEFT's `save_pretrained` wrote. The folder's name, or the class that it records, tells the part."""
    config = peft.PeftConfig.from_pretrained(str(folder))
    _require_mergeable(lora, config, is_alone)
    if not any(folder.glob("adapter_model.*")):  # PEFT would look for it on the hub
        raise lora.refusal(f"{folder} has no adapter_model.safetensors.")
    kind = (config.auto_mapping or {}).get("base_model_class")
    names = [folder.name] if folder.name in _PARTS else [n for n, part in parts.items() if type(part).__name__ == kind]
    name, *rivals = names or [family.denoiser_name]
    if rivals:
        raise lora.refusal(f"it is for one of {', '.join(names)}. Give its folder that name.")
    if name not in parts:
        raise lora.refusal(f"it is for a {name}, which this model lacks. Check which model it was trained on.")
    # Newer releases of Transformers have dropped this level from CLIP's names.
    renamed = {} if hasattr(parts[name], "text_model") else {r"^text_model\.": ""}
    model = peft.PeftModel.from_pretrained(parts[name], str(folder), torch_device="cpu", key_mapping=renamed)
    _require_all_loaded(lora, peft.load_peft_weights(str(folder), device="cpu"), [model])
    if lora.scale != 1:
        for layer in _adapted_layers([model]):
            layer.scaling[_NAME] *= lora.scale
    vars(model.merge_and_unload(safe_merge=True)).pop("peft_config", None)


def _merge_file(family: Family, parts: dict[str, Any], lora: Lora, path: Path, is_alone: bool) -> None:
    """Merge a file of Diffusers or Kohya. Without settings in it, a layer's strength is its alpha over its rank."""
    pipeline, (tensors, has_settings) = family.pipeline, _read(path)
    if any(name.startswith("base_model.") for name in tensors):
        raise lora.refusal(f"PEFT saved these weights. Give their folder, with the {PEFT_CONFIG} that has their alpha.")
    if any("dora_scale" in name for name in tensors):
        raise lora.refusal("this is a DoRA in Kohya's format, whose magnitudes Diffusers drops. Merge it with Kohya.")
    _fold_alphas(tensors)
    options = {"adapter_name": _NAME, "low_cpu_mem_usage": False, "weight_name": path.name}
    source = str(path.parent) if has_settings else dict(tensors)
    if any(name.startswith(("lora_", *_PARTS[2:], "unet.", "transformer.")) for name in tensors):
        pipeline.load_lora_weights(source, **options)
    else:  # the denoiser saved it, and not the pipeline
        family.denoiser.load_lora_adapter(source, prefix=None, **options)
    adapted = {name: parts[name] for name in pipeline.get_list_adapters()}
    for name, part in adapted.items():
        _require_mergeable(lora, part.peft_config[_NAME], is_alone)
        if part is not family.denoiser:
            _load_magnitudes(part, name, tensors)
    _require_all_loaded(lora, tensors, adapted.values())
    for layer in _adapted_layers(adapted.values()):
        layer.scaling[_NAME] = lora.scale * (layer.scaling[_NAME] if has_settings else 1)
    pipeline.fuse_lora(components=list(adapted), safe_fusing=True)
    pipeline.unload_lora_weights()


def _load_magnitudes(encoder: Any, name: str, tensors: dict[str, Tensor]) -> None:
    """Give a text encoder its DoRA magnitudes, which Transformers passes over as it loads them for Diffusers."""
    for path, layer in encoder.named_modules():
        if _NAME in getattr(layer, "lora_magnitude_vector", ()):
            keys = (f"{name}.{level}{path}.lora_magnitude_vector" for level in ("", "text_model."))
            for key in filter(tensors.__contains__, keys):
                layer.lora_magnitude_vector[_NAME].weight.data.copy_(tensors[key])


def _read(path: Path) -> tuple[dict[str, Tensor], bool]:
    """Return a file's tensors, and whether it has PEFT's settings as well."""
    if path.suffix != ".safetensors":
        return dict(torch.load(path, "cpu", weights_only=True)), False
    with safe_open(path, "pt") as file:
        return load_file(path), "lora_adapter_metadata" in (file.metadata() or {})


def _fold_alphas(tensors: dict[str, Tensor]) -> None:
    """Multiply each layer's alpha into its weights. Diffusers would give most layers the file's commonest alpha."""
    for name, up in list(tensors.items()):
        layer = name.removesuffix(".lora_up.weight").removesuffix(".lora_B.weight")
        if f"{layer}.alpha" in tensors:
            tensors[name] = up.float() * (float(tensors.pop(f"{layer}.alpha")) / up.shape[1])


def _require_mergeable(lora: Lora, config: Any, is_alone: bool) -> None:
    """Refuse what would not give PEFT's result once it is merged."""
    start = getattr(config, "init_lora_weights", True)
    if start not in (*_PLAIN_STARTS, *_REPEATABLE_STARTS):
        raise lora.refusal(
            f"its start, {start}, changed the model's weights in a way that cannot be repeated. Save it as a plain"
            " LoRA, with PEFT's `path_initial_model_for_weight_conversion`."
        )
    traits = {
        config.peft_type.value: config.peft_type not in ("LORA", "LOHA", "LOKR"),
        str(start): start in _REPEATABLE_STARTS,
        "modules_to_save": getattr(config, "modules_to_save", None),
        "trained biases": getattr(config, "bias", "none") != "none",
    }
    trait = next(filter(traits.get, traits), None)
    if trait and lora.scale != 1:
        raise lora.refusal(f"an adapter with {trait} has no strength to set. Drop `--model.lora_scale`.")
    if not is_alone and (trait or getattr(config, "use_dora", False)):
        raise lora.refusal(f"an adapter with {trait or 'DoRA'} cannot be added to others. Give it alone.")


def _require_all_loaded(lora: Lora, saved: dict[str, Tensor], models: Iterable[Any]) -> None:
    """Compare the file's tensors with the adapters' by value, since the loaders rename them."""
    loaded = [
        item for model in models for item in peft.get_peft_model_state_dict(model, save_embedding_layers=False).items()
    ]
    if unused := _without(saved.items(), loaded):
        raise lora.refusal(
            f"{len(unused):,} of its {len(saved):,} tensors fit no layer of this model: {_some(unused)}. Check which"
            " model it was trained on. If it adapts only some of a text encoder's layers, merge it with Kohya."
        )
    if missing := _without(loaded, saved.items()):
        raise lora.refusal(f"it lacks {_some(missing)}, which its settings call for. Check which model it is for.")
    if not saved:
        raise lora.refusal("it holds no LoRA weights.")


def _without(tensors: Iterable[tuple[str, Tensor]], others: Iterable[tuple[str, Tensor]]) -> list[str]:
    """Name the tensors that have no equal among the others."""

    def checksum(tensor: Tensor) -> int:
        return zlib.crc32(tensor.detach().float().numpy().tobytes())

    spare, names = Counter(checksum(tensor) for _, tensor in others), []
    for name, tensor in tensors:
        spare[key := checksum(tensor)] -= 1
        names += [name] * (spare[key] < 0)
    return names


def _adapted_layers(models: Iterable[Any]) -> list[Any]:
    return [layer for model in models for layer in model.modules() if isinstance(layer, BaseTunerLayer)]


def _summary(error: Exception) -> str:
    return textwrap.shorten(f"{type(error).__name__}: {error}", 300, placeholder=" ...")


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:3]) + ", ..." * (len(listed) > 3)


def add_new(family: Family, rank: int, alpha: float | None, targets: list[str] | None) -> None:
    """Freeze the denoiser, and give it LoRA weights to train."""
    layers = [name for name, part in family.denoiser.named_modules() if isinstance(part, nn.Linear | nn.Conv2d)]
    for target in targets or ():
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            raise RecipeError(
                f"`--model.lora_targets` has {target!r}, which ends the name of no linear or convolutional layer of the"
                " denoiser. Its attention has to_q, to_k, to_v and to_out.0."
            )
    config = peft.LoraConfig(r=rank, lora_alpha=alpha or rank, target_modules=targets or _ATTENTION)
    family.denoiser.requires_grad_(False)
    family.denoiser.add_adapter(config)


def save(family: Family, weights: dict[str, Tensor], folder: Path) -> None:
    """Write the adapter among the denoiser's `weights`, with its settings, as `load_lora_weights` reads it."""
    name, denoiser = family.denoiser_name, family.denoiser
    options = {
        f"{name}_lora_layers": peft.get_peft_model_state_dict(denoiser, weights),
        f"{name}_lora_adapter_metadata": denoiser.peft_config[_NAME].to_dict(),
    }
    family.pipeline.save_lora_weights(folder, **options)
