import copy
import itertools
import json
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM
from typing_extensions import override

from lightning_hpu.data import StaticBatch
from lightning_hpu.utilities import gather_state_dict, quantize_to_fp8

from ..common._internals import use_experts
from ..common.data.cache import Sample
from ..common.errors import RecipeError
from ..common.generation import cuda_graph
from ..common.module import RecipeModule
from . import architecture, latency, lora
from . import tensor_parallel as parallel
from .decoding import Generator, Request
from .loss import causal_losses
from .stopping import StopStrings, before_first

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
        merge_lora: Export a plain model with the adapters merged in. If not, export the adapters alone.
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
        merge_lora: bool = True,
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
        self.fp8_weights = fp8_weights
        self._buffers_as_loaded: dict[str, Tensor] = {}
        self._generator: Generator | None = None

    @property
    def causal_model(self) -> Any:
        """The Transformers model, without PEFT's wrapper."""
        return self.model.get_base_model() if self._has_adapters else self.model

    @property
    def _has_adapters(self) -> bool:
        return hasattr(self.model, "get_base_model")

    @cached_property
    def adapter_config(self) -> Any:
        """None unless `model_name_or_path` is an adapter."""
        return lora.read_config(str(self.model_name_or_path))

    @property
    def base_name(self) -> Any:
        return self.adapter_config.base_model_name_or_path if self.adapter_config else self.model_name_or_path

    @cached_property
    def base_config(self) -> Any:
        return AutoConfig.from_pretrained(self.base_name, trust_remote_code=self.trust_remote_code)

    @property
    def tokenizer_name(self) -> Any:
        has_own = Path(str(self.model_name_or_path), "tokenizer_config.json").exists()
        return self.model_name_or_path if has_own else self.base_name

    @property
    def loads_late(self) -> bool:
        """The strategy would broadcast rank 0's part of a split model, and move a wide one to the card whole."""
        return self.tensor_parallel > 1 or self.fp8_weights

    @override
    def configure_model(self) -> None:
        if not self.loads_late:
            super().configure_model()

    @override
    def build_model(self) -> nn.Module:
        config = self.adapter_config
        is_trainable = config is not None and lora.is_plain(config)
        model = self._load(self._weight_dtype, merges=not is_trainable)
        self._buffers_as_loaded = {name: b for name, b in model.named_buffers() if b.dtype == torch.float32}
        if self.gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if is_trainable:
            return lora.add_adapters(model, copy.deepcopy(config), self.model_name_or_path)
        if self.lora_rank:
            config = lora.new_config(model, self.lora_rank, self.lora_alpha, self.lora_dropout, self.lora_targets)
            return lora.add_adapters(model, config)
        return model

    def _load(self, dtype: torch.dtype | str, *, merges: bool = True) -> Any:
        model = AutoModelForCausalLM.from_pretrained(self.base_name, **self.loading | {"dtype": dtype})
        architecture.require_supported(model)
        if self.adapter_config and merges:
            model = lora.merged(model, str(self.model_name_or_path))
        if self._trainer and self._trainer.strategy.root_device.type == "hpu":
            for config in architecture.configs_of_experts(model):
                use_experts(config, architecture.STATIC_EXPERTS)
        return model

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
            adapter = Path(folder, "adapter" if self.merge_lora else "")
            lora.save_adapter(self.model, state, adapter)
            if self.merge_lora:
                lora.save_merged(self.model, state, Path(folder))
            for home in {adapter, Path(folder)}:
                self.datamodule.tokenizer.save_pretrained(home)

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        for name in self._frozen():
            checkpoint["state_dict"].pop(name, None)

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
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
        if not architecture.takes_positions(self.causal_model):
            rank_zero_info(
                "This model takes no mask: a document sees those before it in its row. Conversations do not."
            )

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
    def scores(self, averages: dict[str, float]) -> dict[str, float]:
        return averages | {"perplexity": torch.tensor(averages["loss"]).exp().item()}

    # Generation

    @override
    def on_predict_start(self) -> None:
        device, data = self.trainer.strategy.root_device, self.datamodule
        if self.loads_late:
            with torch.inference_mode(False):
                self.model = self._load_for_generation(device)
        self._undo_rounding()
        try:
            self._generator = Generator(
                self.causal_model,
                batch_size=data.batch_size if self.latency_runs else min(data.batch_size, len(data.prompt_lengths)),
                max_length=int(data.prompt_lengths.max()) + self.max_new_tokens,
                bucket_size=self.bucket_size,
                seed=data.seed,
                stop=StopStrings(data.tokenizer, self.stop) if self.stop else None,
                # DeepSpeed rules out CUDA graphs for a split model.
                speed_up=cuda_graph if device.type == "cuda" and self.tensor_parallel == 1 else self.speed_up,
                **self.generation,
            )
        except ValueError as error:
            raise RecipeError(f"{error} See `--model.generation`.") from error
        self._in_progress: dict[int, Sample] = {}

    def _load_for_generation(self, device: torch.device) -> Any:
        """Its weights are views of the mapped files, so only what this rank keeps of them is ever read."""
        model = self._load("auto").eval()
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
        """Start these prompts as rows come free, and return whichever have ended meanwhile, by input position."""
        assert self._generator is not None
        rows = [row for row in batch if row["position"] not in self.datamodule.finished]
        self._in_progress |= {row["position"]: row for row in rows}
        requests = [Request(row["position"], row["input_ids"].tolist(), self.max_new_tokens) for row in rows]
        ended = self._generator.stream(requests, drain=batch_idx + 1 >= self.trainer.num_predict_batches[0])
        results = {position: self._record(self._in_progress.pop(position), tokens) for position, tokens in ended}
        return {} if self.global_rank % self.tensor_parallel else results

    def _record(self, row: Sample, tokens: list[int]) -> dict[str, Any]:
        assert self._generator is not None
        text = tokens[:-1] if tokens[-1] in self._generator.settings.eos_token_id else tokens
        prediction = before_first(self.datamodule.tokenizer.decode(text, skip_special_tokens=True), self.stop)
        given = json.loads(row["given"]) if "given" in row else {"prompt": row["prompt"]}
        return {**given, "prediction": prediction, "new_tokens": len(tokens)}

    @override
    def on_predict_end(self) -> None:
        if self.latency_runs and self._generator is not None:
            first = self.datamodule.samples("predict")[: self.datamodule.batch_size]["input_ids"]
            prompts = list(itertools.islice(itertools.cycle(first), self.datamodule.batch_size))
            with self.trainer.precision_plugin.predict_step_context():
                runs, devices = self.latency_runs, self.tensor_parallel
                self.summary |= latency.measure(self._generator, prompts, self.max_new_tokens, runs, devices)
        self._generator = None
        if self.loads_late:
            self.model = None  # or Lightning would copy it back to the host
