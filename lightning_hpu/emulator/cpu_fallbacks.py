"""Reads `operators.ini`. The core has the rules for operators that fall back only with certain arguments."""

from configparser import ConfigParser
from functools import cache
from pathlib import Path

# The card's compiler takes this one apart before it could fall back.
_ONLY_IN_COMPILED_GRAPHS = "_native_batch_norm_legit"


@cache
def _names(section: str, key: str) -> frozenset[str]:
    table = ConfigParser()
    table.read(Path(__file__).with_name("operators.ini"))
    return frozenset(table[section][key].split())


def operators(lazy: bool) -> list[str]:
    """Overloads that run on the CPU with any arguments."""
    names = _names("on the cpu", "both") | _names("on the cpu", "lazy" if lazy else "eager")
    return sorted(name for name in names if not name.startswith(_ONLY_IN_COMPILED_GRAPHS))


def is_known(name: str) -> bool:
    return name in _names("known", "names")
