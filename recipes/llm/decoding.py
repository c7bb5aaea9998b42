"""Causal generation in fixed shapes, in a batch whose finished rows are refilled."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from lightning_hpu.data import LengthBuckets

from ..common.generation import (
    Answer,
    KeyValueCache,
    Settings,
    SpeedUp,
    Step,
    cache_argument,
    keys_and_values,
    make_search,
    steps_between_checks,
)
from . import attention
from .architecture import (
    attention_mask,
    configs_of_experts,
    context_length,
    require_supported,
    static_experts,
    takes_positions,
)

# One prompt this short cannot keep a device busy, so several are read together, ahead of their turn.
_SHORT_PROMPT, _READ_TOGETHER = 256, 4
# PyTorch uses 32 bits of a seed. Steps of the golden ratio keep a prompt's samples far from its neighbours' there.
_SEEDS_PER_RUN, _SEEDS_PER_SAMPLE = 1_000_003, 0x9E3779B1


class Request(NamedTuple):
    position: int
    """Names the result and, with the seed, decides the draws of a sample."""
    prompt: Sequence[int]
    max_new_tokens: int


@dataclass
class _Job:
    """What one slot works on: one sample of a prompt, or all of its beams."""

    request: Request
    sample: int
    row: int  # among the prompts that were read with it
    steps: int = 0

    @property
    def most_tokens(self) -> int:
        """The host does not know whether it has ended, but it knows this bound."""
        return len(self.request.prompt) + min(self.steps, self.request.max_new_tokens)


class Generator:
    """The tokens of `model.generate`, as for each prompt alone. The model is in eval mode, and on its device.

    Args:
        batch_size: The prompts in progress at once. Each sample of a prompt counts as one.
        max_length: The most tokens of a prompt and its continuation. The cache is allocated once, at this size.
        bucket_size: Prompts are padded to, and attention reads, 1, 2, 3, 4, 6, 8, 12... times this many tokens.
        seed: For sampling.
        speed_up: An HPU strategy's method of that name, or `cuda_graph`.
        stop: Given a row's new tokens so far, how many of them to end it with, or None to go on. Not with beams.
        overrides: Settings in place of those in `model.generation_config`.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        *,
        batch_size: int,
        max_length: int,
        bucket_size: int = 32,
        seed: int = 0,
        speed_up: SpeedUp | None = None,
        stop: Callable[[list[int]], int | None] | None = None,
        **overrides: Any,
    ) -> None:
        require_supported(model)
        if min(batch_size, max_length, bucket_size) < 1:
            raise ValueError("`batch_size`, `max_length` and `bucket_size` must be at least 1.")
        self.settings = Settings.of(model.generation_config, **overrides)
        if stop and self.settings.num_beams > 1:
            raise ValueError("Texts that end a continuation are not offered with beams.")
        size = -(-max_length // bucket_size) * bucket_size
        self._size = min(size, context_length(model.config) or size)
        if max_length > self._size:
            raise ValueError(f"`max_length` is {max_length}, beyond the model's context of {self._size} tokens.")
        self._model, self._device = model, model.device
        self._batch_size, self._seed, self._stop = batch_size, seed, stop
        self._cache_argument, self._takes_positions = cache_argument(model), takes_positions(model)
        self._shares_keys = self._takes_positions and attention.shares_keys(model)
        self._experts = configs_of_experts(model)
        self._search = make_search(self.settings, batch_size, self._size, self._device, speed_up)
        self._cache = KeyValueCache(batch_size, self.settings.num_beams, self._size)
        self._buckets = _buckets(bucket_size, self._size)
        self._prefill = Step(self._read_prompts, self._device, speed_up)
        self._decode = {
            window: Step(partial(self._read_last_tokens, window), self._device, speed_up)
            for window in self._buckets.sizes
        }
        self._read: list[Tensor] = []  # the logits, keys and values of the last prompts read
        self._ready: deque[_Job] = deque()  # those that wait for a slot
        self._running: dict[int, _Job] = {}  # by slot
        self._ended: dict[int, dict[int, list[Answer]]] = {}  # by position and sample, until a prompt has them all
        self._unchecked_steps = 0

    def __call__(self, prompts: Sequence[Sequence[int]], max_new_tokens: int | Sequence[int]) -> list[list[int]]:
        """Give each prompt's new tokens, the end token included. Its `num_return_sequences` follow one another."""
        return [answer.tokens for answers in self.answers(prompts, max_new_tokens) for answer in answers]

    def answers(self, prompts: Sequence[Sequence[int]], max_new_tokens: int | Sequence[int]) -> list[list[Answer]]:
        """Give each prompt's `num_return_sequences` answers, with the log-probabilities of their tokens."""
        budgets = [max_new_tokens] * len(prompts) if isinstance(max_new_tokens, int) else max_new_tokens
        requests = [Request(index, *pair) for index, pair in enumerate(zip(prompts, budgets, strict=True))]
        # The longest outputs first, so that the batch is full to the end.
        results = dict(self.stream(sorted(requests, key=lambda one: (-one.max_new_tokens, -len(one.prompt)))))
        return [results[position] for position in range(len(prompts))]

    @torch.no_grad()
    def stream(self, requests: Iterable[Request], *, drain: bool = True) -> Iterator[tuple[int, list[Answer]]]:
        """Yield positions and answers as they end. Without `drain`, what is in progress waits for the next call."""
        waiting = deque(map(self._checked, requests))
        while waiting or self._ready or (drain and self._running):
            if self._running:
                with (
                    attention.grouped(self._model) if self._shares_keys else nullcontext(),
                    static_experts(self._experts),
                ):
                    self._decode[self._buckets.fit(max(one.most_tokens for one in self._running.values()))]()
            while (waiting or self._ready) and len(self._running) < self._batch_size:
                if not self._ready:
                    self._read_ahead(waiting)
                self._admit()
            self._search.advance()
            for one in self._running.values():
                one.steps += 1
            self._unchecked_steps += 1
            all_spent = all(one.steps >= one.request.max_new_tokens for one in self._running.values())
            if all_spent or self._unchecked_steps >= steps_between_checks(self._device):
                self._unchecked_steps = 0
                yield from self._collect()

    def _checked(self, request: Request) -> Request:
        length, budget = len(request.prompt), request.max_new_tokens
        if min(length, budget) < 1 or length + budget > self._size:
            raise ValueError(
                f"Prompt {request.position} has {length} tokens and asks for {budget} more. Each must be at least 1,"
                f" and together they can be at most {self._size} (`max_length`)."
            )
        return request

    def _read_ahead(self, waiting: deque[Request]) -> None:
        sizes = [self._buckets.fit(len(one.prompt)) for one in itertools.islice(waiting, _READ_TOGETHER)]
        together = sizes == [sizes[0]] * _READ_TOGETHER and sizes[0] <= _SHORT_PROMPT
        requests = [waiting.popleft() for _ in range(_READ_TOGETHER if together else 1)]
        samples = range(self.settings.slots_per_prompt)  # they share one reading of their prompt
        self._ready.extend(_Job(one, sample, row) for row, one in enumerate(requests) for sample in samples)
        prompts = [one.prompt for one in requests]
        input_ids, last = self._buckets.pad(prompts).long(), torch.tensor([len(prompt) - 1 for prompt in prompts])
        self._read = self._prefill(input_ids.to(self._device), last.to(self._device))

    def _admit(self) -> None:
        """Move prompts that have been read into free slots: a whole group or one, since each count is a shape."""
        free = [slot for slot in range(self._batch_size) if slot not in self._running]
        group = len(self._read[0])
        jobs = [self._ready.popleft() for _ in range(group if min(len(free), len(self._ready)) >= group else 1)]
        admitted = dict(zip(free, jobs, strict=False))
        _, prompts, budgets = zip(*(job.request for job in jobs), strict=True)
        seeds = [self._seed * _SEEDS_PER_RUN + job.request.position + job.sample * _SEEDS_PER_SAMPLE for job in jobs]
        rows = [job.row for job in jobs]
        slots, index = (torch.tensor(numbers).to(self._device) for numbers in (list(admitted), rows))
        logits, *prefilled = (tensor.index_select(0, index) for tensor in self._read)
        self._cache.admit(slots, prefilled)
        self._search.admit(slots, prompts, budgets, seeds, logits)
        self._running |= admitted

    def _collect(self) -> list[tuple[int, list[Answer]]]:
        """Free the slots that have ended, and return the prompts that now have all their answers."""
        complete = []
        for slot, done, answers in self._search.fetch(self._running, unfinished=self._stop is not None):
            count = self._stop(answers[0].tokens) if self._stop else None
            if not (done or count):
                continue
            job = self._running.pop(slot)  # a row that only the host has ended runs idle until its slot is refilled
            ended = self._ended.setdefault(position := job.request.position, {})
            ended[job.sample] = [Answer(one.tokens[:count], one.log_probabilities[:count]) for one in answers]
            if len(ended) == self.settings.slots_per_prompt:
                del self._ended[position]
                complete.append((position, [answer for sample in sorted(ended) for answer in ended[sample]]))
        return complete

    def _read_prompts(self, input_ids: Tensor, last: Tensor) -> list[Tensor]:
        # Padding is on the right, where no real token looks, so it needs no mask.
        cache = DynamicCache()
        mask = {} if self._takes_positions else {"attention_mask": torch.ones_like(input_ids)}
        logits = self._logits(input_ids, cache, logits_to_keep=last, **mask)  # [prompt, whose last position, token]
        return [logits.diagonal().T, *keys_and_values(cache)]

    def _read_last_tokens(self, window: int) -> None:
        token, position = self._search.last_tokens()
        # The model takes each token for the window's last, and the mask hides what lies beyond its real position.
        cache = self._cache.for_step(position, self._search.parents, window, seen=window - 1)
        keys = torch.arange(window, device=token.device)
        is_visible = keys <= position
        inputs: dict[str, Any]
        if self._takes_positions:
            mask = attention_mask(self._model, is_visible[:, None], position[:, None], keys)
            inputs = {"attention_mask": mask, "position_ids": position}
        else:
            inputs = {"attention_mask": is_visible.long()}
        self._search.logits.copy_(self._logits(token, cache, **inputs)[:, 0])

    def _logits(self, input_ids: Tensor, cache: DynamicCache, **inputs: Tensor) -> Tensor:
        output = self._model(input_ids, **{self._cache_argument: cache}, **inputs, use_cache=True)
        logits: Tensor = output.logits
        return logits


def _buckets(step: int, size: int) -> LengthBuckets:
    sizes = (step * factor << doublings for factor in (1, 3) for doublings in range(size.bit_length()))
    return LengthBuckets(min(bucket, size) for bucket in sizes)
