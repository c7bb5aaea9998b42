import json

import pandas as pd
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.profilers import PyTorchProfiler

from lightning_hpu import GaudiConfig, HPUProfiler, SingleHPUStrategy
from lightning_hpu.callbacks import MemoryMonitor, RecompilationMonitor, ThroughputMeter
from lightning_hpu.data import StaticLoader
from tests.models import Regression, batches, loader, trainer

pytestmark = pytest.mark.hpu


@pytest.mark.hpu(ranks=2)
@pytest.mark.parametrize(("warmup", "expected"), [(2, {"samples_per_second": (8 + 3) / 4}), (9, {})])
def test_throughput_is_the_rate_worked_out_on_paper(warmup, expected, monkeypatch):
    """27 samples are steps of 8, 8, 8 and 3. The first two take 100 s, the others 2 s, and validation 1,000 s."""
    clock = [0]

    class Timed(Regression):
        def training_step(self, batch, batch_idx):
            clock[0] += 100 if batch_idx < 2 else 2
            return self.net(batch.data).sum()

        def validation_step(self, batch):
            clock[0] += 1000

    monkeypatch.setattr("lightning_hpu.pytorch.callbacks.throughput.perf_counter", lambda: clock[0])
    meter = ThroughputMeter(warmup)
    made = trainer(callbacks=meter, val_check_interval=1, log_every_n_steps=3)
    made.fit(Timed(), StaticLoader(list(torch.ones(27, 8)), 4), loader(batches(1)))
    assert meter.summary.pop("compilations") > 0
    assert meter.summary == {"warmup_seconds": 200 if expected else 204, "compile_seconds": 0, **expected}


def test_memory_is_logged_in_gigabytes_at_logging_steps(tmp_path):
    held = torch.empty(2**28, dtype=torch.uint8, device="hpu")
    torch.empty_like(held)
    trainer(callbacks=MemoryMonitor(), logger=CSVLogger(tmp_path), log_every_n_steps=3).fit(Regression(), loader())
    rows = pd.read_csv(tmp_path / "lightning_logs/version_0/metrics.csv", index_col="step").round(3)
    expected = {"memory_current_gb": 0.25, "memory_peak_gb": 0.5, "memory_total_gb": 96}
    assert rows.to_dict("index") == {2: expected, 5: expected}


def test_the_recompilation_monitor_names_the_input_that_changed(lazy, recwarn):
    class Model(Regression):
        def training_step(self, batch):
            return self.net(batch["tokens"]).sum() + batch["fixed"].sum()

    def fit(sizes):
        monitor = RecompilationMonitor(warmup_steps=3)
        data = [{"tokens": torch.ones(size, 8), "fixed": torch.ones(1)} for size in sizes]
        strategy = SingleHPUStrategy(gaudi_config=GaudiConfig(torch_compile=not lazy))
        trainer(callbacks=monitor, strategy=strategy).fit(Model(), loader(data))
        return monitor.recompilations, [str(w.message) for w in recwarn if "Recompiled" in str(w.message)]

    assert fit([4, 2, 4, 2, 4]) == (0, [])
    count, (message,) = fit([4, 4, 4, 4, 3, 4, 3])
    assert count > 0
    assert "`batch['tokens']` is float32[3, 8], after float32[4, 8]" in message
    assert "fixed" not in message


@pytest.mark.parametrize("kind", [HPUProfiler, PyTorchProfiler])
def test_the_profiler_writes_a_chrome_trace(kind, tmp_path):
    trainer(profiler=kind(tmp_path, "profile")).fit(Regression(), loader())
    (trace,) = tmp_path.glob("*.pt.trace.json")
    assert "aten::addmm" in {event.get("name") for event in json.loads(trace.read_text())["traceEvents"]}
