"""What a run is asked to do, and which units that selects."""

import hashlib
import os
import shlex
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from custom_gate.files import UsageError
from custom_gate.results import Key
from custom_gate.upstream_files import file_of

DEFAULT_TIMEOUT = 300.0
# These choose the device behind a name, so a command reproduces nothing without them.
_DEVICE_VARIABLES = ("TORCH_CUSTOM_DEVICES", "TORCH_CUSTOM_SCHEDULE")


class Listing(NamedTuple):
    key: Key
    family: str
    by_default: bool
    in_ci: bool
    environment: tuple[tuple[str, str], ...] = ()
    repeats_all: bool = True  # otherwise only some of its cases are called again


class Shard(NamedTuple):
    number: int  # from 1
    total: int

    @staticmethod
    def parse(text: str) -> "Shard":
        number, total = map(int, text.split("/"))
        if not 1 <= number <= total:
            raise ValueError(text)
        return Shard(number, total)

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"

    def share_of(self, listings: list[Listing]) -> list[Listing]:
        """An op stays in one shard, since its suites need the same kernels built."""
        ops = set(sorted({listing.key.op for listing in listings})[self.number - 1 :: self.total])
        return [listing for listing in listings if listing.key.op in ops]


def digest_of(listings: list[Listing]) -> str:
    return hashlib.sha256(repr(sorted(listing.key for listing in listings)).encode()).hexdigest()[
        :16
    ]


@dataclass(frozen=True)
class Options:
    device: str
    imports: list[str]
    suites: list[str]
    ops: list[str]
    dtypes: list[str]
    profile: str = "full"
    seed: int = 0
    case: int | None = None
    timeout: float = DEFAULT_TIMEOUT
    tests: Path | None = None  # with PyTorch's test files, which then are the suites
    shard: Shard | None = None
    is_timing: bool = False  # the cases are timed instead of compared

    def select(self, listings: list[Listing]) -> list[Listing]:
        """Every name that was given must match something: a typo is not a pass."""
        chosen = [
            listing
            for listing in listings
            if (self._matching_ops(listing) or not self.ops)
            and (self._matching_dtypes(listing) if self.dtypes else listing.by_default)
            and (listing.in_ci or self.profile != "ci")
        ]
        for flag, given, found in (
            (
                "--ops",
                self.ops,
                {name for listing in chosen for name in self._matching_ops(listing)},
            ),
            (
                "--dtypes",
                self.dtypes,
                {name for listing in chosen for name in self._matching_dtypes(listing)},
            ),
            (
                "--suite",
                [] if self.tests else self.suites,
                {listing.key.suite for listing in chosen},
            ),
        ):
            if unmatched := [name for name in given if name not in found]:
                raise UsageError(f"{flag} {','.join(unmatched)} matches nothing in this selection")
        if not chosen:
            raise UsageError("the selection matches nothing")
        return chosen

    def _matching_ops(self, listing: Listing) -> list[str]:
        """`div` selects its variants too, such as `div.floor_rounding`, and `=div` does not."""
        op = listing.key.op
        return [
            name
            for name in self.ops
            if op in (name, name.removeprefix("="))
            or fnmatchcase(op, name)
            or op.startswith(f"{name}.")
        ]

    def _matching_dtypes(self, listing: Listing) -> list[str]:
        return [
            name
            for name in self.dtypes
            if name.removeprefix("torch.") in ("all", listing.key.dtype)
        ]

    def command_for(self, key: Key, case: int | None) -> str:
        command = "upstream" if self.tests else "speed" if self.is_timing else "run"
        words = ["custom-gate", command, "--device", self.device]
        for module in self.imports:
            words += ["--import", module]
        unit = [f"--ops=={key.op}", "--dtypes", key.dtype]
        if self.tests:
            words += ["--tests", str(self.tests), "--files", file_of(key.suite), *unit]
        else:
            words += ["--suite", key.suite, *unit, "--seed", str(self.seed)]
        if case is not None:
            words += ["--case", str(case)]
        if self.timeout != DEFAULT_TIMEOUT:
            words += ["--timeout", f"{self.timeout:g}"]
        settings = [
            f"{name}={shlex.quote(os.environ[name])}"
            for name in _DEVICE_VARIABLES
            if name in os.environ
        ]
        return " ".join([*settings, shlex.join(words)])
