from collections import defaultdict
from typing import Any

from typing_extensions import override

from lightning_hpu._core import bridge
from lightning_hpu._core.batches import named_tensors

from .._lightning import Callback, LightningModule, Trainer, WarningCache
from .memory import require_hpu


class RecompilationMonitor(Callback):
    """After `warmup_steps`, warns of each training batch that compiles, and names the input whose shape is new.

    It reads the bridge's count. In eager mode that covers compiled graphs and the vendor's fused kernels, and no
    ordinary operator.

    Attributes:
        recompilations: The graphs compiled in training batches since the warm-up.
    """

    def __init__(self, warmup_steps: int = 5) -> None:
        self.warmup_steps = warmup_steps
        self.recompilations = 0
        self._batches = 0
        self._at_batch_start = 0
        self._shapes: defaultdict[str, list[str]] = defaultdict(list)
        self._warnings = WarningCache()

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require_hpu(self, trainer)

    @override
    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        bridge.mark_step()  # what logging left behind is not this batch's doing
        self._at_batch_start = bridge.compilations()[0]

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._batches += 1
        changes = []
        for name, tensor in named_tensors(batch):
            shape = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
            known = self._shapes[name]
            if shape not in known:
                changes.append(f"`{name}` is {shape}" + (f", after {known[-1]}" if known else ""))
                known.append(shape)
        compiled = bridge.compilations()[0] - self._at_batch_start
        if not compiled or self._batches <= self.warmup_steps * trainer.accumulate_grad_batches:
            return
        self.recompilations += compiled
        self._warnings.warn(
            f"Recompiled after the warm-up because {'; '.join(changes)}. `lightning_hpu.data` keeps shapes static."
            if changes
            else "Recompiled after the warm-up although no input has a new shape. Look for shapes that depend on"
            " values, and for Python numbers or branches that change from step to step."
        )
