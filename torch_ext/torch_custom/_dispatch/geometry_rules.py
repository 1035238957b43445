"""What PyTorch's getters, factories and views do with sizes and strides, for tracing.py.

A rule works out its result's geometry from `Size` objects, and makes a real tensor with their present
values. It returns NotImplemented for a form that it does not know. Its arguments have passed PyTorch's
checks in the real call, so it only has to make the comparisons that those checks make.
"""

import operator
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from custom_backend.kernels.core.walk import dims_of, merged
from custom_backend.runtime.sizes import Size, current, note_register
from custom_backend.view import Ints, contiguous_strides, is_dense, span
from torch_custom._compat import private


class Geometries:
    """The sizes and strides of the tensors that have a `Size` among them."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Tensor], Ints, Ints]] = {}
        self._parts: dict[int, tuple[weakref.ref[Tensor], list[tuple[Ints, Ints]]]] = {}

    def set(self, tensor: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
        if any(type(size) is Size for size in (*shape, *strides)):
            self._known[id(tensor)] = weakref.ref(tensor), tuple(shape), tuple(strides)
        else:
            self._known.pop(id(tensor), None)
        return tensor

    def is_dynamic(self, tensor: Tensor) -> bool:
        return id(tensor) in self._known and self._known[id(tensor)][0]() is tensor

    def get(self, tensor: Tensor) -> tuple[Ints, Ints]:
        if self.is_dynamic(tensor):
            return self._known[id(tensor)][1:]
        return tuple(tensor.shape), tensor.stride() if tensor.layout == torch.strided else (
            0,
        ) * tensor.dim()

    def set_parts(self, sparse: Tensor, *parts: Tensor) -> None:
        """A sparse tensor hands out new tensors for its parts each time, so their geometry is kept with it."""
        self._parts[id(sparse)] = weakref.ref(sparse), list(map(self.get, parts))

    def parts_of(self, tensor: Tensor) -> list[tuple[Ints, Ints]]:
        owner, parts = self._parts.get(id(tensor), (None, []))
        return parts if owner and owner() is tensor else []

    def specialize(self, tensor: Tensor) -> None:
        for shape, strides in self.parts_of(tensor):
            for size in (*shape, *strides):
                int(size)
        if self.is_dynamic(tensor):
            _, shape, strides = self._known.pop(id(tensor))
            for size in (*shape, *strides):
                int(size)


_Rule = Callable[..., Any]
RULES: dict[Any, _Rule] = {}  # each takes the `Geometries`, and then its function's arguments
COMPOSITES: dict[Any, _Rule] = {}  # written with other functions, which the mode follows


def _functions_named(names: str) -> list[Any]:
    found = [getattr(owner, name, None) for name in names.split() for owner in (torch, Tensor)]
    getters = [item.__get__ for item in found if hasattr(item, "__set__")]  # type: ignore[union-attr]
    return getters + [item for item in found if callable(item) and not isinstance(item, type)]


def _serving(table: dict[Any, _Rule], names: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        table.update(dict.fromkeys(_functions_named(names), rule))
        return rule

    return register


# An offset never depends on a Size, since the rules specialize theirs.
WITHOUT_SIZES = frozenset(
    [
        *_functions_named(
            """
            dim ndim dtype device layout itemsize element_size get_device is_cpu is_meta is_sparse is_nested
            is_quantized is_complex is_floating_point is_conj is_neg requires_grad data_ptr storage_offset
            untyped_storage result_type promote_types can_cast sparse_dim dense_dim is_coalesced
            """
        ),
        private.is_zero_tensor,
        private.share_storage,
    ]
)


def _ints(values: Sequence[Any]) -> Ints:
    """Of a function that takes either a sequence or its items."""
    return tuple(values[0] if len(values) == 1 and isinstance(values[0], Sequence) else values)


def _values(sizes: Sequence[int]) -> list[int]:
    return [current(size) for size in sizes]


@_serving(RULES, "shape size")
def _size(known: Geometries, tensor: Tensor, dim: int | None = None) -> Any:
    shape = known.get(tensor)[0] if known.is_dynamic(tensor) else tensor.shape
    return shape if dim is None else shape[dim]


@_serving(RULES, "stride")
def _stride(known: Geometries, tensor: Tensor, dim: int | None = None) -> Any:
    strides = known.get(tensor)[1]
    return strides if dim is None else strides[dim]


@_serving(RULES, "numel nelement")
def _numel(known: Geometries, tensor: Tensor) -> int:
    return prod(known.get(tensor)[0])


@_serving(RULES, "is_contiguous")
def _is_contiguous(
    known: Geometries, tensor: Tensor, memory_format: torch.memory_format = torch.contiguous_format
) -> Any:
    if memory_format != torch.contiguous_format:
        return NotImplemented
    shape, strides = known.get(tensor)
    dims = zip(shape, strides, contiguous_strides(shape), strict=True)
    return 0 in shape or all(size == 1 or stride == wanted for size, stride, wanted in dims)


@_serving(RULES, "empty_strided")
def _empty_strided(known: Geometries, shape: Ints, strides: Ints, **options: Any) -> Any:
    if options.keys() - {"dtype", "device"} or any(size < 0 for size in (*shape, *strides)):
        return NotImplemented
    tensor = torch.empty_strided(_values(shape), _values(strides), **options)
    nbytes = span(tuple(shape), tuple(strides)) * tensor.element_size()
    if nbytes and tensor.device.type == "custom":
        note_register(nbytes)
    return known.set(tensor, shape, strides)


@_serving(RULES, "detach")
def _detach(known: Geometries, tensor: Tensor) -> Any:
    return (
        NotImplemented
        if tensor.layout != torch.strided
        else known.set(tensor.detach(), *known.get(tensor))
    )


@_serving(RULES, "resize_")
def _resize(known: Geometries, tensor: Tensor, *size: Any, **options: Any) -> Any:
    """Only of an `out=` that has no memory yet."""
    shape = _ints(size)
    if options or tensor.untyped_storage().nbytes() or 0 in shape or tensor.device.type != "custom":
        return NotImplemented
    tensor.resize_(_values(shape))
    note_register(prod(shape) * tensor.element_size())
    return known.set(tensor, shape, contiguous_strides(shape))


@_serving(RULES, "as_strided_")
def _restride(known: Geometries, tensor: Tensor, shape: Ints, strides: Ints, *offset: Any) -> Any:
    if offset or span(tuple(shape), tuple(strides)) > span(*known.get(tensor)):
        return NotImplemented
    return known.set(tensor.as_strided_(_values(shape), _values(strides)), shape, strides)


def _sparse_part(number: int, getter: Callable[[Tensor], Tensor]) -> _Rule:
    def rule(known: Geometries, sparse: Tensor) -> Any:
        parts = known.parts_of(sparse)
        return known.set(getter(sparse), *parts[number]) if parts else NotImplemented

    return rule


for _names, _number in {
    "_indices crow_indices ccol_indices": 0,
    "col_indices row_indices": 1,
    "_values values": -1,
}.items():
    for _name in _names.split():
        RULES[getattr(Tensor, _name)] = _sparse_part(_number, getattr(Tensor, _name))


@_serving(RULES, "_nnz")
def _nnz(known: Geometries, sparse: Tensor) -> Any:
    parts = known.parts_of(sparse)  # the last indices end in a dimension of entries
    return parts[-2][0][-1] if parts else NotImplemented


@_serving(RULES, "sparse_compressed_tensor")
def _sparse_compressed_tensor(
    known: Geometries, starts: Tensor, plain: Tensor, values: Tensor, shape: Ints, **options: Any
) -> Any:
    if options.get("check_invariants", True):
        return NotImplemented
    sparse = torch.sparse_compressed_tensor(starts, plain, values, _values(shape), **options)
    known.set_parts(sparse, starts, plain, values)
    return known.set(sparse, shape, (0,) * len(shape))


@_serving(RULES, "sparse_coo_tensor")
def _sparse_coo_tensor(
    known: Geometries, indices: Tensor, values: Tensor, shape: Ints, **options: Any
) -> Any:
    dims, entries = known.get(indices)[0]
    if known.get(values)[0] != (entries, *shape[dims:]) or indices.dtype != torch.int64:
        return NotImplemented
    sparse = torch.sparse_coo_tensor(indices, values, _values(shape), **options)
    known.set_parts(sparse, indices, values)
    return known.set(sparse, shape, (0,) * len(shape))


def _view(known: Geometries, base: Tensor, shape: Ints, strides: Ints, shift: int = 0) -> Tensor:
    view = base.as_strided(_values(shape), _values(strides), base.storage_offset() + int(shift))
    return known.set(view, shape, strides)


@_serving(RULES, "as_strided")
def _as_strided(known: Geometries, base: Tensor, shape: Ints, strides: Ints, *offset: Any) -> Any:
    # PyTorch would check it against the storage, whose size no plan knows.
    if offset or span(tuple(shape), tuple(strides)) > span(*known.get(base)):
        return NotImplemented
    return _view(known, base, shape, strides)


@_serving(COMPOSITES, "empty")
def _empty(*size: Any, memory_format: Any = torch.contiguous_format, **options: Any) -> Any:
    if memory_format != torch.contiguous_format or "size" in options:
        return NotImplemented
    return torch.empty_strided(_ints(size), contiguous_strides(_ints(size)), **options)


def _options_like(tensor: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if value is not None}
    return {"dtype": tensor.dtype, "device": tensor.device} | given


@_serving(COMPOSITES, "new_empty")
def _new_empty(tensor: Tensor, *size: Any, **options: Any) -> Any:
    return _empty(*size, **_options_like(tensor, options))


@_serving(COMPOSITES, "new_empty_strided")
def _new_empty_strided(tensor: Tensor, shape: Ints, strides: Ints, **options: Any) -> Any:
    return torch.empty_strided(shape, strides, **_options_like(tensor, options))


@_serving(COMPOSITES, "empty_like")
def _empty_like(tensor: Tensor, memory_format: Any = torch.preserve_format, **options: Any) -> Any:
    options, shape = _options_like(tensor, options), tuple(tensor.shape)
    if tensor.is_conj() or tensor.is_neg():
        return NotImplemented
    if memory_format != torch.preserve_format:
        return _empty(shape, memory_format=memory_format, **options)
    if 0 in shape or not is_dense(shape, tensor.stride()):
        return NotImplemented
    return torch.empty_strided(shape, tensor.stride(), **options)


def _then(make: _Rule, finish: Callable[..., Any]) -> _Rule:
    def composite(*args: Any, **options: Any) -> Any:
        tensor = make(*args, **options)
        return tensor if tensor is NotImplemented else finish(tensor, *args)

    return composite


for _name, _make in (("zeros", _empty), ("new_zeros", _new_empty), ("zeros_like", _empty_like)):
    _serving(COMPOSITES, _name)(_then(_make, lambda tensor, *_: tensor.zero_()))
_clone = _serving(COMPOSITES, "clone")(_then(_empty_like, Tensor.copy_))


@_serving(COMPOSITES, "contiguous")
def _contiguous(tensor: Tensor, memory_format: Any = torch.contiguous_format) -> Any:
    if tensor.is_contiguous(memory_format=memory_format):
        return tensor
    return _clone(tensor, memory_format=memory_format)


@_serving(COMPOSITES, "to")
def _to(tensor: Tensor, *args: Any, **options: Any) -> Any:
    if options or len(args) != 1:
        return NotImplemented
    if not isinstance(args[0], torch.dtype):
        return (
            tensor
            if isinstance(args[0], torch.device) and args[0] == tensor.device
            else NotImplemented
        )
    return tensor if args[0] == tensor.dtype else _clone(tensor, dtype=args[0])


def _strides_of_view(tensor: Tensor, shape: Ints) -> Ints | None:
    """None if the elements do not lie so that a view can have this shape."""
    runs = iter(merged(dims_of(tuple(tensor.shape), tensor.stride()))[::-1])
    strides, stride, left = [], 1, 1
    for size in reversed(shape):
        if left == 1 and size != 1:
            left, (stride,) = next(runs)
        if left % size:
            return None
        strides.append(stride)
        stride, left = stride * size, left // size
    return tuple(reversed(strides))


def _reshaped(may_copy: bool, tensor: Tensor, *size: Any, **named: Any) -> Any:
    shape = _ints(size)
    if named or not all(isinstance(size, int) for size in shape) or not tensor.numel():
        return NotImplemented
    rest = prod(size for size in shape if size != -1)
    shape = tuple(tensor.numel() // rest if size == -1 else size for size in shape)
    if prod(shape) != tensor.numel():
        return NotImplemented
    if (strides := _strides_of_view(tensor, shape)) is not None:
        return tensor.as_strided(shape, strides)
    if not may_copy:
        return NotImplemented
    return tensor.contiguous().as_strided(shape, contiguous_strides(shape))


_serving(COMPOSITES, "view")(partial(_reshaped, False))
_serving(COMPOSITES, "reshape")(partial(_reshaped, True))


@_serving(COMPOSITES, "flatten")
def _flatten(tensor: Tensor, start_dim: int = 0, end_dim: int = -1) -> Any:
    shape = tuple(tensor.shape) or (1,)
    first, stop = start_dim % len(shape), end_dim % len(shape) + 1
    if tensor.dim() and stop == first + 1:
        return tensor
    return tensor.reshape(*shape[:first], prod(shape[first:stop]), *shape[stop:])


@_serving(RULES, "permute")
def _permute(known: Geometries, tensor: Tensor, *dims: Any) -> Any:
    shape, strides = (tuple(each[dim] for dim in _ints(dims)) for each in known.get(tensor))
    return _view(known, tensor, shape, strides)


@_serving(COMPOSITES, "transpose")
def _transpose(tensor: Tensor, first: int, second: int) -> Any:
    dims = list(range(tensor.dim()))
    dims[first], dims[second] = dims[second], dims[first]
    return tensor.permute(dims)


@_serving(COMPOSITES, "t T mT")
def _transpose_matrix(tensor: Tensor) -> Any:
    return tensor.transpose(0, 1) if tensor.dim() == 2 else NotImplemented


@_serving(RULES, "unsqueeze")
def _unsqueeze(known: Geometries, tensor: Tensor, dim: int) -> Any:
    (shape, strides), dim = known.get(tensor), dim % (tensor.dim() + 1)
    stride = shape[dim] * strides[dim] if dim < len(shape) else 1
    return _view(
        known, tensor, (*shape[:dim], 1, *shape[dim:]), (*strides[:dim], stride, *strides[dim:])
    )


@_serving(RULES, "expand broadcast_to")
def _expand(known: Geometries, tensor: Tensor, *size: Any) -> Any:
    wanted = _ints(size)
    old_shape, old_strides = known.get(tensor)
    shape, strides = list(wanted), [0] * len(wanted)
    for dim in reversed(range(len(wanted))):
        old_dim = dim - len(wanted) + len(old_shape)
        if old_dim >= 0:
            old_size, stride = old_shape[old_dim], old_strides[old_dim]
        else:  # a scalar's new dimensions all have stride 0
            old_size, stride = 1, shape[dim + 1] * strides[dim + 1] if old_shape else 0
        if wanted[dim] == old_size or (old_dim >= 0 and wanted[dim] == -1):
            shape[dim], strides[dim] = old_size, stride
        elif old_size != 1 or wanted[dim] < 0:
            return NotImplemented
    return _view(known, tensor, tuple(shape), tuple(strides))


@_serving(COMPOSITES, "expand_as")
def _expand_as(tensor: Tensor, other: Tensor) -> Any:
    return tensor.expand(other.shape)


@_serving(RULES, "narrow")
def _narrow(known: Geometries, tensor: Tensor, dim: int, start: int, length: int) -> Any:
    (shape, strides), dim = known.get(tensor), dim % tensor.dim()
    if isinstance(start, Tensor) or not 0 <= start <= start + length <= shape[dim]:
        return NotImplemented
    shape = (*shape[:dim], length, *shape[dim + 1 :])
    return _view(known, tensor, shape, strides, start * strides[dim])


@_serving(RULES, "select")
def _select(known: Geometries, tensor: Tensor, dim: int, index: int) -> Any:
    (shape, strides), dim = known.get(tensor), dim % tensor.dim()
    if not 0 <= index < shape[dim]:
        return NotImplemented
    shift = index * strides[dim]
    shape, strides = ((*each[:dim], *each[dim + 1 :]) for each in (shape, strides))
    return _view(known, tensor, shape, strides, shift)


@_serving(RULES, "squeeze")
def _squeeze(known: Geometries, tensor: Tensor, dim: Any = None) -> Any:
    if not (isinstance(dim, int) and tensor.dim() and known.get(tensor)[0][dim] == 1):
        return NotImplemented
    return _select(known, tensor, dim, 0)


@_serving(COMPOSITES, "__getitem__")
def _subscript(tensor: Tensor, key: Any) -> Any:
    dim = 0
    for item in key if isinstance(key, tuple) else (key,):
        if item is None:
            tensor, dim = tensor.unsqueeze(dim), dim + 1
        elif isinstance(item, slice) and item.step is None:
            size = tensor.size(dim)
            start, stop = _bound(item.start, 0, size), _bound(item.stop, size, size)
            tensor, dim = tensor.narrow(dim, start, max(stop - start, 0)), dim + 1
        elif isinstance(item, int) and not isinstance(item, bool):
            tensor = tensor.select(dim, item + tensor.size(dim) if item < 0 else item)
        else:
            return NotImplemented
    return tensor


def _bound(given: Any, default: int, size: int) -> int:
    if given is None:
        return default
    given = given if type(given) is Size else operator.index(given)
    return max(given + size, 0) if given < 0 else min(given, size)
