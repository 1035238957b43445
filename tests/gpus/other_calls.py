"""Calls that reach the kernels and dtypes which the benchmarks leave out."""

from functools import partial

import torch
from torch import fft, linalg
from torch.nn import functional as F
from torch.nn.attention.flex_attention import flex_attention

from benchmark_calls import after_compiling, on, packed_layer, with_gradients
from custom_backend.kernels.collectives import all_reduce
from custom_backend.kernels.core import library
from torch_custom import quant
from torch_custom._device.memory import view_of
from torch_custom.grouped import matmul_nt, matmul_nt_backward
from torch_custom.ops.attention import paged
from torch_custom.ops.jagged import attention as jagged_attention
from torch_custom.ops.jagged import reductions as jagged_reductions
from torch_custom.ops.sparse import _indices, _spmm
from torch_custom.ops.vision import deform_conv2d, nms, rois

CPU_SCHEDULE_ONLY = {
    "attention/attention.cl forward",
    "attention/attention.cl key_gradient",
    "attention/attention.cl query_gradient",
    "attention/attention_decode.cl decode",
    "attention/attention_few_queries.cl few_queries",
    "convolution/depthwise_packed.cl correlate",
    "convolution/winograd.cl correlate",
    "convolution/winograd.cl transform_weights",
    "copy/cat_rows.cl cat_rows",
    "indexing/buckets.cl count_writes",
    "indexing/buckets.cl partition_writes",
    "indexing/buckets.cl write_buckets",
    "indexing/scatter.cl scatter_in_order",
    "linalg/triangular.cl substitute_many",
    "matmul/packed_weights.cl pack_weights",
    "matmul/small_matmul.cl small_matmul",
    "quantization/integer_matvec.cl integer_matvec",
    "random/randperm.cl sort_buckets",
    "sorting/sort.cl sort_lines",
    "sparse/spgemm.cl compute_entries",
    "sparse/spgemm.cl count_entries",
}


def _places(x, count):
    return torch.zeros(count, dtype=torch.int64, device=x.device)


def _experts(strategy, x, w):
    ends = _places(x, len(w)).int()
    grad = matmul_nt(x, w, ends, strategy=strategy)
    matmul_nt_backward(x, w, grad, ends, strategy=strategy)


def _packed_experts(x, w):
    matmul_nt(x, quant.quantize(w, "mxfp4"), _places(x, len(w)).int())


def _bounds_checks(x):
    """An error is cleared, and a step skipped, only after a real failure."""
    with torch.custom.bounds_check("deferred"):
        x[_places(x, 3)].sum().item()
    device = view_of(x).device
    for name in ("clear", "count_skipped_step"):
        device.launch(library.kernel(device, "core/bounds.cl", name), 1)


def _ranges_and_special_functions(x):
    torch.linspace(0, 1, 9, out=x[:9]), torch.arange(0, 1, 0.125, out=x[:8])
    x.digamma(), x.lgamma(), x.erfinv(), x.i0()


def _weights_of_bags(grad, table):
    ids = _places(grad, 65536)
    torch.ops.aten._embedding_bag_per_sample_weights_backward(grad, table, ids, ids[:1], ids, 0)


def _ldl(a):
    linalg.ldl_solve(*linalg.ldl_factor_ex(a)[:2], a)


def _modified_attention(query):
    return flex_attention(query, query, query, lambda score, b, h, q, k: score.tanh() + (q - k))


def _fused_lookup(table, rows):
    return F.layer_norm(F.dropout(table[rows].erf()), table.shape[1:]).cumsum(0).argmax(1)


def _sequences(rows):
    offsets = _places(rows, 257)
    padded = torch.ops.aten._jagged_to_padded_dense_forward(rows, [offsets], [100])
    torch.ops.aten._padded_dense_to_jagged_forward(padded, [offsets], len(rows))
    with_gradients(lambda x: jagged_reductions.jagged_softmax(x, offsets))(rows)
    jagged_reductions.jagged_sum(rows, offsets, True)
    jagged_reductions.jagged_reduce(rows, offsets, "amax", True)


def _attention_over_sequences(heads):
    offsets, settings = _places(heads, 257), (0.0, True, None, False)
    with_gradients(lambda x: jagged_attention.attend([x] * 3, offsets, offsets, *settings))(heads)


def _decoding_step(query, pages):
    table = _places(pages, 512).view(32, 16)
    given = pages, pages, *paged.check_pages(table, _places(pages, 32), pages)
    new, angles = query[:, :8], query[:, :1]
    rotated = paged.append_to_pages(new, new, *given, [query, angles, angles])
    paged.attend_to_pages(rotated, *given, None, None, None)


def _sparse_matrices(values, vector):
    starts, columns = _places(values, len(vector) + 1), _places(values, len(values))
    _spmm.spmv(starts, columns, values, vector, len(vector))
    _indices.compress(columns, len(vector), True, False)
    _indices.survey(columns[None], [len(vector)])
    _indices.match_keys(columns, columns)


def _regions(images, boxes):
    bins = boxes, 0.125, 7, 7
    rois.roi_align_backward(rois.roi_align(images, *bins, 2, True), *bins, *images.shape, 2, True)
    pooled, winners = rois.roi_pool(images, *bins)
    rois.roi_pool_backward(pooled, boxes, winners, *bins[1:], *images.shape)
    nms.nms(boxes[:, 1:], boxes[:, 0], 0.5)


def _deformable(*operands):
    options = 1, 1, 1, 1, 1, 1, 1, 1, True
    out = deform_conv2d.deform_conv2d(*operands, *options)
    deform_conv2d.deform_conv2d_backward(out, *operands, *options)


