"""Generation and fine-tuning with causal language models, such as BLOOMZ and Llama."""

from .data import LLMDataModule
from .decoding import Generator
from .module import LLMModule

__all__ = ["Generator", "LLMDataModule", "LLMModule"]
