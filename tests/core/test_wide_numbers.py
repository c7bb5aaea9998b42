"""A card computes in 32 bits. What that would spoil is refused, and all else passes."""

import dataclasses

import lightning as L
import numpy as np
import pytest
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.loggers import CSVLogger
from torchmetrics.classification import BinaryAccuracy, MulticlassAccuracy
from transformers import BatchEncoding

from lightning_hpu import GaudiConfig, SingleHPUStrategy, emulator
from lightning_hpu._core.counters import Counters
from lightning_hpu._core.rounding import RoundingJudge
from tests.models import Regression, loader, trainer

NOW = 1.7e9
TIMES = torch.tensor([NOW, NOW + 1, NOW + 30], dtype=torch.float64)
IDS = torch.tensor([[2**40 + 1, 3], [2**63 - 1, 4]])


def is_refused(data, batch_size):
    judge = RoundingJudge()
    return any(judge.harm("batch", batch) for batch in torch.tensor(data).split(batch_size))


@pytest.mark.parametrize("batch_size", [1, 2, 64])
def test_float64_is_refused_where_rounding_would_spoil_it(batch_size):
    draw = np.random.default_rng(0)
    seconds, noise = NOW + np.arange(64.0), draw.normal(size=64)
    starts = NOW + draw.uniform(0, 3e8, size=(64, 1))
    spoiled = {
        "times": seconds,
        "shuffled times of a day": NOW + draw.uniform(0, 86400, 64),
        "times with gaps": np.where(noise > 1, np.nan, seconds),
        "mixed columns": np.stack([noise, seconds, 1e12 * noise], 1),
        "windows from ten years": starts + np.arange(16.0),
        "starts and ends": starts + np.array([0, 20.0]),
        "windows with features": np.stack([starts + np.arange(16.0), draw.normal(size=(64, 16))], 2),
        "Julian dates": 2460000 + draw.uniform(0, 5, 64),
        "too large": 1e60 * noise,
        "too small": 1e-60 * noise,
    }
    assert [name for name, data in spoiled.items() if not is_refused(data, batch_size)] == []


@pytest.mark.parametrize("batch_size", [1, 2, 64])
def test_ordinary_numpy_data_passes(batch_size):
    for seed in range(10):
        draw = np.random.default_rng(seed)
        ordinary = {
            "any scale": draw.normal(size=(64, 30)) * np.logspace(-12, 17, 30),
            "large in every column": draw.lognormal(18, 1, size=(64, 100)).round(),
            "pictures": draw.uniform(size=(64, 3, 8, 8)),
            "pressures": 101325 + draw.normal(size=64),
            "constant": np.full((64, 2), NOW + 0.1),
            "constant but for float64's own rounding": (NOW + 0.1) * (1 + 2e-16 * draw.integers(2, size=64)),
            "held exactly": 2.0**22 + np.arange(64),
            "not finite": draw.choice([np.nan, np.inf, -np.inf, np.finfo(float).max, 0, 1], size=(64, 4)),
        }
        assert [name for name, data in ordinary.items() if is_refused(data, batch_size)] == []


@dataclasses.dataclass
class Record:
    values: torch.Tensor


class Movable:
    def __init__(self, values):
        self.values = values

    def to(self, device):
        return Movable(self.values.to(device))


class Predicting(L.LightningModule):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def predict_step(self, batch):
        return self.step(batch)


def predict(step, batch, module=Predicting, **switches):
    made = trainer(strategy=SingleHPUStrategy(gaudi_config=GaudiConfig(**switches)))
    return made.predict(module(step), torch.utils.data.DataLoader([batch], None, collate_fn=lambda item: item))[0]


@pytest.mark.hpu
def test_every_kind_of_batch_is_guarded(lazy):
    kinds = [
        (lambda values: {"a": [values]}, lambda batch: batch["a"][0], r"batch\['a'\]\[0\]"),
        (lambda values: BatchEncoding({"a": values}), lambda batch: batch["a"], r"batch\['a'\]"),
        (Record, lambda batch: batch.values, "batch.values"),
        (Movable, lambda batch: batch.values, "batch.values"),
    ]
    fabric = L.Fabric(accelerator="hpu", devices=1)
    ways = [predict, lambda *given: predict(*given, non_blocking_data_copy=True)]
    ways.append(lambda step, batch: step(fabric.to_device(batch)))
    for pack, unpack, path in kinds:
        for run in ways:
            with pytest.raises(MisconfigurationException, match=f"`{path}` is float64.*Subtract an offset"):
                run(unpack, pack(TIMES))
            with pytest.raises(MisconfigurationException, match=r"past 2\*\*31.*Subtract an offset"):
                run(lambda batch, unpack=unpack: unpack(batch)[:, 0] % 7, pack(IDS))
            assert run(unpack, pack(TIMES - NOW)).tolist() == [0, 1, 30]

    class OnTheHost(Predicting):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return batch

    assert predict(torch.diff, TIMES, OnTheHost).tolist() == [1, 29]


