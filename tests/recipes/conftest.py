import datasets
import pytest

from lightning_hpu._core import config


@pytest.fixture(autouse=True)
def plain_switches(monkeypatch):
    """Compiling is slow, so only a test that unsets this gets a recipe's default switches."""
    monkeypatch.setenv(config.VARIABLE, "{}")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # undoes what `seed_everything` leaves behind
    monkeypatch.setenv("PL_SEED_WORKERS", "0")
