"""The bridge replaces autograd's profiler with one whose export takes fewer arguments than torch 2.13 passes."""

from typing import Any

import torch

__all__: list[str] = []


class _Profile(torch.autograd.profiler.profile):
    def __init__(self, *args: Any, use_device: str | None = None, **kwargs: Any) -> None:
        # Torch 2.16, for which there is no bridge, cannot trace a card. Where torch can, its own checks apply.
        if use_device == "hpu" and torch.profiler.ProfilerActivity.HPU not in torch.profiler.supported_activities():
            use_device = None
        super().__init__(*args, use_device=use_device, **kwargs)

    def export_chrome_trace(self, path: str) -> None:  # type: ignore[override]
        super().export_chrome_trace(path)


torch.autograd.profiler.profile = _Profile  # type: ignore[misc]
