"""Where in the user's program a checked op was called. The binding knows that, and gives it numbers.

Note [Where an error comes from]

An origin is two numbers, which first_error.cl stores beside the bad index. Either is 0 if it is not needed.

    node    The op of a compiled graph. Generated code sets it for its thread before each op that may fail.
    caller  The line and the module on Python's stack. Finding them takes microseconds, so that is done
            only in deferred mode and in a capture. Any other error is raised while they are still there.

One plan serves calls from many places, so the origin is an argument patch. A plan of a whole compiled
graph keeps each launch's node, and a captured graph both numbers.
"""

import struct
from typing import Any

from custom_backend.runtime.variables import PATCH_KINDS, PatchableBytes

_ORIGIN = struct.Struct("qq")


class Locator:
    """This one knows nothing."""

    def node(self) -> int:
        return 0

    def caller(self) -> int:
        return 0

    def describe(self, node: int, caller: int) -> str:
        return ""


locator = Locator()


def argument(is_raised_later: bool) -> PatchableBytes:
    node = locator.node()
    packed = _ORIGIN.pack(node, locator.caller() if is_raised_later else 0)
    return PatchableBytes(packed, [(0, PATCH_KINDS["kOrigin"], node, 0)])


def describe(record: dict[str, Any]) -> str:
    return locator.describe(*_ORIGIN.unpack(record["origin"]))
