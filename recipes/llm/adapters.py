"""A saved adapter. PEFT loads and merges it, and what PEFT would pass over or cannot repeat is refused."""

import copy
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, NoReturn

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import AutoTokenizer
from transformers.utils import cached_file

from ..common import vocabulary
from ..common.adapters import MERGE_IT, config_file
from ..common.errors import RecipeError
from . import lora

# The options of LoRA that may differ from PEFT's defaults. With these, an adapter is two matrices for each layer.
_PLAIN = {
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "eva_config", "qalora_group_size"),
}
# With these too, it can be trained further, though not sharded.
_TRAINABLE = _PLAIN | {"use_dora", "bias", "modules_to_save", "trainable_token_indices", "ensure_weight_tying"}
# Values of `init_lora_weights`. The first leave the base model as it is; PEFT repeats the others as it loads.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_TRAINABLE_STARTS = (*_PLAIN_STARTS, "pissa", "olora")
_CONVERT_IT = "Save it with PEFT's `path_initial_model_for_weight_conversion`, which makes a plain LoRA of it."
_COPY = re.compile(r"\.(modules_to_save\.(weight|bias)|token_adapter\.trainable_tokens_(delta|original))$")
_OF_PEFT = (ValueError, RuntimeError, TypeError, LookupError, AttributeError, ImportError)
_OF_FILES = (SafetensorError, UnpicklingError, EOFError)


def find(name: str) -> "Adapter | None":
    """Return the adapter in a folder or under a hub name, or None if that is a model."""
    file = config_file(name)
    return Adapter(name, file) if file else None


