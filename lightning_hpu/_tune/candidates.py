"""The modes and switches that `tune` tries."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightning_hpu._core.config import GaudiConfig


@dataclass(frozen=True)
class Candidate:
    """A mode, and the switches that are not at their defaults."""

    name: str
    mode: str
    changes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def switches(self) -> dict[str, Any]:
        """The value of every switch that is tuned."""
        return {name: self.changes.get(name, getattr(GaudiConfig, name)) for name in _TUNED}

    def adding(self, switch: "Switch") -> "Candidate":
        name = f"{self.name} + {switch.name}" + "=False" * (not switch.value)
        return Candidate(name, self.mode, {**self.changes, switch.name: switch.value})


class Switch(NamedTuple):
    """A further switch, with the mode and the part of a model without which it does nothing."""

    name: str
    value: bool
    mode: str | None = None
    part: str | None = None


PLAIN_EAGER, PLAIN_LAZY = Candidate("plain eager", "eager"), Candidate("lazy", "lazy")
# Of two that are equally fast, the earlier wins.
MODES = (
    PLAIN_EAGER,
    Candidate("compiled", "eager", {"torch_compile": True}),
    PLAIN_LAZY,
    Candidate("HPU graphs", "lazy", {"use_hpu_graphs": True}),
)
# These change at most the rounding. A few steps cannot show that fused AdamW, the vendor's autocast list or
# non-blocking copies are safe, so those stay as the user has set them.
FURTHER = (
    Switch("use_fused_experts", True, part="experts"),
    Switch("use_fused_rms_norm", True, part="norms"),
    Switch("recompute_attention", False, part="attention"),
    Switch("pipelining_fwd_bwd", True, mode="lazy"),
    Switch("use_fused_clip_norm", True, mode="lazy"),
)
_TUNED = ("torch_compile", "use_hpu_graphs", *(switch.name for switch in FURTHER))
