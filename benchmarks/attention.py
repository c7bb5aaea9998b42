"""What the forms of attention's inputs and of its kernel cost in training on packed rows. These are counts."""

import json
import os
from collections.abc import Iterator
from functools import partial
from unittest.mock import patch

import torch
from transformers import LlamaConfig, LlamaModel

import lightning_hpu
from lightning_hpu._core import config
from lightning_hpu._core.compilation import CompiledRegions, checked
from lightning_hpu._core.kernels.attention import GROUPED_HEADS
from lightning_hpu._core.processes import for_ranks, in_forks
from lightning_hpu.diagnostics.estimate import Estimate

from .counts import fine_tuning
from .harness import Result


def run(device: str) -> Iterator[Result | str]:
    if device != "cpu":
        return
    own, shared = (
        in_forks(partial(_held_when_compiled, on), for_ranks(dict(os.environ), 1))[0] for on in (False, True)
    )
    yield Result(
        "4 compiled blocks on 1,024 tokens: activations with one mask over those with one each", [shared / own]
    )
    table = ["| SmolLM2-135M, 4 x 2,048 packed | TFLOP | GB moved | Operators | Peak GB |", "|---" * 5 + "|"]
    for name, result in {
        "keys repeated for each head": _fine_tuning(grouped=False, recompute=True),
        "grouped keys, the default": _fine_tuning(grouped=True, recompute=True),
        "`recompute_attention=False`": _fine_tuning(grouped=True, recompute=False),
    }.items():
        done, peak = result.work, result.memory.total / 2**30
        table += [
            f"| {name} | {done.flops / 1e12:.2f} | {done.bytes_moved / 2**30:.1f} | {done.operators:.0f} | {peak:.2f} |"
        ]
    yield "\n" + "\n".join(table) + "\n"


def _fine_tuning(*, grouped: bool, recompute: bool) -> Estimate:
    switches = json.dumps({"use_fused_rms_norm": True, "recompute_attention": recompute})
    with patch.dict(os.environ, {GROUPED_HEADS: str(int(grouped)), config.VARIABLE: switches}):
        return fine_tuning()


def _held_when_compiled(shares_masks: bool) -> int:
    """Return the bytes that a forward pass leaves on the card."""
    os.environ["PT_HPU_LAZY_MODE"] = "0"
    lightning_hpu.emulate()
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaModel(LlamaConfig(vocab_size=8, num_hidden_layers=4, **sizes)).to("hpu")
    tokens, positions = torch.zeros(1, 1024).long().to("hpu"), (torch.arange(1024) % 300)[None].to("hpu")
    if not shares_masks:
        patch.object(checked, "with_shared_masks", lambda compiler, *given: compiler(*given)).start()
    CompiledRegions(model)
    for _ in range(2):
        before = torch.hpu.memory_allocated()
        with torch.autocast("hpu", torch.bfloat16):
            loss = model(tokens, position_ids=positions, use_cache=False).last_hidden_state.sum()
        held: int = torch.hpu.memory_allocated() - before
        loss.backward()
    return held
