"""Loads the adapters a second time, for `pytorch_lightning` and `lightning_fabric`.

Those are separate copies of Lightning, which refuse classes built on `lightning`. We never import them first: that is
slow, and it redirects Lightning's log.
"""

import importlib
import sys
from functools import partial

from lightning.fabric.utilities.rank_zero import rank_zero_warn
from packaging.specifiers import SpecifierSet

from lightning_hpu._core.import_hooks import after_import

_SUPPORTED = ">=2.5.6,<2.7"


def register_when_imported() -> None:
    for package in ("lightning_fabric", "pytorch_lightning"):
        after_import(package, partial(_register, package))


def _register(package: str) -> None:
    version = sys.modules[package].__version__
    if SpecifierSet(_SUPPORTED).contains(version, prereleases=True):
        importlib.import_module(f"lightning_hpu.{package}")
    else:
        rank_zero_warn(
            f"{package} {version} gets no Gaudi support, and will not find a card."
            f" Run `pip install 'pytorch-lightning{_SUPPORTED}'`."
        )
