"""Reads the files of a DeepSpeed folder without running their code. DeepSpeed's own readers trust every file."""

import io
import pickle
import pickletools
import struct
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import torch

from lightning_hpu._core.parallel.zero import _internals


def load(path: Path, weights_only: bool | None) -> dict[str, Any]:
    """Map a file into memory, with `torch.load`'s meaning of `weights_only`. DeepSpeed's plain records are allowed."""
    try:
        return _load(path, weights_only)
    except pickle.UnpicklingError as error:
        if "deepspeed." not in str(error):  # its import takes seconds, and most files need none of its classes
            raise
    with torch.serialization.safe_globals(_internals.classes_in_checkpoints()):
        return _load(path, weights_only)


def _load(path: Path, weights_only: bool | None) -> dict[str, Any]:
    loaded: dict[str, Any]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            loaded = torch.serialization.load(path, "cpu", weights_only=weights_only, mmap=True)
    except pickle.UnpicklingError:
        # The file is an archive without TorchScript, or the error had been another. So only the unpickler reads it.
        restricted = SimpleNamespace(__name__=__name__, Unpickler=_Unpickler)
        try:
            loaded = torch.serialization.load(path, "cpu", restricted, weights_only=False, mmap=True)
        except pickle.UnpicklingError as error:
            raise pickle.UnpicklingError(
                f"{path} holds more than weights and plain values, and opening it could run code. If you trust it,"
                f" pass `weights_only=False`, or set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1. PyTorch said: {error}"
            ) from None
    return loaded


class _Unpickler(_internals.WeightsOnlyUnpickler):
    """PyTorch's restricted unpickler, for the files of protocol 4 that the bridge's `torch.save` has written."""

    def __init__(self, file: IO[bytes], **options: Any) -> None:
        super().__init__(io.BytesIO(as_protocol_2(file.read())), **options)


def as_protocol_2(data: bytes) -> bytes:
    """Rewrite the instructions that protocol 4 uses for texts, classes and its memo. Nothing is run."""
    instructions = list(pickletools.genops(data))
    ends = [start for _, _, start in instructions[1:]] + [len(data)]
    written: list[bytes | str] = []  # texts stay texts until the end, since two of them may turn out to name a class
    memo: list[bytes | str] = []
    for (code, argument, start), end in zip(instructions, ends, strict=True):
        if code.name == "PROTO" and argument == 2:
            return data
        if code.name in ("SHORT_BINUNICODE", "BINUNICODE"):
            written.append(str(argument))
        elif code.name == "MEMOIZE" and isinstance(written[-1], str):
            memo.append(written[-1])
        elif code.name == "MEMOIZE":
            index = struct.pack("<I", len(memo))
            written.append(pickle.LONG_BINPUT + index)
            memo.append(pickle.LONG_BINGET + index)
        elif code.name in ("BINGET", "LONG_BINGET"):
            written.append(memo[int(str(argument))])
        elif code.name == "STACK_GLOBAL":
            written[-2:] = [pickle.GLOBAL + "".join(f"{name!s}\n" for name in written[-2:]).encode()]
        elif code.name not in ("PROTO", "FRAME"):
            written.append(data[start:end])
    return b"".join(_text(item) if isinstance(item, str) else item for item in written)


def _text(text: str) -> bytes:
    encoded = text.encode(errors="surrogatepass")
    return pickle.BINUNICODE + struct.pack("<I", len(encoded)) + encoded
