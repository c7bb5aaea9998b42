"""The one walk over a batch, and the tools that rely on it."""

import json
from collections import UserDict, deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import pytest
import torch

from lightning_hpu import _command
from lightning_hpu._core.batches import batch_size, named_tensors
from lightning_hpu.callbacks import GaudiCheck, RecompilationMonitor, ThroughputMeter
from tests.models import Regression, batches, trainer


@dataclass(slots=True)
class Slots:
    x: Any
    y: Any


@dataclass(frozen=True, slots=True)
class Frozen:
    x: Any
    y: Any


@attrs.define
class Attrs:
    x: Any
    y: Any


class Named(NamedTuple):
    x: Any
    y: Any


class Plain:
    def __init__(self, x, y):
        self.x, self.y, self.itself = x, y, self

    @property
    def costly(self):
        raise AssertionError("A walk must evaluate no property.")


class Graph:
    """Holds its tensors in a store that points back to it, and is moved by `to`."""

    __slots__ = ("__private", "never_set", "store")

    def __init__(self, x, y):
        self.store = UserDict(x=x, y=y, parent=self)

    x = property(lambda self: self.store["x"])
    y = property(lambda self: self.store["y"])

    def to(self, *args, **kwargs):
        return Graph(self.x.to(*args, **kwargs), self.y.to(*args, **kwargs))


KINDS = [Slots, Frozen, Attrs, Named, Plain, Graph]


class Model(Regression):
    def transfer_batch_to_device(self, batch, device, _):
        return type(batch)(batch.x.to(device), batch.y.to(device))

    def training_step(self, batch):
        return self.loss((batch.x, batch.y))


@pytest.mark.parametrize("kind", KINDS)
def test_each_tensor_is_found_once_under_the_expression_that_gives_it(kind):
    batch = kind(torch.ones(3, 2), {"rows": deque([torch.ones(7), "text", None])})
    found = dict(named_tensors(batch))
    assert sorted(len(tensor) for tensor in found.values()) == [3, 7]
    assert all(eval(name, {"batch": batch}) is tensor for name, tensor in found.items())
    assert batch_size(batch) == 3


def test_the_size_of_a_batch_of_graphs_is_not_that_of_their_nodes():
    assert batch_size(Named(Graph(torch.ones(40, 2), torch.ones(2, 90)), torch.ones(5))) == 5


def test_what_a_batch_only_refers_to_is_no_part_of_it():
    batch = {"x": torch.ones(2), "data_set": Plain(torch.ones(1000), None), "model": torch.nn.Linear(1, 1)}
    assert [name for name, _ in named_tensors(batch)] == ["batch['x']"]


@pytest.mark.hpu
@pytest.mark.parametrize("kind", KINDS)
def test_the_callbacks_see_into_any_batch(kind):
    (x, y), check, meter = batches(1)[0], GaudiCheck(), ThroughputMeter(warmup_steps=1)
    data = [kind(x.repeat(4, 1)[:size], y.repeat(4, 1)[:size]) for size in (3, 5, 6, 7)]
    run = trainer(callbacks=[check, RecompilationMonitor(), meter])
    run.fit(Model(), torch.utils.data.DataLoader(data, None, collate_fn=lambda batch: batch))
    (finding,) = check.report.findings
    assert "came in 4 shapes" in finding.message


def test_estimate_counts_the_samples_of_such_a_batch(capfd):
    Path("train.py").write_text(
        "from tests.core.test_batches import *\n"
        "trainer().fit(Model(), iter([Frozen(x[:3], y[:3]) for x, y in batches(3)]))\n"
    )
    assert _command.main(["estimate", "--json", "train.py"]) == 0
    assert json.loads(capfd.readouterr().out)["batch_size"] == 3
