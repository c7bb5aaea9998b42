"""Tensor parallelism, alone and with data parallelism, against plain PyTorch on the CPU."""

import json
import re
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.fabric import Fabric, seed_everything
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import SequenceParallel, loss_parallel, parallelize_module
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset
from torchmetrics import SumMetric
from transformers import Qwen3Config, Qwen3ForCausalLM

from lightning_hpu import GaudiConfig, HPUModelParallelStrategy, _command, emulator
from lightning_hpu._core.kernels import attention
from lightning_hpu._core.parallel import shards
from lightning_hpu.data import StaticBatch, StaticLoader
from lightning_hpu.fabric import HPUModelParallelStrategy as FabricStrategy
from tests import models
from tests.conformance.bench import Stream, split_blocks
from tests.processes import ROOT, fork_ranks
from tests.pytorch.sharding import llama
from tests.pytorch.sharding.llama import LAYERS, LIMIT, ROWS, Llama, plainly_trained, texts, weights
from tests.pytorch.sharding.models import Net

ADAMW = partial(torch.optim.AdamW, lr=0.01, eps=1e-3)


def fit(model, *, strategy=None, data=None, ckpt_path=None, **options):
    """Train with clipping and accumulation, on the batches that Lightning's sampler gives."""
    defaults = {"gradient_clip_val": LIMIT, "accumulate_grad_batches": 2, "use_distributed_sampler": True}
    strategy = HPUModelParallelStrategy(**{"tensor_parallel_size": 2} | (strategy or {}))
    trainer = models.trainer(strategy=strategy, **defaults | options)
    if data is None:
        shares = trainer.world_size // 2
        in_order = torch.utils.data.DistributedSampler(texts(), shares, models.rank() // 2, shuffle=False)
        data = DataLoader(texts(), ROWS, sampler=in_order)
    trainer.fit(model, data, ckpt_path=ckpt_path)
    return trainer


def launch(split, tensor_size=2, precision="32-true", **options):
    strategy = FabricStrategy(split, "auto", tensor_size, **options)
    fabric = Fabric(strategy=strategy, devices=torch.hpu.device_count(), precision=precision)
    fabric.launch()
    return fabric


def loop(split, model, make_optimizer=llama.sgd, resume=None, **options):
    """Train as `fit` does, and return Fabric and the state to save."""
    fabric = launch(split, **options)
    model, optimizer = fabric.setup(model, make_optimizer(model.parameters()))
    if resume:
        fabric.load(resume, {"model": model, "optimizer": optimizer})
    for index, text in enumerate(fabric.setup_dataloaders(DataLoader(texts(), ROWS))):
        with fabric.no_backward_sync(model, enabled=index % 2 == 0):
            fabric.backward(llama.loss_of(model, text) / 2)
        if index % 2:
            fabric.clip_gradients(model, optimizer, max_norm=LIMIT)
            optimizer.step()
            optimizer.zero_grad()
    return fabric, {"model": model, "optimizer": optimizer}


def assert_close(model, expected, atol=2e-5):
    torch.testing.assert_close(weights(model), dict(expected), atol=atol, rtol=1e-4)


def assert_learnt_in_16_bits(model, expected):
    start, actual = llama.llama().state_dict(), weights(model)
    errors, changes = ([(one[name] - expected[name]).norm() for name in start] for one in (actual, start))
    assert 1e-3 < torch.stack(errors).norm() / torch.stack(changes).norm() < 0.1


def waits_of_the_whole_model():
    """Count the host's waits in Transformers' own code, in a pass that has been run before."""
    model, text = llama.llama().to("hpu"), texts(ROWS).to("hpu")
    for _ in range(2):
        before = emulator.counts()
        llama.loss_of(model, text).backward()
    return (emulator.counts() - before).host_syncs


def of_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


# Weights


@pytest.mark.hpu(ranks=2)
def test_two_cards_give_plain_pytorchs_weights():
    expected = plainly_trained(2 * ROWS)
    counts = []
    fit(model := Llama(), callbacks=LambdaCallback(on_train_batch_start=lambda *_: counts.append(emulator.counts())))
    assert_close(model.model, expected)
    assert attention.calls == {attention.FUSED: LAYERS * len(texts()) // ROWS}
    step = counts[6] - counts[4]
    assert (step.compilations, step.host_syncs) == (0, 2 * waits_of_the_whole_model())
    # For each of two batches, one for each split layer and one to log. Then one to average and one to clip.
    assert step.collectives == 2 * (7 * LAYERS + 1) + 2
    assert model.model.model.layers[0].self_attn.q_proj.weight.to_local().shape == (8, 16)
    fit(model := Llama(loss=True, sequence=True))
    assert_close(model.model, expected)
    fit(model := Llama(loss=True), precision="bf16-mixed")
    assert_learnt_in_16_bits(model.model, expected)
    assert_close(loop(llama.split, llama.llama())[1]["model"], expected)
    assert list(attention.calls) == [attention.FUSED]


@pytest.mark.hpu(ranks=4)
def test_two_by_two_cards_give_plain_pytorchs_weights():
    expected = plainly_trained(4 * ROWS)
    for plan in ({}, {"loss": True, "sequence": True, "shard": True}):
        trainer = fit(model := Llama(**plan))
        assert_close(model.model, expected)
        assert trainer.callback_metrics["rows"] == len(texts())
    fit(model := Llama(loss=True, shard=True), precision="bf16-mixed")
    assert_learnt_in_16_bits(model.model, expected)
    assert_close(loop(partial(llama.split, shard=True), llama.llama())[1]["model"], expected)
    assert list(attention.calls) == [attention.FUSED]


@pytest.mark.hpu(ranks=4)
def test_rows_that_both_dimensions_split_unevenly_are_right_or_refused():
    model = Llama(partial(llama.llama, intermediate_size=26, num_hidden_layers=1), shard=True)
    if torch.__version__ < "2.13":
        with pytest.raises(MisconfigurationException, match=r"gate_proj.weight` has 26 rows.*over 4 cards"):
            fit(model)
    else:
        fit(model).save_checkpoint("uneven")
        expected = plainly_trained(4 * ROWS, intermediate_size=26, num_hidden_layers=1)
        assert_close(model.model, expected)
        assert_close(Llama.load_from_checkpoint("uneven", make_model=model.make_model).model, expected)


@pytest.mark.slow
@pytest.mark.hpu(ranks=2)
def test_the_recommended_switches_give_the_same_weights():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for plan in ({}, {"loss": True, "sequence": True}):
            fit(model := Llama(make_optimizer=ADAMW, **plan), strategy={"gaudi_config": GaudiConfig.recommended()})
            assert_close(model.model, plainly_trained(2 * ROWS, make_optimizer=ADAMW))
    said = [str(warning.message) for warning in caught if "uncompiled" in str(warning.message)]
    assert len(said) == (models.rank() == 0), said
    assert list(attention.calls) == [attention.FUSED]


@pytest.mark.hpu(ranks=2)
def test_tied_embeddings_stay_tied_or_are_refused():
    tied = partial(llama.llama, tie_word_embeddings=True)
    fit(model := Llama(tied, loss=True))
    assert_close(model.model, plainly_trained(2 * ROWS, tie_word_embeddings=True))

    def split_head_alone(model, mesh):
        return parallelize_module(model, mesh["tensor_parallel"], {"lm_head": llama.ColwiseParallel()})

    with pytest.raises(MisconfigurationException, match="are one weight"):
        launch(split_head_alone).setup(tied())


@pytest.mark.hpu(ranks=2)
def test_attention_on_split_heads_is_fused():
    mesh = launch(None).strategy.device_mesh["tensor_parallel"]
    torch.manual_seed(0)
    whole = [torch.randn(2, heads, 5, 8, requires_grad=True) for heads in (4, 2, 2)]
    mask = torch.rand(2, 1, 5, 5) > 0.2
    expected = F.scaled_dot_product_attention(*whole, mask, enable_gqa=True)
    parts = [distribute_tensor(x.detach(), mesh, [Shard(1)]).requires_grad_() for x in whole]
    actual = F.scaled_dot_product_attention(*parts, distribute_tensor(mask, mesh, [Replicate()]), enable_gqa=True)
    for output in (actual.full_tensor(), expected):
        output.square().sum().backward()
    gathered = [x.full_tensor().cpu() for x in (actual, *(part.grad for part in parts))]
    torch.testing.assert_close(gathered, [expected, *(x.grad for x in whole)], atol=1e-4, rtol=1e-4)
    assert attention.calls == {attention.FUSED: 1}


@pytest.mark.hpu(ranks=2)
def test_a_norm_of_each_head_must_be_in_the_plan():
    def qwen():
        torch.manual_seed(0)
        return Qwen3ForCausalLM(Qwen3Config(**llama.SIZES, head_dim=4, vocab_size=llama.WORDS, num_hidden_layers=1))

    def split(model, mesh, norms):
        plan = {f"*.{name}_proj": llama.ColwiseParallel() for name in "qkv"} | {"*.o_proj": llama.RowwiseParallel()}
        plan |= {f"*.{name}": SequenceParallel(sequence_dim=2, use_local_output=True) for name in norms}
        parallelize_module(model.model.layers[0], mesh["tensor_parallel"], plan)
        return model

    def gradients(norms):
        fabric = launch(partial(split, norms=norms))
        fabric.backward(llama.loss_of(model := fabric.setup(qwen()), fabric.to_device(texts())))
        return [shards.whole(parameter.grad).cpu() for parameter in model.parameters()]

    with pytest.raises(MisconfigurationException, match=r"q_norm.weight` is whole.*\(2 weights.*SequenceParallel"):
        gradients([])
    llama.loss_of(plain := qwen(), texts()).backward()
    torch.testing.assert_close(gradients(["q_norm", "k_norm"]), [parameter.grad for parameter in plain.parameters()])


@pytest.mark.hpu(ranks=4)
def test_a_model_from_the_meta_device_is_never_whole_on_a_card():
    fabric = launch(partial(llama.split, loss=True, shard=True))
    with fabric.init_module(empty_init=True):
        model = llama.llama(hidden_size=64, intermediate_size=256, num_hidden_layers=8)
    size = sum(parameter.nbytes for parameter in model.parameters())
    model = fabric.setup(model)
    assert torch.hpu.max_memory_allocated() < 0.6 * size
    values = weights(model)
    rows = values["model.layers.3.mlp.up_proj.weight"]
    assert rows.std() == pytest.approx(0.2, rel=0.05) and len(rows.unique(dim=0)) == len(rows)
    plain = llama.llama(hidden_size=64, intermediate_size=256, num_hidden_layers=8)
    plain.load_state_dict(values)
    logits = shards.whole(model(fabric.to_device(texts())).logits)
    torch.testing.assert_close(logits.cpu(), plain(texts()).logits, atol=1e-3, rtol=1e-3)


@pytest.mark.hpu(ranks=2)
def test_frozen_weights_may_be_assigned_after_the_set_up():
    """An adapter is trained so: the model is empty until then, and `fully_shard` covers single layers and the whole."""

    def make():
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, 8))
        net[0].requires_grad_(False)
        return net

    def shard(net, mesh):
        fully_shard(net[2], mesh=mesh["data_parallel"])
        return fully_shard(net, mesh=mesh["data_parallel"])

    fabric, plain = launch(shard, tensor_size=1), models.Regression(make, llama.sgd)
    with fabric.init_module(empty_init=True):
        net = make()
    model = fabric.setup_module(net)
    optimizer = fabric.setup_optimizers(llama.sgd(model.parameters()))
    given = {name: shards.split_like(value, net.state_dict()[name]) for name, value in make().state_dict().items()}
    model.load_state_dict({name: nn.Parameter(given.pop(name)) for name in ("0.weight", "0.bias")}, False, assign=True)
    model.load_state_dict(given, strict=False)
    for x, y in fabric.to_device(models.batches()):
        fabric.backward(F.mse_loss(model(x), y))
        fabric.clip_gradients(model, optimizer, max_norm=0.1)
        optimizer.step()
        optimizer.zero_grad()
    assert_close(model, models.train_in_plain_pytorch(plain, ranks=2, clip=0.1).net.state_dict())


