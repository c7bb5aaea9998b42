"""Published Gaudi workloads on unmodified Hugging Face models."""
