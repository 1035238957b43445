"""Reads the report that `torch-custom run --json` writes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from custom_gate import files

_FORMAT, _VERSION = "torch-custom-report", 1


@dataclass
class OpCount:
    op: str
    dtype: str
    layout: str
    calls: int
    host_ops: list[str]


@dataclass
class Program:
    command: str
    launches: int
    downloads: int
    ops: list[OpCount]


def load(path: Path) -> Program:
    return files.read_json(path, files.Reader(_FORMAT, _VERSION, _parse))


def _parse(data: dict[str, Any]) -> Program:
    ops = [files.checked(OpCount, entry) for entry in data["ops"]]
    return files.checked(Program, data | {"ops": ops})
