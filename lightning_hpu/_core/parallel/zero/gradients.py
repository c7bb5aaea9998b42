"""Fills in `parameter.grad` for hooks, since ZeRO leaves it empty and keeps gradients in partitions of its own."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_hpu._core import clipping
from lightning_hpu._core.distributed.store import Exchange
from lightning_hpu._core.parallel.shards import is_zero_partitioned
from lightning_hpu._core.parallel.zero import _internals
from lightning_hpu._core.parallel.zero.usage import Usage

_GET, _SET = Tensor.grad.__get__, Tensor.grad.__set__  # type: ignore[union-attr]
_PATIENCE = timedelta(seconds=30)  # the ranks have just finished a backward pass together


class WholeGradients(TorchFunctionMode):
    """Within this context, `parameter.grad` is the whole, averaged gradient, and edits of it reach the optimizer.

    `max_norm` is a limit that holds in every step, or 0.
    """

    def __init__(self, engine: Any, usage: Usage, max_norm: float) -> None:
        super().__init__()
        self._engine, self._usage, self._standing_max_norm = engine, usage, max_norm
        self._can_clip = engine.optimizer is not engine.basic_optimizer
        self._trained = {id(p): p for p in _internals.stepped_parameters(engine)}
        self._exchange = Exchange("gradients", _PATIENCE)
        self._gathered: dict[int, Tensor] = {}
        self._max_norm = 0.0  # asked for in this step, and left to the engine unless a gradient is read
        self._has_gradients = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or not (func in (_GET, _SET) and self._is_stepped_for_user(args[0])):
            return func(*args, **(kwargs or {}))
        parameter, has_gradient = args[0], self._usage.has_gradient(args[0])
        if func == _SET:
            self._usage.note(*args)
        if not self._is_partitioned(parameter) or not (has_gradient or (func == _SET and args[1] is not None)):
            return func(*args)
        gradient = self._read(parameter)
        if func == _GET:
            return gradient
        self._gathered[id(parameter)] = torch.zeros_like(gradient) if args[1] is None else args[1]
        return None

    @property
    def model(self) -> nn.Module:
        model: nn.Module = self._engine.module
        return model

    def backward(self, loss: Tensor, **options: Any) -> None:
        if others := sorted(set(options) - {"retain_graph"}):
            raise MisconfigurationException(f'DeepSpeed\'s backward pass takes no {others}. Use "hpu_fast_ddp".')
        self._apply_max_norm()
        self._write_back()
        # Lightning has divided the loss by the number of accumulated batches already.
        self._engine.backward(loss, scale_wrt_gas=False, **options)
        self._has_gradients = True

    def clip_by_norm(self, max_norm: float) -> None:
        self._max_norm = min(max_norm, self._max_norm or max_norm)
        if self._gathered or not self._can_clip:
            self._apply_max_norm()

    def clip_by_value(self, limit: float) -> None:
        self._apply_max_norm()
        self._write_back()
        for parameter in self._trained.values():
            gradient = self._gather(parameter)
            gradient.copy_(gradient.clamp(-limit, limit).where(gradient.isfinite(), gradient))  # overflow must show
            self._write_back()

    def zero_grad(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._has_gradients and self._engine.zero_optimization_stage() in (1, 2):
            raise MisconfigurationException(
                "ZeRO 1 and 2 cannot discard gradients, so `zero_grad` must not come between `manual_backward` and the"
                ' optimizer\'s step. Use `strategy="hpu_deepspeed_stage_3"` or `"hpu_fsdp"`.'
            )
        self._gathered, self._max_norm, self._has_gradients = {}, 0.0, False
        self._usage.zero_grad(*args, **kwargs)
        stock(*args, **kwargs)

    def before_step(self) -> None:
        if self._standing_max_norm:
            self.clip_by_norm(self._standing_max_norm)
        self._write_back()
        if self._can_clip:
            _internals.set_max_norm(self._engine, self._max_norm)
        self._max_norm, self._has_gradients = 0.0, False

    def _is_stepped_for_user(self, tensor: Tensor) -> bool:
        return id(tensor) in self._trained and _internals.is_called_by_user()

    def _is_partitioned(self, parameter: Tensor) -> bool:
        in_engine = self._has_gradients and self._engine.zero_optimization()
        return in_engine and parameter.requires_grad and parameter.grad is None

    def _read(self, parameter: Tensor) -> Tensor:
        if not self._engine.is_gradient_accumulation_boundary():
            raise MisconfigurationException(
                "Under ZeRO 2 and 3, `parameter.grad` exists only once all batches of an optimizer step have run. Read"
                ' it in `on_before_optimizer_step`, or use `strategy="hpu_fast_ddp"`.'
            )
        if not self._gathered:
            self._require_all_ranks()
        self._apply_max_norm()
        return self._gather(parameter)

    def _require_all_ranks(self) -> None:
        try:
            self._exchange.gather(None)
        except RuntimeError:
            raise MisconfigurationException(
                f"Rank {dist.get_rank()} reads `parameter.grad` and others do not, but under ZeRO each rank has only a"
                ' part of it. Read it on every rank, or use `strategy="hpu_fast_ddp"`.'
            ) from None

    def _apply_max_norm(self) -> None:
        max_norm, self._max_norm = self._max_norm, 0.0
        if max_norm:
            gradients = [self._gather(parameter) for parameter in self._trained.values()]
            scale = clipping.scale_for(torch.stack([gradient.norm() for gradient in gradients]).norm(), max_norm)
            for gradient in gradients:
                gradient.mul_(scale)

    @torch.no_grad()
    def _gather(self, parameter: Tensor) -> Tensor:
        from deepspeed.utils import safe_get_full_grad

        if id(parameter) not in self._gathered:
            with self._usage.unfrozen([parameter]):
                scaled = safe_get_full_grad(parameter)
            if scaled is None:  # frozen since, or unused
                scaled = parameter.new_zeros(_internals.whole_shape(parameter))
            self._gathered[id(parameter)] = scaled.float() / _internals.loss_scale(self._engine)
        return self._gathered[id(parameter)]

    @torch.no_grad()
    def _write_back(self) -> None:
        from deepspeed.utils import safe_set_full_grad

        while self._gathered:
            key, gradient = self._gathered.popitem()
            parameter, scaled = self._trained[key], gradient * _internals.loss_scale(self._engine)
            if is_zero_partitioned(parameter):  # DeepSpeed cuts it into equal parts, and does not pad it first
                scaled = torch.nn.functional.pad(scaled.flatten(), (0, -scaled.numel() % dist.get_world_size()))
            with self._usage.unfrozen([parameter]):
                safe_set_full_grad(parameter, scaled)


class BackwardThroughEngine(TorchFunctionMode):
    """Hands the user's own `loss.backward()` to `backward`. With a `model`, only a pass that trains it goes there."""

    def __init__(self, backward: Callable[..., None], model: nn.Module | None = None) -> None:
        super().__init__()
        self._backward, self._model = backward, model

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.backward or func is torch.autograd.backward:
            losses = [args[0]] if func is Tensor.backward else args[0]
            options = {name: value for name, value in kwargs.items() if value is not None and value is not False}
            if self._model is None or (_internals.is_called_by_user() and _trains(self._model, losses, options)):
                return self._backward(sum(losses[1:], losses[0]), **options)
        return func(*args, **(kwargs or {}))


def _trains(model: nn.Module, losses: Sequence[Tensor], options: dict[str, Any]) -> bool:
    """Tell whether a backward pass would give one of the model's parameters a gradient."""
    weights = set(map(id, model.parameters()))
    if (inputs := options.get("inputs")) is not None:
        return any(id(tensor) in weights for tensor in ([inputs] if isinstance(inputs, Tensor) else inputs))
    nodes: list[Any] = [loss.grad_fn for loss in losses]
    seen = {None}
    while nodes:
        if (node := nodes.pop()) not in seen:
            if id(getattr(node, "variable", None)) in weights:
                return True
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
    return False
