"""Gives a config PyTorch's Adam. On a card DeepSpeed's own adds `eps` at another place, and ignores an L2 penalty."""

from typing import Any

import torch
from torch.optim import Optimizer

from lightning_hpu._core.parallel.zero.skipping import RUNS


def prefer_pytorchs(optimizer: dict[str, Any]) -> None:
    """Change the config's `"optimizer"` section, unless that has made the choice itself."""
    if str(optimizer.get("type")).lower() not in ("adam", "adamw"):
        return
    options = optimizer.setdefault("params", {})
    if "torch_adam" not in options and options.get("bias_correction", True):  # PyTorch's always corrects
        for key in ("bias_correction", "set_grad_none"):
            options.pop(key, None)
        options["torch_adam"] = True
        options.setdefault("weight_decay", 0.0)  # DeepSpeed's default


def accept_fused_state(optimizer: Optimizer) -> None:
    """Let PyTorch's Adam resume from a checkpoint of DeepSpeed's own."""
    if isinstance(optimizer, torch.optim.Adam):
        optimizer.register_load_state_dict_pre_hook(_convert_step_counts)


def _convert_step_counts(_: Optimizer, saved: dict[str, Any]) -> None:
    """DeepSpeed's Adam counts a group's steps with its last parameter alone, and as a Python number."""
    for group in saved["param_groups"]:
        if not group.pop("bias_correction", False):
            continue
        states = [saved["state"][key] for key in group["params"] if saved["state"].get(key)]
        steps = max((state["step"] for state in states), default=0)
        for state in states:
            state["step"] = steps
            for scalars in filter(None, state.get(RUNS, {}).values()):
                scalars["step"] = torch.tensor(float(scalars["step"]))
