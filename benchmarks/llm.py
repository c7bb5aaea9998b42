"""The llm recipe's generation against Transformers' `generate`: one prompt's latency, and throughput on many."""

import copy
import random
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoModelForCausalLM, BloomConfig, ContinuousBatchingConfig, GenerationConfig

from lightning_hpu._core import bridge
from lightning_hpu._core.compilation import CompiledRegions
from lightning_hpu._core.graphs import GraphCache
from lightning_hpu_recipes.common.generation import cuda_graph
from lightning_hpu_recipes.llm.decoding import Generator, Request

from .harness import Result, compare

BLOOMZ_7B1 = {"hidden_size": 4096, "n_layer": 30, "n_head": 32, "vocab_size": 250880}
Tokens = list[list[int]]


def run(device: str) -> Iterator[Result]:
    is_cpu = device == "cpu"
    model = _model("HuggingFaceTB/SmolLM2-135M-Instruct", device)
    budget = 24 if is_cpu else 100
    one = [Request(0, range(1000, 1007), budget)]
    name = f"llm: one prompt of 7 tokens and {budget} new ones, speed over `generate`"
    yield Result(name, _compare(model, one, 1, device, rounds=5), at_least=1.0)

    # Output lengths are exponential, as when each token may be the last. Neither side orders its work by them.
    model = _model("distilgpt2", device) if is_cpu else model
    count, batch_size, longest_prompt, mean_output = (32, 8, 24, 16) if is_cpu else (256, 32, 256, 128)
    draw = random.Random(0)
    lengths = sorted((draw.randint(4, longest_prompt) for _ in range(count)), reverse=True)
    budgets = [min(1 + int(draw.expovariate(1 / mean_output)), 4 * mean_output) for _ in lengths]
    many = [Request(at, draw.choices(range(1000, 20000), k=lengths[at]), budgets[at]) for at in range(count)]
    name = f"llm: {count} prompts and outputs of mixed lengths, batch {batch_size}, speed over `generate`"
    yield Result(name, _compare(model, many, batch_size, device, rounds=2), at_least=1.5)
    name = name.replace("`generate`", "continuous batching, as in `generate_batch`")
    yield Result(name, _compare(model, many, batch_size, device, rounds=2, is_continuous=True), at_least=1.0)


def _model(name: str, device: str) -> Any:
    if device == "cpu":
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    else:
        model = AutoModelForCausalLM.from_config(BloomConfig(**BLOOMZ_7B1), dtype=torch.bfloat16).to(device)
    model.generation_config.eos_token_id = None  # each request says when it ends
    return model.eval()


def _compare(
    model: Any, requests: list[Request], batch_size: int, device: str, rounds: int, *, is_continuous: bool = False
) -> list[float]:
    max_length = max(len(one.prompt) + one.max_new_tokens for one in requests)
    options = {"bucket_size": 8} if device == "cpu" else {"speed_up": _speed_up(device)}
    generator = Generator(model, batch_size=batch_size, max_length=max_length, **options)
    # With a static cache, Transformers compiles its step on an accelerator. On the CPU that cache is the slower one.
    cache = {} if device == "cpu" else {"cache_implementation": "static"}

    peer = copy.deepcopy(model) if is_continuous else model  # that changes its attention

    @torch.inference_mode()
    def ours() -> Tokens:
        return [answer.tokens for _, (answer,) in sorted(generator.stream(requests))]

    @torch.inference_mode()
    def theirs() -> Tokens:
        if is_continuous:
            return _generate_continuously(peer, requests, batch_size)
        batches = (requests[start : start + batch_size] for start in range(0, len(requests), batch_size))
        return [tokens for batch in batches for tokens in _generate(model, batch, **cache)]

    def check(first: Tokens, second: Tokens) -> None:
        # In bfloat16, rounding decides between a random model's near-equal scores.
        assert first == second if device == "cpu" else list(map(len, first)) == list(map(len, second))

    return compare(ours, theirs, check=check, device=device, rounds=rounds)


def _generate(model: Any, batch: list[Request], **options: Any) -> Tokens:
    width = max(len(one.prompt) for one in batch)
    input_ids = torch.tensor([[0] * (width - len(one.prompt)) + list(one.prompt) for one in batch], device=model.device)
    options |= {"max_new_tokens": max(one.max_new_tokens for one in batch), "pad_token_id": 0}
    rows = model.generate(input_ids, attention_mask=(input_ids > 0).long(), **options)[:, width:].tolist()
    return [row[: one.max_new_tokens] for row, one in zip(rows, batch, strict=True)]


def _generate_continuously(model: Any, requests: list[Request], batch_size: int) -> Tokens:
    """The manager behind `generate_batch`, which alone takes a length for each request."""
    settings = GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0)
    sizes = ContinuousBatchingConfig(
        num_blocks=256, page_size=32, max_batch_tokens=256, max_requests_per_batch=batch_size
    )
    with model.continuous_batching_context_manager(settings, continuous_batching_config=sizes) as manager:
        names = [manager.add_request(list(one.prompt), max_new_tokens=one.max_new_tokens) for one in requests]
        results = {result.request_id: result for result in (manager.get_result(timeout=300) for _ in names)}
    return [results[name].generated_tokens for name in names]


def _speed_up(device: str) -> Any:
    if device == "cuda":
        return cuda_graph
    nothing = torch.nn.Module()  # only the steps are sped up, so the other side's model stays plain
    return (
        GraphCache(nothing, training=False, inference=True, limit=32) if bridge.is_lazy() else CompiledRegions(nothing)
    ).add
