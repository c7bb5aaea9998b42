"""Lays a private, copy-on-write file tree over the real one, for a script and for all that it starts.

The program in `tracer/` holds that tree. A seccomp filter stops each system call that names a file, and the tracer
leads it elsewhere through ptrace. So any library or program is covered, and no privilege is needed.

As under the kernel's own overlays, a file is copied when it is first changed. Its other hard links, and descriptors
that were opened for reading before then, go on showing the original.
"""

import ctypes
import fcntl
import hashlib
import os
import platform
import resource
import shlex
import shutil
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from lightning_hpu._check import shared_places

_SOURCES = Path(__file__).with_name("tracer")
_SECCOMP = {"x86_64": 317, "aarch64": 277}  # the number of that system call
_PR_SET_NO_NEW_PRIVS, _PR_SET_PTRACER = 38, 0x59616D61
_SET_MODE_FILTER, _SPEC_ALLOW = 1, 4  # without the second, older kernels slow a filtered process down
_END_OF_RUN = 0
_REFUSAL = "The script was not started, since its writes cannot be kept apart from your files."
_NEEDS_PTRACE = (
    "That needs ptrace and seccomp, which Docker allows by default. Run the command outside a debugger, in an image for"
    " this machine's own processor, and with kernel.yama.ptrace_scope at 0 or 1."
)


class Overlay:
    """A private file tree, for one run after another."""

    def __init__(self, tracer: "subprocess.Popen[bytes]", lock: IO[bytes]) -> None:
        assert tracer.stdin is not None and tracer.stdout is not None
        self._tracer_id, self._requests, self._answers, self._lock = tracer.pid, tracer.stdin, tracer.stdout, lock
        self._filter = bytes.fromhex(self._next_line())
        self._keep_marker = Path(self._next_line())

    @contextmanager
    def run(self) -> Iterator[Path]:
        """Give the run an empty folder, and afterwards drop what it has written. Its ranks must have ended by then."""
        with tempfile.TemporaryDirectory(prefix="check-") as scratch:
            yield Path(scratch)
        self._ask(_END_OF_RUN)

    def enter(self) -> None:
        """Put this forked process, and all that it will start, into the private tree for good.

        Files that it has open already stay real.
        """
        libc, word = ctypes.CDLL(None, use_errno=True), ctypes.c_ulong
        libc.prctl(_PR_SET_PTRACER, *map(word, (self._tracer_id, 0, 0, 0)))  # only kernels with Yama know and need it
        self._ask(os.getpid())
        self._requests.close()  # the tracer must notice the end of the command
        self._answers.close()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the kernel itself would write that file
        code = ctypes.create_string_buffer(self._filter)
        program = struct.pack("HP", len(self._filter) // 8, ctypes.addressof(code))
        libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(word, (1, 0, 0, 0)))
        if libc.syscall(*map(word, (_SECCOMP[platform.machine()], _SET_MODE_FILTER, _SPEC_ALLOW)), program):
            raise OSError(ctypes.get_errno(), "The seccomp filter was refused")

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """Let the later runs see what is written meanwhile. Call it from within the tree."""
        self._keep_marker.touch()
        try:
            yield
        finally:
            self._keep_marker.unlink(missing_ok=True)

    def _ask(self, request: int) -> None:
        fcntl.lockf(self._lock, fcntl.LOCK_EX)  # or a rank could take another's answer
        try:
            self._requests.write(b"%d\n" % request)
            answered = None
            while answered != request:  # a rank that was killed may have left its answer
                answered, error = map(int, self._next_line().split())
        finally:
            fcntl.lockf(self._lock, fcntl.LOCK_UN)
        if error:
            raise OSError(error, os.strerror(error))

    def _next_line(self) -> str:
        if not (line := self._answers.readline()):
            raise OSError("The program that keeps the script's writes apart has ended. Your files are unchanged.")
        return os.fsdecode(line[:-1])


@contextmanager
def overlay() -> Iterator[Overlay]:
    """Start the tracer, and refuse unless it works on this machine. It cleans up however this process ends."""
    command = [str(_built_tracer()), os.path.realpath(tempfile.gettempdir())]
    places = {"--shared": shared_places.shared(), "--cache": shared_places.caches(), "--kept": shared_places.kept()}
    for option, patterns in places.items():
        command += [word for pattern in patterns for word in (option, pattern)]
    pipe = subprocess.PIPE
    with (
        subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, start_new_session=True) as tracer,
        tempfile.TemporaryFile() as lock,
    ):
        files = Overlay(tracer, lock)
        _verify(files)
        yield files


def _verify(files: Overlay) -> None:
    """Try each way in which the tracer changes a call, in a temporary folder."""
    with files.run() as folder:
        original = folder / "file"
        original.write_text("old")
        original.chmod(0o600)
        if not (child := os.fork()):
            try:
                files.enter()
                os._exit(0 if _sees_own_changes(original) else 1)
            finally:
                os._exit(1)
        has_failed = os.waitpid(child, 0)[1] != 0
        is_unchanged = os.listdir(folder) == ["file"] and original.read_text() == "old"
        if has_failed or not is_unchanged or original.stat().st_mode & 0o777 != 0o600:
            raise OSError(f"{_REFUSAL} {_NEEDS_PTRACE}")


def _sees_own_changes(file: Path) -> bool:
    with file.open() as opened:
        os.fchmod(opened.fileno(), 0o700)
    with file.open("a") as opened:
        opened.write(" and new")
    inner = file.with_name("inner")
    inner.mkdir()
    moved = file.rename(inner / "moved")
    os.chdir(inner)
    seen = os.listdir(file.parent), os.listdir(), moved.read_text(), moved.stat().st_mode & 0o777, file.exists()
    return seen == (["inner"], ["moved"], "old and new", 0o700, False)


def _built_tracer() -> Path:
    """Build the tracer on first use, once for each version of its source."""
    if sys.platform != "linux" or platform.machine() not in _SECCOMP:
        raise OSError(f"{_REFUSAL} That needs Linux on x86-64 or ARM64.")
    sources = b"".join(source.read_bytes() for source in sorted(_SOURCES.iterdir()))
    version = hashlib.sha256(sources + ascii((platform.machine(), platform.libc_ver())).encode()).hexdigest()[:16]
    program = shared_places.our_builds() / f"tracer-{version}"
    if program.exists():
        return program
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(compiler[0]):
        raise OSError(
            f"{_REFUSAL} That needs a C++ compiler once, and {compiler[0]!r} was not found. Install one (Debian and"
            " Ubuntu: `apt install g++`), or name yours in the CXX variable."
        )
    program.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=program.parent) as folder:  # several commands may build at once
        new = Path(folder, "tracer")
        command = [*compiler, "-std=c++17", "-O1", "-pthread", str(_SOURCES / "main.cpp"), "-o", str(new)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            raise OSError(f"{_REFUSAL} Name a C++17 compiler in the CXX variable.\n{result.stderr[-4000:]}")
        new.replace(program)
    return program
