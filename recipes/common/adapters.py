"""Tells an adapter from a model. Transformers would load either, and pass over the weights that do not fit."""

from pathlib import Path

from transformers.utils import find_adapter_config_file

from .errors import RecipeError

MERGE_IT = "Merge it with PEFT's `merge_and_unload`, and give the result as the model."


def config_file(name: str | None) -> Path | None:
    """Find the `adapter_config.json` of a folder or a hub name, if it has one."""
    found = name and not Path(name).is_file() and find_adapter_config_file(name)
    return Path(found) if found else None


def refuse(name: str | None) -> None:
    """Refuse an adapter, in a recipe that takes only whole models."""
    if config_file(name):
        raise RecipeError(f"{name} holds an adapter, and this recipe takes only whole models. {MERGE_IT}")
