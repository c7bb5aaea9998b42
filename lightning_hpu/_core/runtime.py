"""Applies a `GaudiConfig`, and marks the boundaries of steps."""

import copy
import os
from abc import ABC
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Protocol
from weakref import WeakSet

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.fabric.utilities.rank_zero import rank_zero_info, rank_zero_warn
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_hpu._core import (
    bridge,
    cards,
    clipping,
    config,
    foreach,
    hub_kernels,
    kernels,
    lazy_modules,
    optim,
    parameters,
)
from lightning_hpu._core.batches import BatchGuard
from lightning_hpu._core.compilation import CompiledRegions
from lightning_hpu._core.config import AUTO, GaudiConfig
from lightning_hpu._core.counters import Counters
from lightning_hpu._core.graphs import GraphCache
from lightning_hpu._core.layers import experts, fp8, linear, rms_norm
from lightning_hpu._core.parallel import zero_redundancy
from lightning_hpu._core.update import clipping as compiled_clipping
from lightning_hpu._core.update import step as compiled_step


class Graphs(Protocol):
    """Routes the calls of modules through HPU graphs or through compiled code, until `remove`."""

    def add_model(self, model: nn.Module) -> None: ...

    def add(self, module: nn.Module, /) -> None: ...

    def remove(self) -> None: ...


