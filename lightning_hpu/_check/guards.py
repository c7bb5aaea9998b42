"""Gets a run without values past the script's own checks of them, and records what that assumes.

Two things are assumed: every number is finite, and a condition that leads straight to an error does not hold.
"""

import ast
import dis
import linecache
import math
import sys
from collections.abc import Iterator
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lightning_hpu._core import stalls, torch_internals
from lightning_hpu._core.parallel import shards
from lightning_hpu.diagnostics.source_lines import Locator, Place

_IF_FINITE = {"isfinite": True, "isnan": False, "isinf": False, "isposinf": False, "isneginf": False}
# What a mask that is the same everywhere gives, whatever its size. A count is that only if it is zero.
_LOGIC = {"any", "all", "invert", "or", "and", "ior", "iand", "logical_not", "logical_or", "logical_and"}
_LOGIC |= {"gt", "ge", "lt", "le", "eq", "ne", "cpu", "detach", "bool", "float", "int"}
_COUNTS = {"sum", "count_nonzero"}
_READS = {"__bool__", "__float__", "__int__", "item", "equal", "allclose"}
_IN_GUARDS = 0.5  # passes the usual bounds of a loss, a norm or a probability


class Guards(TorchFunctionMode):
    """Answers the reads of unknown values that the assumptions decide. The operators still run, and so are counted."""

    def __init__(self, locator: Locator) -> None:
        super().__init__()
        self.passed: dict[Place, None] = {}
        self.undecided: dict[Place, None] = {}  # where a library has steered by blanks
        self.made_up: dict[Place, None] = {}  # where the script has taken a number, outside any condition
        self.is_answering = False
        self._locator = locator
        self._stand_ins = WeakIdKeyDictionary()  # one element on the host, for each tensor that follows from a test

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        full_name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if not (args and isinstance(args[0], Tensor)):
            return func(*args, **kwargs)
        if full_name in _READS:
            return self._read(func, args, kwargs)
        name, result = full_name.strip("_"), func(*args, **kwargs)
        if name in _IF_FINITE and _is_unknown(args[0]):
            self._stand_ins[result] = torch.full([1] * result.dim(), _IF_FINITE[name], device="cpu")
        elif self._stand_ins and isinstance(result, Tensor):
            self._follow(name, func, args, kwargs, result)
        if name in ("cpu", "to") and result.is_cpu and result.is_floating_point() and _is_unknown(args[0]):
            self._make_finite(result)
        return result

    def _make_finite(self, download: Tensor) -> None:
        download.detach().nan_to_num_(0, 0, 0)
        if (
            (statement := _running_condition())
            and _tests_finiteness(statement.test)
            and (place := self._locator.line())
        ):
            self.passed[place] = None

    def _follow(self, name: str, func: Any, args: Any, kwargs: Any, result: Tensor) -> None:
        """Give the result a stand-in if its inputs' decide it."""
        tensors = [value for value in stalls.flattened((*args, *kwargs.values())) if isinstance(value, Tensor)]
        is_decided = all(tensor in self._stand_ins for tensor in tensors)
        if is_decided and (name in _LOGIC or (name in _COUNTS and not self._stand_ins[args[0]].any())):
            args, kwargs = torch_internals.tree_map_only(Tensor, lambda x: self._stand_ins[x].clone(), (args, kwargs))
            self._stand_ins[result] = func(*args, **kwargs)
        else:
            self._stand_ins.pop(result, None)  # it may have changed in place

    def _read(self, func: Any, args: Any, kwargs: Any) -> Any:
        is_tested = len(args) == 1 and args[0] in self._stand_ins
        if not (is_tested or any(map(_is_unknown, args))) or (place := self._locator.line()) is None:
            return func(*args, **kwargs)
        statement = _running_condition()
        passing = _passing_truth(statement) if statement else None
        self.is_answering = is_tested or passing is not None or bool(statement and _tests_finiteness(statement.test))
        try:
            value = func(*args, **kwargs)
            if self.is_answering or statement:
                (self.passed if self.is_answering else self.undecided)[place] = None
        finally:
            self.is_answering = False
        if is_tested:
            return func(self._stand_ins[args[0]])
        if not statement and (origin := self._locator.caller()) and not origin.through:
            self.made_up[place] = None
            if type(value) is not bool and value == 0:  # the script may divide by it, as for a metric that it prints
                return type(value)(1)
        if isinstance(value, float):  # arithmetic on blanks, such as 0 / 0, is no NaN of the script's
            return _IN_GUARDS if passing is not None or not math.isfinite(value) else value
        return passing if isinstance(value, bool) and passing is not None else value


