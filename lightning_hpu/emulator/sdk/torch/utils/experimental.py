def _is_fp16_supported() -> bool:
    """The emulated card is a Gaudi 2."""
    return True
