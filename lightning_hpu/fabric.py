"""Where lightning-habana had its support for Lightning Fabric."""

raise ImportError("lightning_hpu does not offer Lightning Fabric yet. Use `lightning.pytorch.Trainer`.")
