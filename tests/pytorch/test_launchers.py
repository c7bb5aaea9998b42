import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.utilities.exceptions import SIGTERMException

from tests.models import Regression, batches, loader, rank, train_in_plain_pytorch, trainer
from tests.processes import finish, free_port, python, start

JOB = Path(__file__).with_name("job.py")
TWO_CARDS = {"LIGHTNING_HPU_EMULATE": "2"}


def results(ranks=2):
    """What the ranks wrote, after checking their weights against plain PyTorch's."""
    written = [torch.load(f"rank{index}.pt") for index in range(ranks)]
    expected = train_in_plain_pytorch(Regression(), ranks).state_dict()
    for result in written:
        torch.testing.assert_close(result["weights"], expected)
    return written


@pytest.mark.slow
def test_lightnings_launcher_gives_each_rank_its_card_despite_an_inherited_one():
    env = {"LIGHTNING_HPU_EMULATE": "8", "HABANA_VISIBLE_MODULES": "2,5", "HLS_MODULE_ID": "5", "PT_HPU_LAZY_MODE": "1"}
    python(JOB, 2, 1, env=env)
    assert [result["module"] for result in results()] == ["2", "5"]
    assert results()[0]["port"] != "12345"  # the bridge's default, which a second job would collide with


@pytest.mark.slow
def test_torchrun():
    rendezvous = ("--master-addr=127.0.0.1", f"--master-port={free_port()}")
    python("-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous, JOB, 2, 1, env=TWO_CARDS)
    assert [result["module"] for result in results()] == ["0", "1"]


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI's mpirun")
@pytest.mark.slow
def test_mpirun():
    options = ("--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--mca", "oob_tcp_if_include", "lo")
    env = TWO_CARDS | {"MASTER_PORT": free_port(), "PT_HPU_LAZY_MODE": "1"}
    finish(start("mpirun", *options, "-np", 2, sys.executable, JOB, 2, 1, env=env))
    assert [result["module"] for result in results()] == ["0", "1"]


@pytest.mark.slow
def test_two_slurm_nodes_meet_where_slurm_says():
    port = free_port()
    job = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "1", "SLURM_JOB_NAME": "job", "SLURM_NODELIST": "127.0.0.1"}
    job |= {"SLURM_LOCALID": "0", "LIGHTNING_HPU_EMULATE": "1", "SLURM_JOB_ID": port}
    nodes = [start(sys.executable, JOB, 1, 2, env=job | {"SLURM_PROCID": n, "SLURM_NODEID": n}) for n in "01"]
    for node in nodes:
        finish(node)
    assert results()[0]["port"] == str(15000 + int(port[-4:]))


@pytest.mark.slow
def test_two_nodes_of_two_cards_over_loopback():
    meeting = TWO_CARDS | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "PT_HPU_LAZY_MODE": "1"}
    nodes = [start(sys.executable, JOB, 2, 2, env=meeting | {"NODE_RANK": node}) for node in "01"]
    for node in nodes:
        finish(node)
    assert [result["module"] for result in results(4)] == ["0", "1", "0", "1"]


@pytest.mark.parametrize(
    ("fault", "messages"),
    [
        ("raise0", ["ValueError: the planted fault"]),
        ("raise1", ["ValueError: the planted fault", "local rank 1 exited with code 1"]),
        ("kill0", []),
    ],
)
@pytest.mark.slow
def test_when_a_rank_fails_the_job_ends_with_its_error(fault, messages):
    # The peer would sleep past the time limit, and `python` returns only when no process holds the pipe.
    output = python(JOB, 2, 1, fault, env=TWO_CARDS, expect_failure=True)
    assert [message for message in messages if message in output] == messages


@pytest.mark.hpu(ranks=2)
def test_sigterm_on_one_rank_stops_all_after_the_same_logging_step():
    class Model(Regression):
        def on_after_backward(self):
            if rank() == 1 and self.global_step == 4:
                os.kill(os.getpid(), signal.SIGTERM)

    made = trainer(log_every_n_steps=3)
    with pytest.raises(SIGTERMException):
        made.fit(Model(), loader(batches(20)))
    assert made.global_step == 6
