"""Importing DeepSpeed leaves the process as it was, though its HPU accelerator would not."""

import os
import sys

import pytest
import torch

import lightning_hpu
from lightning_hpu._core import import_hooks
from lightning_hpu._core.parallel.zero import importing as deepspeed_import
from tests.models import trainer
from tests.processes import fork_ranks


def settings():
    return (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.utils.deterministic.fill_uninitialized_memory,
        {name: value for name, value in os.environ.items() if name.startswith("PT_")},
    )


def import_deepspeed():
    from deepspeed.accelerator import get_accelerator

    assert get_accelerator().device_name() == "hpu"


@pytest.mark.hpu
def test_only_a_run_on_deepspeed_gets_its_variables():
    before = settings()
    import_deepspeed()
    assert settings() == before
    trainer(strategy="hpu_deepspeed")
    assert (settings()[:3], os.environ["PT_HPU_LAZY_ACC_PAR_MODE"]) == (before[:3], "0")


@pytest.mark.hpu(lazy=True, env={"PT_HPU_AUTOLOAD": "0", "PT_HPU_LAZY_ACC_PAR_MODE": "1"})
def test_the_users_own_choices_stay_when_deepspeed_loads_the_bridge():
    torch.use_deterministic_algorithms(True, warn_only=True)
    before = settings()
    import_deepspeed()
    assert settings() == before


def test_an_import_before_the_plugins_is_undone():
    def import_it_first():
        lightning_hpu.emulate()
        before = settings()
        sys.meta_path.remove(import_hooks._finder)
        import_deepspeed()
        assert torch.are_deterministic_algorithms_enabled()
        deepspeed_import.contain()
        assert settings()[:3] == before[:3]

    fork_ranks(import_it_first, cards=0)
