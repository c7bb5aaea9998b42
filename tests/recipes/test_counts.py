"""After warm-up nothing compiles and the host waits only to log, whichever switches are on."""

import itertools

import pytest
import torch
from lightning.pytorch import Callback

from lightning_hpu import GaudiConfig, HPUFastDDPStrategy, emulator
from tests.models import trainer
from tests.processes import fork_ranks
from tests.recipes import tiny

LOG_EVERY = 4
COMMON = {"use_fused_adam": True, "use_fused_clip_norm": True, "non_blocking_data_copy": True}
ALL_ON = {
    True: {**COMMON, "use_hpu_graphs": True, "pipelining_fwd_bwd": True},
    False: {**COMMON, "torch_compile": True},
}


class Watcher(Callback):
    """What each batch cost, from its start to the next one's, and its loss."""

    def __init__(self):
        self.readings, self.losses = [], []

    def on_train_batch_start(self, *_):
        self.readings.append(emulator.counts())

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.losses.append(outputs["loss"])


def train(recipe, switches, epochs=2, accumulate=1, **model):
    watcher = Watcher()
    module, data = tiny.build(recipe, 2, {"lr_schedule": "linear", "warmup_steps": 3, **model})
    options = {"gradient_clip_val": 1.0, "log_every_n_steps": LOG_EVERY, "accumulate_grad_batches": accumulate}
    strategy = HPUFastDDPStrategy(gaudi_config=GaudiConfig(**switches))
    trainer(strategy=strategy, callbacks=watcher, max_epochs=epochs, **options).fit(module, data)
    costs = [later - earlier for earlier, later in itertools.pairwise(watcher.readings)]
    return costs, torch.stack(watcher.losses).cpu()


def is_quiet(step):
    """Whether a step, counted from 0, neither logs nor is followed by the ranks' agreement on SIGTERM."""
    return (step + 1) % LOG_EVERY != 0


@pytest.mark.parametrize("switched_on", [False, True], ids=["plain", "all-on"])
def test_bert_neither_compiles_nor_waits_through_a_short_batch_and_a_second_epoch(lazy, switched_on):
    tiny.make_model("bert", dropout=0.1)
    tiny.make_data("bert", 37)  # ten steps, the last with one sample
    for costs, _ in fork_ranks(lambda: train("bert", ALL_ON[lazy] if switched_on else {}), ranks=2, lazy=lazy):
        assert costs[0].compilations > 0
        for step, cost in list(enumerate(costs))[LOG_EVERY + 1 :]:
            assert cost.compilations == 0, step
            assert not is_quiet(step) or cost.host_syncs == 0, step
            assert not (is_quiet(step) and lazy) or cost.collectives == 1, step


def test_accumulation_takes_one_collective_per_optimizer_step():
    tiny.make_model("bert")
    tiny.make_data("bert", 48)
    costs, _ = fork_ranks(lambda: train("bert", {}, epochs=1, accumulate=3), ranks=2, lazy=True)[0]
    assert [cost.collectives for cost in costs[3:9]] == [0, 0, 1, 0, 0, 1]


def test_no_switch_changes_berts_losses(lazy):
    tiny.make_model("bert")
    tiny.make_data("bert", 21)
    # Compiling takes long, so it is tried with all the others only.
    choices = [{}, *({name: True} for name in ALL_ON[lazy] if name != "torch_compile"), ALL_ON[lazy]]
    plain, *others = fork_ranks(lambda: [train("bert", choice, 1)[1] for choice in choices], ranks=2, lazy=lazy)[0]
    for losses in others:
        torch.testing.assert_close(losses, plain, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("checkpointing", [False, True], ids=["plain", "checkpointing"])
def test_t5_neither_compiles_nor_waits_once_it_has_seen_its_shapes(lazy, checkpointing):
    tiny.make_model("t5", dropout=0.1)
    tiny.make_data("t5", 37)
    for costs, _ in fork_ranks(
        lambda: train("t5", COMMON, 3, gradient_checkpointing=checkpointing), ranks=2, lazy=lazy
    ):
        assert [cost.compilations for cost in costs[20:]] == [0] * 9
        waits = [cost for step, cost in enumerate(costs) if step > LOG_EVERY and is_quiet(step) and cost.host_syncs]
        assert all(cost.compilations for cost in waits)  # the first attention of a new shape is checked
