"""Objects of Lightning's own strategies become ours on a card."""

import inspect
import logging
import pickle
import warnings
from datetime import timedelta

import lightning
import pytest
import torch
from lightning.fabric import Fabric
from lightning.fabric import strategies as of_fabric
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from lightning.pytorch import strategies as of_trainer
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import BackwardPrefetch, MixedPrecision
from torch.distributed.fsdp.wrap import CustomPolicy
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import lightning_hpu
from lightning_hpu._core import stock_internals, stock_strategies
from tests import models
from tests.fabric import loops

ADAPTERS = [(Trainer, of_trainer), (Fabric, of_fabric)]


def test_every_argument_of_lightning_is_in_the_table():
    for stock, (_, table) in stock_strategies._COUNTERPARTS.items():
        names = set(inspect.signature(stock).parameters) - {"kwargs"}
        assert names <= {*stock_internals.PARTS, *table.kept, *table.folded}, stock
    of_torch = set(inspect.signature(torch.distributed.fsdp.FullyShardedDataParallel).parameters) - {"module"}
    assert of_torch <= {*stock_internals.FSDP.kept, *stock_internals.FSDP.folded, *stock_internals.FSDP.limited}


@pytest.mark.hpu(cards=2)
def test_the_scripts_own_object_becomes_ours_in_both_copies():
    import lightning_fabric
    import pytorch_lightning

    for package, name in [
        (lightning.pytorch, "Trainer"),
        (lightning.fabric, "Fabric"),
        (pytorch_lightning, "Trainer"),
        (lightning_fabric, "Fabric"),
    ]:
        build, stock, wait = getattr(package, name), package.strategies, timedelta(seconds=7)
        ddp = stock.DDPStrategy(timeout=wait, start_method="fork", process_group_backend="nccl", static_graph=True)
        fsdp = stock.FSDPStrategy(auto_wrap_policy={nn.Linear}, sharding_strategy="hybrid_shard", use_orig_params=True)
        fsdp.cpu_offload, fsdp.note = True, "the script's own"
        single = stock.SingleDeviceStrategy("hpu")
        function = {"parallelize_fn": split_linears} if name == "Fabric" else {}
        mesh = stock.ModelParallelStrategy(**function, tensor_parallel_size=2, save_distributed_checkpoint=False)
        for given, ours in [(ddp, "hpu_ddp"), (fsdp, "hpu_fsdp"), (single, "hpu_single"), (mesh, "hpu_model_parallel")]:
            kind = type(given)
            assert build(strategy=given).strategy is given
            assert (given.strategy_name, given.root_device.type, isinstance(given, kind)) == (ours, "hpu", True)
        assert (ddp._timeout, ddp._start_method, ddp.process_group_backend) == (wait, "fork", "hccl")
        assert ddp.parallelism.options == {"static_graph": True}
        sharder = fsdp.parallelism.sharder
        assert (sharder.sharding, sharder.offloads, fsdp.note) == ("HYBRID_SHARD", True, "the script's own")
        assert sharder.state_dict_type == {"Trainer": "full", "Fabric": "sharded"}[name]  # Lightning's defaults
        sharder = mesh.parallelism.sharder
        assert (sharder.data_size, sharder.tensor_size, sharder.state_dict_type) == ("auto", 2, "full")
        assert not isinstance(ddp, stock.FSDPStrategy) and not isinstance(mesh, stock.FSDPStrategy)
        assert not isinstance(build(strategy="hpu_fsdp").strategy, stock.FSDPStrategy)
        assert type(pickle.loads(pickle.dumps(fsdp))) is type(fsdp)
        listed = stock.DDPStrategy(parallel_devices=[torch.device("hpu")] * 2)
        assert (build(strategy=listed).strategy.world_size, listed.strategy_name) == (2, "hpu_ddp")
        assert build(strategy="fsdp_cpu_offload").strategy.parallelism.sharder.offloads

    for name, ours in [("DDP", lightning_hpu.HPUDDPStrategy), ("FSDP", lightning_hpu.HPUFSDPStrategy)]:
        option = f"--trainer.strategy={{class_path: {of_trainer.__name__}.{name}Strategy}}"  # spells out every default
        assert isinstance(LightningCLI(Empty, run=False, args=[option]).trainer.strategy, ours)
    assert not torch.hpu.is_initialized()


