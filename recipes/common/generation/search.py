"""The state of a search. Each slot holds one prompt, advances at its own pace, and can be refilled when done."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .scores import constrain, is_among, sample
from .settings import Settings
from .steps import SpeedUp, Step


class Answer(NamedTuple):
    """The new tokens of one continuation, the end token included."""

    tokens: list[int]
    log_probabilities: list[float]
    """The model's own for each token, before temperature, penalties and bans."""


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
        self._log_probabilities = torch.zeros_like(self.tokens, dtype=torch.float32)  # of each new token
        self.start, self.length, self.limit = (self.tokens.new_ones(slots, 1) for _ in range(3))
        self.done = self.tokens.new_ones(slots, 1, dtype=torch.bool)
        self.logits = self.tokens.new_zeros(1, dtype=torch.float32)  # [rows, vocabulary] once that is known
        self.parents: Tensor | None = None  # the row that each row continues, where that can be another
        self._draws = torch.zeros_like(self.tokens, dtype=torch.float32) if settings.do_sample else None
        answers = settings.num_return_sequences // settings.slots_per_prompt
        self._progress = self.tokens.new_zeros(slots, 2 + answers)  # `done`, `start` and lengths, for one download
        self._step = Step(self._advance, device, speed_up)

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
            # Drawn on the host, one stream per slot: neither the device nor the slot's neighbours matter.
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
        tokens, _, length = self._results()
        return tokens[:, 0], length[:, 0]

    def fetch(self, slots: Iterable[int], *, unfinished: bool = False) -> list[tuple[int, bool, list[Answer]]]:
        """List the slots that are done, or all of them if `unfinished`: each with that flag, and its answers.

        The host waits once to learn how far they are, and once more if there are answers to fetch.
        """
        progress = self._progress.cpu().tolist()
        if not (slots := [slot for slot in slots if unfinished or progress[slot][0]]):
            return []
        tokens, log_probabilities, _ = self._results()
        with torch.autocast(tokens.device.type, enabled=False):  # float32 holds every token's number exactly
            rows = torch.stack([tokens.float(), log_probabilities], 2).cpu()
        fetched = []
        for slot in slots:
            done, start, *ends = progress[slot]
            parts = (row[:, start:end].tolist() for row, end in zip(rows[slot], ends, strict=True))
            fetched.append((slot, bool(done), [Answer(list(map(int, new)), scores) for new, scores in parts]))
        return fetched

    def _results(self) -> tuple[Tensor, ...]:
        """Give the tokens and their log-probabilities [slots, answers, size], and the length [slots, answers, 1]."""
        return self.tokens[:, None], self._log_probabilities[:, None], self.length[:, None]

    def _advance(self) -> None:
        self._add_token()
        *_, length = self._results()
        self._progress.copy_(torch.cat([self.done.long(), self.start, length.flatten(1)], 1))

    def _add_token(self) -> None:
        scores = constrain(self.logits, self.tokens, self.length, self.start, self.settings)
        if self._draws is None:
            token = scores.argmax(1, keepdim=True)
        else:
            token = sample(scores, self._draws.gather(1, self.length - self.start), self.settings)
        is_next = self._is_next()
        self.tokens.copy_(torch.where(is_next, token, self.tokens))
        log_probability = self.logits.log_softmax(1).gather(1, token)
        self._log_probabilities.copy_(torch.where(is_next, log_probability, self._log_probabilities))
        self.length.add_((~self.done).long())
        self.done.copy_(self.done | is_among(token, self.settings.eos_token_id) | (self.length >= self.limit))

    def _per_row(self, per_slot: Tensor) -> Tensor:
        return per_slot.expand(-1, self.beams).reshape(-1, 1)

    def _is_next(self) -> Tensor:
        """Mark the place [rows, size] of each row's next token."""
        return torch.arange(self.tokens.shape[1], device=self.tokens.device) == self._per_row(self.length)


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
        # Their tokens, log-probabilities and lengths, in that order.
        self._ended = tuple(
            like.new_zeros(slots, self.beams, like.shape[1])
            for like in (self.tokens, self._log_probabilities, self.length)
        )

    def _results(self) -> tuple[Tensor, ...]:
        return tuple(state[:, : self.settings.num_return_sequences] for state in self._ended)

    def _add_token(self) -> None:
        beams, (slots, vocabulary) = self.beams, (len(self.done), self.logits.shape[1])
        rank = torch.arange(beams, device=self.tokens.device)
        first_row = torch.arange(slots, device=self.tokens.device)[:, None] * beams
        is_new = self.length == self.start  # its beams are still alike, so one speaks for all
        running = self._running.masked_fill(is_new, 0).masked_fill(is_new & (rank > 0), -1e9)
        finished = self._finished.masked_fill(is_new, -math.inf)

        history = self.tokens, self._per_row(self.length), self._per_row(self.start)
        log_probabilities = self.logits.log_softmax(1)
        totals = constrain(log_probabilities, *history, self.settings) + running.view(-1, 1)
        # So many candidates that enough go on even if every beam's best ones are end tokens.
        totals, choice = totals.view(slots, -1).topk(max(2, 1 + len(self.settings.eos_token_id)) * beams)
        parent, token = first_row + choice // vocabulary, choice % vocabulary
        candidates = parent, token, log_probabilities.view(slots, -1).gather(1, choice)
        length = self.length + (~self.done).long()
        ends = is_among(token, self.settings.eos_token_id) | (length >= self.limit)

        scores = (totals / self._penalty(length)).masked_fill(~ends | self.done, -math.inf)[:, :beams]
        finished, winners = torch.cat([finished, scores], 1).topk(beams)
        winners = 2 * first_row + torch.where(self.done, rank, winners)  # or equal scores might still change places
        ending = *self._continued(*(part[:, :beams] for part in candidates)), self._per_row(length)
        for state, new in zip(self._ended, ending, strict=True):
            both = torch.cat([state, new.view_as(state)], 1).flatten(0, 1)
            state.copy_(both.index_select(0, winners.view(-1)).view_as(state))

        running, kept = totals.masked_fill(ends, -math.inf).topk(beams)
        parent, token, log_probability = (part.gather(1, kept) for part in candidates)
        tokens, log_probabilities = self._continued(parent, token, log_probability)
        self.parents.copy_(parent.view(-1))
        self.tokens.copy_(tokens)
        self._log_probabilities.copy_(log_probabilities)
        self._running.copy_(running)
        self._finished.copy_(finished)
        self.length.copy_(length)
        self.done.copy_(self.done | (length >= self.limit) | self._is_settled(running[:, :1], finished[:, -1:]))

    def _continued(self, parent: Tensor, token: Tensor, log_probability: Tensor) -> list[Tensor]:
        """Give the tokens and log-probabilities of the parents' rows with one more each. All are [slots, beams]."""
        rows, is_next = parent.reshape(-1), self._is_next()
        pairs = (self.tokens, token), (self._log_probabilities, log_probability)
        return [torch.where(is_next, new.reshape(-1, 1), state.index_select(0, rows)) for state, new in pairs]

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
