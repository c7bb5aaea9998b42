"""Clips and scales gradients with compiled graphs."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_hpu._core import foreach, torch_internals
from lightning_hpu._core.clipping import scale_for
from lightning_hpu._core.parallel.fast_ddp.on_first_use import average_now
from lightning_hpu._core.parallel.shards import local_part
from lightning_hpu._core.update import graphs, grouping

_MOST_SHARES = 2
_FEW_SPANS = 24  # a foreach call scales so many in three launches, in place, and with nothing to trace


def suits(optimizer: Optimizer, parameters: Sequence[Tensor]) -> bool:
    """Say whether graphs can take these parameters' gradients, or this rank's shards of them."""
    if not (graphs.are_wanted() and foreach.is_allowed(optimizer)):
        return False
    average_now(parameters)
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    return bool(gradients) and all(graphs.is_plain(local_part(gradient)) for gradient in gradients)


class CompiledClipping:
    """Works on gradients that `suits` has accepted. Of a sharded one it sees this rank's part."""

    def __init__(self, work: str = "Gradient clipping") -> None:
        self._cohorts = grouping.Cohorts()
        self._graphs = graphs.Graphs(work)

    @torch_internals.hidden_from_dynamo
    def by_norm(self, parameters: Sequence[Tensor], max_norm: float, norm_type: float) -> Tensor:
        """Clip by a norm of positive order, and return the norm from before.

        The step could apply the factor and save a pass. But the gradients outlive it, and would then read as unclipped.
        """
        with graphs.as_kernel():
            cohorts = self._spans_by_cohort(parameters)
            total, scale = self._norm_and_scale(cohorts, max_norm, norm_type)
            self._multiply(cohorts, scale)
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
        present = (p for p in parameters if p.grad is not None and local_part(p.grad).numel())
        cohorts: list[list[Any]] = self._cohorts.split(present)
        return [_spans(local_part(parameter.grad) for parameter in cohort) for cohort in cohorts]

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
        spans += [run[0].as_strided([sum(map(Tensor.numel, run))], [1]) if run[1:] else run[0] for run in runs]
    return spans


def _follows(view: Tensor, last: Tensor) -> bool:
    return view.storage_offset() == last.storage_offset() + last.numel() and _is_dense(view) and _is_dense(last)


def _is_dense(view: Tensor) -> bool:
    return view.is_contiguous() or view.permute(view.dim_order()).is_contiguous()
