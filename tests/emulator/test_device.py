import copy
import multiprocessing
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_hpu._core import bridge
from lightning_hpu.emulator import counts
from tests.processes import BARE

pytestmark = pytest.mark.hpu(env=BARE)

NETWORKS = {
    "convolution": (lambda: nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2)), (3, 2, 8, 8)),
    "transformer": (lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0.2), (5, 3, 8)),
    "recurrent": (lambda: nn.GRUCell(8, 8), (3, 8)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_outputs_and_gradients_equal_the_cpus(name):
    make, shape = NETWORKS[name]
    on_cpu, x = make(), torch.randn(shape)
    on_card = copy.deepcopy(on_cpu).to("hpu")
    outputs = []
    for network, given in ((on_cpu, x), (on_card, x.to("hpu"))):
        torch.manual_seed(1)
        outputs.append(network(given))
        outputs[-1].sin().sum().backward()
    assert outputs[1].device == torch.device("hpu:0")
    grads = [[p.grad for p in network.parameters()] for network in (on_cpu, on_card)]
    torch.testing.assert_close((outputs[1], grads[1]), (outputs[0], grads[0]), check_device=False)


def test_views_share_memory_and_results_can_grow():
    x = torch.zeros(2, 3, device="hpu")
    x[1, 1:].add_(1)
    out = torch.empty(0, device="hpu")
    torch.cat([x, x], out=out)
    assert out.tolist() == [[0, 0, 0], [0, 1, 1]] * 2


@pytest.mark.parametrize(
    "mix",
    [
        lambda card, host: card + host,
        lambda card, host: host.add_(card),
        lambda card, host: host.sum().add_(card.sum()),
        lambda card, host: torch.cat([card, host]),
        lambda card, host: F.linear(host, card),
        lambda card, host: F.embedding(host.long(), card),
    ],
)
def test_mixed_devices_fail(mix):
    with pytest.raises(RuntimeError, match="same device"):
        mix(torch.ones(2, 2, device="hpu"), torch.ones(2, 2))


def test_host_scalars_and_indices_are_allowed():
    assert (torch.arange(3, device="hpu") * torch.tensor(2))[torch.tensor([2])].item() == 4


def test_the_device_api_is_as_strict_as_the_bridges():
    with pytest.raises(RuntimeError, match="no hpu:1"):
        torch.ones(1).to("hpu:1")
    with pytest.raises(TypeError):
        torch.hpu.synchronize(0)
    with pytest.raises(RuntimeError, match="device 0 only"):
        torch.hpu.get_rng_state(1)
    with pytest.raises(TypeError, match="hpu"):
        torch.ones(1, device="hpu").numpy()
    assert not hasattr(torch.hpu, "empty_cache")


def test_wide_types_are_narrowed(lazy):
    assert (torch.ones(1, dtype=torch.float64, device="hpu") + 1e-12).item() == 1
    with pytest.raises(RuntimeError, match="cast Long to Int") if lazy else nullcontext():
        assert torch.tensor([2**31]).to("hpu").item() == 2**31


def test_short_products_accumulate_in_float32_and_refuse_mixed_types():
    a, b = torch.randn(8, 512).bfloat16(), torch.randn(512, 8).bfloat16()
    assert torch.equal((a.to("hpu") @ b.to("hpu")).cpu(), (a.float() @ b.float()).bfloat16())
    with pytest.raises(RuntimeError, match="dtype"):
        a.to("hpu") @ b.float().to("hpu")


def test_the_card_has_random_state_of_its_own():
    torch.manual_seed(3)
    host_state, card_state = torch.get_rng_state(), torch.hpu.get_rng_state()
    first = torch.randn(4, device="hpu").tolist()
    torch.native_dropout(torch.ones(9, device="hpu"), 0.5, True)
    assert torch.equal(torch.get_rng_state(), host_state)
    torch.hpu.set_rng_state(card_state)
    assert torch.randn(4, device="hpu").tolist() == first
    torch.manual_seed(3)
    assert torch.randn(4, device="hpu").tolist() == first


def test_memory_statistics_follow_the_allocator():
    x = torch.empty(1000, device="hpu")
    y = x + 1
    view = y[:10]
    del y
    assert torch.hpu.memory_allocated() == 8000
    del view
    stats = torch.hpu.memory_stats()
    assert (stats["InUse"], stats["MaxInUse"], stats["ActiveAllocs"]) == (4000, 8000, 1)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(stats["Limit"], dtype=torch.uint8, device="hpu")


def test_a_forked_child_cannot_use_the_card():
    def child():
        with pytest.raises(RuntimeError, match="forked"):
            torch.ones(1, device="hpu")

    torch.ones(1, device="hpu")
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(30)
    assert process.exitcode == 0


def test_autocast_follows_the_vendors_lists():
    wide = torch.ones(2, 2, device="hpu")
    short = wide.bfloat16()
    with torch.autocast("hpu"):
        lowered = [wide @ wide, wide * wide, wide.mean(), wide.softmax(0), F.layer_norm(wide, [2]), short + short]
        widened = [short / short, short.exp(), F.mse_loss(short, short), short + wide, torch.cat([short, wide])]
        assert (wide.relu().dtype, short.relu().dtype) == (torch.float32, torch.bfloat16)
    assert {x.dtype for x in lowered} == {torch.bfloat16}
    assert {x.dtype for x in widened} == {torch.float32}


def compilations(function, *arguments):
    """The emulator's count. In eager mode the bridge's own leaves ordinary operators out."""
    torch.hpu.synchronize()
    before = counts()
    with torch.hpu.metrics.metric_localcontext("graph_compilation") as metric:
        function(*arguments)
        torch.hpu.synchronize()
    count = (counts() - before).compilations
    assert dict(metric.stats())["TotalNumber"] == count * bridge.is_lazy()
    return count


def test_each_new_graph_compiles_once(lazy):
    def step(x, factor=2):
        return x.sin() * factor

    x = torch.ones(2, device="hpu")
    per_step = 1 if lazy else 2
    assert [compilations(step, x), compilations(step, x), compilations(step, x, 3)] == [per_step, 0, 0]
    assert compilations(step, x.repeat(2)) == compilations(step, x.bfloat16()) == per_step
    assert compilations(lambda: step(step(x))) == lazy  # a missing boundary is a new graph
    assert [compilations(x.pow, power) for power in (3, 3, 4)] == [1, 0, 1]


@pytest.mark.parametrize(
    ("use", "waits"),
    [
        (lambda x: x.sum().item(), 1),
        (lambda x: bool(x.any()), 1),
        (lambda x: x.cpu(), 1),
        (lambda x: x.nonzero(), 1),
        (lambda x: x.unique(), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: torch.hpu.synchronize(), 1),
        (lambda x: x[x.long()].where(x > 0, 0), 0),
    ],
)
def test_host_synchronisations_are_counted(use, waits):
    x, before = torch.ones(3, device="hpu"), counts()
    use(x)
    assert (counts() - before).host_syncs == waits