def _is_unknown(value: Any) -> bool:
    from lightning_hpu.emulator import shapes

    if not (isinstance(value, Tensor) and value.device.type == "hpu" and value.layout == torch.strided):
        return False
    return shapes.is_unknown(shards.local_part(value))


def _running_condition() -> ast.If | ast.Assert | None:
    """Return the statement whose condition reads a tensor now, in the script or in a library."""
    frame: Any = sys._getframe(1)
    while frame.f_globals is globals() or frame.f_code.co_name in ("__torch_function__", "handle_torch_function"):
        frame = frame.f_back
    statement = _conditions(frame.f_code.co_filename).get(frame.f_lineno)
    return None if statement and is_past_condition(frame) else statement


def is_past_condition(frame: FrameType) -> bool:
    """Tell whether the running line has decided all its conditions, as in the body of `if logs: print(loss)`."""
    code = frame.f_code
    line = {at for start, end, number in code.co_lines() if number == frame.f_lineno for at in range(start, end)}
    jumps = [step.offset for step in dis.get_instructions(code) if step.offset in line and "_IF_" in step.opname]
    return bool(jumps) and jumps[-1] < frame.f_lasti


@cache
def _conditions(file: str) -> dict[int, ast.If | ast.Assert]:
    """Return the file's `if` and `assert` statements, by each line of their conditions."""
    nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    statements = [node for node in nodes if isinstance(node, ast.If | ast.Assert)]
    return {line: one for one in statements for line in range(one.lineno, (one.test.end_lineno or one.lineno) + 1)}


def _passing_truth(statement: ast.If | ast.Assert) -> bool | None:
    """Return what the terms of a guard's condition must be for the script to go on. None if it is no guard."""
    if isinstance(statement, ast.Assert):
        wanted = True
    elif (wanted := _raises(statement.orelse)) == _raises(statement.body):
        return None
    truths = {truth for term, truth in _terms(statement.test, wanted) if not _tests_finiteness(term)}
    return None if len(truths) > 1 else next(iter(truths), wanted)


def _raises(block: list[ast.stmt]) -> bool:
    return bool(block) and (isinstance(block[-1], ast.Raise) or _calls(block[-1]) == "exit")


def _terms(test: ast.expr, truth: bool) -> Iterator[tuple[ast.expr, bool]]:
    """Yield the terms that `and`, `or` and `not` combine, each with the truth that gives the whole this one."""
    if isinstance(test, ast.BoolOp):
        for part in test.values:
            yield from _terms(part, truth)
    elif isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        yield from _terms(test.operand, not truth)
    elif not isinstance(test, ast.Attribute):  # such as `self.training`
        yield test, truth


def _tests_finiteness(test: ast.expr) -> bool:
    """Whether all its terms are calls such as `math.isnan(loss.item())`."""
    terms = [term for term, _ in _terms(test, True)]
    return bool(terms) and all(any(_calls(node) in _IF_FINITE for node in ast.walk(term)) for term in terms)


def _calls(node: ast.AST) -> str:
    """Return the last part of the name that a call, or a statement that is one, calls."""
    call = node.value if isinstance(node, ast.Expr) else node
    return ast.unparse(call.func).rpartition(".")[2] if isinstance(call, ast.Call) else ""
