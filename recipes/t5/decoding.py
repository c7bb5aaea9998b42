"""T5's generation in fixed shapes: the tokens of `model.generate`, from steps that can be replayed."""

import inspect
from collections.abc import Hashable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache, PreTrainedModel

from ..common.generation import (
    KeyValueCache,
    Search,
    Settings,
    SpeedUp,
    Step,
    cache_argument,
    keys_and_values,
    make_search,
    steps_between_checks,
)
from ..common.tensors import additive_mask


class Generator:
    """Keeps caches and steps for each shape of input that it has seen, so give it few. The model is in eval mode.

    Args:
        speed_up: An HPU strategy's method of that name, or `cuda_graph`.
        in_step: All ranks run equally many forward passes, as FSDP and ZeRO-3 need. Each must make every call.
        overrides: Settings in place of those in `model.generation_config`.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        *,
        max_new_tokens: int,
        num_beams: int = 1,
        speed_up: SpeedUp | None = None,
        in_step: bool = False,
        **overrides: Any,
    ) -> None:
        if max_new_tokens < 1:
            raise ValueError(f"`max_new_tokens` must be at least 1, but is {max_new_tokens}.")
        config: Any = model.generation_config
        self._settings = Settings.of(config, num_beams=num_beams, **overrides)
        if self._settings.num_return_sequences > 1:
            raise ValueError("`num_return_sequences` is not offered for T5, which writes one summary. Set it to 1.")
        self._start_token, self._pad_token = config.decoder_start_token_id, config.pad_token_id
        if self._start_token is None or self._pad_token is None:
            raise ValueError("The model's generation config must name `decoder_start_token_id` and `pad_token_id`.")
        self._model, self._max_new_tokens, self._in_step = model, max_new_tokens, in_step
        self._speed_up = None if in_step else speed_up  # the hooks that gather the weights must run in every pass
        self._targets: dict[Hashable, tuple[Search, KeyValueCache]] = {}
        self._decoders: dict[Hashable, _Decoder] = {}

    @torch.no_grad()
    def __call__(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """The new tokens, [batch, max_new_tokens], with padding after the end token."""
        decoder, batch = self._decoder_for(input_ids), len(input_ids)
        search, interval = decoder.search, steps_between_checks(input_ids.device)
        seeds = torch.randint(2**31, (batch,)).tolist() if self._settings.do_sample else []
        slots = torch.arange(batch, device=input_ids.device)
        logits = decoder.start(slots, input_ids, attention_mask)
        search.admit(slots, [[self._start_token]] * batch, [self._max_new_tokens] * batch, seeds, logits)
        search.advance()
        for produced in range(1, self._max_new_tokens):
            if produced % interval == 0 and self._is_done(search):
                break
            decoder.step()
            search.advance()
        tokens, length = search.best()
        is_past_end = torch.arange(tokens.shape[1], device=tokens.device) >= length
        return tokens.masked_fill(is_past_end, self._pad_token)[:, 1:].contiguous()

    def _decoder_for(self, input_ids: Tensor) -> "_Decoder":
        (batch, source_length), device, size = input_ids.shape, input_ids.device, 1 + self._max_new_tokens
        kind = batch, device, torch.is_inference_mode_enabled(), torch.is_autocast_enabled(device.type)
        if kind not in self._targets:
            search = make_search(self._settings, batch, size, device, self._speed_up)
            self._targets[kind] = search, KeyValueCache(batch, search.beams, size)
        if (kind, source_length) not in self._decoders:
            decoder = _Decoder(self._model, *self._targets[kind], source_length, self._start_token, self._speed_up)
            self._decoders[kind, source_length] = decoder
        return self._decoders[kind, source_length]

    def _is_done(self, search: Search) -> bool:
        busy = (~search.done).float().sum()
        if self._in_step and dist.is_initialized():
            dist.all_reduce(busy)
        return not busy.item()


class _Decoder:
    """The model's two steps for one shape of source. Masks are 4D, since Transformers reads 2D ones back."""

    def __init__(
        self,
        model: PreTrainedModel,
        search: Search,
        target: KeyValueCache,
        source_length: int,
        start_token: int,
        speed_up: SpeedUp | None,
    ) -> None:
        self.search = search
        self._model, self._cache_argument, self._start_token = model, cache_argument(model), start_token
        # Early releases of Transformers 5 would otherwise read the position back from the card.
        self._takes_position = "cache_position" in inspect.signature(model.forward).parameters
        self._target, self._source = target, KeyValueCache(len(search.done), search.beams, source_length)
        self._source_mask = search.tokens.new_zeros(len(search.tokens), 1, 1, source_length, dtype=model.dtype)
        self._first_step = Step(self._read_source, search.tokens.device, speed_up)
        self.step = Step(self._read_last_tokens, search.tokens.device, speed_up)

    def start(self, slots: Tensor, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Fill the caches, and return the logits of the first token."""
        mask = additive_mask(attention_mask[:, None, None].bool(), self._source_mask.dtype)
        logits, target, source = self._first_step(input_ids, mask)
        self._target.admit(slots, target)
        self._source.admit(slots, source)
        self._source_mask.view(len(slots), self.search.beams, -1).copy_(mask[:, 0])
        return logits

    def _read_source(self, input_ids: Tensor, mask: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        target, source = DynamicCache(), DynamicCache()
        start = torch.full_like(input_ids[:, :1], self._start_token)
        only_itself = mask.new_zeros(len(mask), 1, 1, 1)
        logits = self._run(start, only_itself, EncoderDecoderCache(target, source), mask, input_ids=input_ids)
        return logits, keys_and_values(target), keys_and_values(source)

    def _read_last_tokens(self) -> None:
        token, position = self.search.last_tokens()
        size, source_length = self.search.tokens.shape[1], self._source_mask.shape[3]
        # Rows that are not done share one position, from which T5 works out its bias.
        seen = position.max()
        target = self._target.for_step(position, self.search.parents, size, seen)
        source = self._source.for_step(position, None, source_length, seen=source_length)  # only read
        mask = additive_mask(
            (torch.arange(size, device=token.device) <= position)[:, None, None], self._source_mask.dtype
        )
        unread = mask.new_zeros(len(mask), source_length, 1)  # stands for the encoder's output, which is cached
        inputs = {"encoder_outputs": (unread,), **({"cache_position": seen[None]} if self._takes_position else {})}
        logits = self._run(token, mask, EncoderDecoderCache(target, source), self._source_mask, **inputs)
        self.search.logits.copy_(logits)

    def _run(
        self, token: Tensor, mask: Tensor, cache: EncoderDecoderCache, source_mask: Tensor, **source: Any
    ) -> Tensor:
        inputs = {"decoder_input_ids": token, "decoder_attention_mask": mask, self._cache_argument: cache}
        logits: Tensor = self._model(**inputs, **source, attention_mask=source_mask, use_cache=True).logits
        return logits[:, 0]
