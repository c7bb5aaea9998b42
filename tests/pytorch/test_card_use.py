"""The share of the card's peak, and its sensors."""

import ctypes
import importlib
import os
import sys
from collections import Counter
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import DeviceStatsMonitor
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from lightning_hpu import GaudiConfig, HPUAccelerator, HPUFastDDPStrategy
from lightning_hpu._core import bridge
from lightning_hpu._core.layers import fp8
from lightning_hpu.callbacks import ThroughputMeter
from lightning_hpu.diagnostics import sensors
from lightning_hpu.diagnostics.flops import FlopCounter
from tests import models
from tests.models import Regression, batches, loader, trainer

pytestmark = pytest.mark.hpu
BF16, FP8 = 432e12, 865e12  # Gaudi 2's


def hold_device_file(monkeypatch, name="accel3"):
    """Have the process look like one that holds a real card."""
    descriptor, readlink = os.open(os.devnull, os.O_RDONLY), os.readlink
    links = {f"/proc/self/fd/{descriptor}": f"/dev/accel/{name}"}
    monkeypatch.setattr(os, "readlink", lambda path, **kwargs: links.get(str(path)) or readlink(path, **kwargs))


@pytest.mark.hpu(ranks=2, lazy=True)
def test_the_meter_gives_the_share_of_the_peak_on_a_real_card_only(monkeypatch):
    """A row costs 2 * 8 * 8 in each of two layers, as much for their weights' gradients, and for one input's."""
    clock, data = [0], batches(4) + batches(2, size=2)
    monkeypatch.setattr("lightning_hpu.pytorch.callbacks.throughput.perf_counter", lambda: clock[0])

    class Timed(Regression):
        def on_before_backward(self, loss):
            clock[0] += 2

    def fit(model, precision="bf16-mixed"):
        meter, strategy = ThroughputMeter(3), HPUFastDDPStrategy(gaudi_config=GaudiConfig(use_hpu_graphs=True))
        trainer(callbacks=meter, precision=precision, strategy=strategy).fit(model, loader(data))
        return {name: value for name, value in meter.summary.items() if "flops" in name}

    uncounted, counted = Timed(), Timed()
    assert fit(uncounted) == {}
    hold_device_file(monkeypatch)
    rate = 5 * 128 * (4 + 2 + 2) / 6
    assert fit(counted) == {"flops_per_second": rate, "share_of_peak_flops": rate / BF16}
    torch.testing.assert_close(counted.state_dict(), uncounted.state_dict())
    assert fit(Timed(), "32-true") == {}
    Timed.flops_per_batch = BF16
    assert fit(Timed())["share_of_peak_flops"] == pytest.approx(0.5)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.frozen = nn.Conv1d(4, 4, 3, padding=1), nn.Linear(16, 16).requires_grad_(False)
        self.encoder, self.last = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True), nn.Linear(16, 16)

    def forward(self, x, call=lambda layer, x: layer(x)):
        with torch.no_grad():
            x = self.last(x)
        x = self.encoder(self.frozen(self.conv(x)))
        x = F.scaled_dot_product_attention(*[x[:, None]] * 3)[:, 0]
        return torch.einsum("bij,bjk->bik", call(self.last, x) @ x.mT, x)


def test_the_count_is_pytorchs_own_and_leaves_recomputation_out():
    with torch.device("meta"), FlopCounterMode(display=False) as reference:
        Mixed()(torch.ones(2, 4, 16)).sum().backward()
    for reentrant in (False, True):
        with FlopCounter() as counter, torch.autocast("hpu", torch.bfloat16):
            model, x = Mixed().to("hpu"), torch.ones(2, 4, 16, device="hpu")
            model(x, lambda *args: checkpoint(*args, use_reentrant=reentrant)).sum().backward()  # noqa: B023
        assert counter.total() == reference.get_total_flops()


@pytest.mark.hpu(lazy=True)
def test_the_vendors_kernels_count_as_the_products_that_they_stand_for():
    layer, x = nn.Sequential(nn.Linear(32, 16)).to("hpu"), torch.ones(4, 32, device="hpu", requires_grad=True)
    with fp8.converted(layer, ()), torch.autocast("hpu", torch.bfloat16), FlopCounter() as counter:
        layer(x)
    assert counter.total() == 3 * 2 * 4 * 32 * 16
    table, shares = torch.tensor([[0, 4]] * 4, device="hpu"), torch.ones(4, 2, device="hpu")
    gate_up, down = (torch.ones(5, *shape, device="hpu").unbind() for shape in ((32, 16), (8, 32)))
    with FlopCounter() as counter:
        torch.ops.hpu.mixture_of_experts.fused_weights(x, table, shares, gate_up, down, False, "silu", 0, 4)
    assert counter.total() == 2 * 2 * (4 * 2) * 3 * 32 * 8  # only the tokens get a gradient


