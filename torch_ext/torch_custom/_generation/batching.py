"""The decoding steps of transformers' continuous batching, over its own pages and block tables."""

import copy
import logging
import weakref
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.generation.continuous_batching import cache as paged_cache
from transformers.generation.continuous_batching import initialization

from custom_backend.kernels.attention.attention import WIDEST_HEAD
from torch_custom._device import module as custom
from torch_custom._generation.model_step import ModelStep, Steps, is_plain_attention, steps_of
from torch_custom._generation.tracing import Untraceable
from torch_custom.ops.attention.paged import append_to_pages, attend_to_pages, check_pages

_log = logging.getLogger("torch_custom.generation")
_BATCH_STEP = 16
_BATCH_TOKENS = 512  # prompts are read under one mask, whose work grows with the square of this
_MEMORY_SHARE = 0.25
_steps_by_runner: "weakref.WeakKeyDictionary[Any, Steps | None]" = weakref.WeakKeyDictionary()


def resolve_config(
    ordinary: Callable[..., Any],
    config: Any,
    cb_config: Any,
    workload_hints: Any,
    device: Any = None,
) -> Any:
    """Turns on block tables, which transformers keeps for flash attention, and sizes the cache."""
    if device is None or device.type != "custom":
        return ordinary(config, cb_config, workload_hints, device)
    given = copy.deepcopy(cb_config)
    given.max_batch_tokens = given.max_batch_tokens or _BATCH_TOKENS
    if given.num_blocks is None and given.num_sectors is None:
        given.num_blocks = _blocks_for(config, given, workload_hints, device)
    if not _takes_block_tables(config):
        return ordinary(config, given, workload_hints, device)
    wanted, given.max_blocks_per_request = copy.deepcopy(given), 0
    initialization.resolve_using_hints(wanted, workload_hints)
    initialization.resolve_without_hints(wanted)
    resolved = ordinary(config, given, workload_hints, device)
    resolved.max_blocks_per_request = wanted.max_blocks_per_request
    return resolved


def _blocks_for(config: Any, given: Any, hints: Any, device: torch.device) -> int:
    """transformers would fill most of the host's memory, whatever the device and the requests."""
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    # A token has a key and a value in each layer, and a column of the mask.
    elements = 2 * config.num_hidden_layers * heads * _head_width(config) + given.max_batch_tokens
    block_bytes = given.page_size * elements * torch.float32.itemsize
    free = custom.get_device_properties(device).total_memory - custom.memory_allocated(device)
    most = int(free * (given.max_memory_percent or _MEMORY_SHARE)) // block_bytes
    if not (hints and hints.num_requests and hints.max_generated_length):
        return most
    longest = hints.max_prompt_length + hints.max_generated_length
    return int(min(most, hints.num_requests * (longest // given.page_size + 2)))


def _head_width(config: Any) -> int:
    return int(
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )


def _takes_block_tables(config: Any) -> bool:
    is_full = set(paged_cache.group_layers_by_attn_type(config)) == {"full_attention"}
    return is_full and config._attn_implementation == "sdpa" and _head_width(config) <= WIDEST_HEAD


@torch.compiler.disable
def attend(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
    """For a step that is not replayed. Each operand is [1, heads, sequences, width]."""
    if not is_plain_attention(options):
        raise RuntimeError(
            "Attention over a block table has no dropout, bias or soft cap. Call model.eval(), "
            "or set max_blocks_per_request=0 in the ContinuousBatchingConfig."
        )
    keys, values = (options[name].transpose(1, 2) for name in ("k_cache", "v_cache"))
    pages = (
        keys,
        values,
        *check_pages(options["block_table"], options["cu_seq_lens_k"].diff(), keys),
    )
    query, key, value = (new[0].transpose(0, 1) for new in (query, key, value))
    append_to_pages(key, value, *pages, [])
    out: Tensor = attend_to_pages(query, *pages, None, options.get("scaling"), None)
    return out[None]


def forward_for(runner: Any, model: Any, batch: dict[str, Any]) -> Any:
    """What to call in place of the model for this batch."""
    if batch.get("block_table") is None:
        _steps_by_runner.pop(runner, None)  # the model may have changed before a new request
        return model
    try:
        if runner not in _steps_by_runner:
            _steps_by_runner[runner] = steps_of(model)
        if (steps := _steps_by_runner[runner]) is None:
            return model
        size = _padded(batch["input_ids"].shape[1])
        return partial(_forward, steps.for_batch(model, size), size)
    except Untraceable as reason:
        _log.info("generate_batch calls the model for each step, since %s.", reason)
        _steps_by_runner[runner] = None
        return model


def _padded(sequences: int) -> int:
    """Each size is traced. A sequence of length 0 reads and writes no page."""
    return min(1 << (sequences - 1).bit_length(), -(-sequences // _BATCH_STEP) * _BATCH_STEP)


def _forward(step: ModelStep, size: int, /, cache: Any, **batch: Any) -> Any:
    (allocator,), (ends,) = cache.cache_allocators.values(), batch["cu_seq_lens_k"].values()
    columns = [
        batch["input_ids"].T,
        batch["position_ids"].T,
        batch["block_table"][0],
        ends.diff()[:, None],
    ]
    sequences = len(columns[0])
    tokens, positions, table, lengths = (
        pad(part.long(), (0, 0, 0, size - sequences)) for part in columns
    )
    pages = [
        part.transpose(1, 2)
        for layer in step.layers
        for part in allocator.get_cache_for_block_table(layer)
    ]
    (logits,) = step.bound_to(tokens, positions, table, lengths[:, 0], None, pages)()
    return SimpleNamespace(logits=logits[None, batch.get("logits_to_keep", slice(sequences))])
