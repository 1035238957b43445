"""Gives each op on sparse tensors a route. Their indices and values are ordinary device tensors."""

from typing import Any

from torch_custom._compat import private
from torch_custom._dispatch.registration import COMPRESSED, COO, kernel, redispatch_to_cpu

# Their kernels come first.
from torch_custom.ops.sparse import arithmetic, conversions, csr_matmul, matmul, reductions  # noqa: F401

# PyTorch's kernels for these touch no element themselves, but keep books and call other ops.
# A trailing underscore and the out= form are implied.
_ON_VALUES = """abs angle asin asinh atan atanh ceil conj_physical _conj_physical deg2rad erf erfinv
    expm1 floor frac isinf isnan isneginf isposinf log1p nan_to_num neg rad2deg relu round sgn sign
    signbit sin sinh sqrt tan tanh threshold_backward trunc"""
_ON_STRUCTURE = """clone copy empty empty_like resize_as_sparse zero
    add mul sum"""
_DEVICE_NEUTRAL = {
    COO: f"""{_ON_VALUES} {_ON_STRUCTURE} copy_sparse_to_sparse
        sparse_resize sparse_resize_and_clear zeros any cat div floor_divide mm mv narrow_copy
        native_norm norm permute pow _sparse_broadcast_to sub unsqueeze view_as_complex view_as_real""",
    COMPRESSED: f"{_ON_VALUES} {_ON_STRUCTURE} fill normal resize select select_copy",
}
# These call no kernel that could be missing.
_ACCESSORS = """dense_dim sparse_dim _nnz values _values indices _indices _dimI _dimV is_coalesced _coalesced_
    _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors
    ccol_indices col_indices crow_indices row_indices"""


def _route_the_rest() -> None:
    """By name, since a composite for dense tensors would take precedence over a fallback."""
    for key, neutral in _DEVICE_NEUTRAL.items():
        families, cpu_key = set(neutral.split()), key.replace("PrivateUse1", "CPU")
        for op in private.ops_with_kernel(cpu_key):
            namespace, _, name = op.partition("::")
            if namespace != "aten" or private.has_kernel(op, key) or "pin" in name:
                continue
            if name in _ACCESSORS.split():
                redispatch_to_cpu(name, key, may_decline=False)
            elif name.partition(".")[0].rstrip("_") in families:
                redispatch_to_cpu(name, key, may_decline=True)
            else:
                kernel(name, on=[key], planned=False)(_on_host)


def _on_host(*args: Any, **kwargs: Any) -> Any:
    return NotImplemented


_route_the_rest()
