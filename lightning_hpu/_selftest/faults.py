"""The faults of a card that the emulator imitates. Each case passes where the fault is present.

Where a card gives a wrong result, the emulator may raise instead, so `goes_wrong` accepts both.
"""

import inspect
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

from lightning_hpu._core import bridge, stalls, torch_internals
from lightning_hpu._core.kernels import gelu
from lightning_hpu._selftest.assumptions import assumption, card, compiles
from lightning_hpu._selftest.cases import EAGER, LAZY, expect, refused

_PAUSE_SECONDS = 2.0

_FAILING_ALONE = """
import os, time, torch, lightning_hpu
lightning_hpu._core.bridge.load()
torch.distributed.init_process_group("hccl")
torch.distributed.barrier()
if os.environ["RANK"] == "1":
    raise ValueError
open("failed", "w").close()
time.sleep(60)
"""


def goes_wrong(work: Callable[[], Any], right: Any) -> None:
    try:
        result = work().tolist()
    except RuntimeError:
        return
    if result == right:
        raise AssertionError(f"the result is right: {result}")


def _tied() -> nn.Module:
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    return model


@assumption(LAZY)
def ties_in_a_move() -> None:
    """A move replaces the parameters. `to` ties them again and makes the old ones stand for them; `cpu` does not."""
    model: Any = _tied()
    old = model[0].bias
    model.to("hpu")
    expect((model[0].bias is old, old.device.type, model[0].weight is model[1].weight), (False, "hpu", True))
    model.cpu()
    expect(model[0].weight is model[1].weight, False)


@assumption(LAZY)
def data_from_another_device() -> None:
    """`p.data = x` with x on another device moves p's old values, and raises if p never went through `to`."""
    layer = nn.Linear(1, 1)
    with refused("`.data` of a parameter that was never moved"):
        layer.bias.data = card([7.0])
    before = layer.to("cpu").bias.item()
    layer.bias.data = card([7.0])
    expect((layer.bias.device.type, layer.bias.item()), ("hpu", before))


@assumption(LAZY)
def checked_parameters() -> None:
    """Reading a module's children and parameters adds to a set on the module."""
    model = nn.ModuleDict({"first": nn.Identity(), "second": nn.Identity()})
    _ = model.first, model.second
    expect("second" in vars(model)["checked_parameters"], True)


@assumption(LAZY)
def lazy_modules() -> None:
    """A `LazyLinear` that is moved before its first call gets no weights."""
    with refused("the first call"):
        nn.LazyLinear(3).to("hpu")(card([[1.0, 2.0]])).cpu()


@assumption()
def wide_integers() -> None:
    """int64 is computed in 32 bits. Eager mode stores all 64, and lazy mode refuses to upload a larger number."""
    expect((card([2**31 - 2]) + 1).tolist(), [2**31 - 1])
    goes_wrong(lambda: card([2**31 - 1]) + 1, [2**31])
    goes_wrong(lambda: card([2.0**32]).long(), [2**32])
    if bridge.is_lazy():
        with refused("the upload of 2**40"):
            card([2**40]).cpu()
    else:
        expect(torch.cat([card([2**40]), card([1])]).tolist(), [2**40, 1])
        goes_wrong(lambda: card([2**40]) > card([1]), [True])


@assumption()
def infinities_in_sorting() -> None:
    """`sort` and `topk` give an infinity an index past the end, as does `argmax` for a 16-bit row of -inf."""
    row = card([1.0] + [-math.inf] * 1500)
    goes_wrong(lambda: row.sort(descending=True).indices.lt(len(row)).all(), True)
    goes_wrong(lambda: row.topk(1200).indices.lt(len(row)).all(), True)
    goes_wrong(lambda: row[1:].bfloat16().argmax(), 0)


@assumption()
def nan_in_maxima() -> None:
    """`max`, `amax`, `maximum`, `min`, the infinity norm and pooling pass over NaN. Sums keep it."""
    x = card([1.0, math.nan, 2.0, 3.0])
    pooled = F.max_pool2d(x.view(1, 2, 2), 2).sum()
    results = [x.max(), x.amax(), x.new_ones(4).maximum(x).sum(), x.min(), x.norm(math.inf), pooled, x.sum()]
    expect([math.isnan(result.item()) for result in results], [False] * 6 + [True])


