import json
import os
import sys
from pathlib import Path

import pytest
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException

from lightning_hpu import GaudiConfig, SingleHPUStrategy, _command
from lightning_hpu._core import bridge
from lightning_hpu._core.config import VARIABLE
from tests.models import Regression, loader, trainer
from tests.processes import python

OLD_FILE = {
    "use_habana_mixed_precision": True,
    "hmp_opt_level": "O1",
    "hmp_is_verbose": False,
    "log_device_mem_alloc": False,
    "disable_autocast": True,
    "hmp_bf16_ops": ["linear ", "iadd"],
    "hmp_fp32_ops": ["softmax"],
    "autocast_bf16_ops": None,
    "use_fused_adam": True,
    "transformers_version": "4.20.0",
}
FROM_OLD_FILE = GaudiConfig(
    use_torch_autocast=True, use_fused_adam=True, autocast_bf16_ops=["linear", "iadd"], autocast_fp32_ops=["softmax"]
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_old_file_is_read_from_a_path_a_folder_or_the_hub(encoding, tmp_path, monkeypatch):
    path = tmp_path / "gaudi_config.json"
    path.write_text(json.dumps(OLD_FILE, indent=1), encoding=encoding, newline="\r\n")
    hub = {("Habana/bert", "gaudi_config.json"): path}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *key: hub[key])
    assert [GaudiConfig.from_pretrained(source) for source in (path, ".", "Habana/bert")] == [FROM_OLD_FILE] * 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1"),
        ("[]", "one JSON object"),
        ('{"use_fused_adamw": true}', "Did you mean 'use_fused_adam'"),
        ('{"use_fused_adam": "false"}', "true or false"),
        ('{"autocast_bf16_ops": "mm"}', "a list of operator names"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(text, message):
    Path("bad.json").write_text(text)
    with pytest.raises(ValueError, match=f"bad.json.*{message}"):
        GaudiConfig.from_pretrained("bad.json")


def test_an_old_wish_to_log_memory_is_told_its_callback():
    Path("old.json").write_text(json.dumps(OLD_FILE | {"log_device_mem_alloc": True}))
    with pytest.warns(UserWarning, match="MemoryMonitor"):
        assert GaudiConfig.from_pretrained("old.json") == FROM_OLD_FILE


def test_a_misspelt_operator_is_pointed_out():
    with pytest.warns(UserWarning, match="layernorm"):
        GaudiConfig(autocast_fp32_ops=["layernorm"])


@pytest.mark.hpu(lazy=True, env={"PT_HPU_AUTOLOAD": "0"})
def test_lists_given_before_the_bridge_loads_apply():
    model, seen = Regression(), []
    for layer in model.net[:2]:
        layer.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    lists = GaudiConfig(autocast_bf16_ops=["linear"], autocast_fp32_ops=["tanh", "mse_loss"])
    strategy = SingleHPUStrategy(gaudi_config=lists)
    trainer(strategy=strategy, precision="bf16-mixed").fit(model, loader())
    assert seen[:2] == [torch.bfloat16, torch.float32]


@pytest.mark.hpu
@pytest.mark.parametrize(("variable", "value"), [(bridge.MODE, "1"), (bridge.BF16_OPS, "ops.txt")])
def test_a_setting_after_the_bridge_loaded_is_too_late(variable, value):
    with pytest.raises(MisconfigurationException, match=r"too late.*lightning-hpu run"):
        SingleHPUStrategy(gaudi_config=GaudiConfig(autocast_bf16_ops=["mm"]))
    os.environ[variable] = value
    with pytest.raises(MisconfigurationException, match=rf"{variable} was set too late.*lightning-hpu run"):
        trainer()


def test_the_users_own_list_is_kept(monkeypatch):
    Path("mine.txt").write_text("mm\n")
    monkeypatch.setenv(bridge.BF16_OPS, "mine.txt")
    SingleHPUStrategy(gaudi_config=GaudiConfig(autocast_bf16_ops=["mm"]))
    with pytest.raises(MisconfigurationException, match="differs from the list"):
        SingleHPUStrategy(gaudi_config=GaudiConfig(autocast_bf16_ops=["bmm"]))
    assert (os.environ[bridge.BF16_OPS], Path("mine.txt").read_text()) == ("mine.txt", "mm\n")


SCRIPT = """
import json, sys, torch
from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel
import neighbour

class Model(BoringModel):
    def training_step(self, batch, batch_idx):
        from habana_frameworks.torch.utils.internal import is_lazy
        graphs = self.trainer.strategy.gaudi_config.use_hpu_graphs
        facts = [str(batch.device), str(batch.relu().dtype), is_lazy(), graphs, sys.argv[1:]]
        open(f"rank{self.global_rank}.json", "w").write(json.dumps(facts))
        return self.step(batch)

if __name__ == "__main__":
    Trainer(accelerator="hpu", devices=2, precision="bf16-mixed", max_steps=3, logger=False).fit(Model())
"""


@pytest.mark.slow
def test_run_gives_its_settings_to_every_rank_of_a_script_without_the_plugin():
    Path("my project").mkdir()
    Path("my project/train.py").write_text(SCRIPT)
    Path("my project/neighbour.py").touch()
    Path("gaudi_config.json").write_text('{"use_hpu_graphs": true, "autocast_bf16_ops": ["relu", "linear"]}')
    settings = ("--emulate", 2, "--lazy", "--gaudi-config", "gaudi_config.json")
    python("-m", "lightning_hpu_command", "run", *settings, "my project/train.py", "--eager", "a b")
    for rank in range(2):
        facts = json.loads(Path(f"rank{rank}.json").read_text())
        assert facts == ["hpu:0", "torch.bfloat16", True, True, ["--eager", "a b"]]


def test_recommended_reaches_a_new_process_in_place_of_a_file(monkeypatch, capsys):
    def execve(program, arguments, variables):
        monkeypatch.setenv(VARIABLE, variables[VARIABLE])
        sys.exit()

    monkeypatch.setattr(os, "execve", execve)
    Path("train.py").touch()
    with pytest.raises(SystemExit):
        _command.main(["run", "--recommended", "train.py"])
    assert SingleHPUStrategy().gaudi_config == GaudiConfig.recommended()
    with pytest.raises(SystemExit):
        _command.main(["check", "--recommended", "--gaudi-config", ".", "train.py"])
    assert "not allowed with" in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [["missing.py"], ["--gaudi-config", "missing.json", sys.executable]])
def test_run_names_a_missing_file(arguments, capsys):
    assert _command.main(["run", *arguments]) == 2
    assert "missing." in capsys.readouterr().err
