"""One run of `predict`: rows of the data go to the generator, and come back as lines of `predictions.jsonl`."""

import itertools
import json
import math
from typing import Any

from ..common.data.cache import Sample
from ..common.errors import RecipeError
from ..common.generation import Answer, Settings, cuda_graph
from . import latency
from .decoding import Generator, Request
from .stopping import StopStrings, before_first


class Answerer:
    """Answers the prompts of an `LLMModule`'s data with its options. The model is loaded, and on its device."""

    def __init__(self, module: Any) -> None:
        self._module, self._data = module, module.datamodule
        data, device = self._data, module.trainer.strategy.root_device
        config = module.causal_model.generation_config
        try:
            overrides = {"eos_token_id": data.end_tokens("predict", config)} | module.generation
            self._settings = Settings.of(config, **overrides)
            slots = len(data.prompt_lengths) * self._settings.slots_per_prompt
            self._generator = Generator(
                module.causal_model,
                batch_size=data.batch_size if module.latency_runs else min(data.batch_size, slots),
                max_length=int(data.prompt_lengths.max()) + module.max_new_tokens,
                bucket_size=module.bucket_size,
                seed=data.seed,
                stop=StopStrings(data.tokenizer, module.stop) if module.stop else None,
                # DeepSpeed rules out CUDA graphs for a split model.
                speed_up=cuda_graph if device.type == "cuda" and module.tensor_parallel == 1 else module.speed_up,
                **overrides,
            )
        except ValueError as error:
            raise RecipeError(f"{error} See `--model.generation`.") from error
        self._template = data.template("predict")
        self._is_framed = data.has_chat_prompts and self._template.is_framed
        written = {"new_tokens", "log_probability", *["samples"] * (self._settings.num_return_sequences > 1)}
        written |= {"content"} if self._is_framed else set()
        if taken := sorted(written.intersection(data.keep_columns)):
            raise RecipeError(f"`predict` writes its own `{taken[0]}`. Rename that column of `--data.keep_columns`.")
        self._in_progress: dict[int, Sample] = {}

    def answer(self, batch: list[Sample], batch_idx: int) -> dict[int, dict[str, Any]]:
        """Start these prompts as rows come free, and return whichever have ended meanwhile, by input position."""
        module = self._module
        rows = [row for row in batch if row["position"] not in self._data.finished]
        self._in_progress |= {row["position"]: row for row in rows}
        requests = [Request(row["position"], row["input_ids"].tolist(), module.max_new_tokens) for row in rows]
        ended = self._generator.stream(requests, drain=batch_idx + 1 >= module.trainer.num_predict_batches[0])
        results = {position: self._record(self._in_progress.pop(position), answers) for position, answers in ended}
        return {} if module.global_rank % module.tensor_parallel else results

    def latency(self) -> dict[str, float]:
        """Time a full batch of the first prompts, if the module asks for that."""
        module, data = self._module, self._data
        if not module.latency_runs:
            return {}
        count = max(1, data.batch_size // self._settings.slots_per_prompt)
        first = data.samples("predict")[:count]["input_ids"]
        prompts = list(itertools.islice(itertools.cycle(first), count))
        with module.trainer.precision_plugin.predict_step_context():
            runs, devices = module.latency_runs, module.tensor_parallel
            return latency.measure(self._generator, prompts, module.max_new_tokens, runs, devices)

    def _record(self, row: Sample, answers: list[Answer]) -> dict[str, Any]:
        given = json.loads(row["given"]) if "given" in row else {"prompt": row["prompt"]}
        samples = list(map(self._described, answers))
        return given | samples[0] | ({"samples": samples} if len(samples) > 1 else {})

    def _described(self, answer: Answer) -> dict[str, Any]:
        tokens, total, stops = answer.tokens, sum(answer.log_probabilities), self._module.stop
        text = tokens[:-1] if tokens and tokens[-1] in self._settings.eos_token_id else tokens
        return {
            "prediction": before_first(self._data.tokenizer.decode(text, skip_special_tokens=True), stops),
            **({"content": before_first(self._template.content(text), stops)} if self._is_framed else {}),
            "new_tokens": len(tokens),
            "log_probability": total if math.isfinite(total) else None,  # JSON has no NaN
        }


def samples_of(record: dict[str, Any]) -> list[dict[str, Any]]:
    """List all the answers in a result of `predict`, be it one or several."""
    samples: list[dict[str, Any]] = record.get("samples", [record])
    return samples
