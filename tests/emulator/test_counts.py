"""The bare card counts launches and compilations as the vendor's source says that a card pays for them."""

import pytest
import torch
from torch import nn

from lightning_hpu._core import bridge
from lightning_hpu.emulator import counts
from tests.processes import BARE

pytestmark = pytest.mark.hpu(env=BARE)


def cost_of_a_later_call(work):
    for _ in range(3):
        before, reported = counts(), bridge.compilations()[0]
        work()
        bridge.mark_step()
    cost = counts() - before
    return cost.flushes, cost.compilations, bridge.compilations()[0] - reported


def weights(count):
    made = [nn.Parameter(torch.ones(2).to("hpu")) for _ in range(count)]
    for weight in made:
        weight.grad = torch.ones(2).to("hpu")
    return made


def test_a_long_foreach_call_compiles_every_time_in_eager_mode_and_the_bridge_does_not_say_so(lazy):
    short, long = weights(16), weights(17)
    assert cost_of_a_later_call(lambda: torch._foreach_exp(short)) == (1, 0, 0)
    assert cost_of_a_later_call(lambda: torch._foreach_exp(long)) == (1, int(not lazy), 0)


def test_the_vendors_adamw_and_clipping_are_one_launch_each(lazy):
    many = weights(200)
    optimizer, clipper = bridge.fused_adamw(many), bridge.fused_clip_norm(many, 1.0)
    assert cost_of_a_later_call(optimizer.step) == (1, 0, 0)
    assert cost_of_a_later_call(lambda: clipper.clip_norm(many)) == (1, 0, 0)


def test_pytorchs_foreach_adam_falls_out_of_a_compiled_graph():
    many = [weight.detach() for weight in weights(17)]

    def update():
        torch._foreach_mul_(many, 0.5)
        torch._foreach_addcdiv_(many, torch._foreach_neg(many), torch._foreach_exp(many))

    assert cost_of_a_later_call(torch.compile(update, backend="hpu_backend")) == (3, 1, 0)
    with pytest.raises(Exception, match=r"_foreach_addcdiv.* requires fallback"):
        torch.compile(update, backend="hpu_backend", options={"use_eager_fallback": False})()


@pytest.mark.hpu(env=BARE, lazy=True)
def test_a_replay_is_one_launch():
    x, graph = torch.ones(2).to("hpu"), bridge.hpu().HPUGraph()
    graph.capture_begin()
    x.sin().cos()
    graph.capture_end()
    assert cost_of_a_later_call(graph.replay) == (1, 0, 0)
