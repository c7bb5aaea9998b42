"""Loads the adapters a second time, for `pytorch_lightning` and `lightning_fabric`.

Those are separate copies of Lightning, which refuse classes built on `lightning`. We never import them first: that is
slow, and it redirects Lightning's log.
"""

import importlib
import importlib.util
import sys
from pathlib import Path

from lightning.fabric.utilities.rank_zero import rank_zero_warn
from packaging.specifiers import SpecifierSet

from lightning_hpu._core.import_hooks import after_import

_SUPPORTED = ">=2.5.6,<2.7"


def register_when_imported() -> None:
    after_import("pytorch_lightning", _register)
    # Fabric's adapter takes its accelerator from the Trainer's.
    after_import("lightning_fabric", lambda: importlib.import_module("pytorch_lightning"))


def _register() -> None:
    version = sys.modules["pytorch_lightning"].__version__
    if SpecifierSet(_SUPPORTED).contains(version, prereleases=True):
        importlib.import_module("lightning_hpu.pytorch_lightning")
    else:
        rank_zero_warn(
            f"pytorch_lightning {version} gets no Gaudi support, and its Trainer will not find a card."
            f" Run `pip install 'pytorch-lightning{_SUPPORTED}'`."
        )


def load_as(name: str, adapter: str) -> None:
    """Replace the module `name`, which is being imported, with a new instance of the adapter's package."""
    spec = importlib.util.spec_from_file_location(name, Path(__file__).with_name(adapter) / "__init__.py")
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
