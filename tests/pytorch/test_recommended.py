"""`GaudiConfig.recommended()` suits every run at the first try."""

import json
import pickle
from pathlib import Path

import pytest
from lightning.fabric.utilities.exceptions import MisconfigurationException

from lightning_hpu import GaudiConfig, SingleHPUStrategy
from lightning_hpu._core import config
from tests.models import trainer


@pytest.mark.hpu
def test_the_strategy_decides_and_the_user_has_the_last_word(lazy):
    given = GaudiConfig.recommended(use_fused_rms_norm=False)
    strategy = trainer(strategy=SingleHPUStrategy(gaudi_config=given)).strategy
    in_lazy_mode = {"use_hpu_graphs": "inference", "pipelining_fwd_bwd": True, "use_fused_clip_norm": "auto"}
    expected = (in_lazy_mode if lazy else {"torch_compile": True}) | {"use_fused_experts": "auto"}
    assert config.changes(strategy.gaudi_config) == expected
    assert given == GaudiConfig.recommended(use_fused_rms_norm=False)

    strategy = pickle.loads(pickle.dumps(strategy))
    strategy.gaudi_config.torch_compile = strategy.gaudi_config.use_hpu_graphs = False
    strategy.check_switches()
    assert not (strategy.gaudi_config.torch_compile or strategy.gaudi_config.use_hpu_graphs)

    conflict = GaudiConfig.recommended(**{"torch_compile" if lazy else "use_hpu_graphs": True})
    with pytest.raises(MisconfigurationException, match=r"needs (eager|lazy) mode"):
        trainer(strategy=SingleHPUStrategy(gaudi_config=conflict))


def test_it_is_read_back_from_a_file():
    given = GaudiConfig.recommended(recompute_attention=False, autocast_fp32_ops=[])
    Path("gaudi_config.json").write_text(json.dumps(config.changes(given)))
    assert GaudiConfig.from_pretrained(".") == given
