"""Steps a stock AdamW, Adam or SGD with compiled graphs. Its state and its hyperparameters stay PyTorch's own."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from lightning_hpu._core import optim, torch_internals
from lightning_hpu._core.parallel.fast_ddp.on_first_use import average_now
from lightning_hpu._core.parallel.shards import local_part
from lightning_hpu._core.update import graphs, grouping
from lightning_hpu._core.update.rules import RULES, Group, Rule, State

# A large model has more shares, which bounds the graphs' temporaries. A launch costs about as much as a smaller share.
_FEW_SHARES, _MOST_SHARES, _LEAST_BYTES = 5, 32, 8 << 20


class _Member(NamedTuple):
    parameter: Any
    weight: Tensor  # this and the gradient are the rank's own parts, if the parameter is sharded
    gradient: Tensor
    group: Group
    rule: Rule


def suits(optimizer: Optimizer) -> bool:
    return (
        graphs.are_wanted()
        and type(optimizer) in RULES
        and optim.has_stock_step(optimizer)
        and any(
            _is_left_to_us(group) and all(map(graphs.is_plain, map(local_part, group["params"])))
            for group in optimizer.param_groups
        )
    )


class CompiledStep:
    """Whatever a graph cannot take goes through PyTorch's own step."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._cohorts = grouping.Cohorts()
        self._graphs = graphs.Graphs(f"The step of {type(optimizer).__name__}")

    def __call__(self, optimizer: Optimizer) -> None:
        members, plain = _members(optimizer)
        with graphs.as_kernel():
            for cohort in self._cohorts.split(member.parameter for member in members.values()):
                for share in _shares([members[id(parameter)] for parameter in cohort]):
                    if not self._launch(optimizer, share):
                        plain += share
        if plain:
            _step_plainly(optimizer, plain, optimizer.state)

    def _launch(self, optimizer: Optimizer, share: list[_Member]) -> bool:
        states = [optimizer.state.get(member.parameter, {}) for member in share]
        plan, inputs, stepped = _call(share, states)
        graph = self._graphs.find(_update, plan, inputs, partial(_trial, optimizer, share, states))
        if graph is None:
            return False
        graph(*inputs)
        optimizer.state.update({member.parameter: new for member, new in zip(share, stepped, strict=True) if new})
        if counters := [state["step"] for state in stepped if "step" in state]:
            torch_internals.foreach_add_(counters, 1)
        return True


def _is_left_to_us(group: Group) -> bool:
    """Whether the user has asked for no implementation of PyTorch's, and no number lies on the card."""
    is_chosen = group["foreach"] is False or any(map(group.get, ("fused", "capturable", "differentiable")))
    numbers = *group.values(), *group.get("betas", ())
    return not is_chosen and not any(isinstance(number, Tensor) and not number.is_cpu for number in numbers)


def _members(optimizer: Optimizer) -> tuple[dict[int, _Member], list[_Member]]:
    """Sort the parameters that have a gradient into those for a graph, by their ids, and the others."""
    by_storage: dict[int, list[_Member]] = defaultdict(list)
    plain = []
    for group in optimizer.param_groups:
        average_now(group["params"])
        rule, is_ours = RULES[type(optimizer)].of(group), _is_left_to_us(group)
        for parameter in group["params"]:
            if (whole := parameter.grad) is None:
                continue
            if rule.moments:  # the states keep PyTorch's order, in which the ranks gather their shards
                optimizer.state.setdefault(parameter, {})
            weight, gradient = local_part(parameter), local_part(whole)
            member = _Member(parameter, weight, gradient, group, rule)
            are_split_alike = weight is parameter or parameter.placements == whole.placements
            if is_ours and are_split_alike and graphs.is_plain(weight) and graphs.is_plain(gradient) and weight.numel():
                by_storage[torch_internals.storage_key(weight)].append(member)
            else:
                plain.append(member)
    # Of two writes to one storage, a graph may keep only one.
    plain += [member for sharing in by_storage.values() if len(sharing) > 1 for member in sharing]
    return {id(alone[0].parameter): alone[0] for alone in by_storage.values() if len(alone) == 1}, plain