# Checkpoints


@pytest.mark.slow
def test_checkpoints_resume_on_another_mesh_and_open_on_a_cpu():
    once, twice = (plainly_trained(4 * ROWS, epochs, ADAMW) for epochs in (1, 2))
    plan = {"loss": True, "shard": True, "make_optimizer": ADAMW}

    def save_and_resume():
        for path, is_folder in (("folder", True), ("file", False)):
            strategy = {"save_distributed_checkpoint": is_folder}
            fit(Llama(**plan), strategy=strategy).save_checkpoint(path)
            fit(model := Llama(**plan), ckpt_path=path, max_epochs=2)
            assert_close(model.model, twice)
        split = partial(llama.split, shard=True)
        fabric, state = loop(split, llama.llama(), ADAMW)
        fabric.save("fabric", state)
        assert_close(loop(split, llama.llama(seed=1), ADAMW, resume="fabric")[1]["model"], twice)

    def resume_on_two():
        fit(model := Llama(make_optimizer=ADAMW), ckpt_path="folder", max_epochs=2, accumulate_grad_batches=4)
        assert_close(model.model, twice)

    def open_without_a_card():
        for path in ("folder", "file"):
            assert_close(Llama.load_from_checkpoint(path).model, once)
        assert {type(value) for value in torch.load("file")["state_dict"].values()} == {torch.Tensor}

    fork_ranks(save_and_resume, ranks=4)
    assert Path("folder").is_dir() and Path("fabric").is_dir() and Path("file").is_file()
    fork_ranks(resume_on_two, ranks=2)
    fork_ranks(open_without_a_card, cards=0)


