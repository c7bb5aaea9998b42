"""The program that `doctor` runs to see how far the imports get. It prints each fact as soon as it is known."""

import importlib
import importlib.util
import json
from typing import Any


def tell(**facts: Any) -> None:
    print(f"\nprobe: {json.dumps(facts)}", flush=True)


def probe() -> None:
    tell(torch=importlib.import_module("torch").__version__, stage="bridge")
    if importlib.util.find_spec("habana_frameworks"):
        importlib.import_module("habana_frameworks.torch")
    tell(stage="plugin")
    from lightning_hpu import emulator
    from lightning_hpu._core import bridge, recipe_cache
    from lightning_hpu._core.cards import kind
    from lightning_hpu.emulator import cards

    if bridge.is_installed():
        tell(stage="bridge")
        tell(lazy=bridge.is_lazy(), cards=bridge.card_count(), recipes=recipe_cache.describe(kind()))
    if emulator.is_active():
        tell(emulated=True, busy=[cards.is_busy(module) for module in range(cards.installed)])
    tell(stage="done")


if __name__ == "__main__":
    try:
        probe()
    except Exception as error:
        cause = error.__cause__ or error  # torch wraps the failure of a back end
        tell(error=f"{type(cause).__name__}: {cause}")
