"""`tune`: runs some training steps of a script in one mode and with given switches, and measures them."""

import dataclasses
import json
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from lightning.fabric.utilities.seed import seed_everything
from torch import Tensor, nn

from lightning_hpu import emulator
from lightning_hpu._check import _internals
from lightning_hpu._check.ranks import leave_together
from lightning_hpu._check.script_runner import ScriptRunner, Stop, load_cards
from lightning_hpu._check.short_runs import ShortRuns
from lightning_hpu._check.stopwatch import Lap, Stopwatch
from lightning_hpu._core import bridge, cards, config, recipe_cache
from lightning_hpu._core.distributed.supervision import supervisor
from lightning_hpu._core.kernels import attention
from lightning_hpu._core.patching import replace
from lightning_hpu._core.runtime import Graphs, Runtime
from lightning_hpu.pytorch._internals import ends_step

_RECIPE_FOLDERS = (recipe_cache.VARIABLE, recipe_cache.OLDER_VARIABLE)  # the user's own; `for_ranks` turns ours off
_VALIDATION_BATCHES = 2  # for the schedulers and callbacks that need a score


@dataclass(frozen=True)
class Trial:
    """What one run of the script is to do.

    Attributes:
        switches: These replace those of the script's own config. Its other fields stay.
        is_disturbed: The card draws other random numbers, and the weights start a rounding error away.
    """

    mode: str
    switches: Mapping[str, Any]
    warmup_steps: int
    timed_steps: int
    has_dropout: bool = True
    is_disturbed: bool = False


@dataclass
class Measurement:
    """What a run showed. Costs are seconds on a card, and launches on the emulator."""

    ranks: int = 1  # that the script needs
    is_emulated: bool = False
    warmup_cost: float = 0.0
    laps: list[Lap] = field(default_factory=list)
    losses: list[list[float]] = field(default_factory=list)  # of the backward passes of each finished step
    peak_memory_bytes: int = 0
    precision: str = "32-true"
    config: dict[str, Any] = field(default_factory=dict)  # the fields that were not at their defaults
    parts: set[str] = field(default_factory=set)  # of "attention", "dropout", "experts" and "norms"
    refused: dict[str, str] = field(default_factory=dict)  # by the strategy, with the reasons
    has_own_config: bool = False
    own_mode: str | None = None  # if the script set another than the trial's
    notes: list[str] = field(default_factory=list)


def clock() -> tuple[Callable[[], float], bool]:
    """Return what measures a step, and whether that is the emulator's count of launches in place of the time."""
    return (lambda: emulator.counts().flushes, True) if emulator.is_active() else (time.perf_counter, False)


