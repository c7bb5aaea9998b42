"""Lightning's weight averaging keeps a whole float32 model, and expects the trained one to be like it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_hpu._core.parallel import shards
from lightning_hpu._core.patching import replaced

from .._lightning import MisconfigurationException, StochasticWeightAveraging, WeightAveraging


class _WholeWeights:
    """Stands for a module: copies of its tensors, whole, and with the device and type of the averaged model's."""

    @torch.no_grad()
    def __init__(self, module: nn.Module, averaged: nn.Module) -> None:
        self._pairs = [
            [(own, shards.whole(own).to(like, copy=True)) for own, like in zip(ours, theirs, strict=False)]
            for ours, theirs in ((module.parameters(), averaged.parameters()), (module.buffers(), averaged.buffers()))
        ]

    def parameters(self) -> list[Tensor]:
        return [copy for _, copy in self._pairs[0]]

    def buffers(self) -> list[Tensor]:
        return [copy for _, copy in self._pairs[1]]

    def write_back(self) -> None:
        for own, copy in (*self._pairs[0], *self._pairs[1]):
            shards.assign(own, copy)


def require_whole_model(trainer: Any) -> None:
    """Before the callbacks' `setup`, which copies the model."""
    averaging = [item for item in trainer.callbacks if isinstance(item, WeightAveraging | StochasticWeightAveraging)]
    if averaging and trainer.state.fn == "fit" and any(map(shards.is_sharded, trainer.lightning_module.parameters())):
        raise MisconfigurationException(
            f"{type(averaging[0]).__name__} copies the model, but an earlier run has sharded it. Build the model anew"
            " and pass `ckpt_path`."
        )


@contextmanager
def on_whole_weights(trainer: Any, release: Callable[[], None] = lambda: None) -> Iterator[None]:
    """`release` returns whatever is gathered to its shards."""

    def call(callback: Any, stock: Callable[..., None], *args: Any, writes: bool) -> None:
        release()
        averaged = callback._average_model
        weights = _WholeWeights(trainer.lightning_module, averaged.module if _is_ema(callback) else averaged)
        stock(*(weights if argument is trainer.lightning_module else argument for argument in args))
        if writes:
            weights.write_back()

    with ExitStack() as stack:
        for callback in trainer.callbacks:
            if _is_ema(callback) and callback._average_model is not None:
                reader, writers = callback._average_model, ["_swap_models", "_copy_average_to_current"]
                stack.enter_context(reader.module.register_load_state_dict_pre_hook(_gather_loaded))
            elif isinstance(callback, StochasticWeightAveraging):
                reader, writers = callback, ["transfer_weights"]
            else:
                continue
            stack.enter_context(replaced(reader, "update_parameters", partial(call, callback, writes=False)))
            for name in writers:
                stack.enter_context(replaced(callback, name, partial(call, callback, writes=True)))
        yield


def _gather_loaded(_: nn.Module, state: dict[str, Any], *__: Any) -> None:
    """Make whole what the averaged model is about to load. From a sharded folder, each rank has read only its part."""
    state.update({name: shards.whole(value).cpu() for name, value in state.items() if isinstance(value, DTensor)})


def _is_ema(callback: Any) -> bool:
    return isinstance(callback, WeightAveraging)
