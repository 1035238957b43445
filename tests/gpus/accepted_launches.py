"""The launches that list_launches.py may list, and why."""

import re
from typing import NamedTuple


class Accepted(NamedTuple):
    kernels: str  # a pattern, as is the next
    calls: str
    reason: str
    kind: str = "too few items"

    def covers(self, offence):
        is_named = re.search(self.kernels, offence.kernel) and re.search(self.calls, offence.call)
        return bool(is_named) and offence.kind == self.kind


ACCEPTED = [
    # Products, and sums
    Accepted(
        "grouped_mm.cl grouped_matmul$",
        r"^grouped \d, \d{3},",
        "Only the device knows the groups' sizes, so their sums are not cut. These have 256 steps.",
    ),
    Accepted(
        " (query|key)_gradient$",
        "^(lora|moe)_train$",
        "A group takes 32 rows of a head, and these have few. Parts would each need a whole gradient.",
    ),
    Accepted(
        "convolution.cl correlate$",
        "^diffusion_train$",
        "Its sums have fewer than 128 steps, which end before a second launch could add up parts.",
    ),
    Accepted(
        "loops.cl generated$",
        "^compiled column_reductions$",
        "Its last launch joins the parts of five totals. With fewer parts, each would take longer than that.",
    ),
    # Factorisations
    Accepted(
        r" (lu|ldl|qr|to_band|hessenberg|begin_reflection|end_reflection)$",
        "^(inv|ldl_factor|qr|eigh?|svd|lstsq),",
        "Each pivot or reflector of a panel needs the one before, and only one group's items can "
        "meet within a launch. Products do the rest of the matrix.",
    ),
    Accepted(
        r" (balance|log_sweeps|schur_sweeps)$",
        "^(eigh?|svd|lstsq),",
        "Each rotation or scaling needs the one before.",
    ),
    Accepted(
        r" (apply_sweeps|swap_rows|triangular_vectors)$",
        "^(inv|eigh?|svd|lstsq),",
        "Each row or column has a work-item, and its rotations, exchanges or substitutions go in order.",
    ),
    Accepted(
        " cholesky$", "4096 of 12", "Each tiny matrix has a work-item, and its columns go in order."
    ),
    Accepted(
        " eigenpairs$",
        "^eig,",
        "Each vector has a work-item. That could be shared, but follows sweeps that take far longer.",
    ),
]
