"""What a check found, for a terminal and for a program."""

import dataclasses
import json
import linecache
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from lightning_hpu.diagnostics.cards import CARDS
from lightning_hpu.diagnostics.source_lines import Place, installed_path

NO_STEP = "No Trainer and no Fabric ran a step. A script that resumes a finished run has none left to take."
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
    " `nn.ModuleList`. A batch of your own class needs a `to(device)` method.",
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
_WRONG_RESULTS = ("overflow", "not_finite", "precision")
_COSTS = {
    "cpu_tensor": "work on the CPU",
    "dynamic_shape": "shapes that depend on values",
    "recompilation": "compiling again and again",
    "cpu_fallback": "an operator that runs on the CPU",
    "host_sync": "the host's waiting for the card",
}
_LINES_SHOWN = 3  # of a library's findings that share a kind and a cure
_WIDTH = 110

_Key = TypeVar("_Key")


@dataclass(frozen=True)
class Finding:
    """One fault at one line of the user's code. It happened `count` times in `steps` steps, or outside any if 0.

    `is_fatal` says that the script fails on a card until this is mended.
    """

    kind: str
    file: str
    line: int
    message: str
    cure: str
    count: int = 1
    steps: int = 0
    is_fatal: bool = False

    @classmethod
    def at(
        cls,
        place: Place,
        kind: str,
        message: str,
        cure: str = "",
        count: int = 1,
        steps: int = 0,
        *,
        is_fatal: bool = False,
    ) -> "Finding":
        is_fatal = is_fatal or kind in ("error", "unsupported", "rank_mismatch", "memory")
        return cls(kind, *place, message, cure or _USUAL_CURES[kind], count, steps, is_fatal)

    def __str__(self) -> str:
        often = _counted(self.count, "time") + (f" in {_counted(self.steps, 'step')}" if self.steps else "")
        code = linecache.getline(self.file, self.line).strip()
        lines = [f"{_where(self)}: {self.kind}, {often}", *([f"    | {code}"] if code else [])]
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
                worse = new if new.is_fatal > old.is_fatal else old
                new = dataclasses.replace(worse, count=old.count + new.count, steps=old.steps + new.steps)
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

    @property
    def verdict(self) -> str:
        """Whether the script runs on a card, and what costs most. Kinds are ranked by their usual cost, not timed."""
        if fatal := [finding for finding in self.findings if finding.is_fatal]:
            answer = f"It fails on a card as it stands. Start with the `{fatal[0].kind}` at {_where(fatal[0])}."
        elif not self.steps:
            return f"Nothing was checked. {NO_STEP}"
        elif self.findings and (first := self.findings[0]).kind == "error":
            answer = f"Its steps run. It then raised the `error` at {_where(first)}, perhaps from being cut short."
        elif wrong := [finding for finding in self.findings if finding.kind in _WRONG_RESULTS]:
            answer = f"It runs, but its results are in doubt: see the `{wrong[0].kind}` at {_where(wrong[0])}."
        else:
            answer = "It runs."
        if costs := [finding for finding in self.findings if finding.kind in _COSTS and not finding.is_fatal]:
            return f"{answer} The largest cost is likely to be {_COSTS[costs[0].kind]}, as at {_where(costs[0])}."
        return f"{answer} Nothing was found that slows its steps." if answer == "It runs." else answer

    def to_json(self) -> str:
        cannot_tell = EMULATION_CANNOT_TELL if self.emulated else ()
        values = {"verdict": self.verdict, **dataclasses.asdict(self), "fits": self.fits, "cannot_tell": cannot_tell}
        return json.dumps(values, indent=2)

    def __str__(self) -> str:
        blocks = [[_paragraph(self.verdict), *self._summary()]]
        packages = _grouped(self.findings, _package)
        blocks += [[str(finding)] for finding in packages.pop("", [])]
        blocks += [list(_in_package(name, findings)) for name, findings in packages.items()]
        blocks.append([_paragraph(f"Note: {note}") for note in self.notes])
        if self.steps and self.emulated:
            blocks[-1].append(_paragraph(f"Emulation cannot tell: {'; '.join(EMULATION_CANNOT_TELL)}."))
        return "\n\n".join("\n".join(block) for block in blocks if block)

    def _summary(self) -> Iterator[str]:
        if not self.steps:
            return
        watched = ", ".join(f"{count} {stage}" for stage, count in self.steps.items())
        card = "an emulated card" if self.emulated else "a card"
        found = _counted(len(self.findings), "finding") if self.findings else "No findings"
        yield f"{found} in {watched} steps on {card}, in {self.mode} mode."
        cards = [
            f"{'fits' if self.fits[name] else 'EXCEEDS'} {name} ({size / 2**30:.3g} GB)"
            for name, size, *_ in CARDS.values()
        ]
        yield f"Peak memory {in_units(self.peak_memory_bytes)}: {', '.join(cards)}."


def _in_package(name: str, findings: list[Finding]) -> Iterator[str]:
    """Sum up a library's findings: for each kind and cure, the most frequent in full, and the places of the next."""
    kinds = ", ".join(f"{count} {kind}" for kind, count in Counter(finding.kind for finding in findings).items())
    yield _paragraph(f"Within the package {name}: {kinds}.")
    for first, *others in _grouped(findings, lambda finding: (finding.kind, finding.cure)).values():
        yield textwrap.indent(str(first), "  ")
        if others:
            shown = ", ".join(map(_where, others[:_LINES_SHOWN]))
            more = f", and {len(others[_LINES_SHOWN:])} more, which `--json` lists" if others[_LINES_SHOWN:] else ""
            yield _paragraph(f"Likewise at {shown}{more}.", "      ")


def _grouped(findings: Iterable[Finding], key: Callable[[Finding], _Key]) -> dict[_Key, list[Finding]]:
    groups: dict[_Key, list[Finding]] = {}
    for finding in findings:
        groups.setdefault(key(finding), []).append(finding)
    return groups


def _package(finding: Finding) -> str:
    path = installed_path(finding.file)
    return path.parts[0].removesuffix(".py") if path else ""


def _where(finding: Finding) -> str:
    return f"{shortened(finding.file)}:{finding.line}"


def shortened(file: str) -> Path:
    """Return a file's path from its package's name on, or else from the working folder."""
    path = installed_path(file) or Path(file)
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def in_units(size: float) -> str:
    return f"{size / 2**30:.1f} GB" if size >= 2**30 else f"{size / 2**20:.2f} MB"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _paragraph(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text, _WIDTH, initial_indent=indent, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
