"""The table of docs/sharding.md: `pytest -s tests/pytorch/sharding/test_memory.py` prints it."""

import gc

import pytest
import torch
from lightning.pytorch import Callback

from lightning_hpu import emulator
from lightning_hpu.pytorch.strategies import HPUDeepSpeedStrategy, HPUFSDPStrategy
from tests.models import batches, loader, rank
from tests.pytorch.sharding.models import Model, Net, run

HOST = {"device": "cpu"}


class Counting(Callback):
    def on_train_batch_start(self, *_):
        self.start = emulator.counts()

    def on_train_batch_end(self, *_):
        self.last_step = emulator.counts() - self.start


def zero(stage, **options):
    """DeepSpeed's default buffers are made for billions of weights."""
    options |= {"reduce_bucket_size": 10_000, "sub_group_size": 10_000}
    for name in ("prefetch_bucket_size", "max_reuse_distance", "param_persistence_threshold"):
        options[f"stage3_{name}"] = 0
    return HPUDeepSpeedStrategy(config={"zero_optimization": {"stage": stage, **options}})


def measure(strategy):
    """The peak, from set-up on, in multiples of the weights' size; and the counts of one step."""
    model, counting = Model(make_net=lambda: Net(width=1024, depth=8)), Counting()
    size = sum(parameter.nbytes for parameter in model.parameters())
    gc.collect()
    torch.hpu.reset_peak_memory_stats()
    before = torch.hpu.memory_allocated()
    run(strategy, "fit", model, loader(batches(3, size=1)), callbacks=[counting])
    return (torch.hpu.max_memory_allocated() - before) / size, counting.last_step


@pytest.mark.hpu(ranks=4)
@pytest.mark.slow
def test_sharding_lowers_the_peak_of_each_card():
    peaks, steps = {}, {}
    for name, strategy in {
        "fast DDP": lambda: "hpu_fast_ddp",
        "ZeRO 1": lambda: zero(1),
        "ZeRO 2": lambda: zero(2),
        "ZeRO 2, offload": lambda: zero(2, offload_optimizer=HOST),
        "ZeRO 3": lambda: zero(3),
        "ZeRO 3, offload": lambda: zero(3, offload_optimizer=HOST, offload_param=HOST),
        "FSDP": HPUFSDPStrategy,
        "FSDP, offload": lambda: HPUFSDPStrategy(cpu_offload=True),
    }.items():
        peaks[name], steps[name] = measure(strategy())
        if rank() == 0:
            print(f"| {name} | {peaks[name]:.2f} | {steps[name].collectives} | {steps[name].host_syncs} |")

    assert peaks["fast DDP"] > 4 > peaks["ZeRO 1"] > peaks["ZeRO 2"] > peaks["ZeRO 2, offload"] > peaks["ZeRO 3"]
    assert max(peaks["ZeRO 3"], peaks["FSDP"]) < 1.5  # a quarter of four copies, and a block or two
    assert max(peaks["ZeRO 3, offload"], peaks["FSDP, offload"]) < 0.6  # the card never held the model
    assert steps["FSDP"].host_syncs == 0 and steps["ZeRO 2"].host_syncs == steps["ZeRO 3"].host_syncs == 1
    assert not any(step.compilations for step in steps.values())
