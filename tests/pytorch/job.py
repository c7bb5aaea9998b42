"""A training script for the launcher tests: `job.py <devices> <nodes> [fault]`. Each rank writes what it ends with."""

import os
import signal
import sys
import time

import torch

import lightning_hpu  # noqa: F401
from tests.models import Regression, batches, loader, trainer

devices, nodes, fault = int(sys.argv[1]), int(sys.argv[2]), "".join(sys.argv[3:])


class Job(Regression):
    def train_dataloader(self):
        return loader(batches(of_rank=self.global_rank))

    def on_train_batch_start(self, batch, batch_idx):
        if fault and batch_idx == 2:
            if self.global_rank != int(fault[-1]):
                time.sleep(600)  # as in an HCCL collective, which does not notice that a peer is gone
            if fault.startswith("kill"):
                os.kill(os.getpid(), signal.SIGKILL)
            raise ValueError("the planted fault")


model, made = Job(), trainer(devices=devices, num_nodes=nodes)
made.fit(model)
result = {"weights": model.state_dict(), "module": os.environ.get("HLS_MODULE_ID"), "port": os.environ["MASTER_PORT"]}
torch.serialization.save(result, f"rank{made.global_rank}.pt")
