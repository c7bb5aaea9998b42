"""Whether a step fits a card and how long it would take, for a terminal and for a program."""

import json
import math
import shlex
import textwrap
from dataclasses import asdict, dataclass, field
from typing import Any

from lightning_hpu._core import config
from lightning_hpu._core.config import AUTO, GaudiConfig
from lightning_hpu._core.parallel.refusals import LAZY_MODE
from lightning_hpu.diagnostics import timing
from lightning_hpu.diagnostics.cards import CARDS, Card
from lightning_hpu.diagnostics.report import in_units
from lightning_hpu.diagnostics.work import Work

DISCLAIMER = "This is an estimate, worked out from shapes and a model of the cards. Nothing was measured on a card."
_TO_PASTE = "    "  # the indent of the lines that must stay whole
_CHECKPOINTED_SHARE = 0.25  # of the activations; a model of many blocks keeps less


@dataclass
class Memory:
    """Bytes on one card. `activations` is what else the peak holds, temporaries and buffers for transfers included."""

    weights: int
    gradients: int
    optimizer: int
    activations: int

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations


@dataclass
class Estimate:
    """The work and memory of one optimizer step, or of one batch in another stage, on one of `devices` cards."""

    stage: str
    strategy: str  # for display
    shards_weights: bool
    refused: set[str]  # by the parallelism
    devices: int
    ranks_per_batch: int  # the size of a tensor-parallel group
    precision: str
    mode: str
    switches: GaudiConfig
    has_own_switches: bool  # given in the script, which the command line does not override
    batch_size: int
    accumulation: int
    work: Work
    memory: Memory
    batch_bytes: int  # the part of the activations that grows with the batch
    is_checkpointed: bool
    compilations: int
    host_waits: int
    images: int  # that one card's loader delivers for the step
    unfreezing_bytes: int = 0  # what training the frozen weights too would add, apart from activations
    validation_bytes: int = 0  # the peak of a batch of validation within `fit`, if one was counted
    notes: list[str] = field(default_factory=list)
    program: list[str] = field(default_factory=list)  # the script and its arguments, as the user gave them

    @property
    def samples_per_step(self) -> int:
        return self.batch_size * self.accumulation * self.devices // self.ranks_per_batch

    def for_card(self, name: str) -> dict[str, Any]:
        card, graphs = CARDS[name], self.switches.use_hpu_graphs
        is_replayed = graphs in ((True, "training") if self.stage == "training" else (True, "inference", "auto"))
        parts = timing.seconds_by_part(self.work, card, timing.FITS[name], is_replayed=is_replayed)
        seconds, bound = timing.total(parts), max(parts, key=parts.__getitem__)
        if bound == "host" and parts["host"] < parts["matrix engine"] + parts["memory"]:
            bound = max(("matrix engine", "memory", "network"), key=parts.__getitem__)
        peak = max(self.memory.total, self.validation_bytes)
        fits = peak <= card.memory_bytes
        return {
            "step_seconds": seconds,
            "step_seconds_range": timing.likely_range(seconds, self.work, self.images),
            "samples_per_second": self.samples_per_step / seconds if seconds else None,
            "bound_by": bound,
            "seconds_by_part": parts,
            "memory_bytes": peak,
            "fits": fits,
            "fits_unfrozen": fits and self.memory.total + self.unfreezing_bytes <= card.memory_bytes,
            "to_fit": None if fits else self._to_fit(card.memory_bytes),
            "advice": self._advice(card, bound),
            "to_paste": self._to_paste(*self._advised()),
        }

    def _to_fit(self, room: int) -> str:
        """Name the smallest change with which the step fits, by arithmetic on the parts of its memory."""
        memory, excess = self.memory, self.memory.total - room
        if excess <= 0:
            return f"Validation needs {in_units(self.validation_bytes)}. Give it smaller batches."
        # Gathered weights and the update's temporaries are no larger than the whole state. The rest is the batch's.
        whole_state = (memory.total - memory.activations) * (self.devices if self.shards_weights else 1)
        batch_bytes = max(self.batch_bytes, memory.activations - whole_state)
        if (size := math.floor(self.batch_size * (1 - excess / max(1, batch_bytes)))) >= 1:
            size = 1 << (size.bit_length() - 1)
            steps = math.ceil(self.batch_size * self.accumulation / size)
            return (
                f"Use a batch of {size}"
                + f", with `accumulate_grad_batches={steps}`" * (self.stage == "training")
                + "."
            )
        if self.stage != "training":
            cards = _power_of_two(self.devices * memory.total / room)
            return f"Split the model over {cards} cards or more, or hold its weights in 16 bits or FP8."
        least = batch_bytes / self.batch_size * (1 if self.is_checkpointed else _CHECKPOINTED_SHARE)
        state = memory.total - batch_bytes
        changes = ["a batch of 1"] * (self.batch_size > 1) + ["gradient checkpointing"] * (not self.is_checkpointed)
        if state + least <= room:
            return f"Use {' and '.join(changes)}."
        if least >= room:
            return "One sample's activations alone are too many. Shorten it."
        if self.ranks_per_batch > 1:
            size = _power_of_two(self.ranks_per_batch * state / (room - least))
            cards = self.devices // self.ranks_per_batch * size
            return f"Use {' and '.join([f'`tensor_parallel_size={size}` on {cards} cards', *changes])}."
        whole = state * (self.devices if self.shards_weights else 1)
        keeps_batch = not self.shards_weights and batch_bytes < room / 2
        activations, changes = (batch_bytes, []) if keeps_batch else (least, changes)
        cards = max(self.devices, _power_of_two(whole / (room - activations)))
        sharding = "" if self.shards_weights else 'Shard with `strategy="hpu_fsdp"` or `"hpu_deepspeed_stage_3"`. '
        return f"{sharding}Use {' and '.join([f'{cards} cards', *changes])}."

    def _advised(self) -> tuple[str, dict[str, Any]]:
        """Return the mode to use, and the switches that then differ from their defaults. None changes a result."""
        switches, refused = config.changes(self.switches), self.refused
        if LAZY_MODE in refused or not (self.mode == "lazy" or "torch_compile" in refused):
            return "eager", switches | ({} if "torch_compile" in refused else {"torch_compile": True})
        switches.pop("torch_compile", None)
        if (name := "use_fused_clip_norm" if self.stage == "training" else "use_hpu_graphs") not in refused:
            switches.setdefault(name, AUTO)
        return "lazy", switches

    def _to_paste(self, mode: str, switches: dict[str, Any]) -> list[str]:
        """Return the command for that mode and those switches, after the strategy's argument if the script has one."""
        if (mode, switches) == (self.mode, config.changes(self.switches)):
            return []
        option = ["--gaudi-config", json.dumps(switches)] if switches and not self.has_own_switches else []
        command = shlex.join(["lightning-hpu", "run", f"--{mode}", *option, *self.program])
        arguments = ", ".join(f"{name}={json.dumps(x) if isinstance(x, str) else x}" for name, x in switches.items())
        return [f"gaudi_config=GaudiConfig({arguments})", command] if self.has_own_switches else [command]

    def _advice(self, card: Card, bound: str) -> list[str]:
        work, is_training = self.work, self.stage == "training"
        mode, switches = self._advised()
        new = [f"`{name}`" for name, value in switches.items() if value != getattr(self.switches, name)]
        advice = []
        if new or mode != self.mode:
            advice.append(f"Use {mode} mode" + f" with {', '.join(new)}" * bool(new) + ".")
        if bound == "host":
            advice.append("A larger batch gives the card more work for each operator that the host launches.")
            if is_training and not self.refused & {"use_hpu_graphs", LAZY_MODE}:
                advice.append("HPU graphs in lazy mode may help too. `lightning-hpu tune` tests them on your model.")
        if work.flops_32 > work.flops / 2:
            advice.append('Use `precision="bf16-mixed"`.')
        elif bound == "matrix engine" and card.flops_8 > card.flops_16 and not work.flops_8:
            advice.append('Try `precision="fp8"`.')
        if bound == "network" and self.ranks_per_batch > 1:  # its transfers grow with the batch
            advice.append("Use a smaller `tensor_parallel_size`, within one host.")
        elif bound == "network" and is_training:
            advice.append("Use a larger batch, or accumulate more batches in a step.")
        if self.images:
            advice.append(
                f"One loader process prepares about {1 / timing.IMAGE_SECONDS:.0f} images a second. Use several."
            )
        return advice

    def to_json(self) -> str:
        run = ("stage", "strategy", "devices", "precision", "mode", "batch_size", "samples_per_step")
        values = {
            "estimate": DISCLAIMER,
            **{name: getattr(self, name) for name in run},
            "memory": asdict(self.memory),
            "validation_bytes": self.validation_bytes,
            "per_step": self._counts(),
            "cards": {name: self.for_card(name) for name in timing.FITS},
            "notes": self.notes,
        }
        return json.dumps(values, indent=2)

    def _counts(self) -> dict[str, int]:
        work = self.work
        return {
            "matrix_flops": round(work.flops),
            "bytes_moved": round(work.bytes_moved),
            "operators": round(work.operators),
            "collectives": round(work.collectives),
            "collective_bytes": round(work.collective_bytes),
            "compilations": self.compilations,
            "host_waits": self.host_waits,
        }

    def __str__(self) -> str:
        work, parts = self.work, ", ".join(f"{name} {in_units(size)}" for name, size in asdict(self.memory).items())
        lines = [
            f"Estimate for one {self.stage} step: {self.strategy} on {self.devices} card(s), {self.precision},"
            f" {self.samples_per_step:,} samples in all.",
            f"Memory per card: {in_units(self.memory.total)} ({parts})."
            + f" Validation peaks at {in_units(self.validation_bytes)}." * bool(self.validation_bytes),
            f"Per step and card: {work.flops / 1e12:,.3g} TFLOP of matrix products, {in_units(work.bytes_moved)} moved,"
            f" {work.operators:,.0f} operators,"
            f" {in_units(work.collective_bytes)} in {work.collectives:,.0f} collectives.",
        ]
        for name in timing.FITS:
            card, result = CARDS[name], self.for_card(name)
            low, high = result["step_seconds_range"]
            fit = "It fits." if result["fits"] else f"It does NOT fit. {result['to_fit']}"
            if result["fits"] and not result["fits_unfrozen"]:
                unfrozen = in_units(self.memory.total + self.unfreezing_bytes)
                fit = f"It fits as long as its frozen weights stay frozen. Training them too takes about {unfrozen}."
            lines += ["", f"{card.name} ({in_units(card.memory_bytes)}): {fit}"]
            likely, bound = result["step_seconds"], result["bound_by"]
            lines.append(
                f"  A step takes {low:.3g} to {high:.3g} s, most likely {likely:.3g} s. The {bound} bounds it."
            )
            lines += [f"  {advice}" for advice in result["advice"]]
            if result["to_paste"]:
                how = "give the strategy this argument, and start" if self.has_own_switches else "start"
                lines.append(f"  For that mode and those switches, {how} it so on the server:")
                lines += [_TO_PASTE + line for line in result["to_paste"]]
        if self.stage == "training" and (self.compilations or self.host_waits):
            stalls = f"{self.compilations} compilation(s) and {self.host_waits} wait(s) of the host"
            lines += ["", f"The times leave out this step's {stalls}. `lightning-hpu check` names their lines."]
        lines += ["", *(f"Note: {note}" for note in self.notes), DISCLAIMER]
        wrapped = (
            x if x.startswith(_TO_PASTE) else textwrap.fill(x, 110, subsequent_indent="  ", break_long_words=False)
            for x in lines
        )
        return "\n".join(wrapped)


def _power_of_two(least: float) -> int:
    return 1 << max(0, math.ceil(math.log2(least)))
