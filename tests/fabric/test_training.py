import pytest
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn import functional as F

from lightning_hpu import emulator
from lightning_hpu.fabric import GaudiConfig, HPUDDPStrategy, HPUFastDDPStrategy, HPUFSDPStrategy, SingleHPUStrategy
from tests.fabric.loops import FUSED_EPS, assert_weights, fabric, model_and_optimizer, reference, tied, train, weights
from tests.models import WithOwnExpert, assert_same_weights, batches, mlp, rank


def parallel_strategies(lazy):
    return [HPUDDPStrategy, HPUFastDDPStrategy, *([] if lazy else [HPUFSDPStrategy])]


def check_against_plain_pytorch(strategy, ranks, make_net=mlp, accumulate=1, atol=1e-5, **clipping):
    run = fabric(strategy)
    # Each rank starts from other weights, and must take those of rank 0.
    model, optimizer = run.setup(*model_and_optimizer(make_net, seed=rank()))
    norms = train(run, model, optimizer, accumulate=accumulate, **clipping)
    expected, expected_norms = reference(ranks, make_net, accumulate, **clipping)
    assert {parameter.device.type for parameter in model.parameters()} == {"hpu"}
    assert_weights(model, expected, atol)
    assert norms == pytest.approx(expected_norms, rel=1e-4)


@pytest.mark.hpu(ranks=2)
def test_all_ranks_start_from_the_weights_of_rank_0_and_train_as_plain_adamw(lazy):
    for strategy in parallel_strategies(lazy):
        check_against_plain_pytorch(strategy(), 2, tied, accumulate=3, max_norm=0.1)


@pytest.mark.hpu(ranks=2)
@pytest.mark.parametrize("strategy", ["hpu_ddp", "hpu_fast_ddp"])
def test_what_ddp_is_told_to_ignore_stays_with_its_rank(lazy, strategy):
    run, net = fabric(strategy), WithOwnExpert()
    train(run, *run.setup(net, net.configure_optimizers()))
    assert_same_weights(net, WithOwnExpert.trained_in_plain_pytorch())


@pytest.mark.hpu(ranks=2)
def test_every_switch_keeps_the_result(lazy):
    graphs = {"use_hpu_graphs": True} if lazy else {"torch_compile": True}
    common = {"pipelining_fwd_bwd": True, "non_blocking_data_copy": True, **graphs}
    for strategy in parallel_strategies(lazy):
        fused = {} if strategy is HPUFSDPStrategy else {"use_fused_adam": True, "use_fused_clip_norm": True}
        check_against_plain_pytorch(
            strategy(gaudi_config=GaudiConfig(**common, **fused)), 2, atol=FUSED_EPS if fused else 1e-5, max_norm=0.1
        )


@pytest.mark.hpu
def test_the_switches_take_effect(lazy, monkeypatch):
    from habana_frameworks.torch.hpex import normalization, optimizers

    calls = []

    def count(owner, name):
        stock = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: calls.append(name) or stock(*args))

    class Counted(nn.Linear):
        def forward(self, x):
            if not torch.compiler.is_compiling():
                calls.append("python")
            return super().forward(x)

    count(optimizers.FusedAdamW, "step")
    count(normalization.FusedClipNorm, "clip_norm")
    config = GaudiConfig(use_fused_adam=True, use_fused_clip_norm=True, use_hpu_graphs=lazy, torch_compile=not lazy)
    run = fabric(SingleHPUStrategy(gaudi_config=config))
    net, optimizer = model_and_optimizer(lambda: Counted(8, 8))
    train(run, *run.setup(net, optimizer), max_norm=1)
    assert (calls.count("step"), calls.count("clip_norm"), calls.count("python")) == (6, 6, 2 if lazy else 0)


@pytest.mark.hpu(ranks=2)
def test_every_precision(lazy):
    exact, _ = reference(2)
    for strategy in parallel_strategies(lazy):
        for precision, dtype in {
            "bf16-mixed": torch.bfloat16,
            "16-mixed": torch.float16,
            "bf16-true": torch.bfloat16,
        }.items():
            if (strategy, precision) == (HPUFSDPStrategy, "16-mixed"):
                with pytest.raises(MisconfigurationException, match="no loss scaling"):
                    fabric(strategy(), precision=precision)
                continue
            run, seen = fabric(strategy(), precision=precision), set()
            net, optimizer = model_and_optimizer()
            net[0].register_forward_hook(lambda *call, seen=seen: seen.add(call[-1].dtype))
            model, optimizer = run.setup(net, optimizer)
            norms = train(run, model, optimizer, max_norm=100, error_if_nonfinite=False)
            assert seen == {dtype} and model(torch.ones(1, 8, device=run.device)).dtype == torch.float32
            assert {p.dtype for p in model.parameters()} == {dtype if precision == "bf16-true" else torch.float32}
            assert norms == pytest.approx(reference(2, max_norm=100)[1], rel=0.05)
            assert_weights(model, exact, atol=0.05)


