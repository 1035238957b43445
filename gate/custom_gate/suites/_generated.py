"""The OpInfo entries whose forward pass a compiler must generate, and not leave to an eager kernel."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

from torch._inductor.graph import GraphLowering

_PLAIN = """
    abs acos acosh add addcdiv addcmul all amax amin aminmax any argmax argmin asin asinh atan
    atan2 atanh bfloat16 bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_xor cat ceil clamp
    clamp_max clamp_min clone constant_pad_nd copysign cos cosh count_nonzero diagonal_scatter
    div.floor_rounding div.no_rounding_mode div.trunc_rounding eq erf exp exp2 expm1 fill flip floor
    floor_divide fmax fmin fmod frac full_like gather ge gt half hypot index_select int isfinite isinf isnan le
    lerp log log10 log1p log2 log_softmax logical_and logical_not logical_or logit logsumexp lt masked_fill
    max.binary max.reduction_no_dim max.reduction_with_dim maximum mean min.reduction_with_dim minimum mul
    nan_to_num nansum native_batch_norm native_layer_norm ne neg ones_like pow prod rand_like randint_like
    randn_like reciprocal remainder repeat round rsqrt rsub select_scatter sigmoid sign sin sinh slice_scatter
    softmax sqrt square stack std std_mean sub sum tan tanh tril triu trunc var var_mean where zeros_like
"""
_LAYERS = """
    batch_norm binary_cross_entropy_with_logits cross_entropy elu gelu glu group_norm hardsigmoid hardswish
    hardtanh huber_loss instance_norm layer_norm leaky_relu logsigmoid mish mse_loss one_hot relu
    rms_norm silu smooth_l1_loss softplus threshold
"""
GENERATED = frozenset([*_PLAIN.split(), *(f"nn.functional.{name}" for name in _LAYERS.split())])
_EAGER_CALL = re.compile(r"= (?:torch\.ops\.(?:aten|prims)|extern_kernels)\.(?!_assert)(\w+)")


@contextmanager
def requiring_generated_code() -> Iterator[None]:
    """Inductor shows this hook each wrapper that it writes or takes from its cache."""
    wrappers: list[str] = []
    with mock.patch.object(GraphLowering, "save_output_code", wrappers.append):
        yield
    if not wrappers:
        raise AssertionError("it should be generated, but Inductor compiled nothing")
    if eager := sorted({name for code in wrappers for name in _EAGER_CALL.findall(code)}):
        raise AssertionError(f"it should be generated, but calls the eager {', '.join(eager)}")
