"""Autocast, with the policy that PyTorch applies on CUDA."""

from torch_custom._shim import library as shim

_LOWER_PRECISION = """
    _convolution _convolution.deprecated convolution conv1d conv2d conv3d conv_tbc conv_transpose1d
    conv_transpose2d.input conv_transpose3d.input prelu linear matmul einsum mm mv bmm addmm addmv
    addr addbmm baddbmm chain_matmul linalg_multi_dot linalg_vecdot
    lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell _thnn_fused_lstm_cell _thnn_fused_gru_cell
    scaled_dot_product_attention
"""
_FLOAT32 = """
    acos asin cosh sinh tan erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt softplus
    pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor logsumexp
    layer_norm native_layer_norm rms_norm group_norm renorm frobenius_norm.dim nuclear_norm
    nuclear_norm.dim norm.Scalar norm.ScalarOpt_dim cosine_similarity dist pdist cdist
    nll_loss nll_loss2d poisson_nll_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss
    binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss hinge_embedding_loss
    margin_ranking_loss multi_margin_loss multilabel_margin_loss soft_margin_loss triplet_margin_loss
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa
"""
# These have no narrow kernels. The CPU's autocast widens their operands, where CUDA's would fail.
_NEVER_NARROW = """
    fft_fft fft_fft2 fft_fftn fft_ifft fft_ifft2 fft_ifftn fft_rfft fft_rfft2 fft_rfftn fft_irfft
    fft_irfft2 fft_irfftn fft_hfft fft_ihfft stft stft.center polar ctc_loss.IntList ctc_loss.Tensor
    quantile quantile.scalar nanquantile nanquantile.scalar
    inverse pinverse svd geqrf orgqr ormqr cholesky_inverse cholesky_solve linalg_cholesky
    linalg_cholesky_ex linalg_cond linalg_cond.p_str linalg_eig linalg_eigh linalg_eigvals
    linalg_eigvalsh linalg_householder_product linalg_inv linalg_inv_ex linalg_lstsq linalg_qr
    linalg_matrix_rank.atol_rtol_float linalg_matrix_rank.atol_rtol_tensor linalg_solve linalg_svd
    linalg_svdvals linalg_tensorinv linalg_tensorsolve
"""
_FLOAT32_SET_OPT_DTYPE = """
    sum sum.dim_IntList prod prod.dim_int cumsum cumprod softmax.int log_softmax.int
    linalg_vector_norm linalg_matrix_norm linalg_matrix_norm.str_ord
"""
_PROMOTE = """
    addcdiv addcmul atan2 bilinear cross dot vdot tensordot grid_sampler index_put scatter_add
"""

# By the names of PyTorch's CastPolicy.
_OPS_BY_RULE = {
    "lower_precision_fp": _LOWER_PRECISION,
    "fp32": _FLOAT32 + _NEVER_NARROW,
    "fp32_set_opt_dtype": _FLOAT32_SET_OPT_DTYPE,
    "promote": _PROMOTE,
}


def install() -> None:
    for rule, names in _OPS_BY_RULE.items():
        for name in names.split():
            shim.autocast(name, rule)
