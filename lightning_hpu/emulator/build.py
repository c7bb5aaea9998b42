"""Builds the C++ core on first use, once per version of its source and of torch."""

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import torch

_SOURCES = Path(__file__).with_name("core")
_TORCH = Path(torch.__file__).parent


def core_library() -> Path:
    """Return the path of the built core. Of several processes that ask at once, one builds and the others wait."""
    library = _cache_folder() / f"core-{_fingerprint()}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        # The system drops this lock with its holder, so a killed build blocks nobody.
        with library.with_suffix(".lock").open("w") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            if not library.exists():
                _compile(library)
    return library


def _cache_folder() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("TORCH_EXTENSIONS_DIR") or cache / "torch_extensions") / "lightning_hpu"


def _fingerprint() -> str:
    digest = hashlib.sha256(f"{torch.__version__} {torch.version.git_version} {_abi_flag()}".encode())
    for source in sorted(_SOURCES.iterdir()):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _abi_flag() -> str:
    return f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"


def _compile(library: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(compiler[0]):
        raise RuntimeError(
            f"The HPU emulator builds a small C++ core on first use, but found no C++ compiler ({compiler[0]!r})."
            " Install one (Debian and Ubuntu: `apt install g++`), or name yours in the CXX variable."
        )
    print("lightning_hpu: building the emulator's core (once, about half a minute)", file=sys.stderr)
    partial = library.with_suffix(".partial")
    # Conda keeps torch's headers and libraries under the environment's prefix.
    roots = (_TORCH, Path(sys.prefix))
    command = [
        *compiler,
        *("-std=c++20", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", _abi_flag()),
        *(f"-I{root / 'include'}" for root in roots),
        str(_SOURCES / "device.cpp"),
        *(f"-L{root / 'lib'}" for root in roots),
        *("-lc10", "-ltorch_cpu", "-o", str(partial)),
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(
            "The HPU emulator's core did not compile. It needs a C++20 compiler (GCC 11 or Clang 14 and newer);"
            f" name one in the CXX variable.\n{shlex.join(command)}\n{result.stderr[-4000:]}"
        )
    partial.replace(library)
