"""The ops that nn.TransformerEncoderLayer and nn.MultiheadAttention call in inference."""

import torch
from torch import Tensor
from torch.nn import functional

from torch_custom._dispatch.registration import kernel

_PADDING_MASK = 1  # of shape [batch, keys]; the other types already broadcast


@kernel("_nested_tensor_from_mask_left_aligned")
def can_become_nested(t: Tensor, mask: Tensor) -> bool:
    """TransformerEncoder asks this before it packs a batch into a nested tensor, which we lack."""
    return False


@kernel("_native_multi_head_attention")
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_head: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    splits = zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True)
    q, k, v = (
        functional.linear(*part).unflatten(2, (num_head, -1)).transpose(1, 2) for part in splits
    )
    if mask is not None:  # as on the CPU, whatever is not zero hides a key
        mask = (mask[:, None, None] if mask_type == _PADDING_MASK else mask).logical_not()
    weights = None
    if need_weights:
        scores = (q * (embed_dim // num_head) ** -0.5) @ k.mT
        weights = (scores if mask is None else scores.where(mask, -torch.inf)).softmax(-1)
        mixed = weights @ v
        weights = weights.mean(1) if average_attn_weights else weights
    else:
        mixed = functional.scaled_dot_product_attention(q, k, v, mask)
    return functional.linear(mixed.transpose(1, 2).flatten(2), proj_weight, proj_bias), weights


@kernel("_transformer_encoder_layer_fwd")
def encoder_layer(
    src: Tensor,
    embed_dim: int,
    num_heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Tensor,
    norm_bias_1: Tensor,
    norm_weight_2: Tensor,
    norm_bias_2: Tensor,
    ffn_weight_1: Tensor,
    ffn_bias_1: Tensor,
    ffn_weight_2: Tensor,
    ffn_bias_2: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        projections = (qkv_weight, qkv_bias, proj_weight, proj_bias)
        return multi_head_attention(
            x, x, x, embed_dim, num_heads, *projections, mask, False, False, mask_type
        )[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, ffn_weight_1, ffn_bias_1)
        hidden = functional.gelu(hidden) if use_gelu else hidden.relu_()
        return functional.linear(hidden, ffn_weight_2, ffn_bias_2)

    x = src
    for block, weight, bias in (
        (attend, norm_weight_1, norm_bias_1),
        (feed_forward, norm_weight_2, norm_bias_2),
    ):
        if norm_first:
            x = x + block(functional.layer_norm(x, [embed_dim], weight, bias, eps))
        else:
            x = functional.layer_norm(x + block(x), [embed_dim], weight, bias, eps)
    return x
