"""The state of a search. Each slot holds one prompt, advances at its own pace, and can be refilled when done."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .scores import constrain, is_among, sample
from .settings import Settings
from .steps import SpeedUp, Step


def make_search(settings: Settings, slots: int, size: int, device: torch.device, speed_up: SpeedUp | None) -> "Search":
    """A search over `slots` prompts, each of up to `size` tokens with its continuation."""
    return (BeamSearch if settings.num_beams > 1 else Search)(settings, slots, size, device, speed_up)


class Search:
    """Greedy or sampled. The model reads `last_tokens()` and writes `logits`; `advance()` then adds one token."""

    def __init__(
        self, settings: Settings, slots: int, size: int, device: torch.device, speed_up: SpeedUp | None
    ) -> None:
        self.settings, self.beams = settings, settings.num_beams
        self.tokens = torch.zeros(slots * self.beams, size, dtype=torch.long, device=device)
        self.start, self.length, self.limit = (self.tokens.new_ones(slots, 1) for _ in range(3))
        self.done = self.tokens.new_ones(slots, 1, dtype=torch.bool)
        self.logits = self.tokens.new_zeros(1, dtype=torch.float32)  # [rows, vocabulary] once that is known
        self.parents: Tensor | None = None  # the row that each row continues, where that can be another
        self._draws = torch.zeros_like(self.tokens, dtype=torch.float32) if settings.do_sample else None
        self._step = Step(self._add_token, device, speed_up)

    def admit(
        self,
        slots: Tensor,
        prompts: Sequence[Sequence[int]],
        budgets: Sequence[int],
        seeds: Sequence[int],
        logits: Tensor,
    ) -> None:
        """Start the prompts in these slots, given the logits [prompts, vocabulary] of their last tokens."""
        device, size = self.tokens.device, self.tokens.shape[1]
        if self.logits.dim() == 1:
            self.logits = self.logits.new_zeros(len(self.tokens), logits.shape[1])
        tokens = torch.tensor([[*prompt, *[0] * (size - len(prompt))] for prompt in prompts]).to(device)
        start = torch.tensor([[len(prompt)] for prompt in prompts])
        limit = (start + torch.tensor(budgets)[:, None]).to(device)
        start = start.to(device)
        for state, value in (
            (self.tokens, tokens),
            (self.logits, logits.float()),
            (self.start, start),
            (self.length, start),
            (self.limit, limit),
            (self.done, start >= limit),
        ):
            fill_slots(state, slots, value, len(state) // len(self.done))
        if self._draws is not None:
            # Drawn on the host, one stream per prompt: neither the device nor the prompt's neighbours matter.
            streams = (torch.Generator().manual_seed(seed) for seed in seeds)
            draws = [torch.rand(size, generator=stream, dtype=torch.float32) for stream in streams]
            self._draws.index_copy_(0, slots, torch.stack(draws).to(device))

    def advance(self) -> None:
        with torch.autocast(self.tokens.device.type, enabled=False):  # the vendor's policy lowers even `mul`
            self._step()

    def last_tokens(self) -> tuple[Tensor, Tensor]:
        """Each row's newest token and its position, both [rows, 1]."""
        position = self._per_row(self.length) - 1
        return self.tokens.gather(1, position), position

    def best(self) -> tuple[Tensor, Tensor]:
        """The tokens [slots, size], prompt included, and their length [slots, 1]. Final where `done` is set."""
        return self.tokens, self.length

    def _add_token(self) -> None:
        scores = constrain(self.logits, self.tokens, self.length, self.start, self.settings)
        if self._draws is None:
            token = scores.argmax(1, keepdim=True)
        else:
            token = sample(scores, self._draws.gather(1, self.length - self.start), self.settings)
        self.tokens.copy_(self._with_token(self.tokens, token, self.length))
        self.length.add_((~self.done).long())
        self.done.copy_(self.done | is_among(token, self.settings.eos_token_id) | (self.length >= self.limit))

    def _per_row(self, per_slot: Tensor) -> Tensor:
        return per_slot.expand(-1, self.beams).reshape(-1, 1)

    @staticmethod
    def _with_token(tokens: Tensor, token: Tensor, position: Tensor) -> Tensor:
        return torch.where(torch.arange(tokens.shape[1], device=tokens.device) == position, token, tokens)


