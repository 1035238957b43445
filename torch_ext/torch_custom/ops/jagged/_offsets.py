"""The rules for a jagged tensor's offsets."""

from torch import Tensor

from custom_backend.kernels.core.bounds import CheckedOp, ErrorSpec
from custom_backend.kernels.indexing.offsets import OffsetRules, checked_bounds
from custom_backend.view import View
from torch_custom._device.memory import view_of
from torch_custom.ops.core import checks

# Where each row has a result, the sequences must cover all rows.
COVERING = OffsetRules(
    ErrorSpec(
        RuntimeError, "The offsets of a jagged tensor start out of range, at {value}.", "offset"
    ),
    ErrorSpec(
        RuntimeError,
        "The offsets of a jagged tensor end at {value}, but its values have {largest} rows.",
        "last offset",
    ),
    ErrorSpec(
        RuntimeError,
        "The offsets of a jagged tensor give sequence {position} a length of {value}, "
        "which is out of the range [0, {largest}].",
        "length",
    ),
)
WITHIN = COVERING._replace(starts_at_zero=False, ends_at_total=False)


def sequence_count(offsets: Tensor) -> int:
    if offsets.dim() != 1 or not offsets.numel() or offsets.dtype not in checks.INDEX_DTYPES:
        raise RuntimeError(
            "The offsets of a jagged tensor must be a 1-D tensor of int64 or int32 that is not empty, "
            f"but got {offsets.dtype} of shape {list(offsets.shape)}."
        )
    return offsets.numel() - 1


def bounds_of(
    check: CheckedOp, rules: OffsetRules, offsets: Tensor, rows: int, max_length: int | None = None
) -> View:
    count = sequence_count(offsets)
    if not count:
        raise RuntimeError(f"A jagged tensor without sequences cannot have {rows} rows.")
    return checked_bounds(check, rules, view_of(offsets), count, rows, max_length)
