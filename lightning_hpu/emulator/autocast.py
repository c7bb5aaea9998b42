"""`torch.autocast("hpu")` by the bridge's operator lists, which differ from CUDA's: `mul` and `mean` are lowered."""

import os
import warnings
from pathlib import Path

from lightning_hpu.emulator.runtime import core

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


def register() -> None:
    # Later entries win: lower before fp32 before promote.
    casts = dict.fromkeys(_PROMOTE.split(), "promote")
    casts |= dict.fromkeys(_listed("PT_HPU_AUTOCAST_FP32_OPS_LIST", _FP32), "fp32")
    for name in _listed("PT_HPU_AUTOCAST_LOWER_PRECISION_OPS_LIST", _LOWER):
        casts[name] = "lower_first" if name in _FIRST_ARGUMENT_ONLY else "lower"
    core.register_autocast(casts)


def _listed(variable: str, default: str) -> list[str]:
    if variable in os.environ:
        try:
            # Lines are not trimmed: "mm " and "mm\r" name no operator.
            return Path(os.environ[variable]).read_bytes().decode(errors="replace").split("\n")
        except OSError:
            warnings.warn(f"Cannot read {variable}={os.environ[variable]}; using the default list.", stacklevel=1)
    return default.split()
