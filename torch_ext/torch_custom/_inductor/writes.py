"""Lowerings that change a buffer. See Note [Order of writes]."""

from typing import Any

from torch._inductor import ir, lowering
from torch._inductor.virtualized import V

from torch_custom._inductor import lowerings, strided_views
from torch_custom._inductor.strided_views import StridedView


def _realize_readers(target: Any) -> None:
    """Inductor does this too, but only after the write has inlined the computation of its operands."""
    target.realize()
    V.graph.mark_buffer_mutated(target.get_name())


def before_write(target: Any, value: Any) -> Any:
    _realize_readers(target)
    return value


def already_written(target: Any, _: Any) -> Any:
    """Inductor skips the copy of a tensor to itself."""
    return target


def through_view(strided: StridedView, target: Any, value: Any) -> Any:
    _realize_readers(target)
    if 0 not in strided.sizes:
        whole = V.graph.graph_inputs[target.get_name()]
        lowering.copy_(strided_views.view(strided, whole), value)
    return target


def as_strided_scatter(strided: StridedView, source: Any, value: Any) -> Any:
    result = lowering.clone(source)
    if 0 not in strided.sizes:
        lowering.copy_(strided_views.view(strided, result), value)
    return result


def generated_put(target: Any, indices: Any, values: Any, *_: Any) -> Any:
    _realize_readers(target)
    return lowering.index_put_impl_(target, indices, values, False, check=False)


def in_place(op: Any, target: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The op's own result is dropped, since Inductor would not know it for an alias."""
    _realize_readers(target)
    lowerings.eager(op, target, *args, **kwargs)
    return target


def on_a_copy(op: Any, source: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The copy fuses with what made the source, as often as not a fill."""
    return in_place(op, lowering.clone(source), *args, **kwargs)


def after(value: Any, token: Any) -> Any:
    """The value, as Inductor sees it depending on the token. No kernel really reads that."""
    load, read_token = value.make_loader(), token.make_loader()

    def inner_fn(index: Any) -> Any:
        read_token([])
        return load(index)

    return ir.Pointwise.create(
        device=value.get_device(),
        dtype=value.get_dtype(),
        inner_fn=inner_fn,
        ranges=value.get_size(),
    )
