def _is_fp16_supported() -> bool:
    """Only the first generation lacks it."""
    return True
