"""From users' files to cached tokens."""

from .module import Split, TextDataModule

__all__ = ["Split", "TextDataModule"]