@pytest.mark.hpu(ranks=2)
def test_no_backward_sync_saves_the_collectives(lazy):
    for strategy in (HPUDDPStrategy, HPUFastDDPStrategy):
        run = fabric(strategy())
        model, optimizer = run.setup(*model_and_optimizer())
        train(run, model, optimizer)
        before = emulator.counts()
        train(run, model, optimizer, accumulate=3)
        assert (emulator.counts() - before).collectives == 2


@pytest.mark.hpu(lazy=True)
def test_a_steady_loop_compiles_nothing_and_never_waits():
    run = fabric()
    model, optimizer = run.setup(*model_and_optimizer())
    train(run, model, optimizer)
    before = emulator.counts()
    train(run, model, optimizer)
    assert ((emulator.counts() - before).compilations, (emulator.counts() - before).host_syncs) == (0, 0)

    before = emulator.counts()
    with torch.no_grad():
        outputs = [model(run.to_device(x)) for x, _ in batches()]
    assert (emulator.counts() - before).flushes == len(outputs)


@pytest.mark.hpu(ranks=2)
def test_fsdp_frees_the_whole_weights_and_refuses_an_optimizer_that_holds_them():
    run = fabric("fsdp")
    net, forgotten = model_and_optimizer(lambda: nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))))
    size, before = 4 * sum(p.numel() for p in net.parameters()), torch.hpu.memory_allocated()
    model = run.setup(net)
    assert torch.hpu.memory_allocated() - before < 0.6 * size
    run.backward(model(torch.ones(1, 256, device=run.device)).sum())
    with pytest.raises(MisconfigurationException, match="before it was sharded"):
        forgotten.step()


@pytest.mark.hpu(ranks=2)
def test_fsdp_builds_a_model_from_the_meta_device():
    run = fabric("fsdp")
    with run.init_module(empty_init=True):
        net = mlp()
    model = run.setup_module(net)
    optimizer = run.setup_optimizers(torch.optim.AdamW(model.parameters()))
    start = weights(model)
    train(run, model, optimizer)
    assert all(value.isfinite().all() and not value.equal(start[name]) for name, value in weights(model).items())


@pytest.mark.hpu(ranks=2)
def test_ddp_refuses_a_converted_model_until_it_is_set_up_again(lazy):
    run = fabric("hpu_ddp")
    net, optimizer = model_and_optimizer()
    first, stepper = run.setup(net, optimizer)
    net.bfloat16().float()
    with pytest.raises(MisconfigurationException, match="no longer averages"):
        train(run, first, stepper)
    optimizer.zero_grad()
    net.load_state_dict(model_and_optimizer()[0].state_dict())
    train(run, run.setup_module(net), stepper)
    assert_weights(net, reference(2)[0])


@pytest.mark.hpu(ranks=2)
def test_a_line_search_follows_the_loss_of_all_ranks(lazy):
    def search(net, optimizer, backward, x, y):
        def closure():
            optimizer.zero_grad()
            loss = F.mse_loss(net(x), y)
            backward(loss)
            return loss.item()

        for _ in range(2):
            optimizer.step(closure)

    def make():
        net, _ = model_and_optimizer()
        return net, torch.optim.LBFGS(net.parameters(), max_iter=4, line_search_fn="strong_wolfe")

    plain, optimizer = make()
    joined = map(torch.cat, zip(batches(of_rank=0)[0], batches(of_rank=1)[0], strict=True))
    search(plain, optimizer, torch.Tensor.backward, *joined)
    for strategy in (HPUDDPStrategy, HPUFastDDPStrategy):
        run = fabric(strategy())
        model, optimizer = run.setup(*make())
        search(model, optimizer, run.backward, *run.to_device(batches()[0]))
        assert_weights(model, plain, atol=1e-4)


@pytest.mark.hpu(ranks=2)
def test_fast_ddp_keeps_buffers_and_lbfgs_equal_on_all_ranks(lazy):
    run = fabric("fast_ddp")
    net = mlp(nn.BatchNorm1d(8))
    model, optimizer = run.setup(net, torch.optim.LBFGS(net.parameters(), max_iter=3, line_search_fn="strong_wolfe"))
    x, y = run.to_device(batches()[0])

    def closure():
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        run.backward(loss)
        return loss

    assert optimizer.step(closure) > run.all_reduce(closure().detach())
    optimizer.step(closure)
    torch.testing.assert_close(weights(model), run.broadcast(weights(model)), atol=0, rtol=0)


@pytest.mark.hpu(ranks=2)
def test_a_lightning_modules_step_runs_under_autocast(lazy):
    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def training_step(self, x):
            self.seen = self.net(x).dtype, self.device.type

    for strategy in parallel_strategies(lazy):
        run = fabric(strategy(), precision="bf16-mixed")
        model = run.setup(Model())
        model.training_step(torch.ones(1, 8, device=run.device))
        assert model.seen == (torch.bfloat16, "hpu")


@pytest.mark.hpu(ranks=2)
def test_reductions_are_exact():
    run = fabric()
    assert run.all_reduce(torch.tensor(2**24 + rank()), reduce_op="sum").item() == 2**25 + 1
    assert run.all_reduce(float(rank())).item() == 0.5
    assert run.all_gather(rank()).tolist() == [0, 1]
