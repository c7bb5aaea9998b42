"""Every operator that the plugin replaces is held to the CPU on PyTorch's own samples, with NaN and infinities added.

The operators are read from what gets registered, so a new fix fails here until some sample reaches it. Attention, the
foreach operators and autocast have tests of their own.
"""

import importlib
import math
import warnings
from collections import defaultdict
from contextlib import contextmanager

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import lightning_hpu
from lightning_hpu._core.kernels import dispatch

pytestmark = pytest.mark.hpu(cards=0, env={"PT_HPU_AUTOLOAD": "0"})

# Entries of `op_db` that reach a replaced operator under another name.
OTHER_NAMES = {"argsort", "msort", "take_along_dim", "index_put", "linalg.vector_norm"}
OTHER_NAMES |= {f"nn.functional.{name}" for name in ("gelu", "instance_norm", "max_pool1d", "max_pool2d", "max_pool3d")}
OTHER_NAMES |= {f"nn.functional.interpolate.{mode}" for mode in ("linear", "nearest", "nearest-exact")}
# Only direct calls reach these.
DIRECT_CALLS = [
    ("norm.Scalar", math.inf),
    ("norm.ScalarOpt_dtype", -math.inf, {"dtype": torch.float32}),
    ("norm.ScalarOpt_dim_dtype", math.inf, [1], False, {"dtype": torch.float32}),
    ("clamp.default", 0.5),
    ("clamp.default", None, 0.5),
    ("clamp_min.default", 0.5),
    ("clamp_max.default", 0.5),
]
SPECIAL = torch.tensor([math.nan, math.inf, -math.inf])
TYPES = (torch.float32, torch.bfloat16, torch.int64)