@assumption()
def nan_in_medians_and_bounds() -> None:
    """`median`, `aminmax` and `clamp` with tensors pass over NaN. `clamp` with one number makes an infinity finite."""
    x, ones = card([1.0, math.nan, 2.0]), card([1.0] * 3)
    expect([math.isnan(result.item()) for result in (x.median(), x.aminmax().max)], [False, False])
    # Lazy mode drops the NaN of the input, and eager mode that of a bound.
    expect(all(math.isnan(a.clamp(min=b).sum().item()) for a, b in ((x, ones), (ones, x))), False)
    expect(card([math.inf]).clamp(min=0).item(), torch.finfo(torch.float32).max)


@assumption(prepare=lambda: os.environ.pop(gelu.VARIABLE, None))
def gelu_by_tanh() -> None:
    """The exact GELU and its gradient are computed in the tanh form."""
    x = torch.tensor([-2.7, -2.0], requires_grad=True)

    def value_and_slope(x: torch.Tensor, form: str) -> torch.Tensor:
        y = F.gelu(x, approximate=form)
        return torch.stack([y[0], torch.autograd.grad(y.sum(), x)[0][1]]).cpu()

    actual = value_and_slope(x.to("hpu"), "none")
    errors = [(actual - value_and_slope(x, form)).abs() for form in ("tanh", "none")]
    expect((errors[0] < errors[1]).tolist(), [True, True])


@assumption(EAGER)
def marked_cpu_scalars() -> None:
    """A CPU tensor without dimensions that has been an operand can no longer be handed to a dispatch mode."""
    scalar = torch.tensor(2.0)
    expect((card([1.0]) * scalar).item(), 2)
    with refused("the scalar under a dispatch mode"), stalls.OperatorWatcher(lambda *_: None):
        scalar.neg()


@assumption(EAGER)
def full_turn_of_roll() -> None:
    """`roll` of a strided tensor by a multiple of its size reads the wrong elements."""
    x = torch.arange(120.0).view(4, 10, 3)
    goes_wrong(lambda: x.to("hpu")[..., 1].roll(0, 1), x[..., 1].tolist())


@assumption(EAGER)
def linear_upsampling() -> None:
    """Linear upsampling in one dimension drifts, unless it is by a power of two."""
    x = torch.randn(1, 2, 9920)
    resized = partial(F.interpolate, size=10_000, mode="linear")
    goes_wrong(lambda: (resized(x.to("hpu")).cpu() - resized(x)).abs().max() < 0.01, True)


@assumption(EAGER)
def nearest_upsampling() -> None:
    """Nearest upsampling in one dimension fails on the result of a batch norm."""
    normalised = nn.BatchNorm1d(4).to("hpu")(torch.randn(2, 4, 8).to("hpu"))
    with refused("the upsampling"):
        F.interpolate(normalised, scale_factor=2).cpu()


@assumption(LAZY)
def wide_kernels() -> None:
    """A kernel of 129 to 255 that spans over half of its input gives a wrong gradient of the input."""
    x, weight = torch.randn(4, 8, 300, requires_grad=True), torch.randn(16, 8, 240)

    def gradient(device: str) -> torch.Tensor:
        return torch.autograd.grad(F.conv1d(x.to(device), weight.to(device)).square().sum(), x)[0]

    goes_wrong(lambda: (gradient("hpu") - gradient("cpu")).norm() < 0.01 * gradient("cpu").norm(), True)


@assumption()
def instance_norm_in_inference() -> None:
    """`instance_norm` fails in inference."""
    with torch.no_grad(), refused("instance_norm"):
        F.instance_norm(torch.randn(2, 4, 8).to("hpu")).cpu()


