"""In lazy mode `Module.to` changes the class of every parameter, which breaks exact type checks."""

import functools
import os
from typing import Any

from torch import nn


class HabanaParameterWrapper(nn.Parameter):
    pass


def enable_weight_sharing() -> None:
    if os.environ.get("PT_HPU_WEIGHT_SHARING", "1").upper() not in ("ON", "1", "YES", "TRUE", "Y"):
        return
    stock_to = nn.Module.to

    @functools.wraps(stock_to)
    def to(module: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        for parameter in module.parameters():
            if type(parameter) is nn.Parameter:
                parameter.__class__ = HabanaParameterWrapper
        return stock_to(module, *args, **kwargs)

    nn.Module.to = to  # type: ignore[method-assign, assignment]
