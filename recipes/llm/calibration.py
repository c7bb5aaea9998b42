"""FP8 weights for generation, with input ranges that are measured on the prompts and on an embedded text."""

import itertools
from typing import Any

import torch

from lightning_hpu.utilities import mark_step, quantize_to_fp8

from ..common.data import examples
from . import tensor_parallel
from .architecture import context_length

_PROMPTS, _TEXTS, _LENGTH = 16, 4, 256


def quantize(model: Any, data: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Every rank takes the same rows, so that all copies of the model give the same tokens."""
    length = min(_LENGTH, context_length(model.config) or _LENGTH)
    text = data.tokenizer("\n\n".join(itertools.islice(examples.paragraphs(), 100)), verbose=False).input_ids
    # The text stands for what the model will write, and fills each prompt up to one shape.
    starts = [*data.samples("predict")[:_PROMPTS]["input_ids"], *[text[:1]] * _TEXTS]
    filler = itertools.cycle(text)

    def calibrate() -> None:
        for start in starts:
            row = list(itertools.islice(itertools.chain(start, filler), length))
            model(torch.tensor([row]).to(device), use_cache=False)
            mark_step()

    if data.module.tensor_parallel > 1:
        tensor_parallel.use_plain_layers(model)
    quantize_to_fp8(model, calibrate, dtype)
