"""Saves a model of transformers over a folder, so that the folder then opens as that model."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(folder: Path, variant: str | None) -> Iterator[Path]:
    """A place to save in. Its files replace those of `folder` only if the block finishes.

    transformers itself deletes the old shards before it writes, and leaves an older single file,
    which it would read in place of new shards.
    """
    ending = re.escape(f".{variant}" if variant else "")
    weights = re.compile(
        rf"model{ending}(-\d{{5}}-of-\d{{5}})?\.safetensors|model\.safetensors\.index{ending}\.json"
    )
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=folder) as outer:
        draft = Path(outer, folder.resolve().name)  # the Hub's repository is named after it
        draft.mkdir()
        yield draft
        written = {file.name for file in draft.iterdir()}
        # The configuration goes first, since it keeps plain transformers from the packed weights.
        for name in sorted(written, key=lambda name: name != "config.json"):
            os.replace(draft / name, folder / name)
    if any(map(weights.fullmatch, written)):  # and not just an adapter, or another rank's nothing
        for file in folder.iterdir():
            if weights.fullmatch(file.name) and file.name not in written:
                file.unlink()
