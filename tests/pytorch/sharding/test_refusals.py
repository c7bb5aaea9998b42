import copy
import re
import sys

import pytest
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.plugins import DeepSpeedPrecision
from torch import nn

import lightning_hpu
from lightning_hpu import GaudiConfig, HPUPrecisionPlugin
from lightning_hpu.pytorch.strategies import HPUDeepSpeedStrategy, HPUFSDPStrategy
from tests.fabric.loops import fabric
from tests.models import Regression, batches, loader, mlp, rank, trainer
from tests.processes import fork_ranks
from tests.pytorch.sharding.models import Model, run


def refused(text):
    return pytest.raises(MisconfigurationException, match=re.escape(text))


@pytest.mark.hpu
def test_switches_that_do_not_combine():
    adam = {"optimizer": {"type": "Adam"}}
    for kind, options, switch in (
        (HPUFSDPStrategy, {}, "use_hpu_graphs"),
        (HPUFSDPStrategy, {}, "use_fused_adam"),
        (HPUFSDPStrategy, {}, "use_fused_clip_norm"),
        (HPUDeepSpeedStrategy, {}, "use_fused_clip_norm"),
        (HPUDeepSpeedStrategy, {"stage": 3}, "use_hpu_graphs"),
        (HPUDeepSpeedStrategy, {"stage": 3}, "torch_compile"),
        (HPUDeepSpeedStrategy, {"offload_optimizer": True}, "use_fused_adam"),
        (HPUDeepSpeedStrategy, {"config": adam}, "use_fused_adam"),
    ):
        with refused(f"Turn `{switch}` off"):
            trainer(strategy=kind(gaudi_config=GaudiConfig(**{switch: True}), **options))


@pytest.mark.hpu(lazy=True)
def test_fsdp_needs_eager_mode():
    with refused("PT_HPU_LAZY_MODE=0"):
        trainer(strategy="hpu_fsdp")


@pytest.mark.hpu
def test_arguments_that_are_not_offered_are_named():
    for text, attempt in {
        "NVMe": lambda: trainer(strategy="hpu_deepspeed_stage_3_offload_nvme"),
        "tensor_parallel": lambda: HPUDeepSpeedStrategy(tensor_parallel={"tp_size": 2}),
        "HPUDeepSpeedPrecisionPlugin": lambda: trainer(strategy="deepspeed", plugins=[DeepSpeedPrecision("32-true")]),
        "mixed_precision": lambda: HPUFSDPStrategy(mixed_precision=torch.distributed.fsdp.MixedPrecision()),
        "hpu_fast_ddp": lambda: HPUFSDPStrategy(sharding_strategy=torch.distributed.fsdp.ShardingStrategy.NO_SHARD),
        "state_dict_type": lambda: HPUFSDPStrategy(state_dict_type="local"),
        "bf16-mixed": lambda: trainer(strategy="hpu_fsdp", precision="16-mixed"),
        "matches the policy": lambda: run(HPUFSDPStrategy(auto_wrap_policy={nn.Conv1d}), "fit", Model(), loader()),
    }.items():
        with refused(text):
            attempt()
    old_way = {"parallel_devices": [torch.device("hpu")], "precision_plugin": HPUPrecisionPlugin("bf16-mixed")}
    for kind in (HPUDeepSpeedStrategy, HPUFSDPStrategy):
        runner = run(kind(**old_way), "predict", Model(), loader())
        assert runner.strategy.root_device.index == 0 and runner.precision == "bf16-mixed"


@pytest.mark.hpu
def test_a_config_that_contradicts_the_trainer_is_refused_and_left_as_it_is(tmp_path):
    for config, options, remedy in (
        ({"bf16": {"enabled": True}}, {}, 'precision="bf16-mixed"'),
        ({"bf16": {"enabled": False}}, {"precision": "bf16-mixed"}, 'precision="32-true"'),
        ({"gradient_accumulation_steps": 4}, {}, "accumulate_grad_batches=4"),
        ({"gradient_clipping": 1.0}, {"gradient_clip_val": 0.5}, "gradient_clip_val=0.5"),
        ({"gradient_clipping": "1.0"}, {}, "0 for no clipping"),
        ({"gradient_clipping": -1}, {}, "0 for no clipping"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}, {}, "configure_optimizers"),
    ):
        given = copy.deepcopy(config)
        with refused(remedy):
            run(HPUDeepSpeedStrategy(config=given), "fit", Model(), loader(), **options)
        assert given == config
    for text, cause in (("", "not valid JSON"), ('{"bf16": {},}', "line 1"), ("[]", "one JSON object")):
        (tmp_path / "ds.json").write_text(text)
        with pytest.raises(ValueError, match=rf"ds\.json.*{cause}"):
            HPUDeepSpeedStrategy(config="ds.json")


