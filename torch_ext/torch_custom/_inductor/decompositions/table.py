"""Which ops are decomposed before Inductor sees them. For other devices, its table behaves as before."""

import re
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch._inductor import decomposition, lowering
from torch.utils._pytree import tree_map_only

from torch_custom._compat import private
from torch_custom._compat.private import OpOverload
from torch_custom._dispatch.registration import op_named
from torch_custom._inductor.decompositions import (  # noqa: F401
    foreach,
    indexing,
    losses,
    normalization,
    random,
    reductions,
    shapes,
)
from torch_custom._inductor.decompositions.registry import (
    DECOMPOSITIONS,
    Function,
    register_decomposition,
)
from torch_custom._inductor.formulas import call_of, names_in
from torch_custom._inductor.graphs import UNMARKED_VIEWS

aten = torch.ops.aten

# We have kernels for these, but they gain from fusing. Any other op with a kernel of ours stays whole.
_DECOMPOSED = names_in("""
    _batch_norm_no_update _batch_norm_with_update _batch_norm_with_update_functional
    _fused_rms_norm_backward _log_softmax_backward_data _native_batch_norm_legit
    _native_batch_norm_legit_no_training _prelu_kernel_backward _safe_softmax
    _to_copy all aminmax arange batch_norm_backward binary_cross_entropy_with_logits cauchy
    count_nonzero elu_backward empty_like eye fill glu_backward hardtanh huber_loss
    huber_loss_backward isneginf isposinf log_normal log_sigmoid_forward logit logit_backward logsumexp
    masked_fill mse_loss_backward nan_to_num nansum native_batch_norm native_dropout_backward norm
    normal.float_float normal_functional rand_like randint randint_like randn_like smooth_l1_loss
    smooth_l1_loss_backward soft_margin_loss stack threshold tril triu zero
""")
# These have no kernel of ours, but are made of ops that do better whole, or that check their indices.
_NOT_DECOMPOSED = names_in(
    "_unsafe_index_put convolution_backward index_fill put roll rot90 uniform"
)


def register() -> None:
    has_kernel = {name.partition(".")[0] for name in private.ops_with_kernel("PrivateUse1")}
    for table in (decomposition.decompositions, decomposition.extra_random_decomps):
        for op, theirs in list(table.items()):
            if isinstance(op, OpOverload) and _is_open_to_choice(op):
                table[op] = _by_device(op, theirs, _choice_for(op, theirs, has_kernel))
    for op in lowering.lowerings:
        if (
            isinstance(op, OpOverload)
            and op not in lowering.fallbacks
            and (each := foreach.for_each(op))
        ):
            DECOMPOSITIONS[op] = each
    for op, ours in DECOMPOSITIONS.items():
        extra = decomposition.extra_random_decomps
        table = extra if op in extra else decomposition.decompositions
        table[op] = _by_device(op, table.get(op, _no_decomposition), partial(_unless_complex, ours))
    decomposition.fast_random_decomps.cache_clear()
    _keep_whole_for_autograd()


def _keep_whole_for_autograd() -> None:
    """Tracing decomposes these in Python. Upsampling's gradient then becomes a scatter, and dropout copies."""
    keys = torch._C.DispatchKey
    for name in private.all_op_names():
        if (
            re.match(r"aten::(_?upsample_|dropout$)", name)
            and keys.Autograd in op_named(name).py_kernels
        ):
            is_composite = private.has_kernel(name, "CompositeImplicitAutograd")
            key, op = (
                keys.CompositeImplicitAutograd if is_composite else keys.Autograd,
                op_named(name),
            )
            op.py_impl(keys.AutogradPrivateUse1)(partial(op._op_dk, key))


@register_decomposition(aten.convolution.default)
def _with_a_fixed_filter(input: Tensor, weight: Tensor, *_: Any) -> Any:
    """As Inductor's own lowering has it: the strides of a result are beyond it otherwise."""
    for size in weight.shape:
        int(size)
    return NotImplemented


@register_decomposition(op_named("_torch_custom::new_philox_state"))
def _philox_state_from_a_seed(beside: Tensor) -> Tensor:
    """For attention's dropout. A checkpoint can draw Inductor's numbers again, but not the generator's."""
    return torch.randint(2**62, (2,), device=beside.device)


def _is_open_to_choice(op: OpOverload) -> bool:
    return (
        op.namespace == "aten"
        and private.is_dispatched(op.name())
        and not private.has_kernel(op.name(), "CompositeImplicitAutograd")
    )


def _by_device(op: OpOverload, theirs: Function, ours: Function) -> Function:
    @wraps(theirs)
    def decompose(*args: Any, **kwargs: Any) -> Any:
        places = (getattr(leaf, "device", leaf) for leaf in private.flatten((args, kwargs))[0])
        is_ours = any(
            isinstance(place, torch.device) and place.type == "custom" for place in places
        )
        if not is_ours:
            return theirs(*args, **kwargs)
        return _apart_from(op, (args, kwargs), ours(*args, **kwargs))

    return decompose


def _apart_from(op: OpOverload, arguments: Any, results: Any) -> Any:
    """A decomposition may return its own argument, where the eager op makes a new tensor."""
    if (
        op.is_view
        or private.schema_of(op).is_mutable
        or op.overloadpacket.__name__ in UNMARKED_VIEWS
    ):
        return results
    given = [leaf for leaf in private.flatten(arguments)[0] if isinstance(leaf, Tensor)]

    def apart(result: Tensor) -> Tensor:
        is_alias = any(private.share_storage(result, tensor) for tensor in given)
        return result.clone() if is_alias else result

    return tree_map_only(Tensor, apart, results)


def _no_decomposition(*_: Any, **__: Any) -> Any:
    return NotImplemented


def _unless_complex(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Inductor generates nothing for complex numbers, so a decomposition would be slower than the op."""
    is_complex = any(
        isinstance(leaf, Tensor) and leaf.is_complex() for leaf in private.flatten(args)[0]
    )
    return NotImplemented if is_complex else function(*args, **kwargs)


def _choice_for(op: OpOverload, theirs: Function, has_kernel: set[str]) -> Function:
    name = op.overloadpacket.__name__
    if _DECOMPOSED.isdisjoint((name, op.__name__)):
        if name in _NOT_DECOMPOSED or not has_kernel.isdisjoint(
            (f"aten::{name}", f"aten::{name}_")
        ):
            return _no_decomposition
        return lambda *args, **kwargs: (
            NotImplemented if call_of(op, args, kwargs) else theirs(*args, **kwargs)
        )
    if "batch_norm" in name and "backward" not in name:
        theirs = partial(_with_unused_statistics_empty, op, theirs)
    return theirs if name == "_to_copy" else partial(_unless_complex, theirs)


def _with_unused_statistics_empty(op: OpOverload, theirs: Function, /, *args: Any) -> Any:
    """As the eager kernel leaves them, and the CPU's."""
    names = [argument.name for argument in private.schema_of(op).arguments]
    results = theirs(*args)
    if args[names.index("training")] if "training" in names else "with_update" in op.name():
        return results
    return results[0], results[1].new_empty(0), results[2].new_empty(0), *results[3:]
