"""Random operations on the files below the working folder, and a description of such a tree."""

import errno
import mmap
import os
import random
import shutil
import stat
from pathlib import Path

NAMES = ("a", "b", "c")


def plant(root):
    """Make the user's tree. Its links, and those made later, are relative and hold no `..`, so none leads out."""
    for name in ("a/a/a", "a/b", "b", "c/c/b"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"the user's {name}")
    (root / "a/a/b").mkdir()
    (root / "a/c").symlink_to("a/a")
    (root / "c/a").symlink_to("c")
    (root / "c/b").symlink_to("b/b")


def describe(root, *, with_times=False):
    """Give each entry's mode, and its content or target."""
    found = {}
    for entry in os.scandir(root):
        path, status = Path(entry.path), entry.stat(follow_symlinks=False)
        if entry.is_symlink():
            content = os.readlink(path)
        else:
            content = describe(path, with_times=with_times) if entry.is_dir() else path.read_bytes()
        found[entry.name] = stat.filemode(status.st_mode), content, with_times and status.st_ctime_ns
    return found


def _write(path, mode, text):
    with open(path, mode) as file:
        file.write(text)


def _write_mapped(path):
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[0] = ord("!")


def _through_descriptor(path, action):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return action(descriptor)
    finally:
        os.close(descriptor)


def _from_within(root, folder, action):
    os.chdir(folder)
    try:
        return os.path.relpath(os.getcwd(), root), action(), sorted(os.listdir())
    finally:
        os.chdir(root)


def _set_time(path, seconds):
    os.utime(path, (seconds, seconds))
    return os.stat(path).st_mtime


def _operations(draw, root):
    path, other = ("/".join(draw.choices(NAMES, k=draw.choice([1, 1, 2, 2, 3]))) for _ in range(2))
    name, number, mode = draw.choice(NAMES), draw.randrange(20), draw.choice([0o700, 0o750, 0o755])
    how = draw.choice(["w", "a", "x", "r+"])
    return {
        "write": lambda: _write(path, how, str(number)),
        "write by the whole path": lambda: _write(root / path, how, str(number)),
        "write by a detour": lambda: _write(f"{other}/./{name}", "w", str(number)),
        "map": lambda: _write_mapped(path),
        "truncate": lambda: os.truncate(path, number),
        "read": lambda: Path(path).read_bytes(),
        "list": lambda: sorted(os.listdir(path)),
        "resolve": lambda: os.path.relpath(os.path.realpath(path), root),
        "mkdir": lambda: os.mkdir(path),
        "makedirs": lambda: os.makedirs(path, exist_ok=True),
        "unlink": lambda: os.unlink(path),
        "rmdir": lambda: os.rmdir(path),
        "rmtree": lambda: shutil.rmtree(path),
        "rename": lambda: os.rename(path, other),
        "copy": lambda: shutil.copy2(path, other),
        "symlink": lambda: os.symlink(other, path),
        "link": lambda: os.link(path, other, follow_symlinks=False),
        "chmod": lambda: os.chmod(path, mode),
        "utime": lambda: _set_time(path, number),
        "fchmod": lambda: _through_descriptor(path, lambda descriptor: os.chmod(descriptor, mode)),
        "unlinkat": lambda: _through_descriptor(path, lambda folder: os.unlink(name, dir_fd=folder)),
        "write within": lambda: _from_within(root, path, lambda: _write(name, how, str(number))),
        "rename from within": lambda: _from_within(root, path, lambda: os.rename(root / path, root / other)),
    }


def perform(root, seed, count):
    """Return what each operation gave, and the tree at the end."""
    draw, results = random.Random(seed), []
    os.chdir(root)
    for _ in range(count):
        name, operation = draw.choice(list(_operations(draw, root).items()))
        try:
            results.append((name, operation()))
        except OSError as error:
            results.append((name, errno.errorcode.get(error.errno)))
        except ValueError:  # an empty file cannot be mapped
            results.append((name, "empty"))
    return results, describe(root)
