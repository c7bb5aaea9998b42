import os

_LAZY = os.environ.get("PT_HPU_LAZY_MODE", "0") != "0"


def is_lazy() -> bool:
    return _LAZY
