"""A script in which ranks part ways: `failing_job.py <how>`."""

import atexit
import sys

import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import OnExceptionCheckpoint

from lightning_hpu._core.distributed import supervision
from tests.models import Regression, loader, trainer

how, supervision._FAILURE_SECONDS, supervision._PATIENCE_SECONDS = sys.argv[1], 2, 2
failing_ranks = {"rank 0 raises": [0], "rank 1 raises": [1], "both raise and go on": [0, 1]}.get(how, [])
atexit.register(lambda: print("other exit handlers ran"))


class Model(Regression):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 2 and self.global_rank in failing_ranks:
            raise ValueError("the planted fault")


def make_trainer():
    options = {"callbacks": OnExceptionCheckpoint(".", "saved"), "enable_checkpointing": True}
    nodes = 2 // torch.hpu.device_count()
    return trainer(devices=2 // nodes, num_nodes=nodes, **options)


try:
    (made := make_trainer()).fit(Model(), loader())
except ValueError:
    if len(failing_ranks) == 1:
        raise
    failing_ranks.clear()
    (made := make_trainer()).fit(Model(), loader())
if how == "rank 1 raises afterwards":
    if made.global_rank == 1:
        raise ValueError("the planted fault")
    dist.all_gather_object([None, None], "never answered")
if how == "rank 0 saves alone" and made.is_global_zero:
    made.save_checkpoint("alone.ckpt")
if how == "rank 0 gathers alone" and made.is_global_zero:
    dist.all_gather_object([None, None], "never answered")
sys.stdout.write(f"rank {made.global_rank} is done\n")  # in one piece, since the ranks share a pipe
