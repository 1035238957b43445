"""The folder that holds built shims and kernels."""

import atexit
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path


def configured_folder(name: str) -> Path:
    """Where `name` is cached between runs. It may be missing or read-only."""
    root = os.environ.get("TORCH_CUSTOM_CACHE_DIR")
    return (Path(root).expanduser().absolute() if root else user_cache_path("torch-custom")) / name


def writable_folder(name: str) -> Path:
    """The configured folder, or one that lasts for this process if that cannot be written."""
    folder = configured_folder(name)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        folder = _temporary_root() / name
        folder.mkdir(exist_ok=True)
    return folder


@cache
def _temporary_root() -> Path:
    root, creator = tempfile.mkdtemp(prefix="torch-custom-"), os.getpid()

    def remove() -> None:
        if os.getpid() == creator:
            shutil.rmtree(root, ignore_errors=True)

    atexit.register(remove)
    return Path(root)