def multiplying():
    """Each is also planned for each vendor, whose matrix units get sources of their own."""
    attend = F.scaled_dot_product_attention
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        name, of = str(dtype)[6:], partial(on, dtype=dtype)
        yield f"products of {name}", of(with_gradients(torch.mm), (2048, 1024), (1024, 2048))
        yield f"experts of {name}", of(partial(_experts, "tiled"), (2048, 256), (8, 512, 256))
        convolve = with_gradients(F.conv2d)
        yield f"convolution of {name}", of(convolve, (8, 64, 28, 28), (64, 64, 3, 3))
        for width in (64, 128):
            causal = with_gradients(partial(attend, is_causal=True))
            yield f"attention of {name}, {width} wide", of(causal, *[(4, 16, 1024, width)] * 3)
    yield "paged attention", on(_decoding_step, (32, 32, 64), (512, 8, 64, 64))
    of = partial(on, dtype=torch.float64)
    yield "float64 products", of(torch.mm, (512, 512), (512, 512))
    yield "float64 convolution", of(F.conv2d, (8, 64, 28, 28), (64, 64, 3, 3))
    yield "float64 attention", of(with_gradients(attend), *[(4, 8, 512, 64)] * 3)


def _fused_layers(x, filters, scale, first, second, third):
    y = F.silu(F.conv2d(x, filters, padding=1) * scale.rsqrt())
    y = (F.conv2d(y, filters[:, :1], padding=1, groups=64) + y).relu()
    rows = y.permute(0, 2, 3, 1).flatten(0, 2)
    return F.gelu(rows @ first) + (rows @ second) * (rows @ third).sum(), (rows.T @ rows).tanh()


def in_float64():
    of, wide = partial(on, dtype=torch.float64), partial(on, dtype=torch.complex128)
    yield "float64 rows", of(lambda x: F.layer_norm(x.erf(), (512,)).softmax(1).sum(0), (64, 512))
    yield "float64 indexing", of(lambda x: x.index_add_(0, _places(x, 64), x.sort()[0]), (64, 512))
    yield "float64 totals of float32", on(lambda x: (x.cumprod(0), x.logcumsumexp(0)), (4096,))
    yield "float64 linalg", wide(lambda x: fft.fft(linalg.inv(x)), (40, 40))


def makers():
    def unscale(x, inverse_scale):
        torch._amp_foreach_non_finite_check_and_unscale_([x], inverse_scale, inverse_scale.clone())

    def flex():
        return after_compiling(_modified_attention, torch.empty(4, 8, 512, 64))

    def dynamic():
        table = torch.empty(100, 512)
        return after_compiling(_fused_lookup, table, _places(table, 70), dynamic=True)

    def epilogues():
        x, weight = torch.empty(8, 64, 28, 28), torch.empty(64, 64, 3, 3)
        return after_compiling(
            _fused_layers, x, weight, torch.empty(64, 1, 1), *torch.empty(3, 64, 64)
        )

    wide_heads = with_gradients(partial(F.scaled_dot_product_attention, dropout_p=0.1))

    def sample(image, grid, mode="bilinear"):
        with_gradients(partial(F.grid_sample, mode=mode, align_corners=False))(image, grid)

    return dict(multiplying()) | {
        "weights of bags": on(_weights_of_bags, (4096, 64), (1000, 64)),
        "attention, 512 wide, with dropout": on(wide_heads, *[(1, 4, 256, 512)] * 3),
        "flex_attention": flex,
        "epilogues": epilogues,
        "compiled, dynamic": dynamic,
        "experts, simple": on(partial(_experts, "simple"), (64, 64), (4, 64, 64)),
        "experts, packed": on(_packed_experts, (2048, 256), (8, 512, 256)),
        "packed, int8 activations": partial(packed_layer, "mxint8", 64, activations="int8"),
        "quantize, turned": on(lambda x: quant.quantize(x.T, "mxfp6_e2m3"), (256, 256)),
        "all_reduce": on(lambda x: all_reduce.join("AVG", *[view_of(x)] * 3, 0, 2), (4096,)),
        "bounds checks": on(_bounds_checks, (8,)),
        "small linalg": on(
            lambda a: (a.matrix_exp(), a.det(), a.ormqr(a[:, 0], a), _ldl(a)), (64, 6, 6)
        ),
        "eigh, 20": on(linalg.eigh, (8, 20, 20)),
        "softmax of columns": on(with_gradients(lambda x: x.softmax(1)), (8, 21, 4096)),
        "unscale": on(unscale, (4096,), (1,)),
        "grid_sample": on(sample, (2, 8, 32, 32), (2, 32, 32, 2)),
        "pad": on(with_gradients(partial(F.pad, pad=(1, 2, 3, 0), mode="reflect")), (2, 8, 32, 32)),
        "grid_sample, bicubic": on(partial(sample, mode="bicubic"), (2, 8, 32, 32), (2, 32, 32, 2)),
        "ranges and special functions": on(_ranges_and_special_functions, (4096,)),
        "sequences": on(_sequences, (10_000, 128)),
        "attention over sequences": on(_attention_over_sequences, (4, 10_000, 32)),
        "cat of many": on(lambda x: torch.cat(x.split(40)), (10_000, 128)),
        "sparse matrices": on(_sparse_matrices, (200_000,), (20_000,)),
        "regions": on(_regions, (2, 128, 50, 70), (200, 5)),
        "deformable convolution": on(
            _deformable, (2, 64, 40, 50), (64, 64, 3, 3), (2, 18, 40, 50), (2, 9, 40, 50), (64,)
        ),
        "searchsorted": on(torch.searchsorted, (4096,), (512,)),
    }