@assumption(LAZY)
def instance_norm_statistics() -> None:
    """`instance_norm` ignores running statistics."""
    layer = nn.InstanceNorm1d(1, track_running_stats=True).to("hpu")
    layer(card([[[1.0, 3.0]]])).cpu()
    expect(layer.state_dict()["running_mean"].item(), 0)


@assumption()
def window_wider_than_input() -> None:
    """`max_pool1d` fails with a window that is wider than its input."""
    with refused("the pooling"):
        F.max_pool1d(card([[[1.0]]]), 2, ceil_mode=True).cpu()


@assumption(LAZY)
def puts_in_one_graph() -> None:
    """A graph that assigns both by index and by a boolean mask fails to launch."""
    x, rows, mask = torch.zeros(2, 3, 3).to("hpu"), card([0, 1]), torch.eye(3, dtype=torch.bool).to("hpu")
    with refused("the graph"):
        x[:, rows, rows] = 1
        x[:, mask] = x.new_full((), 2)
        x[:, rows, rows].cpu()


@assumption()
def histc_of_integers() -> None:
    """`histc` takes no integers."""
    with refused("histc"):
        card([0, 1, 1], torch.int32).histc(2, 0, 1).cpu()


@assumption()
def softmax_under_autocast() -> None:
    """The bridge's autocast rounds float32's minimum to -inf, so the softmax of a wholly masked row is NaN."""
    with torch.autocast("hpu", torch.bfloat16):
        expect(card([torch.finfo(torch.float32).min] * 2).softmax(0).isnan().tolist(), [True, True])


@assumption()
def fused_attention_mask() -> None:
    """`FusedSDPA` gives its mask no gradient, and a stretch of -inf in the mask spoils the result."""
    x, mask = torch.ones(1, 1, 512, 8).to("hpu").requires_grad_(), card([[[[0.0] * 512]]]).requires_grad_()
    bridge.fused_attention(x, x, x, mask, 0.0, False, None).sum().backward()
    expect((x.grad is None, mask.grad is None), (False, True))
    hiding = card([[[[-math.inf] * 511 + [0.0]]]])
    goes_wrong(lambda: bridge.fused_attention(x, x, x, hiding, 0.0, False, None).isfinite().all(), True)


@assumption(EAGER)
def fused_attention_shapes() -> None:
    """`FusedSDPA` is wrong for contiguous inputs of an earlier call's size in another shape."""

    def agrees(*shape: int) -> Any:
        x = torch.randn(shape)
        fused = bridge.fused_attention(*(x.to("hpu") for _ in "qkv"), None, 0.0, False, None)  # type: ignore[call-arg, arg-type]
        return (fused.cpu() - F.scaled_dot_product_attention(x, x, x)).abs().max() < 0.01

    expect(agrees(16, 2, 8, 16).item(), True)
    goes_wrong(lambda: agrees(8, 2, 16, 16), True)


@assumption()
def plain_attention() -> None:
    """PyTorch's own attention keeps all scores for the backward pass, in float32."""
    x = torch.ones(1, 4, 1024, 8, dtype=torch.bfloat16).to("hpu").requires_grad_()
    before = bridge.hpu().memory_allocated()
    output = F.scaled_dot_product_attention(x, x, x)
    output.cpu()
    expect(bridge.hpu().memory_allocated() - before >= 4 * 1024 * 1024 * 4, True)


@assumption()
def int64_gather() -> None:
    """`gather` and `take_along_dim` fail on int64 data. `index_select` takes it."""
    data, index = card([[5, 6]]), card([[1]])
    expect((data.int().gather(1, index).item(), data.index_select(1, index[0]).item()), (6, 6))
    with refused("gather"):
        data.gather(1, index).cpu()
    with refused("take_along_dim"):
        data.take_along_dim(index, 1).cpu()


@assumption()
def complex_numbers() -> None:
    """A complex tensor is refused."""
    with refused("a complex tensor"):
        (card([1j]) * 2).cpu()


