"""The latency report: one full batch, timed on its own."""

import statistics
from collections.abc import Sequence
from time import perf_counter

from .decoding import Generator

_WARM_UP_RUNS = 2  # a graph is tried in the first, and captured in the second at the latest


def measure(
    generator: Generator, prompts: Sequence[Sequence[int]], max_new_tokens: int, runs: int, devices: int
) -> dict[str, float]:
    """Medians over `runs`. A run ends when its tokens are on the host, so the device has nothing left to do."""

    def run(budget: int) -> tuple[float, int]:
        start = perf_counter()
        tokens = sum(map(len, generator(prompts, budget)))
        return perf_counter() - start, tokens

    whole = [run(max_new_tokens) for _ in range(_WARM_UP_RUNS + runs)][_WARM_UP_RUNS:]
    seconds, tokens = statistics.median(seconds for seconds, _ in whole), whole[0][1]
    return {
        "latency_seconds": seconds,
        "latency_first_token_seconds": statistics.median(run(1)[0] for _ in range(runs)),
        "latency_new_tokens": tokens,
        "tokens_per_second_per_device": tokens / seconds / devices,
    }
