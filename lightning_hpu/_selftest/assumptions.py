"""What the emulator assumes about one card and its bridge. Each docstring is a claim, and its function tests it."""

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_hpu import emulator
from lightning_hpu._core import bridge, stalls, torch_internals
from lightning_hpu._selftest.cases import BOTH, EAGER, LAZY, Case, expect, refused

CASES: list[Case] = []
_TIMED_CALLS = 21


def assumption(modes: tuple[str, ...] = BOTH, **options: Any) -> Callable[[Any], Any]:
    def add(test: Any) -> Any:
        CASES.append(Case(test.__name__, test.__doc__, test, modes, fixes=False, **options))
        return test

    return add


def card(values: Any, dtype: torch.dtype | None = None) -> Tensor:
    return torch.tensor(values, dtype=dtype).to("hpu")


def compiles(work: Callable[..., Tensor], *arguments: Any) -> int:
    bridge.hpu().synchronize()
    before = bridge.compilations()[0]
    work(*arguments).cpu()
    return bridge.compilations()[0] - before


@assumption()
def loading() -> None:
    """Loading the bridge fixes the mode and sets MASTER_PORT; counting cards and seeding acquire none."""
    lazy = os.environ[bridge.MODE] == "1"
    os.environ[bridge.MODE] = str(int(not lazy))
    bridge.card_count()
    torch.manual_seed(0)
    expect((bridge.is_lazy(), os.environ["MASTER_PORT"], bridge.hpu().is_initialized()), (lazy, "12345", False))


@assumption()
def forking() -> None:
    """A process that has loaded the bridge and counted its cards can fork one that takes a card."""
    bridge.card_count()
    child = multiprocessing.get_context("fork").Process(target=lambda: expect((card([1.0]) + 1).item(), 2))
    child.start()
    child.join()
    expect(child.exitcode, 0)


@assumption()
def devices() -> None:
    """The card is `hpu:0`. `hpu:1` and mixing with CPU tensors are refused; CPU scalars and indices are not."""
    x = card([1.0, 2.0])
    expect((str(x.device), (x * torch.tensor(2))[torch.tensor([1])].item()), ("hpu:0", 4))
    with refused("hpu:1"):
        (torch.ones(1).to("hpu:1") + 1).cpu()
    with refused("adding a CPU tensor"):
        (x + torch.ones(2)).cpu()


@assumption()
def number_formats() -> None:
    """float64 is computed as float32, and bfloat16 products accumulate in float32."""
    expect((card(1.0, torch.float64) + 1e-12).item(), 1)
    ones = torch.ones(1, 1024, dtype=torch.bfloat16).to("hpu")
    expect((ones @ ones.T).item(), 1024)  # a bfloat16 sum would stop at 256


@assumption()
def random_state() -> None:
    """The card draws from a CPU generator of its own, which `torch.manual_seed` seeds and a saved state restores."""
    torch.manual_seed(3)
    host, state = torch.get_rng_state(), bridge.hpu().get_rng_state()
    first = torch.randn(4, device="hpu").tolist()
    expect((state.shape, torch.equal(torch.get_rng_state(), host)), (host.shape, True))
    for rewind in (lambda: bridge.hpu().set_rng_state(state), lambda: torch.manual_seed(3)):
        rewind()
        expect(torch.randn(4, device="hpu").tolist(), first)


@assumption()
def memory() -> None:
    """`memory_stats` has `Limit`, `InUse` and `MaxInUse`, in bytes, and a non-blocking upload arrives whole."""
    x = torch.ones(2**20).to("hpu", non_blocking=True)
    expect(x.sum().item(), 2**20)
    stats = bridge.hpu().memory_stats()
    expect(x.nbytes <= stats["InUse"] <= stats["MaxInUse"] <= stats["Limit"], True)


@assumption()
def autocast() -> None:
    """Autocast lowers `matmul`, `mul`, `mean`, `softmax` and `layer_norm`, and widens `div`, `exp` and losses."""
    wide = card([[1.0, 2.0]] * 2)
    short = wide.bfloat16()
    with torch.autocast("hpu", torch.bfloat16):
        lowered = [wide @ wide, wide * wide, wide.mean(), wide.softmax(0), F.layer_norm(wide, [2])]
        widened = [short / short, short.exp(), F.mse_loss(short, short), short + wide]
    expect([x.dtype for x in lowered + widened], [torch.bfloat16] * 5 + [torch.float32] * 4)


