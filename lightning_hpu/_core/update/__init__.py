"""Gradient clipping and the optimizer's step in eager mode, as a few compiled graphs with PyTorch's own results."""