class Runtime:
    """All the state of one strategy's switches. It knows no Trainer and no Fabric."""

    graph_stand_in: Graphs | None = None  # takes the place of those that the switches would choose
    _refused: Container[str] = ()  # the switches that the strategy cannot honour, as of the last `check`

    def __init__(self, gaudi_config: GaudiConfig | str | None = None) -> None:
        self.configure(gaudi_config)
        # The module ids given as `devices`, if any were. Every rank's torch device is `hpu:0`, so it cannot say.
        self.modules: list[int] | None = None
        self._reset()

    def _reset(self) -> None:
        self.models: WeakSet[nn.Module] = WeakSet()
        self._graphs: Graphs | None = None
        self._clipper = clipping.FusedClipper()
        self.compiled_clipping = compiled_clipping.CompiledClipping()
        self._attached = ExitStack()
        self._batch_guard = BatchGuard()
        self.counters = Counters()
        self.precision = "32-true"
        self._keep_wide: Sequence[str] = ()
        self._is_keep_wide_checked = False

    def __getstate__(self) -> dict[str, Any]:
        return {"config": self.config, "_decided": self._decided, "modules": self.modules}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_decided": {}} | state)
        self._reset()

    # Before a run

    def configure(self, gaudi_config: GaudiConfig | str | None) -> None:
        self.config = config.resolve(gaudi_config)
        self._decided: dict[str, bool | str] = {}  # what each switch that was given as "auto" has become
        config.export_autocast_lists(self.config, os.environ, too_late=bridge.is_loaded())

    def check(self, parallelism: str, refused: Mapping[str, str]) -> None:
        """Decide on the switches that are "auto", and refuse others that `refused` or the bridge rules out."""
        self._refused = set(refused)
        self._decide()
        conflicts = [name for name in refused if getattr(self.config, name)]
        if conflicts:
            reasons = " ".join(f"`{name}`: {refused[name]}." for name in conflicts)
            raise MisconfigurationException(
                f"Under {parallelism}, not all of the Gaudi config applies. {reasons}"
                f" Turn {' and '.join(f'`{name}`' for name in conflicts)} off."
            )
        config.check_against_bridge(self.config)

    def _decide(self) -> None:
        # A strategy learns of some refusals late, so each decision is made again, unless the user has changed it.
        names = [name for name, value in vars(self.config).items() if value in (AUTO, self._decided.get(name, AUTO))]
        self._decided = {name: config.decide(name, self._refused) for name in names}
        if any(getattr(self.config, name) != value for name, value in self._decided.items()):
            self.config = copy.copy(self.config)  # the user's own may serve another strategy too
            vars(self.config).update(self._decided)

    def use_precision(self, precision: str, keep_wide: Sequence[str]) -> None:
        self.precision, self._keep_wide = precision, keep_wide
        if self.config.use_torch_autocast and precision == "32-true":
            rank_zero_warn('The Gaudi config expects autocast, but this run is float32. Pass `precision="bf16-mixed"`.')

    def check_keep_wide(self) -> None:
        """Refuse, once there are models, a name in `keep_wide` that matches no layer of any of them."""
        if self._keep_wide and self.models and not self._is_keep_wide_checked:
            linear.require_matches(self.models, self._keep_wide)
            self._is_keep_wide_checked = True

    def check_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        if self.config.use_fused_adam:
            optim.require_adamw([zero_redundancy.stepped(optimizer) for optimizer in optimizers])

    def check_clipping(self, *, by_l2_norm: bool) -> None:
        if self.config.use_fused_clip_norm is True and not by_l2_norm:
            raise MisconfigurationException(
                "`use_fused_clip_norm` clips by the L2 norm. Turn it off to clip by value or by another norm."
            )

    def take_card(self, local_rank: int, local_size: int) -> None:
        cards.take(self.modules, local_rank, local_size)

    def announce(self, strategy: str, world_size: int, precision: str, *, can_gain: bool = True) -> None:
        """Log on rank 0 what the run uses, and how to speed it up. Call it once this process holds its card."""
        switches = [
            name if value is True or isinstance(value, list) else f"{name}={value}"
            for name, value in vars(self.config).items()
            if value is True or value != getattr(GaudiConfig, name)
        ]
        rank_zero_info(
            f"HPU: {world_size} x {bridge.hpu().get_device_name()}, {'lazy' if bridge.is_lazy() else 'eager'} mode,"
            f" precision {precision}, strategy {strategy}, switches: {', '.join(switches) or 'none'}"
            + (self._advice() if can_gain else "")
        )

    def _advice(self) -> str:
        """Say what a plain eager run can pass for more speed, unless it has left the choice to us already."""
        if bridge.is_lazy() or self.config.torch_compile or self._decided or "torch_compile" in self._refused:
            return ""
        in_script = "give the strategy `gaudi_config=GaudiConfig.recommended()`"
        if self.config != config.resolve(None):  # the command line does not override a script's own
            return f". For more speed, {in_script}."
        if config.VARIABLE in os.environ:
            return ". For more speed, pass `--recommended` in place of `--gaudi-config`."
        return f". For more speed, {in_script}, or start the script with `lightning-hpu run --recommended`."

    def move_to_card(self, model: nn.Module) -> None:
        if bridge.is_lazy():
            parameters.require_initialized(model)
            with parameters.replacing(model):
                parameters.move(model, cards.CARD)
        else:
            model.to(cards.CARD)

    def move_to_host(self, model: nn.Module) -> None:
        """Move a model in lazy mode, where `model.cpu()` would untie its weights."""
        if bridge.is_lazy() and not all(parameter.is_cpu for parameter in model.parameters()):
            parameters.move(model, torch.device("cpu"))

    # The switches

    def apply(self, model: nn.Module | None = None, optimizers: Sequence[Optimizer] = ()) -> None:
        """Apply the switches to a model that is on the card, and to optimizers, which may also come later."""
        switches = self.config
        is_safe = switches.autocast_policy == "safe"
        kernels.configure(kernels.Settings(switches.use_fused_attention, is_safe, switches.recompute_attention))

        if model is not None and model not in self.models:
            self.models.add(model)
            hub_kernels.turn_off_in(model.modules())  # it may have been pickled elsewhere
            lazy_modules.adopt(model)
            self.counters.watch(model)
            self.convert_layers(model)
            self._graphs = self._graphs or self.graph_stand_in
            if self._graphs is not None:
                self._graphs.add_model(model)
            elif switches.torch_compile:
                self._graphs = CompiledRegions(model)
            elif switches.use_hpu_graphs:
                self._graphs = GraphCache(
                    model,
                    # Graphs for training hold the activations of every shape, and cannot be differentiated twice.
                    training=switches.use_hpu_graphs not in ("inference", AUTO),
                    inference=switches.use_hpu_graphs != "training",
                    limit=switches.max_hpu_graphs,
                    libraries_only=switches.use_hpu_graphs == AUTO,
                )

        for optimizer in optimizers:
            self.fuse(optimizer)
            self._step_in_few_launches(optimizer)
            for hook in parameters.refuse_steps_after_a_round_trip(optimizer, self.models):
                self._attached.enter_context(hook)
        bridge.mark_step()

    def _step_in_few_launches(self, optimizer: Optimizer) -> None:
        if compiled_step.suits(optimizer):
            self._attached.enter_context(optim.stepping_with(optimizer, compiled_step.CompiledStep(optimizer)))
        else:
            for hook in foreach.step_with(optimizer, self.models):
                self._attached.enter_context(hook)

    def convert_layers(self, model: nn.Module) -> None:
        if self.precision == "fp8":
            self._attached.enter_context(fp8.converted(model, self._keep_wide))
        if fused := self.config.use_fused_rms_norm:
            self._attached.enter_context(rms_norm.converted(model, required=fused is True))
        if fused := self.config.use_fused_experts:
            is_compiled = bool(self.config.torch_compile)
            self._attached.enter_context(experts.converted(model, required=fused is True, is_compiled=is_compiled))

    def fuse(self, optimizer: Optimizer) -> None:
        if self.config.use_fused_adam:
            self._attached.enter_context(optim.fused_adamw(optimizer))

    def keep_until_undone(self, change: AbstractContextManager[Any]) -> None:
        self._attached.enter_context(change)

    def speed_up(self, module: nn.Module) -> None:
        if self._graphs is not None:
            self._graphs.add(module)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Run modules as Python, without HPU graphs or compiled code, so that their operators can be watched."""
        with ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            if isinstance(self._graphs, GraphCache):
                self._graphs.paused = True
                stack.callback(setattr, self._graphs, "paused", False)
            yield

    def undo(self) -> None:
        """Leave the models and the optimizers as they were before `apply`."""
        if self._graphs is not None:
            self._graphs.remove()
        self._attached.close()
        kernels.configure(kernels.Settings())
        self._reset()

    # Within a step. In lazy mode the card starts only at a boundary, and a graph that repeats is compiled once.

    def move_batch(self, batch: Any, move: Callable[[Any], Any]) -> Any:
        """Return `move(batch)`, and refuse the 64-bit numbers that the card would get wrong."""
        return self._batch_guard.move(batch, move)

    def copy_batch(self, batch: Any, device: torch.device) -> Any:
        """Copy a batch's tensors, and wait for that, unless the switch says otherwise. Lightning moves the rest.

        Lightning's own copy never waits, and the bridge may read the source long after the call has returned.
        """
        if self.config.non_blocking_data_copy:
            return batch
        return apply_to_collection(batch, _Movable, lambda item: item.to(device) if isinstance(item, Tensor) else item)

    def mark_step(self) -> None:
        bridge.mark_step()

    def before_backward(self) -> None:
        if self.config.pipelining_fwd_bwd:
            bridge.mark_step()

    @contextmanager
    def own_graph(self) -> Iterator[None]:
        bridge.mark_step()
        yield
        bridge.mark_step()

    def clip_by_norm(
        self, optimizer: Optimizer, weights: Iterable[Tensor], max_norm: float, norm_type: float = 2.0
    ) -> Tensor:
        """Return the norm before clipping."""
        self.check_clipping(by_l2_norm=norm_type == 2)
        weights, fused = list(weights), self.config.use_fused_clip_norm
        if fused is True or (fused == AUTO and norm_type == 2 and _have_like_gradients(weights)):
            return self._clipper.clip(weights, max_norm)
        if norm_type > 0 and compiled_clipping.suits(optimizer, weights):
            norm: Tensor = self.compiled_clipping.by_norm(weights, max_norm, norm_type)
            return norm
        if foreach.suits(optimizer):
            return clipping.clip_by_norm(weights, max_norm, norm_type)
        return nn.utils.clip_grad_norm_(weights, max_norm, norm_type)

    def clip_by_value(self, optimizer: Optimizer, weights: Iterable[Tensor], limit: float) -> None:
        weights = list(weights)
        if compiled_clipping.suits(optimizer, weights):
            self.compiled_clipping.by_value(weights, limit)
        elif foreach.suits(optimizer):
            clipping.clip_by_value(weights, limit)
        else:
            nn.utils.clip_grad_value_(weights, limit)


def _have_like_gradients(weights: Iterable[Tensor]) -> bool:
    """Tell whether the gradients are dense, on the card and of one type, as the vendor's clipping needs them."""
    kinds = {(grad.dtype, grad.layout, grad.device.type) for weight in weights if (grad := weight.grad) is not None}
    return kinds in ({(dtype, torch.strided, "hpu")} for dtype in (torch.float32, torch.bfloat16))


class _Movable(ABC):  # noqa: B024
    """Whatever has a `to` of its own, which must be called in place of taking the object apart."""

    @classmethod
    def __subclasshook__(cls, kind: type) -> bool:
        return callable(getattr(kind, "to", None))