def _write_list() -> None:
    Path("ops").write_text("relu\ntanh \n")
    os.environ[bridge.BF16_OPS] = "ops"


@assumption(prepare=_write_list)
def autocast_lists() -> None:
    """An operator list replaces the default one, and its lines are not trimmed."""
    x = card([[1.0]])
    with torch.autocast("hpu", torch.bfloat16):
        expect([x.relu().dtype, x.tanh().dtype, (x @ x).dtype], [torch.bfloat16, torch.float32, torch.float32])


@assumption(LAZY)
def new_shapes() -> None:
    """A new shape or dtype compiles, and a known one does not."""
    inputs = [card([1.0] * 2), card([2.0] * 2), card([1.0] * 3), card([1.0] * 3, torch.bfloat16), card([3.0] * 2)]
    expect([bool(compiles(torch.sin, x)) for x in inputs], [True, False, True, True, False])


@assumption(LAZY)
def scalars() -> None:
    """A new Python number does not recompile `add`, `sub`, `mul`, `div`, `addcmul` or `gt`, but does `leaky_relu`."""
    x = card([1.0, 2.0])
    calls: dict[str, Any] = {name: getattr(x, name) for name in ("add", "sub", "mul", "div", "gt")}
    calls |= {"addcmul": lambda n: x.addcmul(x, x, value=n), "leaky_relu": lambda n: F.leaky_relu(x, n)}
    again = [name for name, call in calls.items() if [compiles(call, n) for n in (0.3, 0.4, 0.6)][-1]]
    expect(again, ["leaky_relu"])


@assumption(EAGER)
def eager_compilations() -> None:
    """In eager mode the bridge counts the compilation of a compiled graph, and not that of an ordinary operator."""
    x, compiled = card([1.0] * 2), torch.compile(lambda x: x.sin().cos(), backend="hpu_backend", dynamic=False)
    expect([bool(compiles(work, x)) for work in (torch.sin, compiled, compiled)], [False, True, False])


@assumption(EAGER)
def long_lists() -> str:
    """A foreach call of over 16 tensors compiles at every call. This case reports the times that show it."""

    def seconds(count: int) -> float:
        tensors, times = [card([1.0] * 256) for _ in range(count)], []
        for _ in range(_TIMED_CALLS):
            bridge.hpu().synchronize()
            start = time.perf_counter()
            torch_internals.foreach_add_(tensors, 1.0)
            bridge.hpu().synchronize()
            times.append(time.perf_counter() - start)
        expect(tensors[-1][0].item(), 1 + _TIMED_CALLS)
        return statistics.median(times)

    short, long = seconds(8), seconds(64)
    if emulator.is_active():
        return "Emulated time says nothing about a card."
    return (
        f"A list of 8 takes {short * 1e3:.3g} ms, and one of 64 takes {long * 1e3:.3g} ms: {long / short:.0f} times as"
        " long. Far over 8 times confirms the claim."
    )


@assumption(EAGER)
def eager_within_compiled() -> None:
    """`hpu_backend` runs `_foreach_addcdiv` outside its graph, and with `use_eager_fallback=False` refuses it."""

    def compiled(name: str) -> Tensor:
        operator, x = torch_internals.operator(f"aten::_foreach_{name}"), card([2.0])
        lists = [[x]] * (3 if "addc" in name else 2)
        work = torch.compile(lambda: operator(*lists)[0], backend="hpu_backend", options={"use_eager_fallback": False})
        return work().cpu()

    expect(compiled("mul.List").item(), 4)
    with refused("a compiled `_foreach_addcdiv`"):
        compiled("addcdiv.Scalar")