@pytest.mark.parametrize(
    "packages", [("lightning.fabric", "lightning.pytorch"), ("lightning_fabric", "pytorch_lightning")]
)
def test_lightnings_monitors_know_the_peak_of_a_real_card_only(packages, monkeypatch):
    fabric, pl = map(importlib.import_module, packages)

    def peaks(precision):
        monitor = pl.callbacks.ThroughputMonitor(len)
        made = pl.Trainer(accelerator="hpu", precision=precision, **models.QUIET)
        made.state.stage = pl.trainer.states.RunningStage.TESTING
        monitor.setup(made, None, "test")
        of_fabric = fabric.utilities.ThroughputMonitor(fabric.Fabric(accelerator="hpu", precision=precision))
        return {monitor.available_flops, of_fabric.available_flops}

    assert peaks("bf16-mixed") == {None}
    hold_device_file(monkeypatch, "accel_controlD3")  # which any process may open
    assert peaks("bf16-mixed") == {None}
    hold_device_file(monkeypatch)
    expected = {"bf16-mixed": BF16, "bf16-true": BF16, "16-mixed": BF16, "fp8": FP8, "32-true": None}
    assert {precision: peaks(precision) for precision in expected} == {name: {peak} for name, peak in expected.items()}
    for name, peak in {"GAUDI3": 1678e12, "GAUDI": None, "GAUDI2D": None}.items():
        monkeypatch.setattr(bridge.hpu(), "get_device_name", lambda name=name: name)
        assert peaks("bf16-mixed") == {peak}
    assert fabric.utilities.throughput.get_available_flops(torch.device("cpu"), torch.bfloat16) is None


class HLMLError(Exception):
    def __init__(self, value):
        self.value = value


class Utilization(ctypes.Structure):
    _fields_ = [("aip", ctypes.c_uint), ("memory", ctypes.c_uint)]


def install_pyhlml(monkeypatch, **errors):
    """Stand in for `habana-pyhlml` 1.24, with three cards whose indices, minor numbers and modules all differ."""
    calls = Counter()
    functions = {
        "hlmlInit": lambda: None,
        "hlmlDeviceGetCount": lambda: 3,
        "hlmlDeviceGetHandleByIndex": lambda index: ctypes.c_void_p(index + 1),
        "hlmlDeviceGetMinorNumber": lambda device: [7, 3, 0][device.value - 1],
        "hlmlDeviceGetModuleID": lambda device: [3, 5, 0][device.value - 1],
        "hlmlDeviceGetUtilizationRates": lambda device: Utilization(10 * device.value, 99),
        "hlmlDeviceGetPowerUsage": lambda device: 100_500 * device.value,
        "hlmlDeviceGetTemperature": lambda device, sensor_type: 40 + device.value + 100 * sensor_type,
    }

    def counted(name):
        def call(*args):
            calls[name] += 1
            if name in errors:
                raise HLMLError(errors[name])
            return functions[name](*args)

        return call

    monkeypatch.setitem(sys.modules, "pyhlml", SimpleNamespace(**{name: counted(name) for name in functions}))
    sensors._sensors.cache_clear()
    return calls


def test_the_sensors_are_those_of_this_process_and_a_failure_is_told_once(monkeypatch, tmp_path, recwarn):
    def read():
        stats = [HPUAccelerator().get_device_stats("hpu") for _ in range(3)][-1]
        told = [str(warning.message) for warning in recwarn if "pyhlml" in str(warning.message)]
        recwarn.clear()
        return [stats[name] for name in stats.keys() - bridge.hpu().memory_stats().keys() if "util" in name], told

    assert read() == ([], [])  # it is not installed
    calls = install_pyhlml(monkeypatch, hlmlInit=9)
    utilization, (warning,) = read()
    assert (utilization, calls, "hl-smi" in warning) == ([], {"hlmlInit": 1}, True)
    install_pyhlml(monkeypatch)
    assert "3 of its cards could be" in read()[1][0]
    monkeypatch.setenv("HLS_MODULE_ID", "0")
    install_pyhlml(monkeypatch, hlmlInit=5)  # the script has initialised it
    assert read() == ([30], [])

    hold_device_file(monkeypatch)
    calls = install_pyhlml(monkeypatch, hlmlDeviceGetTemperature=3)
    utilization, (warning,) = read()
    assert (utilization, calls["hlmlDeviceGetTemperature"], "temperature" in warning) == ([20], 1, True)
    install_pyhlml(monkeypatch)
    trainer(callbacks=DeviceStatsMonitor(), logger=CSVLogger(tmp_path), log_every_n_steps=6).fit(Regression(), loader())
    row = pd.read_csv(tmp_path / "lightning_logs/version_0/metrics.csv").filter(like="batch_end/").dropna().iloc[0]
    logged = {name.partition("/")[2]: value for name, value in row.items()}
    assert logged.items() >= {"utilization_percent": 20, "power_watts": 201, "temperature_celsius": 42}.items()
