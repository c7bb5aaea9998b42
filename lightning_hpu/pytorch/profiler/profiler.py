"""Lightning's PyTorch profiler, with the card's activity."""

import inspect
from functools import partial
from pathlib import Path
from typing import Any

import torch
from typing_extensions import override

from lightning_hpu._core import bridge

from .._lightning import PyTorchProfiler


class HPUProfiler(PyTorchProfiler):
    """Writes a Chrome trace of a few steps, for `chrome://tracing` or Perfetto, into `dirpath` or the log folder.

    Further arguments, such as `schedule`, go to `torch.profiler.profile`.
    """

    def __init__(
        self,
        dirpath: str | Path | None = None,
        filename: str | None = None,
        group_by_input_shapes: bool = False,
        export_to_chrome: bool = True,
        row_limit: int = 20,
        sort_by_key: str | None = None,
        record_module_names: bool = False,
        **profiler_kwargs: Any,
    ) -> None:
        bridge.load()  # some releases replace `ProfilerActivity` as they load, so it is looked up afterwards
        activity = torch.profiler.ProfilerActivity
        profiler_kwargs.setdefault("activities", [activity.CPU, activity.HPU])
        super().__init__(
            dirpath=dirpath,
            filename=filename,
            group_by_input_shapes=group_by_input_shapes,
            export_to_chrome=export_to_chrome,
            row_limit=row_limit,
            sort_by_key=sort_by_key,
            record_module_names=record_module_names,
            **profiler_kwargs,
        )

    @override
    def _create_profiler(self, profiler: Any) -> Any:
        profile = super()._create_profiler(profiler)
        repair_export(profile)
        return profile


def repair_export(profile: Any) -> None:
    """The bridge's part of the profiler exports to a path alone, and torch 2.13 passes it metadata as well."""
    if hasattr(profile, "export_chrome_trace") and hasattr(profile, "profiler"):
        profile.export_chrome_trace = partial(_export, profile)


def _export(profile: Any, *args: Any, **kwargs: Any) -> Any:
    recording = profile.profiler  # a new one for each cycle of the schedule
    export = recording.export_chrome_trace
    if len(inspect.signature(export).parameters) == 1:
        recording.export_chrome_trace = lambda path, *_, **__: export(path)
    return type(profile).export_chrome_trace(profile, *args, **kwargs)