class Fixes:
    """Loads the bridge so that all fixes are needed, and notes the operators and the calls that they get."""

    def __init__(self):
        self.operators, self.calls, register = set(), defaultdict(list), dispatch.register

        def noting(library, op, key, kernel, **options):
            def noted(keys, *args, **kwargs):
                if not dispatch._thread.is_in_fix:
                    self.calls[op].append((args, kwargs))
                return kernel(keys, *args, **kwargs)

            is_ours = "foreach" not in op.name() and "attention" not in op.name()
            self.operators |= {op} if is_ours else set()
            register(library, op, key, torch.compiler.disable(noted) if is_ours else kernel, **options)

        lightning_hpu.emulate(1)
        importlib.import_module("lightning_hpu.emulator.runtime").core.forces_tanh()  # too late for the variable
        dispatch.register = noting
        importlib.import_module("habana_frameworks.torch")
        warnings.simplefilter("ignore")
        torch.backends.mkldnn.enabled = False  # its GELU of infinity is NaN, unlike PyTorch's own and CUDA's

    def entries(self):
        # Importing this changes torch's global settings, so only a forked process may.
        from torch.testing._internal.common_methods_invocations import op_db

        names = {op.overloadpacket.__name__ for op in self.operators} | OTHER_NAMES
        return [entry for entry in op_db if entry.name in names or entry.full_name in names]

    def cases(self, most):
        """Up to `most` samples of each entry, in each type, as they are and with special values."""
        for entry in self.entries():
            # `sample_inputs` would read the stack and seed every device for each sample.
            samples = entry.sample_inputs_func(entry, "cpu", torch.float32, False)
            samples = [sample for sample in samples if reaches_a_fix(entry, sample)]
            for sample in samples[:: -(-len(samples) // most) or 1]:
                for dtype in (dtype for dtype in TYPES if is_comparable(entry, dtype)):
                    args, kwargs = converted(((sample.input, *sample.args), sample.kwargs), dtype)
                    if dtype != torch.bfloat16:
                        yield entry.full_name, entry.op, args, kwargs
                    if dtype != torch.int64:
                        yield entry.full_name, entry.op, with_special_values(args), kwargs
        for name, *args in DIRECT_CALLS:
            packet, overload = name.split(".")
            options = args.pop() if isinstance(args[-1], dict) else {}
            op = getattr(getattr(torch.ops.aten, packet), overload)
            yield name, op, with_special_values((torch.randn(6, 3), *args)), options


def reaches_a_fix(entry, sample):
    if torch.float64 in (*sample.kwargs.values(), *(getattr(x, "dtype", None) for x in sample.args)):
        return False  # a card has no such type
    return sample.input.dim() == 3 if entry.name == "nn.functional.interpolate" else entry.full_name != "norm.nuc"


def is_comparable(entry, dtype):
    """The CPU's `histc` rounds its bins in bfloat16."""
    return entry.supports_dtype(dtype, "cpu") and (entry.name, dtype) != ("histc", torch.bfloat16)


def converted(values, dtype):
    return tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, values)


def with_special_values(args):
    def spoilt(x):
        if not x.is_floating_point():
            return x
        return torch.where(torch.rand(x.shape) < 0.2, SPECIAL[torch.randint(3, x.shape)].to(x.dtype), x)

    return tree_map_only(torch.Tensor, spoilt, args)


def copied(values, device):
    return tree_map_only(torch.Tensor, lambda x: x.detach().to(device, copy=True), values)


def outcome(function, args, kwargs, device):
    """The results and the gradients, or the kind of the error."""
    args, kwargs = copied((args, kwargs), device)
    try:
        return function(*args, **kwargs), args, kwargs
    except (RuntimeError, IndexError, ValueError, TypeError) as error:
        return Refusal(error)


class Refusal:
    def __init__(self, error):
        self.text = f"{type(error).__name__}: {error}"[:300]


def with_gradients(function, name):
    def run(*args, **kwargs):
        weights = args[:1] if "instance_norm" in name else args  # the next are running statistics
        inputs = [x.requires_grad_() for x in weights if torch.is_tensor(x) and x.is_floating_point()]
        results = tree_leaves(function(*args, **kwargs))
        outputs = [x for x in results if x.requires_grad and "NotImplemented" not in type(x.grad_fn).__name__]
        if not outputs or name in ("histc", "aminmax"):
            return results
        slopes = [torch.linspace(1, 2, x.numel()).view(x.shape).to(x) for x in outputs]
        return results, torch.autograd.grad(outputs, inputs, slopes, materialize_grads=True)

    return run


@contextmanager
def all_must_agree():
    differences = defaultdict(list)

    def compare(name, expected, actual):
        if isinstance(expected, Refusal) or isinstance(actual, Refusal):
            if not (isinstance(expected, Refusal) and isinstance(actual, Refusal)):
                differences[name].append(f"{getattr(expected, 'text', 'fine')} / {getattr(actual, 'text', 'fine')}")
            return
        expected, actual = ([x for x in tree_leaves(one) if torch.is_tensor(x)] for one in (expected, actual))
        is_composed = any(word in name for word in ("gelu", "instance_norm", "linear1d", ".linear"))
        if is_composed:  # the order of a sum decides between an infinity and NaN
            expected, actual = tree_map_only(torch.Tensor, lambda x: x.cpu() + x.cpu() * 0, (expected, actual))
        is_short = any(x.dtype == torch.bfloat16 for x in expected)
        tolerance = (0.05 if is_short else 1e-4) if is_composed else (0.02 if is_short else 1e-5)
        try:
            torch.testing.assert_close(
                actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True, check_device=False
            )
        except AssertionError as error:
            differences[name].append(f"{[(tuple(x.shape), x.dtype) for x in expected]}: {error}")

    yield compare
    assert not differences, "\n".join(f"{name}, {len(found)} times: {found[0]}" for name, found in differences.items())


def compare_calls(compare, name, function, args, kwargs):
    compare(name, *(outcome(function, args, kwargs, device) for device in ("cpu", "hpu")))


def writing_calls(fixes):
    """For each operator that writes to an argument, the calls that the samples made of its plain form."""

    def inputs(op):
        return op.overloadpacket.__name__.rstrip("_"), [
            (a.name, str(a.type)) for a in op._schema.arguments if not a.is_out
        ]

    plain = {str(inputs(op)): op for op in fixes.operators if not op._schema.is_mutable}
    for op in sorted((op for op in fixes.operators if op._schema.is_mutable and str(inputs(op)) in plain), key=str):
        calls, source = list(fixes.calls[plain[str(inputs(op))]]), plain[str(inputs(op))]
        for args, kwargs in copied(calls[:: -(-len(calls) // 12) or 1], "cpu"):
            if isinstance(made := outcome(source, args, kwargs, "cpu"), Refusal):
                continue
            names = [argument.name for argument in op._schema.arguments if argument.is_out]
            outs = {name: torch.zeros_like(x) for name, x in zip(names, tree_leaves(made[0]), strict=False)}
            yield op, args, kwargs, outs


def test_values_gradients_and_errors(lazy):
    fixes = Fixes()
    torch.manual_seed(0)
    with all_must_agree() as compare:
        for name, function, args, kwargs in fixes.cases(most=30):
            compare_calls(compare, name, with_gradients(function, name), args, kwargs)
            with torch.inference_mode():
                compare_calls(compare, name, function, args, kwargs)
        for op, args, kwargs, outs in writing_calls(fixes):
            compare_calls(compare, op.name(), op, args, kwargs | outs)
            for changed in (lambda x: x.new_zeros(0), torch.Tensor.int) if outs else ():
                compare_calls(compare, op.name(), op, args, kwargs | tree_map_only(torch.Tensor, changed, outs))
        for entry in (entry for entry in fixes.entries() if entry.error_inputs_func):
            for sample in (error.sample_input for error in entry.error_inputs_func(entry, "cpu")):
                compare_calls(
                    compare, f"errors of {entry.full_name}", entry.op, (sample.input, *sample.args), sample.kwargs
                )
    assert {op for op in fixes.operators if not fixes.calls[op]} == set()


@pytest.mark.slow
def test_compiled_values_and_gradients():
    fixes, groups = Fixes(), defaultdict(list)
    torch.manual_seed(0)
    for name, function, args, kwargs in fixes.cases(most=3):
        if not isinstance(outcome(with_gradients(function, name), args, kwargs, "hpu"), Refusal):
            groups[name].append((function, args, kwargs))
    for op, args, kwargs, outs in writing_calls(fixes):
        groups[op.name()] = (
            [(op, args, kwargs | outs)] if args[0].is_floating_point() and args[0].isnan().any() else groups[op.name()]
        )
    with all_must_agree() as compare:
        for name, cases in groups.items():
            for function, args, kwargs in cases:
                torch.compiler.reset()
                compiled = torch.compile(lambda *a, f=function, **k: f(*a, **k), backend="hpu_backend", dynamic=False)
                prepare = (lambda f, _: f) if name.startswith("aten::") else with_gradients
                expected = outcome(prepare(function, name), args, kwargs, "cpu")
                compare(name, expected, outcome(prepare(compiled, name), args, kwargs, "hpu"))
