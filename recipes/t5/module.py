import re
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics.functional.text import rouge_score
from transformers import AutoConfig, AutoModelForSeq2SeqLM
from typing_extensions import override

from lightning_hpu.data import StaticBatch

from ..common import adapters, vocabulary
from ..common.errors import RecipeError
from ..common.module import RecipeModule
from ..common.tensors import additive_mask, token_losses
from .decoding import Generator

_MODEL_TYPES = ("t5", "mt5")
_ROUGE = ("rouge1", "rouge2", "rougeL")


class T5Module(RecipeModule):
    """Summarisation. Generation follows the model's own generation config, except for what is given here.

    Args:
        max_new_tokens: The longest summary to generate.
        num_beams: 1 is greedy search.
        generation: Other settings of Transformers' `generate`, such as `{"no_repeat_ngram_size": 3}`.
        rouge: Generate summaries in validation and test, and score them. Turn it off to measure the loss alone.
    """

    def __init__(
        self,
        model_name_or_path: str = "google-t5/t5-small",
        *,
        max_new_tokens: int = 64,
        num_beams: int = 1,
        generation: dict[str, Any] | None = None,
        rouge: bool = True,
        learning_rate: float = 3e-4,
        **kwargs: Any,
    ) -> None:
        super().__init__(model_name_or_path, learning_rate=learning_rate, **kwargs)
        if min(max_new_tokens, num_beams) < 1:
            raise RecipeError("`--model.max_new_tokens` and `--model.num_beams` are at least 1.")
        self.generation = {"max_new_tokens": max_new_tokens, "num_beams": num_beams, **(generation or {})}
        self.rouge = rouge
        self._generator: Generator | None = None

    @property
    def tokenizer_name(self) -> str | None:
        """Where the tokenizer is. It loads before the model, and an adapter often has none."""
        adapters.refuse(self.model_name_or_path)
        return self.model_name_or_path

    @override
    def build_model(self) -> nn.Module:
        name, data, stage = self.model_name_or_path, self.datamodule, self._trainer and self._trainer.state.fn
        adapters.refuse(name)
        config = AutoConfig.from_pretrained(name, trust_remote_code=self.trust_remote_code)
        if config.model_type not in _MODEL_TYPES:
            raise RecipeError(
                f"{name} is a {config.model_type} model. This recipe trains {' and '.join(_MODEL_TYPES)}."
            )
        if stage and (token := vocabulary.token_beyond(config.vocab_size, data, stage)):
            raise RecipeError(
                f"{vocabulary.describe(token, config.vocab_size, data.tokenizer)} Use the model's own tokenizer, or"
                " save the model after Transformers' `resize_token_embeddings`."
            )
        model = AutoModelForSeq2SeqLM.from_pretrained(name, **self.loading)
        if self.gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        return model

    @override
    def losses(self, batch: StaticBatch) -> tuple[Tensor, Tensor]:
        labels, dtype = batch.data["labels"], self.model.dtype
        steps = torch.arange(labels.shape[1], device=labels.device)
        logits = self.model(
            input_ids=batch.data["input_ids"],
            attention_mask=additive_mask(batch.data["attention_mask"][:, None, None, :].bool(), dtype),
            decoder_input_ids=self.model.prepare_decoder_input_ids_from_labels(labels),
            decoder_attention_mask=additive_mask((steps <= steps[:, None])[None, None], dtype),
            use_cache=False,
        ).logits
        return token_losses(logits, labels)

    def generate(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """The new tokens, `[batch, max_new_tokens]`, padded after the end token."""
        if self._generator is None:
            try:
                self._generator = Generator(
                    self.model, speed_up=self.speed_up, in_step=self.shards_weights, **self.generation
                )
            except ValueError as error:
                raise RecipeError(f"{error} See `--model.generation`.") from error
        return self._generator(input_ids, attention_mask)

    def _summaries(self, batch: StaticBatch) -> list[str]:
        tokens = self.generate(batch.data["input_ids"], batch.data["attention_mask"])
        return list(self.datamodule.tokenizer.batch_decode(tokens.tolist(), skip_special_tokens=True))

    @override
    def evaluate(self, batch: StaticBatch) -> None:
        super().evaluate(batch)
        if self.rouge:
            pairs = zip(self._summaries(batch), batch.data["summary"], strict=True)
            rows = [rouge_score(ours, theirs, normalizer=_words, rouge_keys=_ROUGE) for ours, theirs in pairs]
            for name in _ROUGE:
                values = torch.stack([row[f"{name}_fmeasure"] for row in rows])
                self.tally(name, batch, values.to(self.device), batch.weight)

    @override
    def predict_step(self, batch: StaticBatch, batch_idx: int) -> dict[int, dict[str, str]]:
        rows = zip(batch.positions.tolist(), batch.data["text"], self._summaries(batch), strict=True)
        return {position: {"text": text, "prediction": summary} for position, text, summary in rows if position >= 0}

    @override
    def teardown(self, stage: str) -> None:
        self._generator = None  # its caches and graphs belong to this run


def _words(text: str) -> str:
    """ROUGE's usual rule, except that letters beyond ASCII are letters too."""
    return re.sub(r"[\W_]+", " ", text.lower())
