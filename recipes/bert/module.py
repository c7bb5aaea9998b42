import math
from typing import Any

from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForMaskedLM, BertConfig
from typing_extensions import override

from lightning_hpu.data import StaticBatch

from ..common.errors import RecipeError
from ..common.module import RecipeModule
from ..common.tensors import additive_mask, token_losses

_SMALL = {"num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 1024}
_HEADS = {"bert": "cls", "roberta": "lm_head", "xlm-roberta": "lm_head", "camembert": "lm_head"}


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
        if self.gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        return model

    def _config(self) -> Any:
        name, data = self.model_name_or_path, self.datamodule
        config = (
            AutoConfig.from_pretrained(name, trust_remote_code=self.trust_remote_code) if name else BertConfig(**_SMALL)
        )
        if config.model_type not in _HEADS:
            raise RecipeError(f"{name} is a {config.model_type} model. This recipe trains {', '.join(_HEADS)}.")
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
        longest = config.max_position_embeddings - (0 if config.model_type == "bert" else config.pad_token_id + 1)
        if getattr(data, "max_length", 0) > longest:
            raise RecipeError(f"The model takes {longest} tokens at most. Lower `--data.max_length`.")
        return config

    def masked_logits(self, input_ids: Tensor, attention_mask: Tensor, masked_positions: Tensor) -> Tensor:
        """`[batch, masked, vocabulary]`. The head is the widest layer, so it sees only the positions that count."""
        mask = additive_mask(attention_mask[:, None, None, :].bool(), self.model.dtype)
        hidden = self.model.base_model(input_ids, attention_mask=mask).last_hidden_state
        chosen = hidden.gather(1, masked_positions[..., None].expand(-1, -1, hidden.shape[-1]))
        logits: Tensor = getattr(self.model, _HEADS[self.model.config.model_type])(chosen)
        return logits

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
