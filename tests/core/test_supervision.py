"""No rank waits for ever. `finish` returns only when every process of the job has ended."""

import sys
from pathlib import Path

import pytest
import torch

from tests.models import Regression
from tests.processes import finish, free_port, python, start

JOB = Path(__file__).with_name("failing_job.py")
TWO_CARDS = {"LIGHTNING_HPU_EMULATE": "2"}

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("failing", [0, 1])
def test_a_rank_that_raises_alone_ends_all_nodes_despite_the_exception_checkpoint(failing):
    meeting = {"LIGHTNING_HPU_EMULATE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    nodes = [start(sys.executable, JOB, f"rank {failing} raises", env=meeting | {"NODE_RANK": node}) for node in "01"]
    outputs = [finish(node, expect_failure=True) for node in nodes]
    assert 'raise ValueError("the planted fault")' in outputs[failing]
    assert f"rank {failing} failed with ValueError: the planted fault, so the job ends" in outputs[failing]
    assert "another rank failed" in outputs[1 - failing]
    if failing == 0:
        saved = torch.load("saved.ckpt")
        assert (saved["global_step"], saved["state_dict"].keys()) == (2, Regression().state_dict().keys())


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("rank 1 raises afterwards", "rank 1 failed with ValueError: the planted fault"),
        ("rank 0 saves alone", "rank 0 has had a barrier more than the others"),
        ("rank 0 gathers alone", "rank 0 waits in `all_gather_object` for a rank that has left"),
    ],
)
def test_ranks_that_part_ways_after_the_run(how, message):
    assert message in python(JOB, how, env=TWO_CARDS, expect_failure=True)


def test_ranks_that_fail_alike_can_go_on_and_end_as_usual():
    output = python(JOB, "both raise and go on", env=TWO_CARDS)
    assert (output.count("is done\n"), output.count("other exit handlers ran")) == (2, 2)
    assert "so the job ends" not in output and "TCPStore" not in output
