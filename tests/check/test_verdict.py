"""What a report says first, how it groups and orders the rest, and that its cures can be followed."""

import ast
import inspect
import json
import random
import re
from pathlib import Path

import pytest
import torch
import torchmetrics
from lightning.pytorch import LightningModule, Trainer
from transformers import PreTrainedTokenizerBase

from lightning_hpu import _command
from lightning_hpu.callbacks import GaudiCheck
from lightning_hpu.diagnostics import Finding, Report, cures, report
from lightning_hpu.diagnostics.source_lines import Place
from tests.models import Regression, batches, loader, trainer
from tests.processes import ROOT

HERE = Place("train.py", 3)


def report_of(*findings):
    made = Report(steps={"training": 8}, mode="eager")
    for finding in findings:
        made.add(finding)
    return made


@pytest.mark.parametrize(
    ("kinds", "says"),
    [
        ([], "It runs. Nothing was found that slows"),
        (["float64", "host_sync", "recompilation"], "It runs. The largest cost is likely to be compiling again"),
        (["host_sync", "not_finite"], "It runs, but its results are in doubt: see the `not_finite` at train.py:3."),
        (["host_sync", "unsupported"], "It fails on a card as it stands. Start with the `unsupported` at train.py:3."),
    ],
)
def test_a_report_opens_with_the_answer(kinds, says):
    made = report_of(*(Finding.at(HERE, kind, "So.") for kind in kinds))
    assert str(made).startswith(says)
    assert json.loads(made.to_json())["verdict"].startswith(says)


def test_findings_come_in_the_manuals_order():
    table = (ROOT / "docs" / "diagnostics.md").read_text().partition("### Findings")[2].partition("###")[0]
    stated = re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)
    assert set(stated) == set(report._USUAL_CURES)
    made = report_of(*(Finding.at(HERE, kind, "So.") for kind in random.Random(0).sample(stated, len(stated))))
    assert [finding.kind for finding in made.findings] == stated
    assert re.findall(r"^train.py:3: (\w+),", str(made), re.MULTILINE) == stated


def test_a_librarys_findings_are_summed_up_after_the_users_own():
    library = [Place("/env/site-packages/forecast/model.py", line) for line in range(1, 21)]
    waits = [Finding.at(place, "host_sync", "It waits.", count=place.line) for place in library]
    made = report_of(*waits, Finding.at(library[0], "dynamic_shape", "It varies."), Finding.at(HERE, "float64", "So."))
    text = str(made)
    headings = re.findall(r"^ *(\S+:\d+): \w+,", text, re.MULTILINE)
    assert headings == ["train.py:3", "forecast/model.py:1", "forecast/model.py:20"]
    assert "Within the package forecast: 1 dynamic_shape, 20 host_sync." in text
    assert "and 16 more" in text
    assert len(json.loads(made.to_json())["findings"]) == 22


TAKES = {
    "cycle_momentum": torch.optim.lr_scheduler.OneCycleLR,
    "deterministic": Trainer,
    "enabled": torch.autocast,
    "nan_strategy": torchmetrics.MeanMetric,
    "pad_to_multiple_of": PreTrainedTokenizerBase.__call__,
    "rank_zero_only": LightningModule.log,
    "validate_args": torch.distributions.Normal,
}


def test_every_argument_that_a_cure_names_exists():
    text = " ".join([*report._USUAL_CURES.values(), *cures._BY_MESSAGE.values()])
    for name in set(re.findall(r"[` (]([a-z_]+)=", text)) - {"device"}:
        assert name in inspect.signature(TAKES[name]).parameters


METRICS = {
    "MeanMetric": ({}, "nan_strategy"),
    "MaxMetric": ({}, "nan_strategy"),
    "SumMetric": ({}, "nan_strategy"),
    "Accuracy": ({"task": "binary"}, "validate_args"),
    "HingeLoss": ({"task": "binary"}, "validate_args"),
    "RetrievalMRR": ({}, None),
    "TweedieDevianceScore": ({"power": 1}, None),
}


@pytest.mark.hpu
@pytest.mark.parametrize("name", METRICS)
def test_a_metric_takes_the_argument_that_its_cure_names_and_is_cured(name):
    class Model(Regression):
        def loss(self, batch, *_):
            scores = batch[0][:, 0].sigmoid()
            labels = (scores > 0.5).long()
            self.metric.update(*[scores, labels, labels][: 1 if "Metric" in name else 2 + ("Retrieval" in name)])
            return super().loss(batch)

    def found(**more):
        model, check = Model(), GaudiCheck()
        model.metric = getattr(torchmetrics, name, None) or getattr(torchmetrics.retrieval, name)
        model.metric = model.metric(**options, **more)
        trainer(callbacks=check).fit(model, loader(batches(3)))
        return check.report.findings

    options, expected = METRICS[name]
    before = found()
    named = dict(pair for finding in before for pair in re.findall(r"`(\w+)=(\S+?)`", finding.cure))
    assert before
    assert list(named) == [expected] * bool(expected)
    if expected:
        left = found(**{expected: ast.literal_eval(named[expected])})
        assert not {finding.message for finding in left} & {finding.message for finding in before}


@pytest.mark.hpu
def test_only_operators_that_need_a_kernel_of_the_cards_own_are_doubted():
    class Model(Regression):
        def loss(self, batch, *_):
            x = torch.ones(1, 2, 4, 8, device=self.device) + torch.zeros_like(batch[0][0]).detach().half()
            torch.nn.functional.scaled_dot_product_attention(x, x, x)
            torch.nn.functional.scaled_dot_product_attention(x[0], x[0], x[0])
            whole = torch.ones(32, 32, dtype=torch.int8, device=self.device)
            torch._int_mm(whole, whole)
            return super().loss(batch)

    check = GaudiCheck()
    trainer(callbacks=check).fit(Model(), loader(batches(2)))
    assert [note.rpartition(": ")[2] for note in check.report.notes if "not known" in note] == ["_int_mm."]


COUNTS_ITS_CALLS = """\
import lightning as L, torch

class Net(torch.nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        torch.distributed.broadcast(x, 0)
        return super().forward(x)

fabric = L.Fabric(accelerator="hpu", devices=2, strategy="ddp")
fabric.launch()
net = Net(4, 4)
net, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), 0.1))
while True:
    for is_last in (False, True):
        with fabric.no_backward_sync(net, not is_last):
            fabric.backward(net(torch.ones(2, 4, device=fabric.device)).sum())
    optimizer.step()
"""


def test_under_ddp_only_the_users_module_is_blamed_and_its_collective_is_no_fault(capfd):
    """So short a run would show the wait with which DDP rebuilds its buckets."""
    Path("train.py").write_text(COUNTS_ITS_CALLS)
    assert _command.main(["check", "--json", "--steps=2", "train.py"]) == 1
    findings = json.loads(capfd.readouterr().out)["findings"]
    assert [(finding["kind"], finding["line"]) for finding in findings] == [("graph_break", 7)]