@pytest.mark.hpu(ranks=2)
def test_unequal_numbers_of_batches_are_refused_instead_of_hanging():
    for strategy in ("hpu_fsdp", "hpu_deepspeed_stage_3"):
        with refused("The ranks have [[1], [2]] batches"):
            run(strategy, "predict", Model(), loader(batches(1 + rank())))


def test_deepspeed_is_imported_late_and_must_have_chosen_the_card():
    def import_too_early():
        import deepspeed  # noqa: F401

        lightning_hpu.emulate()
        with refused("DeepSpeed has chosen the cpu device"):
            trainer(strategy="hpu_deepspeed")

    fork_ranks(import_too_early, cards=0)


class Parameterless(Regression):
    def __init__(self):
        super().__init__()


@pytest.mark.hpu
def test_the_command_line_sets_their_arguments(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])

    def strategy(name, *options):
        arguments = [f"--trainer.strategy=lightning_hpu.{name}"]
        arguments += [f"--trainer.strategy.{option}" for option in options]
        return LightningCLI(Parameterless, args=arguments, run=False).trainer.strategy

    zero = strategy("HPUDeepSpeedStrategy", "stage=3", 'gaudi_config={"use_fused_adam": true}')
    assert zero.shards_weights and zero.gaudi_config.use_fused_adam
    fsdp = strategy("HPUFSDPStrategy", "state_dict_type=sharded", 'auto_wrap_policy=["torch.nn.Linear"]')
    assert list(fsdp._sharder.auto_wrap_policy) == [nn.Linear] and fsdp._sharder.state_dict_type == "sharded"


@pytest.mark.hpu(ranks=2)
def test_a_shard_takes_whole_values_as_its_data_but_no_other_type():
    class Assigning(Regression):
        def on_train_end(self):
            self.net[0].weight.data = torch.eye(8, device=self.device)
            assert torch.equal(self.net[0].weight.full_tensor().cpu(), torch.eye(8))
            self.net[0].weight.data = self.net[0].weight.data.bfloat16()

    with refused("the data of a torch.bfloat16 tensor"):
        trainer(strategy="hpu_fsdp").fit(Assigning(), loader())


@pytest.mark.hpu(ranks=2)
def test_fsdp_refuses_optimizers_that_cannot_step_shards():
    for kind in (torch.optim.Adafactor, torch.optim.Rprop):
        with refused(f"{kind.__name__} does not work under FSDP: it cannot step the shards"):
            trainer(strategy="hpu_fsdp").fit(Regression(make_optimizer=kind), loader())
        net = mlp()
        with refused(f"{kind.__name__} does not work under FSDP: it cannot step the shards"):
            fabric("hpu_fsdp").setup(net, kind(net.parameters()))


@pytest.mark.hpu(ranks=2)
def test_the_norm_of_one_shard_is_not_given_as_that_of_the_weight():
    class Reading(Regression):
        def on_train_start(self):
            norm = self.net[0].weight.norm()
            assert norm.full_tensor().item() == pytest.approx(expected)
            norm.item()

    expected = Regression().net[0].weight.norm().item()
    with refused("full_tensor()"):
        trainer(strategy="hpu_fsdp").fit(Reading(), loader())


@pytest.mark.hpu
def test_deepspeed_names_a_misspelt_key_and_a_missing_optimizer():
    with refused('Did you mean "gradient_clipping"?'):
        HPUDeepSpeedStrategy(config={"gradient_cliping": 1})
    with refused("overlap_com"):
        run(HPUDeepSpeedStrategy(config={"zero_optimization": {"overlap_com": True}}), "fit", Model(), loader())
    with refused("optimizer"):
        run("hpu_deepspeed", "fit", Regression(make_optimizer=lambda _: None), loader())
    with pytest.raises(MisconfigurationException) as refusal:
        trainer(strategy="single_device")
    assert "nvme" not in str(refusal.value)


@pytest.mark.hpu(ranks=2)
def test_a_ranks_own_parameters_are_refused():
    for strategy in ("hpu_fsdp", "hpu_deepspeed_stage_1"):
        model = Regression()
        model._ddp_params_and_buffers_to_ignore = ["net.0.weight"]
        with pytest.raises(MisconfigurationException, match=r"keeps to itself.*hpu_fast_ddp"):
            trainer(strategy=strategy).fit(model, loader())
