"""`estimate`: runs a few steps of a script with shapes only, and counts the last."""

import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_hpu import emulator
from lightning_hpu._check import _internals, without_values
from lightning_hpu._check.device_repair import DeviceRepair
from lightning_hpu._check.guards import Guards
from lightning_hpu._check.meter import Meter
from lightning_hpu._check.script_runner import ScriptRunner, Stop
from lightning_hpu._check.short_runs import ShortRuns, validate_and_stop
from lightning_hpu._core import bridge, config
from lightning_hpu._core.batches import batch_size, named_tensors
from lightning_hpu._core.config import GaudiConfig
from lightning_hpu._core.kernels import attention, attention_check
from lightning_hpu._core.layers import experts_kernel
from lightning_hpu._core.parallel.zero.parallelism import ZeRO
from lightning_hpu._core.patching import replace
from lightning_hpu._core.runtime import Graphs
from lightning_hpu.diagnostics.estimate import Estimate
from lightning_hpu.diagnostics.report import NO_STEP, shortened
from lightning_hpu.pytorch._internals import ends_step, evaluate_without_inference_mode

_STEPS = 3  # the first makes the optimizer's state, and ZeRO 3 prefetches from the second
_PASSED = "It is assumed that all numbers are finite, and that the script's checks of them pass"
_UNDECIDED = "A library branches on values, or takes a shape from them. It saw blanks, so a real step may differ"
_MADE_UP = "The script reads numbers that were made up. A real step differs if it takes a shape or a branch from them"
_ONLY_TRAINING = "The memory of validation is not counted. It can exceed that of training if its batches are larger."
_PLAIN_EAGER = (
    "The times are those of lazy mode or `torch_compile`. As the script stands it runs in plain eager mode, which"
    " others have measured as 1.3 to 3 times slower."
)


