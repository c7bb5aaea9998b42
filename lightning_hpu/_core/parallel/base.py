"""What a kind of parallelism does, in the order of a run."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_hpu._core import bridge
from lightning_hpu._core.distributed import layout
from lightning_hpu._core.parallel import zero_redundancy
from lightning_hpu._core.parallel.refusals import LAZY_MODE, REFUSALS
from lightning_hpu._core.precision import without_autocast
from lightning_hpu._core.runtime import Runtime

Backward = Callable[[Tensor], Any]
Closure = Callable[[], Any]


class Parallelism:
    """Sets up models and optimizers, and runs the parts of a step. It knows no Trainer and no Fabric.

    Where Lightning has work of its own to do in the middle, as its precision plugins have, the adapter passes that in
    as `run`.
    """

    name: ClassVar[str]

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._optimizers: list[weakref.ref[Optimizer]] = []  # weak, since Fabric never says that a run has ended

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_optimizers": []}

    # What it is, and what it refuses

    @property
    def traits(self) -> list[str]:
        """The headings of `REFUSALS` that apply."""
        return []

    @property
    def shards_weights(self) -> bool:
        """Whether calling a module gathers its weights, so that all ranks must make the same calls."""
        return "sharded weights" in self.traits

    @property
    def ranks_per_batch(self) -> int:
        """How many ranks work on one batch together. It is known once they have connected."""
        return 1

    @property
    def refused(self) -> dict[str, str]:
        """The reason and the remedy for each thing that does not combine with this parallelism."""
        return {name: reason for trait in self.traits for name, reason in REFUSALS[trait].items()}

    @property
    def refused_switches(self) -> dict[str, str]:
        """Those entries of `refused` that are switches."""
        return {name: reason for name, reason in self.refused.items() if name in vars(self.runtime.config)}

    def check_switches(self) -> None:
        """Refuse the mode, and the switches, that do not combine with this parallelism or with the bridge."""
        if LAZY_MODE in self.refused and bridge.is_lazy():
            raise MisconfigurationException(f"The bridge is in lazy mode, but {self.refused[LAZY_MODE]}.")
        self.runtime.check(self.name, self.refused_switches)

    def check_classes(self, classes: Iterable[type]) -> None:
        """Refuse these classes of callbacks or optimizers by name, which covers other libraries' versions too."""
        refused = self.refused
        for name in (kind.__name__ for kind in classes):
            if name in refused:
                raise MisconfigurationException(f"{name} does not work under {self.name}: {refused[name]}.")

    def explain(self, error: Exception) -> str | None:
        """Give the cause and the remedy, if this is a library's error that follows from the parallelism."""
        return None

    # Set-up

    def shrink_to(self, cards: int) -> None:
        """Make do with so many cards, for a trial on fewer than the script is written for."""

    def connect(self, nodes: int, cards_per_node: int) -> None:
        """Prepare what needs the process group, which exists by now."""
        layout.ranks_per_batch = self.ranks_per_batch

    def move_to_card(self, module: nn.Module) -> None:
        self.runtime.move_to_card(module)

    def wrap(self, module: nn.Module) -> nn.Module:
        """Return the module through which the model is to be called. The caller keeps it alive."""
        return module

    @property
    def optimizers(self) -> list[Optimizer]:
        """Those that have been set up, in that order."""
        return [optimizer for reference in self._optimizers if (optimizer := reference()) is not None]

    @optimizers.setter
    def optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = [weakref.ref(optimizer) for optimizer in optimizers]

    def set_up_optimizer(self, optimizer: Optimizer) -> None:
        """Refuse an optimizer that cannot work here, and otherwise apply the switches to it."""
        self.check_classes(type(optimizer).__mro__)
        if (stepped := zero_redundancy.stepped(optimizer)) is not optimizer:
            self.runtime.keep_until_undone(zero_redundancy.keep_scalar_moments_on_card(optimizer))
        self.runtime.apply(optimizers=[stepped])
        if optimizer not in self.optimizers:
            self._optimizers.append(weakref.ref(optimizer))

    # A step. In lazy mode the card starts only at a boundary, so there is one after the backward pass and the update.

    def note_batch(self, batch: Any) -> None:
        """Look at a batch while it is still on the host."""

    def backward(self, loss: Tensor, run: Backward, *, averages_at_once: bool) -> None:
        """Run a backward pass. Unless `averages_at_once`, more may follow before anything reads the gradients."""
        self.runtime.before_backward()
        with without_autocast():  # a hand-written step may call this within its autocast
            self._backward(loss, run, averages_at_once)
        self.runtime.mark_step()

    def _backward(self, loss: Tensor, run: Backward, averages_at_once: bool) -> None:
        run(loss)

    def average(self, optimizer: Optimizer) -> None:
        """Give the optimizer the gradients of the joined batch, if that is still to do. Every rank must call this."""

    def clip_by_norm(
        self, optimizer: Optimizer, weights: Iterable[Tensor], max_norm: float, norm_type: float = 2.0
    ) -> Tensor:
        """Clip gradients that are averaged and unscaled, and return their norm from before."""
        return self.runtime.clip_by_norm(optimizer, weights, max_norm, norm_type)

    def clip_by_value(self, optimizer: Optimizer, weights: Iterable[Tensor], limit: float) -> None:
        """Clip gradients that are averaged and unscaled."""
        self.runtime.check_clipping(by_l2_norm=False)
        self.runtime.clip_by_value(optimizer, weights, limit)

    def step(self, optimizer: Optimizer, closure: Closure | None, run: Callable[[Any], Any]) -> Any:
        """Step the optimizer by `run(closure)`, on averaged gradients."""
        if closure is None:
            self.average(optimizer)
        output = run(None if closure is None else lambda: self._evaluate(optimizer, closure))
        self._after_step(optimizer)
        self.runtime.mark_step()
        return output

    def _evaluate(self, optimizer: Optimizer, closure: Closure) -> Any:
        loss = closure()
        self.average(optimizer)
        return loss

    def _after_step(self, optimizer: Optimizer) -> None:
        pass

    def between_steps(self) -> None:
        """Share the buffers of the models that have been stepped since the last call."""

    def share_buffers(self) -> None:
        """Give every rank the buffers of rank 0, as before validation and after training."""

    def release(self) -> None:
        """Take everything off the models and the optimizers, and let go of them."""
        self.runtime.undo()
        self._optimizers = []