class Adapter:
    """The files of one of PEFT's adapters.

    Attributes:
        config: PEFT's config, as it was saved.
        holds_embedding: Whether the files replace the base model's embedding or head. `load` finds that out.
    """

    def __init__(self, name: str, file: Path) -> None:
        self.name, self.holds_embedding = name, False
        with self._refusing("has a config that PEFT cannot read"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Unexpected keyword arguments")
            self.config = lora.peft().PeftConfig.from_pretrained(name)
            self.kind = lora.peft().PeftType(self.config.peft_type).value
        known = {field.name for field in fields(self.config)}
        if unknown := [key for key, value in json.loads(file.read_bytes()).items() if value and key not in known]:
            self._refuse(f"sets {', '.join(unknown)}, which this PEFT does not know. Install a newer PEFT.")
        self._check_kind()
        self._check_base()

    def _check_kind(self) -> None:
        config, start = self.config, str(getattr(self.config, "init_lora_weights", ""))
        if config.task_type not in (None, "CAUSAL_LM"):
            self._refuse(f"is an adapter for the task {config.task_type}, and this recipe takes those for CAUSAL_LM.")
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            kind = self.kind if config.is_prompt_learning else "activated LoRA (alora_invocation_tokens)"
            self._refuse(f"is {kind}, which no change of a model's weights can stand for. Run it with PEFT itself.")
        if start.startswith(("pissa_niter", "corda")):
            self._refuse(f"began with {start}, whose change to the base model cannot be repeated. {_CONVERT_IT}")

    def _check_base(self) -> None:
        base, folder = self.config.base_model_name_or_path, Path(self.name)
        if any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin")):
            self._refuse("holds both a model and an adapter, which may be merged into it already. Move one of them.")
        if not (base and _has_file(base, "config.json", self.config.revision)) or config_file(base):
            self._refuse(
                f"is an adapter for {base!r}, which is no whole model here or on the hub. Put its model's folder or"
                " name into its adapter_config.json, as `base_model_name_or_path`. For a private or gated model, accept"
                " its terms and log in with `hf auth login`."
            )

    def check_use(self, *, trains: bool, shards: bool) -> None:
        """Refuse to train or to shard an adapter that can only be merged, before any weights load."""
        if trains:
            self._require(self._beyond(self.config, _TRAINABLE, _TRAINABLE_STARTS), "trained further")
        if shards:
            self._require(self._beyond(self.config, _PLAIN, _PLAIN_STARTS), "sharded")

    def is_plain(self, adapted: Any) -> bool:
        """Tell whether the loaded adapter is two matrices for each of some inner linear layers, and nothing else."""
        return not (self._beyond(self.config, _PLAIN, _PLAIN_STARTS) or lora.unusual_layers(adapted))

    def _beyond(self, config: Any, options: set[str], starts: tuple[Any, ...]) -> list[str]:
        """Name what differs from PEFT's defaults and is not allowed, so that no new option passes unseen."""
        if self.kind != "LORA":
            return [self.kind]
        given, default = config.to_dict(), lora.peft().LoraConfig().to_dict()
        start = given.pop("init_lora_weights")
        names = [name for name in given if name not in options and (given[name] or None) != (default[name] or None)]
        return names + [f"the start {start}"] * (start not in starts)

    def load(self, model: Any, *, trains: bool = False, shards: bool = False) -> Any:
        """Have PEFT put the adapter on its base model, whose embedding first gets the size that it was trained with."""
        from peft.utils.integrations import gather_params_ctx

        self.check_use(trains=trains, shards=shards)
        with self._refusing("has no weights that PEFT can read"):
            shapes = {key: value.shape for key, value in lora.peft().load_peft_weights(self.name, device="cpu").items()}
        vocabulary.resize(model, self._vocabulary_size(model, shapes))
        config = copy.deepcopy(self.config)
        if getattr(config, "init_lora_weights", None) in _PLAIN_STARTS:
            config.init_lora_weights = True  # the weights replace the start, and the others fail under ZeRO-3
        misfit = f"({self.kind}) does not fit {config.base_model_name_or_path}"
        with self._refusing(misfit):
            adapted = lora.wrap(model, config)
        if trains:  # PEFT turns the targets of older adapters for experts into `target_parameters`
            self._require(self._beyond(config, _TRAINABLE, _TRAINABLE_STARTS), "trained further")
            # A head's matrices are then views of the embedding's, which part when they move to a device.
            if config.ensure_weight_tying and len(lora.unusual_layers(adapted)) > 1:
                self._require(["ensure_weight_tying"], "trained further")
        if shards:
            self._require([f"LoRA on {name}" for name in lora.unusual_layers(adapted)[:1]], "sharded")
        named = dict(adapted.named_parameters(remove_duplicate=False))
        tables = {id(table) for table in vocabulary.tables(model)}
        self.holds_embedding = any(id(named[key]) in tables for key in shapes.keys() & named.keys())
        written = {id(weight): weight for key, weight in named.items() if weight.requires_grad or key in shapes}
        with gather_params_ctx(list(written.values())), self._refusing(misfit), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*adapter keys")
            result = adapted.load_adapter(self.name, "default", is_trainable=True, torch_device="cpu")
        parts = dict(adapted.named_modules(remove_duplicate=False))
        unused = [key for key in result.unexpected_keys if not _is_spare(key, parts)]
        for keys, fault in (unused, "the model has no place for"), (result.missing_keys, "it lacks"):
            if keys:
                self._refuse(f"{misfit}: {fault} {len(keys):,} weights, such as {keys[0]}.")
        return adapted

    def _vocabulary_size(self, model: Any, shapes: dict[str, torch.Size]) -> int:
        """Take it from the saved embedding or head, which may be padded. Or, as PEFT does, from the tokenizer."""
        layers = model.get_input_embeddings(), model.get_output_embeddings()
        names = "|".join(re.escape(name) for name, layer in model.named_modules() if layer in layers)
        for key, shape in shapes.items():
            if re.fullmatch(rf"base_model\.model\.({names})(\.token_adapter)?(\.base_layer)?\.weight", key):
                return shape[0]
        rows, tokens = vocabulary.size(model), _count_tokens(self.name) if self.has_tokenizer else 0
        # Some models come with a tokenizer that is larger than they are.
        return tokens if tokens > rows and tokens != _count_tokens(self.config.base_model_name_or_path) else rows

    @property
    def has_tokenizer(self) -> bool:
        """Whether a tokenizer was saved with the adapter."""
        return _has_file(self.name, "tokenizer_config.json")

    def merge(self, adapted: Any) -> Any:
        """Return a plain model that computes what `adapted` does. Weights stay shared only where they stay equal."""
        from peft.tuners.tuners_utils import BaseTunerLayer

        model, config = adapted.get_base_model(), adapted.peft_config["default"]
        uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
        for layer in (part for part in model.modules() if isinstance(part, BaseTunerLayer)):
            base = layer.get_base_layer()
            for name, weight in list(base.named_parameters(recurse=False)):
                if uses[id(weight)] > 1:
                    setattr(base, name, nn.Parameter(weight.detach().clone()))
            if getattr(config, "lora_bias", False) and isinstance(base, nn.Linear) and base.bias is None:
                base.bias = nn.Parameter(base.weight.new_zeros(base.out_features))
        if getattr(config, "layer_replication", None):
            config.layer_replication = None  # PEFT would refuse, because of the weights that were shared
        with self._refusing(f"({self.kind}) cannot be merged into its model"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(tie_word_embeddings|no longer tied)")
            configs = [one for one in (model.config, model.config.get_text_config()) if _ties(one)]
            model = adapted.merge_and_unload()
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        is_tied = bool(configs) and (head.weight is embedding.weight or torch.equal(head.weight, embedding.weight))
        for one in configs:
            one.tie_word_embeddings = is_tied
        if is_tied:
            head.weight = embedding.weight
        return model

    def _require(self, obstacles: list[str], use: str) -> None:
        if obstacles:
            self._refuse(f"is an adapter with {', '.join(obstacles)}, so it cannot be {use} here. {MERGE_IT}")

    @contextmanager
    def _refusing(self, fault: str) -> Iterator[None]:
        try:
            yield
        except RecipeError:
            raise
        except _OF_PEFT + _OF_FILES as error:
            cause = " ".join(line.strip() for line in str(error).strip().splitlines()[:2])
            raise RecipeError(f"{self.name} {fault}: {type(error).__name__}: {cause}") from error

    def _refuse(self, fault: str) -> NoReturn:
        raise RecipeError(f"{self.name} {fault}")


def _is_spare(key: str, parts: dict[str, nn.Module]) -> bool:
    """Tell whether PEFT saves this weight and never reads it: a second copy, or a projection that it draws again."""
    return key in parts or (bool(_COPY.search(key)) and key.rpartition(".")[0] in parts)


def _has_file(name: str, file: str, revision: str | None = None) -> bool:
    with suppress(OSError, ValueError):
        return bool(cached_file(name, file, revision=revision))
    return False


def _count_tokens(name: str) -> int:
    """Count the tokens of a tokenizer, or 0 if there is none that loads without code of its own."""
    with suppress(OSError, ValueError):
        return len(AutoTokenizer.from_pretrained(name, trust_remote_code=False))
    return 0


def _ties(config: Any) -> bool:
    return bool(getattr(config, "tie_word_embeddings", False))
