"""Compiles a folder of C++ into a shared library, once for each set of sources and settings."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from custom_backend.cache import configured_folder, writable_folder

_FLAGS = ["-std=c++20", "-O2", "-Wall", "-Wextra", "-DNDEBUG", "-shared", "-fPIC"]
_INSTALL_A_COMPILER = (
    "Install a C++20 compiler (`apt install g++` or `dnf install gcc-c++`), or name one in CXX."
)


class Library(NamedTuple):
    name: str  # of its folder in the cache
    title: str  # for messages
    sources: Path
    headers: Sequence[Path] = ()  # further folders of ours that it includes from
    flags: Sequence[str] = ()
    locations: Sequence[str] = ()  # flags that say where other code is, and so change no result
    built_for: object = None  # what identifies that code
    notice: str = ""  # for a build that is long enough to need explaining
    meanwhile: Callable[[], AbstractContextManager[None]] = nullcontext  # it is built within this


def library_path(library: Library) -> Path:
    """Concurrent callers share one build, and a broken-off build leaves nothing."""
    if sys.platform != "linux":
        raise ImportError(f"torch-custom supports Linux only, not {sys.platform}.")
    name = f"{library.name}-{_fingerprint(library)}.so"
    if _is_whole(path := configured_folder(library.name) / name):
        return path
    path = writable_folder(library.name) / name
    with FileLock(path.with_suffix(".lock")):  # the system frees it when its holder dies
        if not _is_whole(path):
            with library.meanwhile():
                _compile(library, path)
    return path


def _fingerprint(library: Library) -> str:
    build = (library.built_for, os.uname().machine, _FLAGS, library.flags)
    digest = hashlib.sha256(repr(build).encode())
    headers = [
        header for folder in (library.sources, *library.headers) for header in folder.glob("*.h")
    ]
    for source in sorted([*library.sources.glob("*.cpp"), *headers], key=lambda file: file.name):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:20]


def _digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


def _is_whole(path: Path) -> bool:
    """Loading a truncated library kills the process, so each has its digest beside it."""
    try:
        return _digest(path) == path.with_suffix(".sha256").read_bytes()
    except OSError:
        return False


def _compiler() -> list[str]:
    named = shlex.split(os.environ.get("CXX", ""))
    for command in [named] if named else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CXX names {named[0]!r}, which was not found" if named else "none was found"
    raise ImportError(
        f"torch-custom needs a C++ compiler once, but {missing}. {_INSTALL_A_COMPILER}"
    )


def _compile(library: Library, path: Path) -> None:
    compiler = _compiler()
    if library.notice:
        text = f"torch-custom: building {library.title}. {library.notice}"
        print(text, file=sys.stderr, flush=True)
    # One translation unit, because headers are most of the compile time.
    unit = "".join(f'#include "{file.name}"\n' for file in sorted(library.sources.glob("*.cpp")))
    for leftover in path.parent.glob(f"{path.stem}.*.partial"):
        leftover.unlink(missing_ok=True)
    draft = path.with_suffix(f".{os.getpid()}.partial")
    command = [*compiler, *_FLAGS, *library.flags]
    command += [f"-I{folder}" for folder in (library.sources, *library.headers)]
    command += ["-x", "c++", "-", *library.locations, "-o", str(draft)]
    try:
        result = subprocess.run(command, input=unit, text=True, capture_output=True, check=False)
        if result.returncode:
            raise ImportError(
                f"torch-custom could not build {library.title} with "
                f"{shlex.join(compiler)}. {_INSTALL_A_COMPILER}\n{result.stderr[-4000:]}"
            )
        path.with_suffix(".sha256").write_bytes(_digest(draft))
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