# Data and random numbers


class Recording(models.Regression):
    """Notes the samples that it gets, and what dropout leaves of a whole tensor and of a split one."""

    def __init__(self):
        super().__init__(Net, llama.sgd)
        self.samples, self.masks, self.own_masks, self.count = [], [], [], SumMetric()

    def configure_model(self):
        split_blocks(self, self.device_mesh)

    def training_step(self, batch):
        x = batch.data if isinstance(batch, StaticBatch) else batch
        self.samples += x[:, 0].tolist()
        self.masks.append(F.dropout(ones := x.new_ones(64)).tolist())
        self.own_masks.append(F.dropout(distribute_tensor(ones, self.device_mesh["tensor_parallel"], [Shard(0)])))
        self.count.update(len(x))
        self.log("count", self.count, on_step=False, on_epoch=True, batch_size=1)
        return self.net(x).square().mean()


class Noisy(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index + torch.rand(8) / 2


@pytest.mark.hpu(ranks=4)
def test_a_group_shares_its_batches_and_its_dropout():
    rows = torch.arange(8.0)[:, None].expand(8, 8)
    uneven = rows.split(2)[:1] if models.rank() < 2 else rows.split(2)[1:]
    for make_loader in (
        lambda: DataLoader(Noisy(), 2, shuffle=True),
        lambda: DataLoader(Noisy(), 2, num_workers=1),
        lambda: StaticLoader(list(rows), 2, shuffle=True),
        lambda: models.loader(Stream(uneven)),
    ):
        model = Recording()
        seed_everything(models.rank() % 2, workers=True)
        trainer = fit(model, data=make_loader(), accumulate_grad_batches=1)
        samples, masks = of_ranks(model.samples), of_ranks(model.masks)
        assert samples[0] == samples[1] and samples[2] == samples[3]
        assert sorted(map(int, samples[0] + samples[2])) == list(range(8))
        assert masks[0] == masks[1] and masks[0][0] != masks[0][1]
        halves = [tuple(half.tolist()) for mask in model.own_masks for half in mask.full_tensor().chunk(2)]
        assert len(set(halves)) == len(halves)
        assert trainer.callback_metrics["count"] == 8


class Reading(Recording):
    """Takes batches of any kind, and counts those that it was given."""

    def training_step(self, batch):
        self.samples.append(batch)
        return self.net(torch.ones(1, 8, device=self.device)).square().mean()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.samples.append(batch)


class Iterating(Reading):
    def training_step(self, dataloader_iter):
        next(dataloader_iter)
        return super().training_step(next(dataloader_iter))


def parting(make, at=3):
    """Make a loader whose batches are the same on all ranks, except for one."""
    return models.loader([make(index + (index == at) * models.rank()) for index in range(6)])


def refused_batch():
    return pytest.raises(MisconfigurationException, match=r"different ones.*seed_everything.*own generator")


@pytest.mark.hpu(ranks=2)
def test_the_trainer_refuses_any_batch_that_differs_within_a_group():
    options = {"use_distributed_sampler": False, "accumulate_grad_batches": 1}
    for model, make, steps in ((Reading(), torch.tensor, 3), (Reading(), str, 3), (Iterating(), str, 1)):
        with refused_batch():
            fit(model, data=parting(make), **options)
        assert len(model.samples) == steps
    trainer, model = models.trainer(strategy=HPUModelParallelStrategy()), Reading()
    with refused_batch():
        trainer.validate(model, [parting(torch.tensor, at=None), parting(torch.tensor)], verbose=False)
    assert len(model.samples) == 6 + 3


@pytest.mark.hpu(ranks=2)
def test_fabric_refuses_any_batch_that_differs_within_a_group_without_waiting_for_the_card():
    fabric = launch(lambda net, mesh: parallelize_module(net, mesh["tensor_parallel"], llama.ColwiseParallel()))
    model, ones = fabric.setup(nn.Linear(8, 8)), torch.ones(1, 8, device=fabric.device)
    with refused_batch():  # the first call also reads the card
        model(ones * models.rank())
    own = partial(fabric.setup_dataloaders, use_distributed_sampler=False)
    for batches in (
        own(parting(torch.tensor)),
        own(parting(str), move_to_device=False),
        map(fabric.to_device, parting(torch.tensor)),
    ):
        before, steps = emulator.counts(), 0
        with refused_batch():
            for _ in batches:
                if models.rank() == 0:
                    fabric.to_device(torch.zeros(2))  # as for logging
                model(ones)
                steps += 1
        assert (steps, (emulator.counts() - before).host_syncs) == (3, 0)


# Refusals


@pytest.mark.hpu(ranks=2)
def test_a_fused_optimizer_of_split_and_whole_weights_is_told_what_to_change():
    class Fused(Llama):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), fused=True)

    with pytest.raises(MisconfigurationException, match="`fused=True` cannot update split and whole weights"):
        fit(Fused())


