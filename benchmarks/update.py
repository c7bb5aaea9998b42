"""What averaging, clipping and AdamW cost a card, beside DDP as an expert sets it up on Gaudi."""

from collections.abc import Iterator

from lightning_hpu.diagnostics.estimate import Estimate

from .estimates.counting import estimate
from .estimates.updating import LAYERS, WIDTH
from .harness import Result

_PARAMETERS = LAYERS * (WIDTH + 1) * WIDTH
_PASSES = 12  # bytes for each parameter: both passes read it, and the backward pass writes its gradient
_TARGETS = {"fast DDP": (48, 4.3, 60), "DDP": (None, None, None)}


def _estimate(model: str, strategy: str) -> Estimate:
    return estimate("benchmarks.estimates.updating", model, strategy, PT_HPU_LAZY_MODE="0")


def run(device: str) -> Iterator[Result]:
    if device != "cpu":
        return
    passes = _estimate("bert-base", "passes alone").work.operators
    fsdp = _estimate("bert-base", "FSDP").work.operators - _estimate("bert-base", "FSDP, passes alone").work.operators
    yield Result("FSDP: launches to clip and update bert-base", [fsdp])
    for strategy, (most_bytes, most_memory, most_launches) in _TARGETS.items():
        layers, bert = _estimate("layers", strategy), _estimate("bert-base", strategy)
        moved, peak = layers.work.bytes_moved / _PARAMETERS - _PASSES, layers.memory.total / (4 * _PARAMETERS)
        yield Result(f"{strategy}: bytes for each parameter to average, clip and update", [moved], at_most=most_bytes)
        yield Result(f"{strategy}: peak memory over the weights", [peak], at_most=most_memory)
        yield Result(f"{strategy}: launches for bert-base", [bert.work.operators - passes], at_most=most_launches)
