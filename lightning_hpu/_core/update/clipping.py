"""Clips and scales gradients with compiled graphs."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_hpu._core import deferred, foreach, torch_internals
from lightning_hpu._core.clipping import scale_for
from lightning_hpu._core.parallel.shards import local_part
from lightning_hpu._core.update import graphs, grouping

_MOST_SHARES = 2
_FEW_SPANS = 24  # a foreach call scales so many in three launches, in place, and with nothing to trace


def suits(optimizer: Optimizer, parameters: Sequence[Tensor]) -> bool:
    """Say whether graphs can take these parameters' gradients, or this rank's shards of them."""
    if not (graphs.are_wanted() and foreach.suits(optimizer)):
        return False
    deferred.finish(parameters, deferred.Local)
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    return bool(gradients) and all(graphs.is_plain(local_part(gradient)) for gradient in gradients)


class PendingFactor(deferred.Deferred):
    """The factor of clipping, by which the compiled step multiplies as it reads the gradients.

    That saves reading and writing them once more. Anything else that uses one has them multiplied first.
    """

    def __init__(self, gradients: Sequence[Tensor], multiply: Callable[[list[list[Tensor]], Tensor], None]) -> None:
        super().__init__(gradients, deferred.Unclipped)
        self.factor: Tensor | None = None  # until the gradients are clipped
        self._count, self._multiply = len(gradients), multiply
        self._cohorts: dict[int, int] = {}  # by the gradients' ids

    @staticmethod
    def of(gradient: Tensor) -> Tensor | None:
        """Return the factor that this gradient waits for, if any."""
        return gradient.deferred.factor if isinstance(gradient, deferred.Unclipped) else None  # type: ignore[attr-defined]

    def can_take(self, gradients: Sequence[Tensor]) -> bool:
        """Say whether these are its gradients, still unused. Then nobody has an alias that would miss the factor."""
        are_its_own = all(isinstance(one, deferred.Unclipped) and one.deferred is self for one in gradients)
        return self.factor is None and are_its_own and len(gradients) == self._count

    def take(self, cohorts: list[list[Tensor]], factor: Tensor) -> None:
        self.factor = factor
        self._cohorts = {id(gradient): number for number, cohort in enumerate(cohorts) for gradient in cohort}

    @override
    @torch_internals.hidden_from_dynamo
    def finish(self, used: Tensor | None = None) -> None:
        cohorts = defaultdict(list)
        for gradient in self.release():
            if gradient is not None and id(gradient) in self._cohorts:
                cohorts[self._cohorts[id(gradient)]].append(gradient)
        if self.factor is not None:
            with graphs.as_kernel():
                self._multiply(list(map(_spans, cohorts.values())), self.factor)


class CompiledClipping:
    """Works on gradients that `suits` has accepted. Of a sharded one it sees this rank's part."""

    def __init__(self, work: str = "Gradient clipping") -> None:
        self._cohorts = grouping.Cohorts()
        self._graphs = graphs.Graphs(work)
        self._pending: PendingFactor | None = None

    def leave_factor_to_step(self, gradients: Sequence[Tensor]) -> None:
        """Let the next `by_norm` leave its factor to the step, if nothing uses these gradients before it."""
        self.finish()
        self._pending = PendingFactor(gradients, self._multiply)

    def finish(self) -> None:
        """Apply a pending factor to the gradients that still exist, as before autograd adds to them."""
        pending, self._pending = self._pending, None
        if pending:
            pending.finish()

    @torch_internals.hidden_from_dynamo
    def by_norm(self, parameters: Sequence[Tensor], max_norm: float, norm_type: float) -> Tensor:
        """Clip by a norm of positive order, and return the norm from before."""
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        pending = self._pending if self._pending and self._pending.can_take(gradients) else None
        if pending is None:
            deferred.finish(parameters)
        with graphs.as_kernel(), torch_internals.without_subclass_functions():
            cohorts = self._by_cohort(parameters)
            spans = list(map(_spans, cohorts))
            total, scale = self._norm_and_scale(spans, max_norm, norm_type)
            if pending:
                pending.take(cohorts, scale)
            else:
                self._multiply(spans, scale)
        return total

    @torch_internals.hidden_from_dynamo
    def norm(self, parameters: Sequence[Tensor], norm_type: float) -> Tensor:
        """Return the gradients' norm of a positive order."""
        with graphs.as_kernel():
            return self._norm_and_scale(self._spans_by_cohort(parameters), 1, norm_type)[0]

    @torch_internals.hidden_from_dynamo
    def multiply(self, parameters: Sequence[Tensor], factor: Tensor) -> None:
        with graphs.as_kernel():
            self._multiply(self._spans_by_cohort(parameters), factor)

    @torch_internals.hidden_from_dynamo
    def by_value(self, parameters: Sequence[Tensor], limit: float) -> None:
        with graphs.as_kernel():
            for spans in self._spans_by_cohort(parameters):
                self._change(_clamp, float(limit), [], spans)

    def _spans_by_cohort(self, parameters: Sequence[Tensor]) -> list[list[Tensor]]:
        deferred.finish(parameters)
        return list(map(_spans, self._by_cohort(parameters)))

    def _by_cohort(self, parameters: Sequence[Tensor]) -> list[list[Tensor]]:
        present = (p for p in parameters if p.grad is not None and local_part(p.grad).numel())
        cohorts: list[list[Any]] = self._cohorts.split(present)
        return [[local_part(parameter.grad) for parameter in cohort] for cohort in cohorts]

    def _norm_and_scale(self, cohorts: list[list[Tensor]], max_norm: float, norm_type: float) -> tuple[Tensor, Tensor]:
        total = scale = graphs.upload(0)
        limit = graphs.upload(max_norm)
        for spans in cohorts:
            total, scale = self._run(_add_to_norm, norm_type, [total, limit, *spans])
        return total, scale

    def _multiply(self, cohorts: list[list[Tensor]], scale: Tensor) -> None:
        for spans in cohorts:
            if len(spans) <= _FEW_SPANS:
                torch_internals.foreach_mul_(spans, scale)
            else:
                self._change(_scale, None, [scale], spans)

    def _change(self, formula: graphs.Graph, plan: Hashable, read: list[Tensor], spans: list[Tensor]) -> None:
        kinds = [(span.shape, span.dtype) for span in spans]
        for share in grouping.shares(spans, kinds, sum(span.nbytes for span in spans), _MOST_SHARES):
            self._run(formula, plan, read, share)

    def _run(self, formula: graphs.Graph, plan: Hashable, read: list[Tensor], written: Sequence[Tensor] = ()) -> Any:
        def trial(graph: graphs.Graph) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
            changed = [span.clone() for span in written]
            results = graph(*read, *changed)
            for actual, expected in zip(results, formula(plan, *read), strict=True):
                yield actual, expected, expected
            for actual, span in zip(changed, written, strict=True):
                formula(plan, *read, expected := span.clone())
                yield actual, expected, expected

        graph = self._graphs.find(formula, plan, [*read, *written], trial)
        return formula(plan, *read, *written) if graph is None else graph(*read, *written)