@pytest.mark.hpu(ranks=2)
def test_a_fused_optimizer_with_a_group_for_each_kind_gives_the_plain_ones_weights():
    class Grouped(Llama):
        def configure_optimizers(self):
            kinds = ([p for p in self.parameters() if isinstance(p, DTensor) == one] for one in (True, False))
            return torch.optim.AdamW([{"params": kind} for kind in kinds], eps=1e-4, fused=self.is_fused)

    plain, fused = Grouped(), Grouped()
    plain.is_fused, fused.is_fused = False, True
    fit(plain), fit(fused)
    assert_close(fused, weights(plain))


@pytest.mark.hpu(ranks=2)
def test_a_backward_pass_outside_loss_parallel_is_told_to_move_in():
    class Outside(Llama):
        def training_step(self, text):
            with loss_parallel():
                return llama.loss_of(self.model, text)

    model = Outside(loss=True)
    model.around_loss = torch.enable_grad
    with pytest.raises(MisconfigurationException, match="backward pass must run within that context"):
        fit(model)


@pytest.mark.hpu(ranks=2)
def test_what_cannot_work_is_refused():
    with pytest.raises(MisconfigurationException, match="whose product is the number of cards"):
        fit(Llama(), strategy={"data_parallel_size": 2})
    with pytest.raises(MisconfigurationException, match='"auto" or a number of cards'):
        HPUModelParallelStrategy(tensor_parallel_size=0)
    for size in (2, "auto"):
        with pytest.raises(
            MisconfigurationException, match=r'fp8"` does not work under tensor parallelism.*bf16-mixed'
        ):
            fit(Llama(), strategy={"tensor_parallel_size": size}, precision="fp8")
    for switch in ("use_fused_adam", "use_fused_clip_norm", "use_fused_experts"):
        with pytest.raises(MisconfigurationException, match=f"Under tensor parallelism.*Turn `{switch}` off"):
            fit(Llama(), strategy={"gaudi_config": GaudiConfig(**{switch: True})})
    with pytest.raises(TypeError, match="must return the model"):
        launch(lambda *_: None).setup(Net())
    with pytest.warns(UserWarning, match="do the same work") if models.rank() == 0 else torch.no_grad():
        launch(None).setup(Net())


