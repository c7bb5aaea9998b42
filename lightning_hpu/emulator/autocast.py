"""`torch.autocast("hpu")` by the bridge's operator lists, which differ from CUDA's: `mul` and `mean` are lowered."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_LOWER = """addmm addbmm batch_norm baddbmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
dot dropout feature_dropout group_norm instance_norm layer_norm leaky_relu linear matmul mean mm mul mv softmax
log_softmax scaled_dot_product_attention"""
_FP32 = """acos addcdiv asin atan2 bilinear binary_cross_entropy binary_cross_entropy_with_logits cdist cosh
cosine_embedding_loss cosine_similarity cross_entropy_loss dist div divide embedding embedding_bag erfinv exp expm1
hinge_embedding_loss huber_loss kl_div l1_loss log log10 log1p log2 logsumexp margin_ranking_loss mse_loss
multi_margin_loss multilabel_margin_loss nll_loss pdist poisson_nll_loss pow reciprocal renorm rsqrt sinh smooth_l1_loss
soft_margin_loss softplus tan topk triplet_margin_loss truediv true_divide"""
_PROMOTE = "add addcmul addcdiv cat div exp mul pow sub iadd truediv stack"
_FIRST_ARGUMENT_ONLY = {"layer_norm", "group_norm", "instance_norm", "batch_norm"}

_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastHPU)  # type: ignore[attr-defined]
_kernels = torch.library.Library("aten", "IMPL")
_fallback = torch.library.Library("_", "IMPL")

Policy = Callable[[list[Any]], torch.dtype]


def register() -> None:
    # Later entries win: lower before fp32 before promote.
    policies: dict[str, Policy] = dict.fromkeys(_PROMOTE.split(), _widest)
    policies |= dict.fromkeys(_listed("PT_HPU_AUTOCAST_FP32_OPS_LIST", _FP32), _fp32)
    policies |= dict.fromkeys(_listed("PT_HPU_AUTOCAST_LOWER_PRECISION_OPS_LIST", _LOWER), _lower)
    _fallback.fallback(torch.library.fallthrough_kernel, "AutocastHPU")
    for qualified in torch._C._dispatch_get_all_op_names():
        name, _, overload = qualified.removeprefix("aten::").partition(".")
        if name in policies:
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            if not op._schema.is_mutable:
                first_only = policies[name] is _lower and name in _FIRST_ARGUMENT_ONLY
                _kernels.impl(op, _kernel(op, policies[name], first_only), "AutocastHPU")


def _listed(variable: str, default: str) -> list[str]:
    if variable in os.environ:
        try:
            # Lines are not trimmed: "mm " and "mm\r" name no operator.
            return Path(os.environ[variable]).read_bytes().decode(errors="replace").split("\n")
        except OSError:
            warnings.warn(f"Cannot read {variable}={os.environ[variable]}; using the default list.", stacklevel=1)
    return default.split()


def _kernel(op: Any, policy: Policy, first_only: bool) -> Callable[..., Any]:
    def cast_and_run(*args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
            dtype = policy([*args, *kwargs.values()])
            if first_only:
                return op(_cast(args[0], dtype), *args[1:], **kwargs)
            return op(*_cast(list(args), dtype), **{key: _cast(value, dtype) for key, value in kwargs.items()})

    return cast_and_run


def _is_eligible(value: Any) -> bool:
    if not isinstance(value, Tensor):
        return False
    return value.is_floating_point() and value.dtype != torch.float64 and value.device.type == "hpu"


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list):
        return [_cast(item, dtype) for item in value]
    return value.to(dtype) if _is_eligible(value) else value


def _lower(_: list[Any]) -> torch.dtype:
    return torch.get_autocast_dtype("hpu")


def _fp32(_: list[Any]) -> torch.dtype:
    return torch.float32


def _widest(values: list[Any]) -> torch.dtype:
    tensors = (item for value in values for item in (value if isinstance(value, list) else [value]))
    wide = any(_is_eligible(tensor) and tensor.dtype == torch.float32 for tensor in tensors)
    return torch.float32 if wide else _lower(values)