class Estimating:
    """Runs the script and counts its steps. It is the `Observer` of the script's runs."""

    def __init__(self, runner: ScriptRunner) -> None:
        self._runner, self._meter, self._guards = runner, Meter(), Guards(runner.locator)
        self.graphs: Graphs | None = self._meter

    def run(self) -> Estimate | str:
        """Run the script, and return the estimate or the reason that there is none."""
        runner = self._runner
        self._estimate: Estimate | None = None
        self._notes: dict[str, None] = {}
        self._optimizers: dict[Any, None] = {}
        self._open_stage: str | None = None  # that of the step that has begun and not ended
        self.is_validation_due = False  # whether training may be followed by validation that has not been counted
        self._steps, self._cards = 0, int(os.environ.pop("LIGHTNING_HPU_EMULATE", "") or 0)
        repair = DeviceRepair(lambda kind, message, is_fatal=True: self.replaced(kind, message, ""))
        repair.replace_cuda_calls()
        attention.measure_with(self._measure_attention)
        experts_kernel.only_count()
        replace(Tensor, "backward", self._backward)
        register_optimizer_step_post_hook(lambda optimizer, *_: self._optimizers.setdefault(optimizer))
        modes = (
            without_values.WithoutValues(runner.locator, self._guards),
            self._guards,
            repair,
            ShortRuns(runner, self),
        )
        with torch.compiler.set_stance("force_eager"):  # the script's own `torch.compile` would hide the operators too
            error = runner.run(without_values.start, *modes)
        return self._conclude(error)

    def _conclude(self, error: BaseException | None) -> Estimate | str:
        """Give the estimate, unless an error has come before it or within a training step."""
        estimate, runner = self._estimate, self._runner
        if isinstance(error, without_values.NeedsValues) and not self.has_trained:
            return str(error)
        if estimate and estimate.stage == "training" and self.is_validation_due:
            estimate.notes.append(_ONLY_TRAINING)
        if error is None or isinstance(error, Stop):
            return estimate or NO_STEP
        place = runner.locator.raiser(error) or runner.start
        ending = f"{place.file}:{place.line}: the script ended with {type(error).__name__}: {str(error)[:600]}"
        if estimate and self._open_stage != "training":
            estimate.notes.append(f"After the step that was counted, at {ending}")
            return estimate
        if isinstance(error, Exception):
            traceback.print_exception(error)
        return "\n".join([ending, *self._assumed()])

    @property
    def has_trained(self) -> bool:
        return self._steps >= _STEPS

    def _measure_attention(self, *args: Any) -> float:
        """Count the check's memory and not its work, which comes once in a run. Without values it has no verdict."""
        self._meter.leave_out(attention_check.largest_error, *args)
        return 0.0

    def _backward(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if torch.is_grad_enabled():
            self._meter.end_forward()
        stock(*args, **kwargs)

    def start_batch(self, stage: str, inputs: Any, *, starts_step: bool) -> None:
        self._open_stage = stage
        if starts_step:
            self._meter.take()
            self._batches = self._images = 0
            self._counts = emulator.counts()
        self._batches += 1
        self._batch_size = batch_size(inputs) or 1
        self._images += sum(len(x) for _, x in named_tensors(inputs) if x.dim() == 4 and x.shape[1] == 3)
        self._meter.start_batch(self._optimizers)

    def end_step(self, stage: str, strategy: Any, precision: str, model: Any) -> None:
        """Each step replaces the estimate, and training comes before the other stages."""
        self._open_stage = None
        if stage != "training":
            self._meter.end_forward()
        self._steps += stage == "training"
        switches: GaudiConfig = strategy.gaudi_config
        parallelism = strategy.parallelism
        zero = parallelism.config.get("zero_optimization", {}).get("stage") if isinstance(parallelism, ZeRO) else 0
        devices = getattr(strategy, "world_size", 1)
        group = parallelism.ranks_per_batch
        layout = f" at stage {zero}" * bool(zero) + f" ({devices // group} x {group})" * (group > 1)
        stalls = emulator.counts() - self._counts
        is_plain_eager = not (bridge.is_lazy() or switches.torch_compile)
        self._estimate = Estimate(
            stage=stage,
            strategy=type(strategy).__name__ + layout,
            shards_weights=parallelism.shards_weights,
            refused=set(parallelism.refused),
            devices=devices,
            ranks_per_batch=group,
            precision=precision,
            mode="lazy" if bridge.is_lazy() else "eager",
            switches=switches,
            has_own_switches=_is_own(switches),
            batch_size=self._batch_size,
            accumulation=self._batches,
            work=self._meter.take(),
            memory=self._meter.memory(self._optimizers, devices if zero == 2 else 1),
            batch_bytes=self._meter.batch_bytes,
            unfreezing_bytes=self._meter.unfreezing_bytes,
            is_checkpointed=any(getattr(part, "gradient_checkpointing", False) for part in model.modules()),
            compilations=stalls.compilations,
            host_waits=stalls.host_syncs,
            images=self._images,
            notes=[*self._assumed(), *self._notes, *[_PLAIN_EAGER] * is_plain_eager],
        )
        if stage == "predict":
            raise Stop

    def end_validation(self) -> None:
        """Add the peak of the batch of validation that has followed training, and stop."""
        assert self._estimate is not None
        self._estimate.validation_bytes, self.is_validation_due = bridge.hpu().max_memory_allocated(), False
        raise Stop

    def _assumed(self) -> Iterator[str]:
        guards = self._guards
        for text, places in ((_PASSED, guards.passed), (_UNDECIDED, guards.undecided), (_MADE_UP, guards.made_up)):
            if places:
                yield f"{text}: {', '.join(f'{shortened(file)}:{line}' for file, line in places)}."

    # As an `Observer`

    def place(self, devices: int | None, nodes: int) -> tuple[int, int]:
        if devices is None and not self._cards:
            self.replaced(
                "", "The script leaves the number of cards open. One was taken; `--emulate 8` takes eight.", ""
            )
        return devices or self._cards or 1, nodes

    def replaced(self, kind: str, message: str, cure: str) -> None:
        self._notes[f"{message} See `lightning-hpu check`." if kind else message] = None

    def attach(self, trainer: Any, adapter: Any) -> None:
        trainer.num_sanity_val_steps, trainer.limit_test_batches, trainer.limit_predict_batches = 0, 1, 1
        trainer.limit_val_batches = 1 if trainer.limit_val_batches else 0
        callback = type("Counting", (_Counting, _internals.lightning_of(adapter).Callback), {})(self)
        trainer.callbacks.insert(0, callback)
        evaluate_without_inference_mode(trainer)  # which hides operators

    @contextmanager
    def fabric_step(self, stage: str, module: Any, strategy: Any, inputs: Any) -> Iterator[None]:
        self.start_batch(stage, inputs, starts_step=True)
        yield
        if stage == "training" or not self._steps:
            self.end_step(stage, strategy, strategy.precision.precision, module)
        self.is_validation_due = True  # a hand-written loop cannot be sent there
        if self.has_trained:
            raise Stop


def _is_own(switches: GaudiConfig) -> bool:
    """Whether the script gave them to its strategy, so that the command line does not decide."""
    given = vars(config.resolve(None))
    return any(given[name] not in (value, config.AUTO) for name, value in vars(switches).items())


class _Counting:
    """Goes before `Callback` in the list of bases."""

    def __init__(self, estimating: Estimating) -> None:
        self._estimating, self._starts_step = estimating, True

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        self._estimating.is_validation_due = trainer.enable_validation
        trainer.limit_val_batches = 0

    def _start(self, stage: str, trainer: Any, module: Any, batch: Any, *_: Any, **__: Any) -> None:
        self._estimating.start_batch(stage, batch, starts_step=self._starts_step)

    def _end(self, stage: str, trainer: Any, module: Any, *_: Any, **__: Any) -> None:
        estimating = self._estimating
        if estimating.has_trained:
            estimating.end_validation()
        self._starts_step = stage != "training" or not module.automatic_optimization or ends_step(trainer)
        if self._starts_step:
            estimating.end_step(stage, trainer.strategy, trainer.precision, module)
        if estimating.has_trained:
            if not estimating.is_validation_due:
                raise Stop
            trainer.limit_val_batches = 1
            validate_and_stop(trainer)

    def on_train_epoch_end(self, *_: Any) -> None:
        if self._estimating.has_trained:  # validation had no batch
            raise Stop

    on_train_batch_start = partialmethod(_start, "training")
    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = partialmethod(_start, "evaluation")
    on_train_batch_end = partialmethod(_end, "training")
    on_validation_batch_end = partialmethod(_end, "validation")
    on_test_batch_end = partialmethod(_end, "test")
    on_predict_batch_end = partialmethod(_end, "predict")
