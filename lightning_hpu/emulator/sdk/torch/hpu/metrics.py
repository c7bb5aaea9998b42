from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_hpu.emulator.runtime import core

__all__ = ["MetricNotFound", "metric_global", "metric_localcontext"]


class MetricNotFound(Exception):  # noqa: N818
    pass


class _Metric:
    """Counts from its last reset until now, or until it was stopped."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._end: Counter[str] | None = None
        self.reset()

    def name(self) -> str:
        return self._name

    def stats(self) -> list[tuple[str, Any]]:
        counts = self._counts() - self._start
        if self._name == "cpu_fallback":
            return [("TotalNumber", counts.total()), ("FallbackOps", dict(counts))]
        return [("TotalNumber", counts.total()), ("TotalTime", 0), ("AvgTime", 0)]  # nothing is really compiled

    def reset(self) -> None:
        self._start = self._counts()

    def stop(self) -> None:
        self._end = self._counts()

    def _counts(self) -> Counter[str]:
        if self._end is not None:
            return self._end
        if self._name == "cpu_fallback":
            return Counter(core.cpu_fallbacks())
        return Counter(graphs=core.statistics()["reported_compilations"])


_global = {name: _Metric(name) for name in ("graph_compilation", "cpu_fallback")}


def metric_global(name: str) -> _Metric | None:
    return _global.get(name)


@contextmanager
def metric_localcontext(name: str) -> Iterator[_Metric]:
    if name not in _global:
        raise MetricNotFound(f"There is no metric {name!r}.")
    metric = _Metric(name)
    try:
        yield metric
    finally:
        metric.stop()