@pytest.mark.hpu
def test_wide_ids_may_be_copied_and_compared():
    def step(batch):
        ids = torch.cat([batch[:, 0].clone(), batch.to(batch.device).reshape(-1)])
        return (
            ids,
            [int(row[0]) for row in batch],
            batch == 2**63 - 1,
            batch[:, 1] * 2,
            str(batch).count(str(2**40 + 1)),
        )

    torch.testing.assert_close(predict(step, IDS), step(IDS))
    assert type(predict(step, IDS)[0]) is torch.Tensor
    compiled = torch.compile(lambda batch: (batch[:, 0], batch[:, 1] * 2), backend="hpu_backend")
    torch.testing.assert_close(predict(compiled, IDS), (IDS[:, 0], IDS[:, 1] * 2))
    for misuse in (lambda ids: ids.to(torch.float32), lambda ids: ids.flatten().sum(), lambda ids: ids.t()[0] > 5):
        with pytest.raises(MisconfigurationException, match="in 32 bits"):
            predict(misuse, IDS)


class Counting(Regression):
    """The emulator raises where a sum would wrap, so the test copies in what a card would have computed."""

    def __init__(self, values=()):
        super().__init__()
        self.register_buffer("tokens", torch.tensor(0))
        self.values = list(values)

    def forward(self, x):
        if self.values:
            self.tokens.copy_(torch.tensor(self.values.pop(0)))
        return self.net(x)

    def training_step(self, batch):
        self.log("loss", loss := self(batch[0]).square().mean())
        return loss


WRAPPED = 3_000_000_000 - 2**32
REFUSAL = r"`tokens` of the Counting went from .* to -1,294,967,296.*on the host"


@pytest.mark.hpu
def test_a_wrapped_count_is_refused_before_it_is_logged_or_saved(lazy):
    saving = L.pytorch.callbacks.ModelCheckpoint(".", every_n_train_steps=2)
    for steps, options in [
        (6, {}),
        (2, {"logger": CSVLogger("."), "log_every_n_steps": 2}),
        (2, {"callbacks": saving, "enable_checkpointing": True}),
    ]:
        made = trainer(**options)
        with pytest.raises(MisconfigurationException, match=REFUSAL):
            made.fit(Counting([WRAPPED]), loader())
        assert made.global_step == steps

    for wait in (
        lambda fabric, model: fabric.log("tokens", model.tokens),
        lambda fabric, model: fabric.save("fabric.ckpt", {"model": model}),
        lambda fabric, model: list(fabric.setup_dataloaders(loader())),
    ):
        fabric = L.Fabric(accelerator="hpu", devices=1)
        model = fabric.setup(Counting([WRAPPED]))
        model(torch.ones(8, device="hpu"))
        with pytest.raises(MisconfigurationException, match=REFUSAL):
            wait(fabric, model)


@pytest.mark.hpu
def test_counts_are_told_from_sentinels_and_ids():
    def is_noticed(*readings, module=None, name="values"):
        if module is None:
            module = torch.nn.Module()
            module.register_buffer(name, None)
        counters = Counters()
        for number, values in enumerate(readings):
            setattr(module, name, torch.tensor(values).to("hpu"))
            try:
                counters.check() if number else counters.watch(module)
            except MisconfigurationException:
                return True
        return False

    assert is_noticed(0, 2_000_000_000, 2**31 - 1)  # saturated
    assert is_noticed(5_000_000_000, 5_000_000_001 - 2**32)  # resumed from a checkpoint
    assert is_noticed([0, 0], [5, 2_000_000_000], [9, WRAPPED])
    assert is_noticed([0], [WRAPPED], module=BinaryAccuracy(), name="tn")
    assert not is_noticed([0], [WRAPPED], module=MulticlassAccuracy(50_000, average="micro"), name="tn")
    assert not is_noticed(0, 2_000_000_000, 0, 2_100_000_000)
    for sentinel in (-1, -100, 2**31 - 1, -(2**31), 2**63 - 1, -(2**63)):
        assert not is_noticed(0, sentinel, 7, sentinel, 1_700_000_000)
    hashes = torch.randint(-(2**31), 2**31, (20, 16), generator=torch.Generator().manual_seed(0))
    assert not is_noticed([0] * 16, *hashes.tolist())
    assert not is_noticed(0, *(hashes[:, 0] * 2**31).tolist())


@pytest.mark.hpu(ranks=2)
def test_a_metric_is_refused_before_its_sum_over_the_ranks_wraps():
    class Scored(Regression):
        def validation_step(self, batch):
            self.accuracy.tp += 200_000_000

    model = Scored()
    model.accuracy = BinaryAccuracy()
    with pytest.raises(MisconfigurationException, match=r"`accuracy\.tp`.* 1,200,000,000, .* over 2 ranks"):
        trainer().validate(model, loader())


@pytest.mark.hpu
def test_a_plain_step_does_not_wait_and_many_counters_cost_what_one_does(lazy):
    def cost(buffers, steps):
        model = Counting()
        for number in range(buffers):
            model.register_buffer(f"count{number}", torch.tensor(0))
        model.on_train_start = lambda: marks.append(emulator.counts())
        model.on_train_end = model.on_train_start
        marks = []
        trainer(limit_train_batches=steps).fit(model, loader())
        return marks[1] - marks[0]

    few, many = cost(1, 2), cost(40, 2)
    assert (few.flushes, few.host_syncs) == (many.flushes, many.host_syncs)
    assert cost(40, 6).host_syncs == few.host_syncs
