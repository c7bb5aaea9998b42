"""Builds an `LLMModule`'s model from its files, with adapters and new tokens, and writes an adapted one back."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from ..common import vocabulary
from ..common._internals import use_experts
from ..common.adapters import MERGE_IT
from ..common.errors import RecipeError
from . import adapters, architecture, lora


class ModelFiles:
    """The files of the module's `model_name_or_path`, which is a model or an adapter.

    Attributes:
        keeps_adapter: Whether the model is to be trained or given a checkpoint, so that no adapter may be merged in.
        is_merged: Whether the model that was last built has its adapter merged in.
        has_grown: Whether that model has more tokens than its files.
    """

    def __init__(self, module: Any) -> None:
        self._module = module
        self.keeps_adapter = self.is_merged = self.has_grown = False

    @cached_property
    def adapter(self) -> adapters.Adapter | None:
        """The saved adapter, if the files are one."""
        return adapters.find(str(self._module.model_name_or_path))

    @property
    def base_name(self) -> Any:
        return self.adapter.config.base_model_name_or_path if self.adapter else self._module.model_name_or_path

    @cached_property
    def base_config(self) -> Any:
        trust = self._module.trust_remote_code
        return AutoConfig.from_pretrained(self.base_name, revision=self._revision, trust_remote_code=trust)

    @property
    def _revision(self) -> str:
        return (self.adapter and self.adapter.config.revision) or "main"

    def build(self, dtype: torch.dtype, stage: str | None) -> Any:
        """Load the model, within PEFT's wrapper if it has adapters to keep or to train."""
        module, model = self._module, self._load_base(dtype)
        if module.gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        rows, whole = vocabulary.size(model), model
        if self.adapter:
            whole = self.adapter.load(model, trains=self.keeps_adapter, shards=module.shards_weights)
            self.is_merged = not (self.keeps_adapter or self.adapter.is_plain(whole))
            if self.is_merged:
                whole = self.adapter.merge(whole)
        self._grow_vocabulary(model, stage)
        self.has_grown = vocabulary.size(model) > rows
        if module.lora_rank and not self.adapter:
            options = module.lora_rank, module.lora_alpha, module.lora_dropout, module.lora_targets
            whole = lora.add_adapters(model, lora.new_config(model, *options))
        if whole is not model and not (self.is_merged or lora.wraps_vocabulary(model)):
            if module.lora_embeddings is None and stage == "fit":
                module.lora_embeddings = self.has_grown or self._has_unlearnt_labels(model)
            for table in vocabulary.tables(model) if module.lora_embeddings or self.has_grown else ():
                table.requires_grad_()
        return whole

    def load_merged(self) -> Any:
        """Load a plain model for `predict`, in the type of its files, with any adapter merged in."""
        model = self._load_base("auto")
        if self.adapter:
            model = self.adapter.merge(self.adapter.load(model))
        self._grow_vocabulary(model, "predict")
        return model

    def _load_base(self, dtype: torch.dtype | str) -> Any:
        options = self._module.loading | {"dtype": dtype, "revision": self._revision}
        model = AutoModelForCausalLM.from_pretrained(self.base_name, **options)
        architecture.require_supported(model)
        if self._module.runs_on_card:
            for config in architecture.configs_of_experts(model):
                use_experts(config, architecture.STATIC_EXPERTS)
        return model

    def _grow_vocabulary(self, model: Any, stage: str | None) -> None:
        """Give the model the tokens that `vocab_size` or the training data asks for. Other data must do without."""
        data, before = self._module.datamodule, vocabulary.size(model)
        rows = max(before, self._module.vocab_size or 0)
        if stage and (token := vocabulary.token_beyond(rows, data, stage)):
            lack = vocabulary.describe(token, rows, data.tokenizer)
            if stage != "fit":
                raise RecipeError(f"{lack} Use the model's own tokenizer, or let `fit` teach it the new tokens.")
            rows = max(len(data.tokenizer), token + 1)
            rank_zero_info(f"{lack} Its embedding and head grow, and are trained.")
        if rows > before and lora.wraps_vocabulary(model):
            raise RecipeError(
                f"{self._module.model_name_or_path} adapts an embedding or head of {before:,} tokens, which cannot"
                f" grow to {rows:,}. Use its own tokenizer. Or: {MERGE_IT}"
            )
        vocabulary.resize(model, rows)

    def _has_unlearnt_labels(self, model: Any) -> bool:
        data = self._module.datamodule
        tokens = vocabulary.unlearnt_labels(model, data) if getattr(data, "trains_on_conversations", False) else []
        if tokens:
            rank_zero_info(
                f"The model has never learnt {', '.join(map(repr, data.tokenizer.convert_ids_to_tokens(tokens)))}, and"
                " no adapter could teach it that. So its embedding and head are trained too."
            )
        return bool(tokens)

    def save_adapted(self, state: dict[str, Tensor], folder: Path, dtype: torch.dtype) -> None:
        """Write the module's adapter and, if it asks for that, the merged model. `state` has whole weights."""
        module = self._module
        adapter, settings = folder / ("adapter" if module.merge_lora else ""), module.causal_model.generation_config
        with_embedding = self.has_grown or module.lora_embeddings or (self.adapter and self.adapter.holds_embedding)
        module.model.save_pretrained(adapter, state_dict=state, save_embedding_layers=bool(with_embedding))
        for home in {adapter, folder}:
            module.datamodule.tokenizer.save_pretrained(home)
        settings.save_pretrained(adapter)
        if not module.merge_lora:
            return
        if self.adapter is None or self.adapter.is_plain(module.model):
            lora.save_merged(module.model, state, folder)
            return
        saved = adapters.find(str(adapter))
        assert saved is not None
        with torch.device("cpu"):
            merged = saved.merge(saved.load(self._load_base(dtype)))
        merged.generation_config = settings
        merged.save_pretrained(folder)
