"""The bridge replaces autograd's profiler with one whose export takes fewer arguments than torch 2.13 passes."""

from typing import Any

import torch

__all__: list[str] = []


class _Profile(torch.autograd.profiler.profile):
    def __init__(self, *args: Any, use_device: str | None = None, **kwargs: Any) -> None:
        # The bridge supplies the card's activity. We have none, and torch 2.16 notices that.
        super().__init__(*args, use_device=None if use_device == "hpu" else use_device, **kwargs)

    def export_chrome_trace(self, path: str) -> None:  # type: ignore[override]
        super().export_chrome_trace(path)


torch.autograd.profiler.profile = _Profile  # type: ignore[misc]
