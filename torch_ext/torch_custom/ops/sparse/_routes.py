"""Gives each op on sparse tensors a route. Their indices and values are ordinary device tensors."""

from functools import partial
from typing import Any

from torch_custom._compat import private
from torch_custom._dispatch.registration import COMPRESSED, COO, kernel, op_named
from torch_custom._fallback.host import with_wrapped_number
from torch_custom._shim import library as shim

# PyTorch's kernels for these touch no element themselves, but keep books and call other ops.
# A trailing underscore and the out= form are implied.
_ON_VALUES = """abs angle asin asinh atan atanh ceil conj_physical _conj_physical deg2rad erf erfinv
    expm1 floor frac isinf isnan isneginf isposinf log1p nan_to_num neg rad2deg relu round sgn sign
    signbit sin sinh sqrt tan tanh threshold_backward trunc"""
_ON_STRUCTURE = """clone copy empty empty_like resize_as_sparse zero
    _to_dense _to_sparse _to_sparse_csc _to_sparse_csr add mul sum"""
_DEVICE_NEUTRAL = {
    COO: f"""{_ON_VALUES} {_ON_STRUCTURE} copy_sparse_to_sparse
        sparse_resize sparse_resize_and_clear zeros any cat div floor_divide mm mv narrow_copy
        native_norm norm permute pow _sparse_broadcast_to sub unsqueeze view_as_complex view_as_real""",
    COMPRESSED: f"{_ON_VALUES} {_ON_STRUCTURE} fill normal resize select select_copy",
}
# These call no kernel that could be missing, so they need not pass through Python.
_ACCESSORS = """dense_dim sparse_dim _nnz values _values indices _indices _dimI _dimV is_coalesced _coalesced_
    _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors
    ccol_indices col_indices crow_indices row_indices"""
_LOOPS_ON_THE_CPU = ("add.out", "mul.out")


def route_the_rest() -> None:
    """By name, since a composite for dense tensors would take precedence over a fallback."""
    for key, neutral in _DEVICE_NEUTRAL.items():
        families, cpu_key = set(neutral.split()), key.replace("PrivateUse1", "CPU")
        for op in private.ops_with_kernel(cpu_key):
            namespace, _, name = op.partition("::")
            if namespace != "aten" or private.has_kernel(op, key) or "pin" in name:
                continue
            if name in _ACCESSORS.split():
                shim.redispatch(name, key, cpu_key)
            elif name.partition(".")[0].rstrip("_") in families and name not in _LOOPS_ON_THE_CPU:
                kernel(name, on=[key])(partial(_as_pytorch_does, name, private.key_set(cpu_key)))
            else:
                kernel(name, on=[key])(_on_host)


def _on_host(*args: Any, **kwargs: Any) -> Any:
    return NotImplemented


def _as_pytorch_does(name: str, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    op = op_named(name)
    types = (str(argument.type) for argument in private.schema_of(op).arguments)
    try:
        return op.redispatch(keys, *map(with_wrapped_number, args, types), **kwargs)
    except RuntimeError as error:  # some conversions need a helper that only C++ can register
        if "DispatchStub: missing kernel" not in str(error):
            raise
    return NotImplemented
