"""Turns the exception that ended a run into a finding."""

import re
from dataclasses import replace

import torch

from lightning_hpu.diagnostics import cpu_scalars
from lightning_hpu.diagnostics.report import Finding
from lightning_hpu.diagnostics.source_lines import Place

_LONGEST_MESSAGE = 600
_NO_CUDA = re.compile(r"\bCUDA\b|NVIDIA driver|'_cuda_")
_DEVICE_MIX = re.compile(r"same device|Input type .* and (weight|bias) type .*(hpu|HPU)|got .* on cpu")


def is_device_mix(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and bool(_DEVICE_MIX.search(str(error)))


def finding_for(error: BaseException, place: Place) -> Finding:
    return replace(_described(error, place), is_fatal=True)


def _described(error: BaseException, place: Place) -> Finding:
    message = f"The run ended with {type(error).__name__}: {str(error)[:_LONGEST_MESSAGE]}"
    if isinstance(error, torch.OutOfMemoryError):
        return Finding.at(place, "memory", message)
    if "Complex datatype" in str(error):
        return Finding.at(place, "unsupported", "This makes a complex tensor, and a card has none.")
    if cpu_scalars.ERROR in str(error):
        return Finding.at(place, "unsupported", cpu_scalars.MESSAGE, cpu_scalars.CURE)
    if str(error).startswith("On a card, "):  # the emulator's refusals
        return Finding.at(place, "unsupported", message)
    if "2**31" in str(error) or "cast Long to Int" in str(error):
        return Finding.at(place, "overflow", message)
    if _NO_CUDA.search(str(error)):
        return Finding.at(place, "cuda", message)
    return Finding.at(place, "cpu_tensor" if is_device_mix(error) else "error", message)
