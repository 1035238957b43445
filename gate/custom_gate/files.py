"""Reading the gate's versioned JSON files, and writing any file whole or not at all."""

import json
import os
import subprocess
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar, get_args, get_origin

_T = TypeVar("_T")


class UsageError(Exception):
    """The gate cannot run as asked. Exit status 2."""


def write_text(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(text, encoding="utf-8", errors="backslashreplace")
            os.replace(draft, path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def clear(path: Path) -> None:
    """Fail early on an unwritable file, and leave no earlier result to be taken for a new one."""
    if path.exists() and not path.is_file():
        raise UsageError(f"cannot write {path}: it is not a regular file")
    write_text(path, "")
    path.unlink()


def write_json(path: Path, data: object, indent: int | None) -> None:
    write_text(path, json.dumps(data, indent=indent) + "\n")


class Reader(NamedTuple, Generic[_T]):
    format: str
    version: int
    parse: Callable[[dict[str, Any]], _T]  # takes every version up to `version`


def read_json(path: Path, *readers: Reader[_T]) -> _T:
    """The file may have the format of any of the readers."""
    try:
        data = json.loads(path.read_bytes())  # from bytes, any Unicode encoding is recognised
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"{path} is not valid JSON; it may be truncated or mistyped ({error})"
        ) from None
    fitting = [
        reader
        for reader in readers
        if isinstance(data, dict) and data.get("format") == reader.format
    ]
    if not fitting:
        kinds = " or ".join(f"a {reader.format} file" for reader in readers)
        raise UsageError(f"{path} is not {kinds}")
    _, version, parse = fitting[0]
    if data.get("version") not in range(1, version + 1):
        raise UsageError(
            f"{path} has format version {data.get('version')!r}, and this gate reads up to {version}"
        )
    try:
        return parse(data)
    except KeyError as error:
        raise UsageError(f"{path} is damaged: {error} is missing") from None
    except (AttributeError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is damaged: {error}") from None


def checked(record: type[_T], data: dict[str, Any]) -> _T:
    """A dataclass from JSON values of the right types."""
    values = {}
    for field in fields(record):  # type: ignore[arg-type]
        value = values[field.name] = data[field.name]
        if not _is_a(value, field.type):
            raise TypeError(f"{field.name!r} cannot be {str(value)[:60]!r}")
    return record(**values)


def _is_a(value: object, kind: Any) -> bool:
    if get_origin(kind) is list:
        return isinstance(value, list) and all(_is_a(item, get_args(kind)[0]) for item in value)
    return isinstance(value, (int, float) if kind is float else kind)


def current_commit() -> str:
    try:
        answer = subprocess.run(
            ["git", "describe", "--always", "--dirty"], capture_output=True, text=True, check=False
        )
    except OSError:
        return ""
    return answer.stdout.strip()
