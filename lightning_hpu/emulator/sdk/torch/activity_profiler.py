"""The bridge replaces autograd's profiler with one whose export takes fewer arguments than torch 2.13 passes."""

import torch

__all__: list[str] = []


class _Profile(torch.autograd.profiler.profile):
    def export_chrome_trace(self, path: str) -> None:  # type: ignore[override]
        super().export_chrome_trace(path)


torch.autograd.profiler.profile = _Profile  # type: ignore[misc]