@assumption(LAZY)
def lazy_graphs() -> None:
    """All up to a flush is one graph: a longer sequence of known operators, or another view offset, is a new one."""
    x = card([[1.0], [2.0]])
    work = [
        lambda: x[0].sin().cos(),
        lambda: x[0].sin().cos(),
        lambda: x[0].sin().cos().sin(),
        lambda: x[1].sin().cos(),
    ]
    expect([compiles(one) for one in work], [1, 0, 1, 1])


@assumption()
def watching() -> None:
    """A dispatch mode sees the card's operators, as `check` and `use_hpu_graphs` need."""
    x, seen = card([1.0, 0.0]), []
    with stalls.OperatorWatcher(lambda *call: seen.append(stalls.classify(*call))):
        x.nonzero()
        x.sum().item()
    expect([stall for stall in seen if stall], ["dynamic_shape", "host_read"])


@assumption()
def events() -> None:
    """The bridge's events are `torch.Event`s, which `torch.accelerator` can wait for. In 1.19 they are not."""
    expect(isinstance(bridge.hpu().current_stream().record_event(), torch.Event), True)


@assumption(EAGER)
def no_graphs_when_eager() -> None:
    """Eager mode captures no HPU graph."""
    with refused("a capture"):
        bridge.hpu().HPUGraph().capture_begin()


@assumption(LAZY)
def no_compiling_when_lazy() -> None:
    """Lazy mode has no `hpu_backend`."""
    with refused("torch.compile"):
        torch.compile(lambda x: x.sin(), backend="hpu_backend")(card([1.0])).cpu()


@assumption(LAZY)
def replay() -> None:
    """A capture also executes. A replay reads and writes the tensors of the capture, and captures do not nest."""
    x, graph, inner = card([1.0]), bridge.hpu().HPUGraph(), bridge.hpu().HPUGraph()
    graph.capture_begin()
    y = x * 2
    graph.capture_end()
    expect(y.item(), 2)
    x.copy_(card([5.0]))
    graph.replay()
    expect(y.item(), 10)
    inner.capture_begin()
    with refused("a nested capture"):
        graph.capture_begin()


@assumption(LAZY)
def destroying_a_graph() -> None:
    """Destroying any graph ends the capture of another."""
    old, interrupted, new = (bridge.hpu().HPUGraph() for _ in range(3))
    interrupted.capture_begin()
    del old
    new.capture_begin()  # would be nested
    new.capture_end()


@assumption(LAZY)
def graph_cache() -> None:
    """`wrap_in_hpu_graph` skips Python, overwrites earlier outputs, and ignores a change of training mode."""
    module = bridge.hpu().wrap_in_hpu_graph(nn.Dropout(0.5))
    first = module(card([1.0] * 64))
    second = module.eval()(card([3.0] * 64))
    expect((set(second.tolist()), first.tolist()), ({0, 6}, second.tolist()))


@assumption()
def fused_kernels() -> None:
    """`FusedAdamW` adds an eps of 1e-6 before the bias correction; `FusedClipNorm` returns the norm in shape (1,)."""
    weight = nn.Parameter(card([1.0] * 4))
    weight.grad = card([1e-6] * 4)
    optimizer = bridge.fused_adamw([weight])
    optimizer.param_groups[0]["lr"] = 1.0
    optimizer.step()
    root = 0.001**0.5
    expect((round(weight[0].item(), 3), optimizer.param_groups[0]["step"]), (round(1 - root / (root + 1), 3), 1))
    weight.grad = card([2.0] * 4)
    norm = bridge.fused_clip_norm([weight], 1.0).clip_norm([weight])
    expect((norm.round(decimals=3).tolist(), round(weight.grad[0].item(), 3)), ([4], 0.5))


@assumption(LAZY)
def patches_to_torch() -> None:
    """In lazy mode `torch.save` unties tensors, submodules get hooks, and `to` changes the class of parameters."""
    layer = nn.Sequential(nn.Linear(1, 1)).to("hpu").to("hpu")[0]  # the move itself makes plain parameters
    torch.save([layer.weight, layer.weight], "file.pt")
    first, second = torch.load("file.pt")
    expect(first.data_ptr() == second.data_ptr(), False)
    expect((bool(torch_internals.module_hooks(layer)), type(layer.weight).__name__), (True, "HabanaParameterWrapper"))