class Empty(lightning.LightningModule):
    pass


def split_linears(model, mesh):
    plan = {"0": ColwiseParallel(output_layouts=Replicate())}
    return parallelize_module(model, mesh["tensor_parallel"], plan)


@pytest.mark.hpu(cards=2)
def test_each_argument_of_deepspeed_has_the_effect_that_it_has_on_ours():
    def outcome(kind, arguments):
        try:
            made = Trainer(strategy=kind(**arguments)).strategy
        except MisconfigurationException as error:
            return str(error)
        plain = {name: value for name, value in vars(made).items() if isinstance(value, int | str | timedelta)}
        return plain, made.config, made.parallelism.config

    offloading = {"stage": 3, "offload_optimizer": True, "offload_parameters": True}  # so that all reach the config
    for name, parameter in inspect.signature(of_trainer.DeepSpeedStrategy).parameters.items():
        if isinstance(default := parameter.default, int | timedelta):
            arguments = {**offloading, name: not default if isinstance(default, bool) else default // 2}
            stock, ours = of_trainer.DeepSpeedStrategy, lightning_hpu.HPUDeepSpeedStrategy
            assert outcome(stock, arguments) == outcome(ours, arguments), name


@pytest.mark.hpu(cards=2)
def test_an_object_for_the_cpu_stays_as_it_is():
    for build, stock in ADAPTERS:
        accelerator = type(build(accelerator="cpu").accelerator)()
        for given, options in [
            (stock.DDPStrategy(process_group_backend="gloo"), {"accelerator": "cpu", "devices": 2}),
            (stock.DDPStrategy(parallel_devices=[torch.device("cpu")] * 2), {}),
            (stock.DDPStrategy(accelerator=accelerator), {}),
            (stock.SingleDeviceStrategy("cpu"), {}),
        ]:
            kind, made = type(given), build(strategy=given, **options)
            assert (type(made.strategy), given.root_device.type, type(made.accelerator)) == (
                kind,
                "cpu",
                type(accelerator),
            )


@pytest.mark.hpu(cards=2)
def test_a_refusal_names_the_argument_or_the_one_strategy_to_use():
    for build, stock in ADAPTERS:
        for name, value in {
            "mixed_precision": MixedPrecision(torch.bfloat16),
            "device_mesh": (1, 2),
            "process_group": object(),
            "device_id": 0,
            "ignored_modules": [nn.ReLU()],
            "ignored_states": [nn.Parameter(torch.ones(2))],
            "param_init_fn": print,
            "use_orig_params": False,
            "backward_prefetch": BackwardPrefetch.BACKWARD_POST,
            "forward_prefetch": True,
            "limit_all_gathers": False,
            "sharding_strategy": "NO_SHARD",
            "auto_wrap_policy": CustomPolicy(bool),
            "activation_checkpointing_policy": CustomPolicy(bool),
            "process_group_backend": "gloo",
            "parallel_devices": [torch.device("cuda", 0)],
            "of_a_later_torch": 1,
        }.items():
            given = stock.FSDPStrategy(**{name: value})
            before = dict(vars(given))
            with pytest.raises(MisconfigurationException, match=f"`{name}"):
                build(strategy=given)
            assert (type(given), vars(given)) == (stock.FSDPStrategy, before)

        package = f"lightning_hpu.{stock.__name__.split('.')[1]}"
        for strategy, message in [
            (type("Mine", (stock.FSDPStrategy,), {})(), f"Mine cannot .* Derive it from `{package}.HPUFSDPStrategy`"),
            (type("Mine", (stock.DDPStrategy,), {})(), f"Derive it from `{package}.HPUDDPStrategy`"),
            (
                type("Mine", (stock.ModelParallelStrategy,), {})(*[split_linears][: build is Fabric]),
                f"Derive it from `{package}.HPUModelParallelStrategy`",
            ),
            (stock.SingleDeviceStrategy(), '`device` names the cpu device. Pass `device="hpu"`'),
            (stock.DDPStrategy(accelerator=build(accelerator="cpu").accelerator), "`accelerator` names the cpu"),
            ("xla", r'HPU. Use `strategy="hpu_fast_ddp"`\.$'),
            ("hpu_fsdpp", r'There is no strategy .* Use `strategy="hpu_fsdp"`\.$'),
        ]:
            with pytest.raises((MisconfigurationException, ValueError), match=message):
                build(accelerator="hpu", strategy=strategy)

        late = build(strategy=stock.FSDPStrategy()).strategy
        late.cpu_offload = True
        with pytest.raises(MisconfigurationException, match="`cpu_offload` was changed after"):
            late.setup_environment()
    for strategy in ("deepspeed_stage_3", "hpu_deepspeed"):
        with pytest.raises((MisconfigurationException, ValueError), match=r'Use `strategy="hpu_fsdp"`\.$'):
            Fabric(strategy=strategy)


@pytest.mark.hpu(cards=2)
def test_an_argument_of_a_later_lightning_must_be_at_its_default():
    stock = of_trainer.DDPStrategy.__init__

    def later(self, *args, shuffle_buckets=False, **kwargs):
        stock(self, *args, **kwargs)
        self._stored_under_another_name = {"shuffle": shuffle_buckets}

    old = inspect.signature(stock)
    added = inspect.Parameter("shuffle_buckets", inspect.Parameter.KEYWORD_ONLY, default=False)
    *named, rest = old.parameters.values()
    later.__signature__ = old.replace(parameters=[*named, added, rest])
    of_trainer.DDPStrategy.__init__ = later  # this process is a fork
    assert Trainer(strategy=of_trainer.DDPStrategy(find_unused_parameters=True)).strategy.root_device.type == "hpu"
    with pytest.raises(MisconfigurationException, match="does not know DDPStrategy's `shuffle_buckets`"):
        Trainer(strategy=of_trainer.DDPStrategy(shuffle_buckets=True))


@pytest.mark.hpu(ranks=2)
def test_converted_objects_train_as_plain_pytorch_does():
    buckets = []

    def counting_hook(state, bucket):
        buckets.append(state)
        return allreduce_hook(None, bucket)

    deepspeed = of_trainer.DeepSpeedStrategy(stage=1, logging_level=logging.ERROR, exclude_frozen_parameters=True)
    deepspeed.config["zero_optimization"]["stage"] = 2
    ddp = of_trainer.DDPStrategy(ddp_comm_hook=counting_hook, ddp_comm_state="state")
    for strategy in (ddp, of_trainer.FSDPStrategy(auto_wrap_policy={nn.Linear}), deepspeed):
        model, run = models.Regression(), models.trainer(strategy=strategy)
        deepspeed.config["gradient_clipping"] = 1e6  # in the last round, after the Trainer was built
        run.fit(model, models.loader())
        loops.assert_weights(model, models.train_in_plain_pytorch(models.Regression(), ranks=2))
    assert buckets == ["state"] * 6
    engine = deepspeed.deepspeed_engine
    assert (engine.zero_optimization_stage(), engine.gradient_clipping()) == (2, 1e6)
    assert (deepspeed.exclude_frozen_parameters, logging.getLogger("DeepSpeed").level) == (True, logging.ERROR)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Lightning has deprecated this argument
        fsdp = of_fabric.FSDPStrategy(auto_wrap_policy={nn.Linear}, activation_checkpointing=nn.Tanh)
    run, (net, optimizer), calls = loops.fabric(fsdp), loops.model_and_optimizer(), []
    net[1].forward = lambda x: calls.append(1) or x.tanh()
    model, optimizer = run.setup(net, optimizer)
    loops.train(run, model, optimizer)
    assert isinstance(net[0].weight, DTensor) and len(calls) == 2 * 6
    loops.assert_weights(model, loops.reference(2)[0])

    mesh = of_fabric.ModelParallelStrategy(split_linears)
    run, (net, optimizer) = loops.fabric(mesh), loops.model_and_optimizer()
    model, optimizer = run.setup(net, optimizer)
    loops.train(run, model, optimizer, models.batches(of_rank=0))
    assert isinstance(net[0].weight, DTensor) and mesh.device_mesh.shape == (1, 2)
    loops.assert_weights(model, loops.reference(1)[0])