class BeamSearch(Search):
    """Chooses as Transformers does. A slot has one row per beam."""

    parents: Tensor

    def __init__(
        self, settings: Settings, slots: int, size: int, device: torch.device, speed_up: SpeedUp | None
    ) -> None:
        super().__init__(settings, slots, size, device, speed_up)
        self.parents = torch.arange(slots * self.beams, device=device)
        self._running = self.logits.new_zeros(slots, self.beams)  # the log-probability of each beam
        self._finished = self.logits.new_zeros(slots, self.beams)  # the best scores of ended ones, highest first
        self._best, self._best_length = self.tokens.new_zeros(slots, size), self.length.clone()

    def best(self) -> tuple[Tensor, Tensor]:
        return self._best, self._best_length

    def _add_token(self) -> None:
        beams, (slots, vocabulary) = self.beams, (len(self.done), self.logits.shape[1])
        rank = torch.arange(beams, device=self.tokens.device)
        first_row = torch.arange(slots, device=self.tokens.device)[:, None] * beams
        is_new = self.length == self.start  # its beams are still alike, so one speaks for all
        running = self._running.masked_fill(is_new, 0).masked_fill(is_new & (rank > 0), -1e9)
        finished = self._finished.masked_fill(is_new, -math.inf)

        history = self.tokens, self._per_row(self.length), self._per_row(self.start)
        totals = constrain(self.logits.log_softmax(1), *history, self.settings) + running.view(-1, 1)
        # So many candidates that enough go on even if every beam's best ones are end tokens.
        totals, choice = totals.view(slots, -1).topk(max(2, 1 + len(self.settings.eos_token_id)) * beams)
        parent, token = first_row + choice // vocabulary, choice % vocabulary
        length = self.length + (~self.done).long()
        ends = is_among(token, self.settings.eos_token_id) | (length >= self.limit)

        scores = (totals / self._penalty(length)).masked_fill(~ends | self.done, -math.inf)[:, :beams]
        top, winner = scores.max(1, keepdim=True)
        is_record = top > finished[:, :1]
        record = self._continued(parent.gather(1, winner), token.gather(1, winner), self.length)
        self._best.copy_(torch.where(is_record, record, self._best))
        self._best_length.copy_(torch.where(is_record, length, self._best_length))
        finished = torch.cat([finished, scores], 1).topk(beams).values

        running, kept = totals.masked_fill(ends, -math.inf).topk(beams)
        self.parents.copy_(parent.gather(1, kept).view(-1))
        self.tokens.copy_(self._continued(self.parents, token.gather(1, kept), self._per_row(self.length)))
        self._running.copy_(running)
        self._finished.copy_(finished)
        self.length.copy_(length)
        self.done.copy_(self.done | (length >= self.limit) | self._is_settled(running[:, :1], finished[:, -1:]))

    def _continued(self, rows: Tensor, token: Tensor, position: Tensor) -> Tensor:
        return self._with_token(self.tokens.index_select(0, rows.view(-1)), token.view(-1, 1), position)

    def _penalty(self, length: Tensor) -> Tensor:
        return (length - self.start).float() ** self.settings.length_penalty

    def _is_settled(self, best_running: Tensor, worst_finished: Tensor) -> Tensor:
        if self.settings.early_stopping is True:
            return worst_finished > -math.inf
        may_gain_by_length = self.settings.early_stopping == "never" and self.settings.length_penalty > 0
        return best_running / self._penalty(self.limit if may_gain_by_length else self.length) <= worst_finished


def fill_slots(state: Tensor, slots: Tensor, values: Tensor, beams: int) -> None:
    """Write one value per slot to each of the slot's rows."""
    if beams > 1:
        slots = (slots[:, None] * beams + torch.arange(beams, device=slots.device)).view(-1)
        values = values[:, None].expand(-1, beams, *values.shape[1:]).flatten(0, 1)
    state.index_copy_(0, slots, values)
