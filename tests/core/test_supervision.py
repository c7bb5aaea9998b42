"""No rank waits for ever. `finish` returns only when every process of the job has ended."""

import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback

from lightning_hpu._core.distributed import supervision
from lightning_hpu._core.distributed.store import Exchange
from tests import processes
from tests.models import Regression, batches, loader, rank, trainer
from tests.processes import finish, fork_ranks, free_port, python, start

JOB = Path(__file__).with_name("failing_job.py")
TWO_CARDS = {"LIGHTNING_HPU_EMULATE": "2"}


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(supervision, "_PATIENCE_SECONDS", 1)
    monkeypatch.setattr(supervision, "_POLL_SECONDS", 0.05)
    monkeypatch.setattr(processes, "TIME_LIMIT", 40)


def fit(model=None):
    trainer(strategy="hpu_fast_ddp").fit(model or Regression(), loader(batches(2)))


def fit_and_catch(before_raising, hook="on_train_batch_end"):
    """The ranks that are named call their function in the hook, and then raise."""

    def fail(*_):
        if rank() in before_raising:
            before_raising[rank()]()
            raise KeyError("planted")

    with suppress(KeyError):
        trainer(callbacks=LambdaCallback(**{hook: fail})).fit(Regression(), loader(batches(2)))


def leave():
    """Do what a process does as it exits, which a fork skips."""
    supervision.supervisor._leave()


@pytest.mark.hpu(ranks=2)
def test_an_exception_reaches_the_script_and_collectives_go_on():
    class Failing(Regression):
        def training_step(self, batch, batch_idx):
            raise KeyError("the script's own")

    with pytest.raises(KeyError, match="the script's own"):
        fit(Failing())
    dist.all_reduce(total := torch.ones(1, device="hpu"))
    assert total.item() == 2


@pytest.mark.hpu(ranks=2)
def test_ranks_that_fail_far_apart_go_on(impatient, monkeypatch):
    monkeypatch.setattr(supervision, "_FAILURE_SECONDS", 0)
    monkeypatch.setattr(supervision, "_PATIENCE_SECONDS", 0.1)
    for late in (0, 1):
        fit_and_catch({late: lambda: time.sleep(0.6), 1 - late: lambda: None})
        dist.all_reduce(total := torch.tensor([rank() + 1.0], device="hpu"))
        assert total.item() == 3
    fit_and_catch({0: lambda: time.sleep(0.6), 1: lambda: None})
    monkeypatch.setattr(supervision, "_PATIENCE_SECONDS", 30)
    leave()


@pytest.mark.hpu(ranks=2)
def test_a_caught_error_that_no_rank_waits_for_ends_nothing():
    fit_and_catch({1: lambda: None}, hook="on_fit_end")
    leave()


def queue():
    dist.all_reduce(torch.ones(1, device="hpu"), async_op=True)


@pytest.mark.parametrize(
    ("other", "afterwards", "finding"),
    [
        (None, dist.barrier, "rank 0 waits for it"),
        (dist.barrier, leave, "rank 0 waits for it"),
        (lambda: Exchange("test").gather(0), lambda: time.sleep(60), "rank 0 waits for it"),
        (queue, queue, "rank 0 has stopped after other collective calls"),
    ],
    ids=["step", "barrier", "exchange", "queued and failed too"],
)
def test_a_rank_that_waits_for_a_failed_one_ends_the_job(impatient, capfd, other, afterwards, finding):
    def job():
        fit_and_catch({1: lambda: None} | ({0: other} if other else {}))
        afterwards() if rank() == 1 else time.sleep(60)
        print("paired", flush=True)

    with pytest.raises(pytest.fail.Exception):
        fork_ranks(job, ranks=2)
    output, errors = capfd.readouterr()
    assert f"rank 1 failed with KeyError: 'planted', and {finding}, so the job ends" in errors
    assert "paired" not in output


def test_a_failed_rank_finishes_saving_before_the_job_ends(impatient, monkeypatch, capfd):
    monkeypatch.setattr(supervision, "_PATIENCE_SECONDS", 0.2)

    def save():
        time.sleep(1)
        print("saved", flush=True)

    def job():
        fit_and_catch({0: lambda: None})
        save()
        time.sleep(60)

    with pytest.raises(pytest.fail.Exception):
        fork_ranks(job, ranks=2)
    output, errors = capfd.readouterr()
    assert "saved" in output and "rank 1 waits for it" in errors


@pytest.mark.parametrize(("staying", "async_op"), [(0, False), (1, True)])
def test_a_queued_collective_that_a_rank_has_left_ends_the_job(impatient, capfd, staying, async_op):
    def job():
        fit()
        if rank() == staying:
            dist.all_reduce(total := torch.ones(1, device="hpu"), async_op=async_op)
            print("queued", flush=True)
            total.item()
        leave()

    with pytest.raises(pytest.fail.Exception):
        fork_ranks(job, ranks=2)
    output, errors = capfd.readouterr()
    assert "queued" in output
    assert f"rank {staying} has made a collective call that rank {1 - staying} left without joining" in errors


def test_ranks_go_on_among_themselves_after_another_has_left(impatient, monkeypatch):
    def job():
        fit()
        pair, total = dist.new_group([0, 2]), torch.ones(1, device="hpu")
        if rank() < 2:
            dist.send(total, 1) if rank() == 0 else dist.recv(total, 0)
        with torch.inference_mode(rank() == 0):
            dist.broadcast(total.clone(), 0)
        if rank() != 1:
            dist.all_reduce(total, group=pair)
            dist.send(total, 2) if rank() == 0 else dist.recv(total, 0)
            time.sleep(2)
        monkeypatch.setattr(supervision, "_PATIENCE_SECONDS", 30)
        leave()
        return total.item()

    assert fork_ranks(job, ranks=3) == [2, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("failing", [0, 1])
def test_a_rank_that_raises_alone_ends_all_nodes_despite_the_exception_checkpoint(failing):
    meeting = {"LIGHTNING_HPU_EMULATE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    nodes = [start(sys.executable, JOB, f"rank {failing} raises", env=meeting | {"NODE_RANK": node}) for node in "01"]
    outputs = [finish(node, expect_failure=True) for node in nodes]
    assert 'raise ValueError("the planted fault")' in outputs[failing]
    assert f"rank {failing} failed with ValueError: the planted fault, and rank {1 - failing} waits" in outputs[failing]
    assert "another rank failed" in outputs[1 - failing]
    if failing == 0:
        saved = torch.load("saved.ckpt")
        assert (saved["global_step"], saved["state_dict"].keys()) == (2, Regression().state_dict().keys())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("rank 1 raises afterwards", "rank 1 failed with ValueError: the planted fault"),
        ("rank 0 saves alone", "rank 0 has had a barrier more than the others"),
        ("rank 0 gathers alone", "rank 0 has made a collective call that rank 1 left without joining"),
    ],
)
def test_ranks_that_part_ways_after_the_run(how, message):
    assert message in python(JOB, how, env=TWO_CARDS, expect_failure=True)


@pytest.mark.slow
def test_ranks_that_fail_alike_can_go_on_and_end_as_usual():
    output = python(JOB, "both raise and go on", env=TWO_CARDS)
    assert (output.count("is done\n"), output.count("other exit handlers ran")) == (2, 2)
    assert "so the job ends" not in output and "TCPStore" not in output
