"""Data parallelism that averages gradients in flat buffers, on any device."""