def _add_to_norm(norm_type: float, earlier: Tensor, limit: Tensor, *spans: Tensor) -> tuple[Tensor, Tensor]:
    norms = [torch.linalg.vector_norm(span.float(), norm_type) for span in spans]
    total = torch.linalg.vector_norm(torch.stack([earlier, *norms]), norm_type)
    return total, scale_for(total, limit)


def _scale(_: None, scale: Tensor, *spans: Tensor) -> tuple[()]:
    for span in spans:
        span.mul_(scale)
    return ()


def _clamp(limit: float, *spans: Tensor) -> tuple[()]:
    for span in spans:
        span.clamp_(-limit, limit)
    return ()


def _spans(gradients: Iterable[Tensor]) -> list[Tensor]:
    """Join the gradients that lie side by side in one buffer, since the bridge may rewrite it whole for each view."""
    by_buffer, spans = defaultdict(list), []
    for gradient in gradients:
        by_buffer[torch_internals.storage_key(gradient), gradient.dtype].append(gradient)
    for views in by_buffer.values():
        runs: list[list[Tensor]] = []
        for view in sorted(views, key=Tensor.storage_offset):
            if runs and _follows(view, runs[-1][-1]):
                runs[-1].append(view)
            else:
                runs.append([view])
        for first, *others in runs:
            size = first.numel() + sum(map(Tensor.numel, others))
            spans.append(first.as_strided([size], [1]) if others else first.detach())
    return spans


def _follows(view: Tensor, last: Tensor) -> bool:
    return view.storage_offset() == last.storage_offset() + last.numel() and _is_dense(view) and _is_dense(last)


def _is_dense(view: Tensor) -> bool:
    return view.is_contiguous() or view.permute(view.dim_order()).is_contiguous()
