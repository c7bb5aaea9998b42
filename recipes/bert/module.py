import math
from typing import Any

from torch import Tensor, nn
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, AutoModelForMaskedLM, BertConfig
from typing_extensions import override

from lightning_hpu.data import StaticBatch

from ..common import adapters
from ..common.errors import RecipeError
from ..common.module import RecipeModule
from ..common.tensors import additive_mask, token_losses

_SMALL = {"num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 1024}
# The layers of the head, for the models that take a ready mask. Others get their whole head, at every position.
_HEADS = {
    "bert": ["cls"],
    **{kind: ["lm_head"] for kind in ("roberta", "xlm-roberta", "camembert")},
    "distilbert": ["vocab_transform", "activation", "vocab_layer_norm", "vocab_projector"],
}


class BertModule(RecipeModule):
    """Masked language modelling. Without `model_name_or_path` the model is a small BERT with random weights.

    Args:
        from_scratch: Take only the architecture of `model_name_or_path`, and start from random weights.
        config: Changes to the model's configuration, such as `{"num_hidden_layers": 6}`.
    """

    def __init__(
        self,
        model_name_or_path: str | None = None,
        *,
        from_scratch: bool = False,
        config: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model_name_or_path, **kwargs)
        self.from_scratch, self.config_changes = from_scratch or model_name_or_path is None, config or {}

    @property
    def tokenizer_name(self) -> str | None:
        """Where the tokenizer is. It loads before the model, and an adapter often has none."""
        adapters.refuse(self.model_name_or_path)
        return self.model_name_or_path

    @override
    def build_model(self) -> nn.Module:
        config = self._config()
        if self.from_scratch:
            model = AutoModelForMaskedLM.from_config(config, trust_remote_code=self.trust_remote_code)
        else:
            try:
                model = AutoModelForMaskedLM.from_pretrained(self.model_name_or_path, config=config, **self.loading)
            except OSError as error:
                raise RecipeError(f"{error} For random weights, pass `--model.from_scratch true`.") from error
        self._check_length(model)
        if self.gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        return model

    def _config(self) -> Any:
        name, data = self.model_name_or_path, self.datamodule
        adapters.refuse(name)
        config = (
            AutoConfig.from_pretrained(name, trust_remote_code=self.trust_remote_code) if name else BertConfig(**_SMALL)
        )
        is_masked = type(config) in MODEL_FOR_MASKED_LM_MAPPING or "AutoModelForMaskedLM" in getattr(
            config, "auto_map", {}
        )
        if not is_masked or config.is_encoder_decoder:
            raise RecipeError(f"{name} is a {config.model_type} model. This recipe trains masked language models.")
        if unknown := [key for key in self.config_changes if not hasattr(config, key)]:
            raise RecipeError(f"`--model.config` sets {unknown}, which {type(config).__name__} does not have.")
        if self.from_scratch and (tokenizer := getattr(data, "tokenizer", None)):
            config.update({"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id})
        config.update(self.config_changes)
        if getattr(data, "vocabulary", None) and not self.from_scratch:
            raise RecipeError(
                "Trained weights do not fit a new tokenizer. Drop `--data.vocab_size`, or pass"
                " `--model.from_scratch true`."
            )
        if len(getattr(data, "tokenizer", ())) > config.vocab_size:
            raise RecipeError(
                f"The tokenizer has more than the model's {config.vocab_size} tokens. Use the model's own."
            )
        return config

    def _check_length(self, model: Any) -> None:
        # RoBERTa and its kin count positions from behind the padding token.
        table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
        unused = 0 if getattr(table, "padding_idx", None) is None else table.padding_idx + 1  # type: ignore[union-attr]
        longest = (getattr(model.config, "max_position_embeddings", None) or math.inf) - unused
        if getattr(self.datamodule, "max_length", 0) > longest:
            raise RecipeError(f"The model takes {longest} tokens at most. Lower `--data.max_length`.")

    def masked_logits(self, input_ids: Tensor, attention_mask: Tensor, masked_positions: Tensor) -> Tensor:
        """`[batch, masked, vocabulary]`. The head is the widest layer, so it sees only the positions that count."""
        head = _HEADS.get(self.model.config.model_type)
        if head is None:
            values = self.model(input_ids, attention_mask=attention_mask.long()).logits
        else:
            mask = additive_mask(attention_mask[:, None, None, :].bool(), self.model.dtype)
            values = self.model.base_model(input_ids, attention_mask=mask).last_hidden_state
        chosen: Tensor = values.gather(1, masked_positions[..., None].expand(-1, -1, values.shape[-1]))
        for name in head or ():
            chosen = getattr(self.model, name)(chosen)
        return chosen

    def _logits(self, batch: StaticBatch) -> Tensor:
        return self.masked_logits(*(batch.data[name] for name in ("input_ids", "attention_mask", "masked_positions")))

    @override
    def losses(self, batch: StaticBatch) -> tuple[Tensor, Tensor]:
        return token_losses(self._logits(batch), batch.data["labels"])

    @override
    def evaluate(self, batch: StaticBatch) -> None:
        logits, labels = self._logits(batch), batch.data["labels"]
        losses, counts = token_losses(logits, labels)
        self.tally("loss", batch, losses, counts)
        self.tally("accuracy", batch, logits.argmax(-1) == labels, counts)

    @override
    def scores(self, averages: dict[str, float]) -> dict[str, float]:
        return {**averages, "perplexity": math.exp(min(averages["loss"], 80))}

    @override
    def predict_step(self, batch: StaticBatch, batch_idx: int) -> dict[int, dict[str, str]]:
        """The likeliest token for each mask."""
        guesses, slots = self._logits(batch).argmax(-1).cpu(), batch.data["masked_positions"].cpu()
        rows = zip(batch.positions.tolist(), batch.data["text"], guesses, slots, strict=True)
        decode = self.datamodule.tokenizer.decode
        return {
            position: {"text": text, "prediction": " ".join(decode(token).strip() for token in tokens[used > 0])}
            for position, text, tokens, used in rows
            if position >= 0
        }

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if self.from_scratch:  # `load_from_checkpoint` has no data module to ask
            changes = {**self.config_changes, "vocab_size": self.model.config.vocab_size}
            checkpoint["hyper_parameters"] = {**checkpoint["hyper_parameters"], "config": changes}