@assumption(LAZY)
def fallback_in_a_capture() -> None:
    """An operator without a kernel runs on the CPU and is counted. Within a capture it raises."""
    x = card([[2.0]])
    x.renorm(2, 0, 1.0).cpu()
    expect(sum(bridge.cpu_fallbacks().values()), 1)
    graph = bridge.hpu().HPUGraph()
    graph.capture_begin()
    with refused("a fallback within a capture"):
        x.renorm(2, 0, 1.0)


@assumption(LAZY)
def foreach_kernels() -> None:
    """The card has foreach kernels, which PyTorch does not choose. Unlike `mul`, they compile each new number."""
    weights: list[torch.Tensor] = [nn.Parameter(card([1.0] * size)) for size in (1, 2)]
    torch.cat(weights).sum().backward()
    with refused("clipping with `foreach=True`"):
        nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
    counts = [compiles(lambda n: torch_internals.foreach_mul(weights, n)[0], number) for number in (0.3, 0.3, 0.4)]
    expect([bool(count) for count in counts], [True, False, True])


@assumption()
def profiler_export() -> None:
    """The bridge's profiler exports to a path alone, and torch 2.13 passes it more."""
    expect(list(inspect.signature(torch.autograd.profiler.profile.export_chrome_trace).parameters), ["self", "path"])


@assumption(EAGER)
def closed_pipes() -> None:
    """Acquiring a card ends Python's ignoring of SIGPIPE."""

    def is_ignored() -> bool:
        mask = Path("/proc/self/status").read_text().partition("SigIgn:")[2].split()[0]
        return bool(int(mask, 16) >> (signal.SIGPIPE - 1) & 1)

    before = is_ignored()
    bridge.hpu().init()
    expect((before, is_ignored()), (True, False))


@assumption(EAGER, ranks=2)
def compiled_all_reduce() -> None:
    """An all-reduce within a compiled graph is wrong for batches above 124."""
    dist.init_process_group("hccl")

    def work(x: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(y := x @ x.new_ones(1024, 1024))
        return y + 1

    compiled = torch.compile(work, backend="hpu_backend", dynamic=False)
    goes_wrong(lambda: compiled(torch.ones(128, 1, 1024).to("hpu")).eq(2049).all(), True)


@assumption(EAGER, ranks=2)
def slices_of_one_storage() -> None:
    """A collective on one slice of a buffer holds up the use of its other slices, and of no other buffer."""
    dist.init_process_group("hccl")
    buffer, other = card([1.0] * 2048), card([1.0] * 1024)

    def seconds(tensor: torch.Tensor) -> float:
        start = time.monotonic()
        tensor.add_(1).cpu()
        return time.monotonic() - start

    for pause in (0, _PAUSE_SECONDS):  # the first round compiles
        dist.barrier()
        time.sleep(pause * dist.get_rank())
        work = dist.all_reduce(buffer[:1024], async_op=True)
        waited = [seconds(tensor) > _PAUSE_SECONDS / 2 for tensor in (other, buffer[1024:])]
        work.wait()
    expect(waited, [False, dist.get_rank() == 0])


@assumption(ranks=2)
def barrier_without_limit() -> None:
    """`barrier` and `destroy_process_group` wait for every rank, past the group's time limit."""
    dist.init_process_group("hccl")
    dist.barrier()
    group, is_late = dist.new_group(timeout=timedelta(seconds=_PAUSE_SECONDS / 2)), dist.get_rank() == 1
    for call in (partial(dist.barrier, group), dist.destroy_process_group):
        start = time.monotonic()
        time.sleep(_PAUSE_SECONDS if is_late else 0)
        call()
        expect(time.monotonic() - start > _PAUSE_SECONDS / 2, True)


@assumption(EAGER, ranks=2)
def barrier_at_exit() -> None:
    """A rank that raises does not end, because the bridge waits for the others as the process exits."""
    process = subprocess.Popen([sys.executable, "-c", _FAILING_ALONE])
    try:
        while not Path("failed").exists() and process.poll() is None:
            time.sleep(0.1)
        time.sleep(3 * _PAUSE_SECONDS)
        expect(process.poll(), None)
        time.sleep(_PAUSE_SECONDS)  # until the other rank has looked too
    finally:
        process.kill()
