"""What the self-test's cases, which must also pass on a card, cannot say of the bare emulator."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_hpu.emulator import counts
from tests.processes import BARE

pytestmark = pytest.mark.hpu(env=BARE)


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
    results = [large.sum(), large.max(), large.sort().values, large // 2, large.where(large > 0, 0)]
    assert [result.tolist() for result in results] == [1, 1, [0, 1], [0, 0], [0, 1]]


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