# The manual


@pytest.mark.hpu(ranks=4)
def test_the_manuals_example_gives_plain_pytorchs_weights():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "sharding.md").read_text(), re.DOTALL)
    (example,) = [block for block in blocks if "parallelize_module" in block]
    llama.llama().save_pretrained(folder := f"llama-{models.rank()}")
    exec(example, names := {"folder": folder, "loader": DataLoader(texts(4), ROWS)})
    plain = llama.llama()
    plain(texts(4), labels=texts(4)).loss.backward()
    torch.optim.AdamW(plain.parameters(), 1e-4).step()
    assert_close(names["model"].llama, plain.state_dict(), atol=1e-5)


# The commands


SCRIPT = """\
import lightning as L, torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from lightning.pytorch.strategies import ModelParallelStrategy

class Model(L.LightningModule):
    def configure_model(self):
        self.net = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(8)))
        plan = {str(index): (ColwiseParallel, RowwiseParallel)[index % 2]() for index in range(8)}
        parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

options = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, max_steps=3)
trainer = L.Trainer(accelerator="hpu", strategy=ModelParallelStrategy(2, 4), devices=8, **options)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(32 * 16, 256), 32))
"""


def test_an_estimate_has_the_counts_of_arithmetic(capfd):
    Path("train.py").write_text(SCRIPT)
    assert _command.main(["estimate", "--json", "train.py"]) == 0
    result, own, activation = json.loads(capfd.readouterr().out), 8 * 256 * 256 // 4, 4 * 32 * 256
    assert [result["memory"][part] for part in ("weights", "gradients", "optimizer")] == [4 * own, 4 * own, 8 * own]
    assert result["per_step"]["matrix_flops"] == 2 * 32 * (3 * own - own // 8)  # the input needs no gradient
    # Each pair of layers adds up its output, and all but the first their input's gradient. Then the groups average.
    assert result["per_step"]["collectives"] == 4 + 3 + 1
    assert result["per_step"]["collective_bytes"] == 7 * activation + 4 * own
    assert result["samples_per_step"] == 2 * 32


@pytest.mark.slow
def test_a_check_shrinks_the_mesh_to_its_two_cards(capfd):
    Path("train.py").write_text(SCRIPT)
    assert _command.main(["check", "--json", "train.py"]) == 0
    assert json.loads(capfd.readouterr().out)["findings"] == []
