"""What the self-test's cases, which must also pass on a card, cannot say of the bare emulator."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_hpu.emulator import counts
from tests.processes import BARE

pytestmark = pytest.mark.hpu(env=BARE)

WRAPS = r"32 bits.* 2\*\*31 .* Keep such numbers on the host"


def card(values, dtype=None):
    return torch.tensor(values, dtype=dtype).to("hpu")


def test_what_a_card_gets_right_stays_right(lazy):
    row = card([1.0, -math.inf, 2.0])
    assert row.sort().values.tolist() == [-math.inf, 1, 2]
    assert row.sort().indices.tolist() == [3, 0, 2]
    assert row.sort(stable=True).indices.tolist() == [1, 0, 2]
    assert (row.topk(2).indices.tolist(), row.bfloat16().argmax().item(), row[1:2].argmax().item()) == ([2, 0], 2, 0)
    assert (card([2**31 - 2]) + 1).item() == 2**31 - 1
    assert (card([1.0]) * 2**40).item() == 2**40
    assert row.gather(0, card([2])).item() == 2


def test_eager_mode_keeps_large_integers_until_it_computes():
    large = card([2**40, 2**40 + 1])
    assert (large.clone().tolist(), (large == large[0]).tolist()) == ([2**40, 2**40 + 1], [True, False])
    assert ((large - large[0]).tolist(), large.where(large == 0, 7).tolist()) == ([0, 1], [7, 7])
    assert (large * 1.0).tolist() == (large / 1).tolist() == [2**40] * 2
    for work in (torch.max, torch.argsort, lambda x: x % 3, lambda x: x > 0, lambda x: x.index_select(0, card([1]))):
        with pytest.raises(RuntimeError, match=WRAPS):
            work(large)


def test_a_result_past_32_bits_raises_with_its_remedy(lazy):
    works = [
        lambda x: x + x,
        lambda x: x.add_(2**30),
        lambda x: -x - x - 1,
        lambda x: x * x,
        lambda x: x << 1,
        lambda x: x.sum(),
        lambda x: x.int().cumsum(0),
        lambda x: (x * 2.0).long(),
        lambda x: torch._foreach_mul_([x], 2),
        lambda x: torch.arange(2**31 - 1, 2**31 + 1, device="hpu"),
        (lambda x: x.fill_(2**31)) if lazy else torch.compile(lambda x: x * 2, backend="hpu_backend"),
    ]
    for work in works:
        with pytest.raises(RuntimeError, match=WRAPS):
            work(card([2**30, 2**30]))


def test_what_is_harmless_on_a_card_does_not_raise(lazy):
    distances = card([0, 4])
    buckets = 8 + distances.float().log().long()  # as T5 does, for a distance of 0 too
    assert torch.where(distances < 1, distances, buckets.minimum(card(15))).tolist() == [0, 9]
    assert (distances < 2**40).all() and distances.clamp(max=2**63 - 1).tolist() == [0, 4]
    assert (card([2**30], torch.int32) * 2).item() == -(2**31)  # as on a CPU


@pytest.mark.hpu(lazy=True, env=BARE)
def test_calls_that_would_stop_a_card_raise(monkeypatch):
    with pytest.raises(RuntimeError, match="can stop the card"):
        nn.Conv2d(1, 1, 44).to("hpu")(torch.ones(1, 1, 54, 54).to("hpu"))
    card([0.0]).exponential_(generator=torch.Generator())
    monkeypatch.setenv("PT_HPU_ENABLE_LAZY_COLLECTIVES", "true")
    card([0.0]).exponential_()
    with pytest.raises(RuntimeError, match="crashes under lazy collectives"):
        card([0.0]).exponential_(generator=torch.Generator())


@pytest.mark.parametrize(
    "make", [lambda x: x.cfloat(), torch.view_as_complex, torch.fft.rfft, lambda x: torch.polar(x, x), lambda x: x * 1j]
)
def test_no_way_leads_to_a_complex_tensor(make):
    with pytest.raises(RuntimeError, match="Complex datatype is not supported"):
        make(card([1.0, 2.0]))


def test_pinned_memory_says_so():
    pinned = torch.zeros(16).pin_memory()
    assert (pinned.is_pinned(), pinned[4:].is_pinned(), pinned.clone().is_pinned()) == (True, True, False)


def test_an_event_can_be_given_to_torchs_own_stream():
    event = torch.hpu.current_stream().record_event()
    torch.accelerator.current_stream().wait_event(event)
    assert isinstance(event, torch.Event) and event.query()


@pytest.mark.hpu(lazy=True, env=BARE)
def test_a_graph_that_has_captured_nothing_replays_nothing():
    before = counts()
    torch.hpu.HPUGraph().replay()
    assert (counts() - before).flushes == 0


@pytest.mark.hpu(lazy=True, env=BARE)
def test_a_parameter_from_before_a_move_stands_for_the_new_one():
    layer = nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1)
    before = layer.to("hpu").weight.item()
    layer(card([2.0])).backward()
    optimizer.step()
    assert layer.weight.item() == pytest.approx(before - 2)
    assert type(nn.Parameter(optimizer.param_groups[0]["params"][0])) is nn.Parameter


@pytest.mark.hpu(ranks=2, env=BARE)
def test_a_collective_stalls_the_rest_of_its_storage_until_it_is_awaited():
    dist.init_process_group("hccl")
    buffer, stalls = card([1.0] * 4), []
    for is_awaited in (False, True):
        work, before = dist.all_reduce(buffer[:2], async_op=True), counts()
        if is_awaited:
            work.wait()
        buffer[2:].add_(1)
        stalls.append((counts() - before).collective_stalls)
    assert (stalls, buffer.tolist()) == ([1, 0], [4, 4, 3, 3])
