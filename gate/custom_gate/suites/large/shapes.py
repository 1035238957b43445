"""Rules for ops that only move elements or view them."""

from typing import Any

from custom_gate.suites._database import Sample
from custom_gate.suites.large.rules import (
    CUBE,
    IMAGES,
    LARGE,
    SHORT_ROWS,
    SQUARE,
    Make,
    Rule,
    calls,
    channels_last,
    sample,
    strided,
    transposed,
)

_ROWS, _COLUMNS = LARGE


def _on(shape: tuple[int, ...], *args: Any, **kwargs: Any) -> Rule:
    return lambda make: [sample(make(*shape), *args, **kwargs)]


def _on_matrices(*args: Any) -> Rule:
    return lambda make: [
        sample(x, *args) for x in (make(*LARGE), make(*SHORT_ROWS), transposed(make(*SQUARE)))
    ]


def _joined(make: Make) -> list[Sample]:
    """A few large tensors along each end, many small ones, and channels-last ones."""
    lists = [
        ([make(1101, 1021), make(1101, 1021)], 0),
        ([make(100_003, 3), strided(make(100_003, 3)), make(100_003, 3)], -1),
        ([make(64, 61) for _ in range(200)], 1),
        ([channels_last(make(*IMAGES)) for _ in range(2)], 1),
    ]
    takes_dim = make.op.name in ("cat", "stack")
    return [sample(tensors, dim) if takes_dim else sample(tensors) for tensors, dim in lists]


def _padded(make: Make) -> list[Sample]:
    mode = make.op.variant_test_name.removesuffix("_negative")
    left = -2 if make.op.variant_test_name.endswith("_negative") else 2
    return [
        sample(x, pads, *filter(None, [mode]))
        for x, pads in (
            (make(*IMAGES), (left, 1, 3, 2)),
            (channels_last(make(*IMAGES)), (left, 1, 3, 2)),
            (make(3, 8, 93_001), (left, 5)),
        )
    ]


def _shuffled(make: Make) -> list[Sample]:
    return [sample(x, 2) for x in (make(8, 48, 46, 50), channels_last(make(8, 48, 46, 50)))]


calls(
    {
        "T H mT mH t t_copy atleast_1d atleast_2d atleast_3d": _on(LARGE),
        "squeeze squeeze_copy": _on((_ROWS, 1, _COLUMNS)),
        "squeeze.multiple": _on((_ROWS, 1, _COLUMNS, 1), (1, 3)),
        "unsqueeze unsqueeze_copy": _on(LARGE, 1),
        "view view_copy resize_": _on(LARGE, (_COLUMNS, _ROWS)),
        "view_as reshape_as resize_as_": lambda make: [
            sample(make(*LARGE), make.constant(_COLUMNS, _ROWS))
        ],
        "view_as_real": _on(LARGE),
        "view_as_complex": _on((1_100_003, 2)),
        "unflatten": _on((2203, 1020), 1, (4, 255)),
        "ravel flatten fliplr flipud tril triu rot90 diag diagonal diagonal_copy linalg.diagonal": _on_matrices(),
        "reshape": _on_matrices((-1,)),
        "transpose transpose_copy movedim": lambda make: [
            sample(make(*shape), 0, 1) for shape in (LARGE, SHORT_ROWS, CUBE)
        ],
        "permute permute_copy": lambda make: [
            sample(make(*IMAGES), order) for order in ((0, 2, 3, 1), (0, 2, 1, 3))
        ],
        "flip": lambda make: [
            sample(make(*LARGE), (1,)),
            sample(make(*SHORT_ROWS), (0,)),
            sample(channels_last(make(*IMAGES)), (2, 3)),
        ],
        "roll": lambda make: [
            sample(make(*LARGE), 17, 1),
            sample(make(*SHORT_ROWS), 5),
            sample(channels_last(make(*IMAGES)), (3, -3), (2, 3)),
        ],
        "expand expand_copy broadcast_to": lambda make: [
            sample(make(_ROWS, 1), LARGE),
            sample(make(1, SHORT_ROWS[1]), SHORT_ROWS),
        ],
        "expand_as": lambda make: [sample(make(_ROWS, 1), make.constant(*LARGE))],
        "broadcast_tensors": lambda make: [sample(make(_ROWS, 1), make(_COLUMNS))],
        "meshgrid.variadic_tensors": lambda make: [
            sample(make(_ROWS), make(_COLUMNS), indexing="ij")
        ],
        "meshgrid.list_of_tensors": lambda make: [
            sample([make(_ROWS), make(_COLUMNS)], indexing="xy")
        ],
        "repeat tile": lambda make: [
            sample(make(367, 341), (6, 3)),
            sample(make(100_003, 1), (1, 7)),
        ],
        "narrow narrow_copy": _on_matrices(1, 1, 5),
        "select": _on(CUBE, 1, 5),
        "slice": _on(LARGE, 1, 3, -3, 2),
        "chunk unsafe_chunk tensor_split": _on(LARGE, 3, 1),
        "split unsafe_split": _on(LARGE, 300, 1),
        "split.list_args split_with_sizes split_with_sizes_copy": _on(LARGE, [500, 21, 500], 1),
        "hsplit vsplit dsplit": _on(CUBE, [7, 30]),
        "unbind unbind_copy": _on(CUBE, 1),
        "unfold unfold_copy": _on(SQUARE, 1, 4, 3),
        "as_strided as_strided_copy": _on((2_200_003,), SQUARE, (2, 2006), 5),
        "as_strided_scatter": lambda make: [
            sample(make(2_200_003), make(*SQUARE), SQUARE, (2, 2006), 5)
        ],
        "select_scatter": lambda make: [sample(make(*CUBE), make(CUBE[0], CUBE[2]), 1, 5)],
        "slice_scatter": lambda make: [sample(make(*LARGE), make(_ROWS, 500), 1, 3, 1003, 2)],
        "diagonal_scatter": lambda make: [sample(make(*LARGE), make(_COLUMNS))],
        "diag_embed": lambda make: [sample(make(*shape)) for shape in ((1499,), (20_011, 7))],
        "diagflat": _on((1499,)),
        "block_diag": lambda make: [sample(*(make(301, 293) for _ in range(5)))],
        "cartesian_prod": lambda make: [sample(make(SQUARE[0]), make(SQUARE[1]))],
        "combinations": _on((1003,)),
        "cat stack hstack vstack dstack column_stack": _joined,
        "_chunk_cat": lambda make: [sample([make(1003, 61) for _ in range(20)], 0, 4)],
        "constant_pad_nd F.pad": _padded,
        "F.pixel_shuffle F.pixel_unshuffle F.channel_shuffle": _shuffled,
    }
)
