"""What Lightning's DeepSpeed strategy needs to start and to step on Gaudi."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from lightning.pytorch.strategies.strategy import _ForwardRedirection
from typing_extensions import override

from lightning_hpu import bridge


class DeepSpeedWithoutCUDA(DeepSpeedStrategy):
    """Lightning's strategy, with DeepSpeed's HPU back end in place of its demand for a GPU."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _import_deepspeed_for_hpu()
        super().__init__(*args, **kwargs)
        self._forward_redirection = _ThroughEngine()

    @override
    def setup_environment(self) -> None:
        DDPStrategy.setup_environment(self)

    @contextmanager
    @override
    def model_sharded_context(self) -> Iterator[None]:
        notice = _telling_transformers(self.config) if self.zero_stage_3 else nullcontext()
        with super().model_sharded_context(), notice:
            yield

    @property
    @override
    def handles_gradient_accumulation(self) -> bool:
        """Lightning counts the batches. The engine's count would run on across epochs, and restart on resuming."""
        return False

    @override
    def block_backward_sync(self) -> Any:
        return nullcontext()  # the stage decides when gradients are reduced


class _ThroughEngine(_ForwardRedirection):
    """Keeps what evaluation steps return from stage 3, which searches it and fails on numbers, texts and int keys."""

    @override
    def __call__(self, engine: Any, module: Any, step: str, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        if step == "training_step":
            return super().__call__(engine, module, step, *args, **kwargs)
        stock, outputs = module.forward, []

        def run_step() -> None:
            module.forward = stock
            outputs.append(getattr(module, step)(*args, **kwargs))

        module.forward = run_step
        engine()
        return outputs[0]


def _import_deepspeed_for_hpu() -> None:
    if not importlib.util.find_spec("deepspeed"):
        raise MisconfigurationException("DeepSpeed is not installed: `pip install deepspeed`.")
    bridge.load()  # DeepSpeed chooses its device when it is imported
    from deepspeed.accelerator import get_accelerator

    if (device := get_accelerator().device_name()) != "hpu":
        raise MisconfigurationException(
            f"DeepSpeed has chosen the {device} device, not the HPU. Unset DS_ACCELERATOR and, if you emulate, start"
            " that before anything imports deepspeed: `lightning-hpu run --emulate` does."
        )


@contextmanager
def _telling_transformers(config: Any) -> Iterator[None]:
    """`from_pretrained` fills partitioned parameters only while such an object is alive."""
    if "transformers" not in sys.modules:
        yield
        return
    from transformers.integrations.deepspeed import HfDeepSpeedConfig

    notice = HfDeepSpeedConfig(config)
    try:
        yield
    finally:
        del notice
