"""Replaces the arithmetic of an optimizer's step, and steps a stock AdamW with the card's fused kernel.

The user's optimizer stays in place, with its hyperparameters, schedulers and state layout. So its checkpoints are
stock checkpoints, and only `step` changes.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from lightning_hpu._core import bridge, torch_internals


def require_adamw(optimizers: Sequence[Optimizer]) -> None:
    if not any(_is_stock_adam(optimizer) or _is_vendors_adamw(optimizer) for optimizer in optimizers):
        raise MisconfigurationException(
            "`use_fused_adam` speeds up `torch.optim.AdamW`, but the optimizers are"
            f" {[type(optimizer).__name__ for optimizer in optimizers]}. Use AdamW, or turn the switch off."
        )


def fused_adamw(optimizer: Optimizer) -> AbstractContextManager[None]:
    """Step a stock AdamW with the card's fused kernel meanwhile. Other optimizers are left as they are."""
    if not _is_stock_adam(optimizer):
        return nullcontext()
    for group in optimizer.param_groups:
        _check_fusable(optimizer, group)
    return stepping_with(optimizer, _FusedStep(optimizer))


def has_stock_step(optimizer: Optimizer) -> bool:
    """Whether nothing but a scheduler has wrapped the `step` of this instance."""
    return "step" not in vars(optimizer) or getattr(optimizer.step, "__wrapped__", None) is type(optimizer).step


def stepping_with(optimizer: Optimizer, update: Callable[[Optimizer], None]) -> AbstractContextManager[Any]:
    """Have `update` change the weights until the context ends, after the closure and between the step hooks."""
    undo, reference = ExitStack(), weakref.ref(optimizer)  # Fabric never ends it, and must not keep the optimizer
    earlier = vars(optimizer).get("step")

    def restore() -> None:
        if (optimizer := reference()) is not None:
            vars(optimizer).pop("step", None)
            vars(optimizer).update({"step": earlier} if earlier else {})

    undo.callback(restore)
    optimizer.step = _Step(reference, update)  # type: ignore[method-assign]
    return undo


class _Step:
    _wrapped_by_lr_sched = True  # tells schedulers that this sets `_opt_called`, as their own wrapper does

    def __init__(self, optimizer: "weakref.ref[Optimizer]", update: Callable[[Optimizer], None]) -> None:
        self._optimizer, update = optimizer, torch_internals.hidden_from_dynamo(update)

        def step(optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
            with torch.enable_grad():
                loss = None if closure is None else closure()
            update(optimizer)
            return loss

        self._hooked_step = Optimizer.profile_hook_step(step)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        optimizer: Any = self._optimizer()
        torch_internals.note_step_for_schedulers(optimizer)
        return self._hooked_step(optimizer, *args, **kwargs)


def _is_stock_adam(optimizer: Optimizer) -> bool:
    return type(optimizer) in (Adam, AdamW)


def _is_vendors_adamw(optimizer: Optimizer) -> bool:
    return type(optimizer).__name__ == "FusedAdamW"


def _check_fusable(optimizer: Optimizer, group: dict[str, Any]) -> None:
    options = [name for name in ("amsgrad", "maximize", "differentiable", "capturable", "fused") if group.get(name)]
    if group["weight_decay"] and not (isinstance(optimizer, AdamW) or group.get("decoupled_weight_decay")):
        options.append("Adam's coupled weight_decay")
    if options:
        raise MisconfigurationException(
            f"The card's fused AdamW has no {' or '.join(options)}. Leave that out, or turn `use_fused_adam` off."
        )


class _FusedStep:
    def __init__(self, optimizer: Optimizer) -> None:
        self._kernel = bridge.fused_adamw(optimizer.param_groups[0]["params"])

    def __call__(self, optimizer: Optimizer) -> None:
        state = optimizer.state
        groups = []
        for group in optimizer.param_groups:
            # The kernel has one step count per group; AdamW has one per parameter, which differs after unfreezing.
            by_steps_taken = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    by_steps_taken[_count_step(state[parameter], parameter)].append(parameter)
            settings = {
                "lr": float(group["lr"]),
                "betas": tuple(map(float, group["betas"])),
                "eps": group["eps"],
                "weight_decay": group["weight_decay"],
                "bias_correction": True,
            }
            groups += [{"params": members, "step": steps, **settings} for steps, members in by_steps_taken.items()]
        self._kernel.param_groups, self._kernel.state = groups, state
        self._kernel.step()


def _count_step(state: dict[str, Any], parameter: Tensor) -> int:
    """Count this step, on the host as AdamW does, and return the number of earlier ones."""
    if not state:
        state.update(step=0, exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
    earlier = int(state["step"])
    state["step"] = torch.tensor(earlier + 1, dtype=torch.float32, device="cpu")
    return earlier


def convert_step_counts(saved: dict[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    """Adapt a saved state between stock AdamW and a `FusedAdamW` that the user built, which counts per group."""
    wants_fused = _is_vendors_adamw(optimizer)
    if not (wants_fused or isinstance(optimizer, Adam)):
        return saved
    state, groups = dict(saved["state"]), []
    for group, live in zip(saved["param_groups"], optimizer.param_groups, strict=False):
        stepped = [index for index in group["params"] if index in state]
        if wants_fused and "bias_correction" not in group and "step" not in group:
            group = {**group, "step": max((int(state[index]["step"]) for index in stepped), default=0)}
        elif not wants_fused and "step" in group:
            state |= {index: {**state[index], "step": torch.tensor(float(group["step"]))} for index in stepped}
            group = {key: value for key, value in (live | group).items() if key not in ("step", "bias_correction")}
        groups.append(group)
    return {**saved, "state": state, "param_groups": groups + saved["param_groups"][len(groups) :]}
