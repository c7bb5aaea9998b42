"""A batch's checksum follows its values, and nothing else."""

import copy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_hpu._core.parallel.fsdp.checksums import checksum

HOLDERS = [
    lambda n: n,
    str,
    lambda n: str(n).encode(),
    lambda n: Path(f"{n}.png"),
    lambda n: np.array([0, n]),
    lambda n: np.array([str(n)], dtype=object),
    torch.tensor,
    lambda n: torch.tensor([n], dtype=torch.bfloat16),
    lambda n: torch.tensor([0, n]).to_sparse(),
    lambda n: torch.nested.nested_tensor([torch.ones(2), torch.tensor([n / 1])], layout=torch.jagged),
    lambda n: SimpleNamespace(text=[str(n)]),
]
CONTAINERS = [lambda x: [0, x], lambda x: (x,), lambda x: {"a": x, "b": None}]


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(HOLDERS), st.lists(st.sampled_from(CONTAINERS), max_size=3), st.integers(1, 99))
def test_any_value_at_any_depth_counts(hold, containers, number):
    batches = [hold(number), hold(number), hold(number + 1)]
    for contain in containers:
        batches = list(map(contain, batches))
    first, same, other = map(checksum, batches)
    assert first == same != other


def test_memory_layout_and_the_order_of_keys_do_not_count():
    table = torch.arange(12.0).view(3, 4)
    for view in (table.t(), table[1:, 2], table[2:, 1], table[:0], table[1], table[0, 1].expand(3)):
        assert checksum(view) == checksum(torch.tensor(view.tolist()).view(view.shape))
    assert checksum(table) != checksum(table.view(4, 3))
    assert checksum({"a": 1, "b": 2}) == checksum({"b": 2, "a": 1}) != checksum({"a": 2, "b": 1})
    looped = SimpleNamespace(tool=object(), function=lambda: None)
    looped.itself = looped
    assert checksum(looped) == checksum(copy.deepcopy(looped))
