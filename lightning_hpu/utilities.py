"""The few functions that recipes and users share."""

from lightning_hpu._core.kernels import attention as _attention
from lightning_hpu._core.parameters import convert_parameters

__all__ = ["attention_calls", "convert_parameters"]


def attention_calls() -> dict[str, int]:
    """How often this process ran attention on the card: under `"fused"`, and under each reason for the plain path.

    A call in a compiled graph or an HPU graph counts when the graph is made, and not when it runs again.
    """
    return dict(_attention.calls)
