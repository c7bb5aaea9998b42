"""FSDP2 wrapping, DeepSpeed's config, and sharded checkpoints."""
