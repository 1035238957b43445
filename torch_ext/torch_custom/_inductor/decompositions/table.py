"""Which ops are broken up before Inductor sees them. For other devices, its table behaves as before."""

import re
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch._inductor import decomposition, lowering

from torch_custom._compat import private
from torch_custom._compat.private import OpOverload
from torch_custom._dispatch.registration import op_named
from torch_custom._inductor.decompositions import foreach, indexing, losses, reductions  # noqa: F401
from torch_custom._inductor.decompositions.own import OWN, Function, own
from torch_custom._inductor.formulas import call_of, names_in

aten = torch.ops.aten

# We have kernels for these, but they gain from fusing. Any other op with a kernel of ours stays whole.
_BROKEN_UP = names_in("""
    _batch_norm_no_update _batch_norm_with_update _batch_norm_with_update_functional _fused_rms_norm
    _fused_rms_norm_backward _log_softmax _log_softmax_backward_data _native_batch_norm_legit
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training _prelu_kernel_backward
    _safe_softmax _softmax_backward_data _to_copy all amax amin aminmax arange
    batch_norm_backward bernoulli.p binary_cross_entropy_with_logits cat cauchy count_nonzero
    elu_backward empty_like exponential eye fill flip geometric glu_backward hardtanh huber_loss
    huber_loss_backward isneginf isposinf linalg_vector_norm log_normal log_sigmoid_forward logit
    logit_backward logsumexp masked_fill mse_loss mse_loss_backward nan_to_num nansum
    native_batch_norm native_batch_norm_backward native_dropout native_dropout_backward
    native_group_norm native_group_norm_backward native_layer_norm native_layer_norm_backward norm
    normal.float_float normal_functional rand_like randint randint_like randn_like smooth_l1_loss
    smooth_l1_loss_backward soft_margin_loss  stack std std_mean threshold
    tril triu uniform zero
""")
# These have no kernel of ours, but are made of ops that do better whole, or that check their indices.
_WHOLE = names_in("_unsafe_index_put convolution_backward index_fill put roll rot90")


def register() -> None:
    has_kernel = {name.partition(".")[0] for name in private.ops_with_kernel("PrivateUse1")}
    for table in (decomposition.decompositions, decomposition.extra_random_decomps):
        for op, theirs in list(table.items()):
            if isinstance(op, OpOverload) and _is_open_to_choice(op):
                table[op] = _by_device(theirs, _choice_for(op, theirs, has_kernel))
    for op in lowering.lowerings:
        if (
            isinstance(op, OpOverload)
            and op not in lowering.fallbacks
            and (each := foreach.for_each(op))
        ):
            OWN[op] = each
    for op, ours in OWN.items():
        theirs = decomposition.decompositions.get(op, _whole)
        decomposition.decompositions[op] = _by_device(theirs, partial(_unless_complex, ours))
    decomposition.fast_random_decomps.cache_clear()
    _keep_whole_for_autograd()


def _keep_whole_for_autograd() -> None:
    """Tracing has forms of these in Python. Upsampling's makes its gradient a scatter, and dropout's copies."""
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


@own(aten.convolution.default)
def _with_a_fixed_filter(input: Tensor, weight: Tensor, *_: Any) -> Any:
    """As Inductor's own lowering has it: the strides of a result are beyond it otherwise."""
    for size in weight.shape:
        int(size)
    return NotImplemented


@own(op_named("_torch_custom::new_stream"))
def _stream_from_a_seed(beside: Tensor) -> Tensor:
    """For attention's dropout. A checkpoint can draw Inductor's numbers again, but not the generator's."""
    return torch.randint(2**62, (2,), device=beside.device)


def _is_open_to_choice(op: OpOverload) -> bool:
    return (
        op.namespace == "aten"
        and private.is_dispatched(op.name())
        and not private.has_kernel(op.name(), "CompositeImplicitAutograd")
    )


def _by_device(theirs: Function, ours: Function) -> Function:
    @wraps(theirs)
    def decompose(*args: Any, **kwargs: Any) -> Any:
        places = (getattr(one, "device", one) for one in private.flatten((args, kwargs))[0])
        is_ours = any(isinstance(one, torch.device) and one.type == "custom" for one in places)
        return (ours if is_ours else theirs)(*args, **kwargs)

    return decompose


def _whole(*_: Any, **__: Any) -> Any:
    return NotImplemented


def _unless_complex(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Inductor generates nothing for complex numbers, so the parts would be slower than the whole."""
    is_complex = any(
        isinstance(one, Tensor) and one.is_complex() for one in private.flatten(args)[0]
    )
    return NotImplemented if is_complex else function(*args, **kwargs)


def _choice_for(op: OpOverload, theirs: Function, has_kernel: set[str]) -> Function:
    name = op.overloadpacket.__name__
    if _BROKEN_UP.isdisjoint((name, op.__name__)):
        if name in _WHOLE or not has_kernel.isdisjoint((f"aten::{name}", f"aten::{name}_")):
            return _whole
        return lambda *args, **kwargs: (
            NotImplemented if call_of(op, args, kwargs) else theirs(*args, **kwargs)
        )
    if "batch_norm" in name and "backward" not in name:
        theirs = partial(_with_unused_statistics_empty, op, theirs)
    return theirs if name == "_to_copy" else partial(_unless_complex, theirs)


def _with_unused_statistics_empty(op: OpOverload, theirs: Function, /, *args: Any) -> Any:
    """As the eager kernel leaves them, and the CPU's."""
    names = [one.name for one in private.schema_of(op).arguments]
    results = theirs(*args)
    if args[names.index("training")] if "training" in names else "with_update" in op.name():
        return results
    return results[0], results[1].new_empty(0), results[2].new_empty(0), *results[3:]
