"""PyTorch's FSDP2, which shards weights, gradients and optimizer state."""