class Timing:
    """Runs the script on one rank. It is the `Observer` of the script's runs.

    The script's output goes to the file `output`. If the script fails, the process writes the error to the file `error`
    and exits at once, because the other ranks may be waiting for it.
    """

    graphs: Graphs | None = None

    def __init__(self, runner: ScriptRunner, trial: Trial) -> None:
        self.output, self.error = runner.scratch / "output", runner.scratch / "error"
        self._runner, self._trial = runner, trial

    def run(self) -> Measurement:
        """Measure the first training. The result has no steps if the script needs another number of ranks."""
        runner, self._ranks = self._runner, int(os.environ.get("WORLD_SIZE", 1))
        self._result = Measurement(ranks=self._ranks)
        self._stopwatch: Stopwatch | None = None
        self._losses: list[list[Tensor]] = [[]]
        self._fabric_strategy: Any = None
        self._has_own_config: dict[int, bool] = {}  # for each `Runtime`
        self._is_over = False
        self._prepare_process()
        replace(Runtime, "configure", self._configure)
        replace(Tensor, "backward", self._backward)
        error = runner.run(self._load_bridge, ShortRuns(runner, self))
        if error is not None and not self._is_over:
            self._fail(error)
        if self._stopwatch is not None and not self._is_over:
            self._conclude()
        if self._ranks > 1 and dist.is_initialized():
            leave_together()
        return self._result

    def _prepare_process(self) -> None:
        self._error_file = self.error.open("a")  # a file that is opened once the script runs is private to it
        os.dup2(os.open(self.output, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
        sys.stderr = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
        os.environ[bridge.MODE] = self._mode = str(int(self._trial.mode == "lazy"))
        os.environ[config.VARIABLE] = json.dumps(config.changes(config.resolve(None)) | dict(self._trial.switches))
        # With the recipes that earlier runs have compiled, the warm-up would look shorter than it is.
        for name in _RECIPE_FOLDERS:
            os.environ.pop(name, None)
        self._seed = seed_everything(int(os.environ.get("PL_GLOBAL_SEED", 0)), verbose=False)
        supervisor.is_wanted = False

    def _fail(self, error: BaseException) -> NoReturn:
        traceback.print_exception(error)
        print(f"{type(error).__name__}: {error}".partition("\n")[0], file=self._error_file, flush=True)
        sys.stderr.flush()
        os._exit(1)

    # The trial's settings take the place of the script's own

    def _load_bridge(self) -> None:
        self._keep_mode()
        self._asked_cards = load_cards()

    def _keep_mode(self) -> None:
        if (theirs := os.environ.get(bridge.MODE, self._mode)) != self._mode:
            self._result.own_mode = "eager" if theirs == "0" else "lazy"
        os.environ[bridge.MODE] = self._mode

    def _configure(self, stock: Callable[..., None], runtime: Runtime, given: Any) -> None:
        self._keep_mode()
        theirs = config.resolve(given)
        self._has_own_config[id(runtime)] = theirs != config.resolve(None)
        stock(runtime, dataclasses.replace(theirs, **self._trial.switches))

    # Steps

    def start_batch(self, strategy: Any, precision: str) -> None:
        if self._is_over:  # the script has caught the first `Stop`
            raise Stop
        if self._stopwatch is None:
            self._start(strategy, precision)
        assert self._stopwatch is not None
        self._stopwatch.resume()

    def _start(self, strategy: Any, precision: str) -> None:
        trial, result, runtime = self._trial, self._result, strategy.runtime
        if changed := [name for name, value in trial.switches.items() if getattr(runtime.config, name) != value]:
            raise ValueError(f"The script assigns `gaudi_config.{changed[0]}`. Remove that line to tune it.")
        result.precision, result.config = precision, config.changes(runtime.config)
        result.refused, result.has_own_config = (
            strategy.parallelism.refused,
            self._has_own_config.get(id(runtime), True),
        )
        modules = [module for model in runtime.models for module in model.modules()]
        result.parts = _parts_of(modules)
        if not trial.has_dropout:
            for module in modules:
                vars(module).update(dict.fromkeys(_dropout_rates(module), 0.0))
        if trial.is_disturbed:
            _nudge_weights(modules, precision)
        bridge.mark_step()
        bridge.hpu().synchronize()  # a pending operator may yet draw its seed
        bridge.hpu().manual_seed(self._seed + strategy.global_rank + self._ranks * trial.is_disturbed)
        self._read, result.is_emulated = clock()
        self._stopwatch = Stopwatch(trial.warmup_steps, trial.timed_steps, self._now, lambda: bridge.compilations()[0])

    def _now(self) -> float:
        bridge.mark_step()
        bridge.hpu().synchronize()
        return self._read()

    def pause(self) -> None:
        if self._stopwatch is not None:
            self._stopwatch.pause()

    def add_loss(self, loss: Tensor) -> None:
        """Keep a loss on the card, to be read at the end."""
        self._losses[-1].append(loss.detach())

    def end_step(self) -> None:
        assert self._stopwatch is not None
        self._stopwatch.end_step()
        self._losses.append([])
        if self._stopwatch.is_done:
            self.stop()

    def stop(self) -> None:
        """End the script, if it has trained."""
        if self._stopwatch is not None:
            self._conclude()
            raise Stop

    def _conclude(self) -> None:
        result, stopwatch = self._result, self._stopwatch
        assert stopwatch is not None
        result.warmup_cost, result.laps = stopwatch.warmup_cost, stopwatch.laps
        result.peak_memory_bytes = bridge.hpu().max_memory_allocated()
        result.losses = [[float(loss.cpu().float().mean()) for loss in step] for step in self._losses[:-1]]
        result.parts |= {"attention"} if attention.calls[attention.FUSED] else set()
        self._is_over = True

    def _backward(self, stock: Callable[..., None], loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Note a loss under Fabric, where `loss.backward()` passes no hook."""
        if self._fabric_strategy is not None:
            scaler = getattr(self._fabric_strategy.precision, "scaler", None)
            self.add_loss(loss if scaler is None else loss.detach() / scaler.get_scale())
        stock(loss, *args, **kwargs)

    # As an `Observer`

    def place(self, devices: int | None, nodes: int) -> tuple[int, int]:
        wanted = devices or self._asked_cards or 1
        self._result.ranks = max(1, min(wanted, cards.available_count()))
        if self._result.ranks != self._ranks:
            self._is_over = True
            raise Stop
        if self._ranks != wanted * nodes:
            self.replaced("", f"The script asks for {wanted * nodes} cards, and ran on {self._ranks}.", "")
        return self._ranks, 1

    def replaced(self, kind: str, message: str, cure: str) -> None:
        self._result.notes.append(f"{message} {cure}".strip())

    def attach(self, trainer: Any, adapter: Any) -> None:
        limit, trainer.num_sanity_val_steps = trainer.limit_val_batches, 0
        is_count = isinstance(limit, int) or not limit
        trainer.limit_val_batches = min(limit, _VALIDATION_BATCHES) if is_count else _VALIDATION_BATCHES
        trainer.callbacks.insert(0, type("Timed", (_Timed, _internals.lightning_of(adapter).Callback), {})(self))

    @contextmanager
    def fabric_step(self, stage: str, module: Any, strategy: Any, inputs: Any) -> Iterator[None]:
        """End a step where the next begins. A pass without gradients is timed too, as it may be a teacher's."""
        if stage == "training":
            if self._fabric_strategy is not None and not self._is_over:
                self.end_step()
            self._fabric_strategy = strategy
            self.start_batch(strategy, strategy.precision.precision)
        yield


class _Timed:
    """Goes before `Callback` in the list of bases. Validation, checkpoints and the turn of an epoch are not timed."""

    def __init__(self, timing: Timing) -> None:
        self._timing = timing

    def on_train_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        self._timing.start_batch(trainer.strategy, trainer.precision)

    def on_before_backward(self, trainer: Any, module: Any, loss: Tensor) -> None:
        self._timing.add_loss(loss)

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any, **__: Any) -> None:
        if not module.automatic_optimization or ends_step(trainer):
            self._timing.end_step()

    def on_train_end(self, *_: Any) -> None:
        self._timing.stop()

    def _pause(self, *_: Any) -> None:
        self._timing.pause()

    on_validation_start = on_train_epoch_end = on_save_checkpoint = _pause


def _dropout_rates(module: nn.Module) -> list[str]:
    """Name the attributes in which a module keeps rates of dropout that are not zero."""
    is_dropout = "drop" in type(module).__name__.lower()
    rates = [name for name, value in vars(module).items() if isinstance(value, float) and 0 < value < 1]
    return [name for name in rates if "drop" in name or (is_dropout and name == "p")]


def _parts_of(modules: list[nn.Module]) -> set[str]:
    """Tell by the names of the layers which further switches are worth a run."""
    kinds = {type(module) for module in modules}
    # An RMSNorm may have any name, as T5's `LayerNorm` shows.
    names = " ".join(
        kind.__name__.lower() for kind in kinds if kind is nn.RMSNorm or not kind.__module__.startswith("torch.")
    )
    has = {"dropout": any(map(_dropout_rates, modules)), "experts": "experts" in names, "norms": "norm" in names}
    return {part for part in has if has[part]}


@torch.no_grad()
def _nudge_weights(modules: list[nn.Module], precision: str) -> None:
    """Change the weights by as little as will change some roundings, to see how far training magnifies that."""
    least = 2**-20 if precision == "32-true" else 2**-10
    for weight in dict.fromkeys(weight for module in modules for weight in module.parameters(recurse=False)):
        if weight.is_floating_point() and weight.requires_grad:
            weight.mul_(1 + max(least, torch.finfo(weight.dtype).eps))
