"""A recipe's command line: options, presets, the run folder, resuming and the report."""

from .recipe_cli import RecipeCLI

__all__ = ["RecipeCLI"]
