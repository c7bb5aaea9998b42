from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_hpu.data import StaticBatch
from lightning_hpu.utilities import gather_state_dict, quantize_to_fp8

from ..common import vocabulary
from ..common.data.cache import Sample
from ..common.errors import RecipeError
from ..common.module import RecipeModule
from . import architecture
from . import tensor_parallel as parallel
from .answering import Answerer
from .checks import NEEDS_FILES
from .loss import causal_losses
from .model_files import ModelFiles

_TRUE_DTYPES = {"bf16-true": torch.bfloat16, "16-true": torch.float16}


class LLMModule(RecipeModule):
    """A causal language model. Generation follows its own generation config, except for what is given here.

    `model_name_or_path` may also be an adapter of PEFT's, to generate from or to go on training.

    Args:
        max_new_tokens: The longest continuation.
        num_beams: 1 is greedy search or sampling.
        generation: Other settings of Transformers' `generate`, such as `{"do_sample": true, "top_p": 0.9}`.
        ignore_eos: Go on to `max_new_tokens` past any end token, as benchmarks do.
        bucket_size: Prompts and the cache are padded to a few multiples of this many tokens.
        stop: Texts that end a continuation. The prediction is what comes before the first of them.
        tensor_parallel: In `predict`, split the model over this many devices. Further devices hold further copies.
        fp8_weights: In `predict`, hold the linear layers in FP8. Gaudi only.
        latency_runs: After `predict`, time one full batch this often, and report the median.
        lora_rank: Train adapters of this rank and nothing else. 0 trains all weights.
        lora_alpha: Adapters are scaled by this over their rank.
        lora_dropout: The share of an adapter's inputs that is dropped in training.
        lora_targets: The layers that get adapters, such as `[q_proj, v_proj]`. By default, all but the head.
        lora_embeddings: Train the embedding and the head too. By default, if answers have tokens that are new to them.
        merge_lora: Export a plain model with the adapters merged in. If not, export the adapters alone.
        vocab_size: Grow the embedding and the head to so many tokens. `fit` does so itself if its data needs it.
    """

    def __init__(
        self,
        model_name_or_path: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
        *,
        max_new_tokens: int = 64,
        num_beams: int = 1,
        generation: dict[str, Any] | None = None,
        ignore_eos: bool = False,
        bucket_size: int = 32,
        stop: list[str] | None = None,
        tensor_parallel: int = 1,
        fp8_weights: bool = False,
        latency_runs: int = 0,
        lora_rank: int = 0,
        lora_alpha: float = 16,
        lora_dropout: float = 0.0,
        lora_targets: list[str] | None = None,
        lora_embeddings: bool | None = None,
        merge_lora: bool = True,
        vocab_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model_name_or_path, **kwargs)
        if min(max_new_tokens, num_beams, bucket_size, tensor_parallel) < 1 or min(latency_runs, lora_rank) < 0:
            raise RecipeError(
                "`--model.max_new_tokens`, `num_beams`, `bucket_size` and `tensor_parallel` are at least 1;"
                " `latency_runs` and `lora_rank` are at least 0."
            )
        if not lora_rank and (lora_targets or lora_dropout or lora_alpha != 16):
            raise RecipeError("`--model.lora_alpha`, `lora_dropout` and `lora_targets` need `--model.lora_rank`.")
        if not 0 <= lora_dropout < 1 or lora_alpha <= 0:
            raise RecipeError("`--model.lora_dropout` is from 0 to under 1, and `lora_alpha` is above 0.")
        generation = dict(generation or {})
        stops = stop or generation.pop("stop_strings", None) or []
        self.stop = [stops] if isinstance(stops, str) else list(stops)
        if self.stop and (not all(self.stop) or num_beams > 1 or ignore_eos):
            raise RecipeError("`--model.stop` takes no empty text, and goes with neither beams nor `ignore_eos`.")
        self.generation = {
            "num_beams": num_beams,
            **({"eos_token_id": None} if ignore_eos else {}),
            **generation,
        }
        self.max_new_tokens, self.bucket_size, self.latency_runs = max_new_tokens, bucket_size, latency_runs
        self.tensor_parallel, self.lora_rank, self.lora_alpha = tensor_parallel, lora_rank, lora_alpha
        self.lora_dropout, self.lora_targets, self.merge_lora = lora_dropout, lora_targets, merge_lora
        self.fp8_weights, self.vocab_size, self.lora_embeddings = fp8_weights, vocab_size, lora_embeddings
        self.files = ModelFiles(self)
        self._buffers_as_loaded: dict[str, Tensor] = {}
        self._answerer: Answerer | None = None

    @property
    def causal_model(self) -> Any:
        """The Transformers model, without PEFT's wrapper."""
        return self.model.get_base_model() if self._has_adapters else self.model

    @property
    def _has_adapters(self) -> bool:
        return hasattr(self.model, "get_base_model")

    @property
    def base_config(self) -> Any:
        """The config of the model, or of the model that its adapter is for."""
        return self.files.base_config

    @property
    def tokenizer_name(self) -> Any:
        adapter = self.files.adapter
        return self.model_name_or_path if adapter and adapter.has_tokenizer else self.files.base_name

    @property
    def runs_on_card(self) -> bool:
        return self._trainer is not None and self._trainer.strategy.root_device.type == "hpu"

    @property
    def loads_late(self) -> bool:
        """The strategy would broadcast rank 0's part of a split model, and move a wide one to the card whole."""
        return self.tensor_parallel > 1 or self.fp8_weights

    @override
    def setup(self, stage: str) -> None:
        if self.files.adapter:
            self.files.adapter.check_use(trains=stage == "fit", shards=self.shards_weights)
        if stage != "fit":
            return
        self._keep_adapter_apart()
        export = Path(self.trainer.default_root_dir, "model")
        if (self.files.adapter or self.lora_rank) and export.resolve() == Path(self.files.base_name).resolve():
            raise RecipeError(f"This run would replace {export}, which its adapter needs. Pass another `--output_dir`.")

    def _keep_adapter_apart(self) -> None:
        """Drop a model that has its adapter merged in, since training and checkpoints need the adapter itself."""
        self.files.keeps_adapter = True
        if self.files.is_merged:
            self.model, self.files.is_merged = None, False

    @override
    def configure_model(self) -> None:
        if not self.loads_late:
            super().configure_model()

    @override
    def build_model(self) -> Any:
        whole = self.files.build(self._weight_dtype, self._trainer.state.fn if self._trainer else None)
        model = whole.get_base_model() if hasattr(whole, "get_base_model") else whole
        self._buffers_as_loaded = {name: b for name, b in model.named_buffers() if b.dtype == torch.float32}
        return whole

    def continue_from(self, checkpoint: dict[str, Any]) -> None:
        """Train the embedding and the head only if the checkpoint's run did, since its optimizer's state must fit."""
        did = bool(checkpoint.get("hyper_parameters", {}).get("lora_embeddings"))
        if self._has_adapters and did != bool(self.lora_embeddings):
            for table in vocabulary.tables(self.causal_model):
                table.requires_grad_(did)
        self.lora_embeddings = did

    @property
    def _weight_dtype(self) -> torch.dtype:
        return _TRUE_DTYPES.get(self._trainer.precision if self._trainer else "", torch.float32)

    def _undo_rounding(self) -> None:
        """Restore the buffers that were cast with the weights, since rotary frequencies need all their bits."""
        now = dict(self.causal_model.named_buffers())
        rounded = {name: b for name, b in self._buffers_as_loaded.items() if now[name].dtype != b.dtype}
        parallel.restore_buffers(self.causal_model, rounded, self.trainer.strategy.root_device)

    on_validation_start = on_test_start = _undo_rounding

    @override
    def export(self, folder: str | Path) -> None:
        if not self._has_adapters:
            super().export(folder)
            return
        state = gather_state_dict(self.model)
        if self.trainer.is_global_zero:
            self.files.save_adapted(state, Path(folder), self._weight_dtype)

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        for name in self._frozen():
            checkpoint["state_dict"].pop(name, None)
        checkpoint["hyper_parameters"] = {**checkpoint["hyper_parameters"], "lora_embeddings": self.lora_embeddings}
        if self.files.has_grown:  # the data that it is next loaded with may not tell
            rows = vocabulary.size(self.causal_model)
            checkpoint["hyper_parameters"]["vocab_size"] = rows

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.loads_late:
            raise RecipeError(NEEDS_FILES)
        super().on_load_checkpoint(checkpoint)
        if self.files.is_merged:
            self._keep_adapter_apart()
            self.configure_model()
        self.continue_from(checkpoint)
        if "state_dict" in checkpoint:
            checkpoint["state_dict"].update({**self._frozen(), **checkpoint["state_dict"]})

    def _frozen(self) -> dict[str, Tensor]:
        """What a LoRA checkpoint can do without, since it is in the model's own files."""
        named = self.named_parameters(remove_duplicate=False) if self._has_adapters and not self.shards_weights else ()
        return {name: parameter for name, parameter in named if not parameter.requires_grad}

    # Training

    @override
    def on_fit_start(self) -> None:
        self._undo_rounding()
        if hasattr(data := self.datamodule, "end_tokens"):  # the export must stop where it learns to
            config = self.causal_model.generation_config
            ends = data.end_tokens("train", config)
            config.eos_token_id = ends if len(ends) > 1 else ends[0]

    @override
    def losses(self, batch: StaticBatch) -> tuple[Tensor, Tensor]:
        input_ids, positions = batch.data["input_ids"], batch.data["position_ids"]
        inputs: dict[str, Any] = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
        if architecture.takes_positions(model := self.causal_model):
            steps = torch.arange(input_ids.shape[1], device=input_ids.device)
            document_starts = (steps - positions)[:, :, None]
            is_visible = (steps <= steps[:, None]) & (steps >= document_starts)
            mask = architecture.attention_mask(model, is_visible, steps[:, None], steps)
            inputs |= {"attention_mask": mask, "position_ids": positions}
        return causal_losses(model, inputs, batch.data["labels"])

    @override
    def test_step(self, batch: StaticBatch, batch_idx: int) -> Any:
        """Tally the loss, and return that of each token."""
        losses, counts = self.losses(batch)
        self.tally("loss", batch, losses, counts)
        return losses

    @override
    def scores(self, averages: dict[str, float]) -> dict[str, float]:
        return averages | {"perplexity": torch.tensor(averages["loss"]).exp().item()}

    # Generation

    @override
    def on_predict_start(self) -> None:
        if self.loads_late:
            with torch.inference_mode(False):
                self.model = self._load_for_generation(self.trainer.strategy.root_device)
        self._undo_rounding()
        self._answerer = Answerer(self)

    def _load_for_generation(self, device: torch.device) -> Any:
        """Its weights are views of the mapped files, so only what this rank keeps of them is ever read."""
        model = self.files.load_merged().eval()
        if self.tensor_parallel > 1:
            parallel.split(model, self.tensor_parallel, device, self._weight_dtype)
        if self.fp8_weights:
            if self.tensor_parallel > 1:
                parallel.use_plain_layers(model)
            quantize_to_fp8(model, dtype=self._weight_dtype)
        else:
            parallel.move(model, device, self._weight_dtype)
        if convert_layers := getattr(self.trainer.strategy, "convert_layers", None):
            convert_layers(model)
        return model

    @override
    def predict_step(self, batch: list[Sample], batch_idx: int) -> dict[int, dict[str, Any]]:
        assert self._answerer is not None
        return self._answerer.answer(batch, batch_idx)

    @override
    def on_predict_end(self) -> None:
        if self._answerer is not None:
            self.summary |= self._answerer.latency()
        self._answerer = None
        if self.loads_late:
            self.model = None  # or Lightning would copy it back to the host
