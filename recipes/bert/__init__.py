"""BERT pre-training by masked language modelling."""

from .data import BertDataModule
from .module import BertModule

__all__ = ["BertDataModule", "BertModule"]
