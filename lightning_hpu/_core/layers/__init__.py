"""Layers of a model instance that are sent to the card's own kernels."""
