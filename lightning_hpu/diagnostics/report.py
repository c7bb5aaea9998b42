"""What a check found, for a terminal and for a program."""

import dataclasses
import json
import linecache
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

from lightning_hpu.diagnostics.cards import CARDS
from lightning_hpu.diagnostics.source_lines import Place

EMULATION_CANNOT_TELL = (
    "speed, or how long a compilation takes",
    "which types an operator lacks on a card",
    "a card's exact rounding",
    "the memory that the graph compiler saves or adds",
)

# Worst first: what ends a run, then what costs seconds in a step, then milliseconds, then what is only a trap.
_USUAL_CURES = {
    "error": "Fix this first: nothing after it was checked.",
    "unsupported": "Compose it from other operators. Keep complex numbers as pairs of real ones.",
    "rank_mismatch": "Make the same collective calls, with the same shapes, on every rank. Log a value that only some"
    " ranks have with `rank_zero_only=True`.",
    "cuda": "Use `self.device` or `device=x.device`, and let the Trainer move the model and the batch.",
    "cpu_tensor": "Create it with `device=self.device`, keep it with `register_buffer`, and keep layers in an"
    " `nn.ModuleList`.",
    "memory": "Use smaller batches with `accumulate_grad_batches`, bf16, gradient checkpointing, or sharding.",
    "overflow": "A card computes whole numbers in 32 bits. Keep them below 2**31, or work them out on the CPU.",
    "not_finite": "Keep its input in range, with `clamp` or a small epsilon, or use a stable form such as `logsumexp`.",
    "precision": "Compute this part in float32: convert its inputs with `.float()` before they lose their digits,"
    ' within `torch.autocast("hpu", enabled=False)`.',
    "dynamic_shape": "Keep the shape and mask the values: `torch.where`, `masked_fill` or `ignore_index`.",
    "recompilation": "Keep the shape fixed and mask the rest, or round it up to a few multiples of 8.",
    "cpu_fallback": "Use another operator or another dtype. PT_HPU_PLACE_ON_CPU=none makes the bridge raise instead.",
    "host_sync": "Keep the value a tensor: `self.log` takes tensors, and `torch.where` replaces `if`. Read it once"
    " in many steps.",
    "graph_break": "A replay skips Python. Keep state in buffers that change in place, and draw on the card.",
    "float64": "Convert to float32 where the value is made; NumPy's default is float64.",
}
_WIDTH = 110


@dataclass(frozen=True)
class Finding:
    """One fault at one line of the user's code. It happened `count` times in `steps` steps, or outside any if 0."""

    kind: str
    file: str
    line: int
    message: str
    cure: str
    count: int = 1
    steps: int = 0

    @classmethod
    def at(cls, place: Place, kind: str, message: str, cure: str = "", count: int = 1, steps: int = 0) -> "Finding":
        return cls(kind, *place, message, cure or _USUAL_CURES[kind], count, steps)

    def __str__(self) -> str:
        path = Path(self.file)
        shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
        often = _counted(self.count, "time") + (f" in {_counted(self.steps, 'step')}" if self.steps else "")
        code = linecache.getline(self.file, self.line).strip()
        lines = [f"{shown}:{self.line}: {self.kind}, {often}", *([f"    | {code}"] if code else [])]
        return "\n".join([*lines, _paragraph(self.message, "    "), _paragraph(f"Cure: {self.cure}", "    ")])


@dataclass
class Report:
    """`findings` has the worst first. `steps` counts the watched batches of each stage. `notes` are no faults."""

    findings: list[Finding] = field(default_factory=list)
    steps: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    peak_memory_bytes: int = 0
    mode: str = ""
    emulated: bool = False

    def add(self, new: Finding) -> None:
        """A line gets one finding of a kind."""
        for old in self.findings:
            if (old.kind, old.file, old.line) == (new.kind, new.file, new.line):
                self.findings.remove(old)
                new = dataclasses.replace(old, count=old.count + new.count, steps=old.steps + new.steps)
                break
        self.findings.append(new)
        self.findings.sort(key=lambda finding: (list(_USUAL_CURES).index(finding.kind), -finding.count))

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    @property
    def fits(self) -> dict[str, bool]:
        """For each kind of card, whether the peak fits its memory."""
        return {card.name: self.peak_memory_bytes <= card.memory_bytes for card in CARDS.values()}

    def to_json(self) -> str:
        cannot_tell = EMULATION_CANNOT_TELL if self.emulated else ()
        return json.dumps(dataclasses.asdict(self) | {"fits": self.fits, "cannot_tell": cannot_tell}, indent=2)

    def __str__(self) -> str:
        lines = [f"{finding}\n" for finding in self.findings]
        if self.steps:
            watched = ", ".join(f"{count} {stage}" for stage, count in self.steps.items())
            card = "an emulated card" if self.emulated else "a card"
            found = _counted(len(self.findings), "finding") if self.findings else "No findings"
            cards = [
                f"{'fits' if self.fits[name] else 'EXCEEDS'} {name} ({size / 2**30:.3g} GB)"
                for name, size, *_ in CARDS.values()
            ]
            lines.append(f"{found} in {watched} steps on {card}, in {self.mode} mode.")
            lines.append(f"Peak memory {in_units(self.peak_memory_bytes)}: {', '.join(cards)}.")
        else:
            lines.append("Nothing was checked: no Trainer and no Fabric ran a step.")
        lines += [_paragraph(f"Note: {note}") for note in self.notes]
        if self.steps and self.emulated:
            lines.append(_paragraph(f"Emulation cannot tell: {'; '.join(EMULATION_CANNOT_TELL)}."))
        return "\n".join(lines)


def in_units(size: float) -> str:
    return f"{size / 2**30:.1f} GB" if size >= 2**30 else f"{size / 2**20:.2f} MB"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _paragraph(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text, _WIDTH, initial_indent=indent, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