def _shares(cohort: list[_Member]) -> list[list[_Member]]:
    kinds = [(member.weight.shape, member.weight.dtype, member.rule) for member in cohort]
    nbytes = sum(member.weight.nbytes for member in cohort)
    return grouping.shares(cohort, kinds, nbytes, max(_FEW_SHARES, min(_MOST_SHARES, nbytes // _LEAST_BYTES)))


def _call(share: Sequence[_Member], states: Sequence[State]) -> tuple[Any, list[Tensor], list[State]]:
    """Return the plan and the inputs of `_update`, and the states that hold its moments. No given state changes."""
    places: dict[tuple[int, float], tuple[int, int]] = {}  # of the numbers for one group and one count of steps
    numbers: list[float] = []
    tensors: list[Tensor] = []
    plan, complete = [], []
    for (parameter, weight, gradient, group, rule), state in zip(share, states, strict=True):
        steps = rule.steps_taken(state)
        if (row := (id(group), steps)) not in places:
            start = len(numbers)
            numbers += rule.numbers(group, steps)
            places[row] = start, len(numbers)
        complete.append(_completed(state, rule, parameter))
        plan.append((rule, places[row]))
        tensors += weight, gradient, *(local_part(complete[-1][name]) for name in rule.moments)
    return tuple(plan), [graphs.upload(numbers), *tensors], complete


def _completed(state: State, rule: Rule, parameter: Tensor) -> State:
    if all(state.get(name) is not None for name in rule.moments):
        return state
    return rule.new_state(parameter) | {name: value for name, value in state.items() if value is not None}


def _update(plan: Sequence[tuple[Rule, tuple[int, int]]], numbers: Tensor, *tensors: Tensor) -> tuple[()]:
    scalars, remaining = [numbers[index] for index in range(len(numbers))], iter(tensors)
    for rule, (start, stop) in plan:
        weight, gradient, *moments = islice(remaining, 2 + len(rule.moments))
        rule.apply(scalars[start:stop], weight, gradient, moments)
    return ()


def _trial(
    optimizer: Optimizer, share: Sequence[_Member], states: Sequence[State], graph: graphs.Graph
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Step copies at a learning rate of 1, since a warm-up starts at one that shows no fault."""
    groups = {id(member.group): member.group | {"lr": 1.0, "foreach": False} for member in share}
    states = torch_internals.tree_map_only(Tensor, local_part, list(states))

    def copied(member: _Member, state: State) -> tuple[_Member, State]:
        weight = member.weight.detach().clone()
        copy = torch_internals.tree_map_only(Tensor, Tensor.clone, state)
        return _Member(weight, weight, member.gradient, groups[id(member.group)], member.rule), copy

    copies, their_states = zip(*map(copied, share, states), strict=True)
    _, inputs, stepped = _call(copies, their_states)
    graph(*inputs)
    for member, state, actual, actual_state in zip(share, states, copies, stepped, strict=True):
        expected, expected_state = copied(member, state)
        expected.weight.grad = member.gradient
        _step_plainly(optimizer, [expected], defaultdict(dict, {expected.weight: expected_state}))
        yield actual.weight, expected.weight, member.weight
        for name in member.rule.moments:
            before = expected_state[name] if state.get(name) is None else state[name]
            yield actual_state[name], expected_state[name], before


def _step_plainly(optimizer: Optimizer, members: Sequence[_Member], state: dict[Tensor, State]) -> None:
    """Run PyTorch's own step on these parameters alone, without the optimizer's hooks."""
    groups: dict[int, Group] = {}
    for member in members:
        groups.setdefault(id(member.group), member.group | {"params": []})["params"].append(member.parameter)
    stand_in = object.__new__(type(optimizer))
    vars(stand_in).update(vars(optimizer), state=state, param_groups=list(groups.values()))
    type(optimizer).step.__wrapped__(stand_in)  # type: ignore[attr-defined]
