from collections.abc import Iterator
from contextlib import contextmanager

from lightning_hpu.emulator.runtime import core

__all__ = ["MetricNotFound", "metric_global", "metric_localcontext"]


class MetricNotFound(Exception):  # noqa: N818
    pass


class _GraphCompilation:
    """Nothing is really compiled, so the times are zero."""

    def __init__(self) -> None:
        self._end: int | None = None
        self.reset()

    def name(self) -> str:
        return "graph_compilation"

    def stats(self) -> list[tuple[str, int]]:
        return [("TotalNumber", self._count() - self._start), ("TotalTime", 0), ("AvgTime", 0)]

    def reset(self) -> None:
        self._start = self._count()

    def stop(self) -> None:
        self._end = self._count()

    def _count(self) -> int:
        return core.statistics()["compilations"] if self._end is None else self._end


_global = _GraphCompilation()


def metric_global(name: str) -> _GraphCompilation | None:
    return _global if name == _global.name() else None


@contextmanager
def metric_localcontext(name: str) -> Iterator[_GraphCompilation]:
    if metric_global(name) is None:
        raise MetricNotFound(f"There is no metric {name!r}.")
    metric = _GraphCompilation()
    try:
        yield metric
    finally:
        metric.stop()
