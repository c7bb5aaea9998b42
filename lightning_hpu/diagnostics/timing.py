"""A roofline, fitted to published measurements. docs/estimates.md has the method and the errors."""

from typing import NamedTuple

from lightning_hpu.diagnostics.cards import Card
from lightning_hpu.diagnostics.work import Work


class Fit(NamedTuple):
    matrix_share: float  # of the peak
    streaming_share: float  # of the memory's rate, in products that wait for it
    unfused_share: float  # of the other operators' bytes, after the graph compiler has fused them
    host_seconds: float  # for each operator, unless it is replayed from an HPU graph
    collective_seconds: float  # for each one


# `python -m benchmarks.estimates.fit` prints these.
FITS = {
    "gaudi2": Fit(0.839, 0.743, 0.581, 3.82e-5, 7.54e-5),
    "gaudi3": Fit(0.85, 0.656, 0.939, 6.2e-5, 4.64e-5),
}
RANGE = 0.6, 1.8
IMAGE_SECONDS = 1.25e-3  # for one loader process to decode and augment an image

_MOST_FOR_CONVOLUTIONS = 4.5  # the published UNets take up to so many times the estimate
_FLOAT32_SLOWDOWN = 4  # assumed: no peak is published


def seconds_by_part(work: Work, card: Card, fit: Fit, *, is_replayed: bool) -> dict[str, float]:
    at_peak = (work.flops_32 * _FLOAT32_SLOWDOWN + work.flops_16) / card.flops_16 + work.flops_8 / card.flops_8
    computed_share = max(0, 1 - work.streamed_flops / work.flops) if work.flops else 0
    moved = work.streamed_bytes / fit.streaming_share + work.other_bytes * fit.unfused_share
    return {
        "matrix engine": at_peak * computed_share / fit.matrix_share,
        "memory": moved / card.memory_rate,
        "network": work.link_bytes / card.link_rate + work.collectives * fit.collective_seconds,
        "host": 0 if is_replayed else work.operators * fit.host_seconds,
    }


def total(parts: dict[str, float]) -> float:
    """The host prepares one graph while the card runs another."""
    return max(parts["matrix engine"] + parts["memory"], parts["host"]) + parts["network"]


def likely_range(seconds: float, work: Work, images: int) -> list[float]:
    """A step on images may wait for its loader. In the published runs with one worker, it always does."""
    most = _MOST_FOR_CONVOLUTIONS if work.convolution_flops > work.flops / 8 else RANGE[1]
    return [seconds * RANGE[0], max(seconds * most, images * IMAGE_SECONDS)]
