"""Refuses to use a ZeRO-3 parameter outside its layer, where it is empty: its norm is 0, and clamping does nothing."""

from typing import Any, NoReturn

from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lightning_hpu._core.parallel.shards import is_zero_partitioned
from lightning_hpu._core.parallel.zero._internals import is_called_by_user, is_held_gathered, whole_shape

_GET_DATA, _SET_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]
_CONVERSIONS = {"detach", "to", "cpu", "float", "half", "bfloat16", "type_as"}
_WITHOUT_VALUES = {
    *("__get__", "__set__", "__hash__", "__len__", "__repr__", "__format__", "__dir__"),
    *("size", "dim", "numel", "nelement", "stride", "element_size", "data_ptr", "get_device", "type"),
    *("requires_grad_", "backward", "_has_compatible_shallow_copy_type"),
}
_IN_PLACE_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"}


class PartitionGuard(TorchFunctionMode):
    """Within this context, the user's code may read a parameter while it is whole, and change it if it gathered it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        partitioned = ((name, p) for name, p in model.named_parameters() if is_zero_partitioned(p))
        self._names = {id(p): name for name, p in partitioned if whole_shape(p).numel()}
        self._sources = WeakIdKeyDictionary()  # the parameter behind each `parameter.data` and the like

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if func == _GET_DATA or name in _CONVERSIONS:
            result = func(*args, **(kwargs or {}))
            parameter = self._parameter_behind(args[0])
            stands_for_it = name in ("__get__", "detach") or (isinstance(result, Tensor) and not result.numel())
            if parameter is not None and stands_for_it and result is not args[0] and is_called_by_user():
                self._sources[result] = parameter
            return result
        if kwargs and kwargs.get("create_graph"):
            raise MisconfigurationException(
                "ZeRO 3 cannot differentiate twice (`create_graph=True`, as in a gradient penalty). Use"
                ' `strategy="hpu_deepspeed_stage_2"` or `"hpu_fsdp"`.'
            )
        if name == "copy_" and not args[0].numel() and self._is_placeholder(args[1]):
            return args[0]
        if func == _SET_DATA:
            if self._parameter_behind(args[1]) is not args[0]:  # as it is in `Module.to`
                self._check(args[0], is_changed=True)
        elif name not in _WITHOUT_VALUES and not name.startswith(("is_", "new_", "register_")):
            is_in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
            for place, argument in enumerate((*args, *(kwargs or {}).values())):
                for value in argument if isinstance(argument, list | tuple) else [argument]:
                    self._check(value, is_changed=is_in_place and place == 0)
        return func(*args, **(kwargs or {}))

    def _parameter_behind(self, value: Any) -> Any:
        if id(value) in self._names:
            return value
        return self._sources.get(value) if self._sources and isinstance(value, Tensor) else None

    def _is_placeholder(self, value: Any) -> bool:
        """Tell whether this is the empty tensor that `load_state_dict` gets from us for a weight that is loaded."""
        return isinstance(value, Tensor) and not value.numel() and self._parameter_behind(value) is None

    def _check(self, value: Any, *, is_changed: bool) -> None:
        parameter = self._parameter_behind(value)
        if parameter is None:
            return
        is_wrong = not value.numel() or (is_changed and not is_held_gathered(parameter))
        if is_wrong and is_called_by_user():
            _refuse(self._names[id(parameter)], "changes" if is_changed else "reads")


def _refuse(name: str, verb: str) -> NoReturn:
    raise MisconfigurationException(
        f"This code {verb} `{name}`, which ZeRO 3 keeps partitioned outside its own layer. Do so on every rank within"
        ' `deepspeed.zero.GatheredParameters(parameter, modifier_rank=0)`, or use `strategy="hpu_deepspeed_stage_2"`.'
    )
