"""Has transformers' `generate` and `generate_batch` replay their decoding steps. See docs/generation.md."""

import functools
import inspect
import logging
import sys
from importlib import import_module
from types import ModuleType
from typing import Any

import wrapt
from torch.compiler import is_compiling

from torch_custom._generation.tracing import Untraceable

_log = logging.getLogger("torch_custom.generation")
_BATCHING = "transformers.generation.continuous_batching"
_SAMPLE = ["self", "input_ids", "logits_processor", "stopping_criteria", "generation_config"]


def install() -> None:
    wrapt.register_post_import_hook(_patch_loop, "transformers.generation.utils")
    wrapt.register_post_import_hook(_patch_attention, "transformers.modeling_utils")
    wrapt.register_post_import_hook(_patch_batching, f"{_BATCHING}.continuous_api")


def _patch_loop(home: ModuleType) -> None:
    mixin: Any = getattr(home, "GenerationMixin", None)
    if hasattr(mixin, "_prefill") and [*inspect.signature(mixin._sample).parameters][:5] == _SAMPLE:
        wrapt.wrap_function_wrapper(home, "GenerationMixin._sample", _sample)


def _sample(ordinary: Any, model: Any, args: Any, kwargs: Any) -> Any:
    if model.device.type != "custom":
        return ordinary(*args, **kwargs)
    inputs = dict(zip([*_SAMPLE[1:], "synced_gpus", "streamer"], args, strict=False)) | kwargs
    input_ids, processors, criteria, config = map(inputs.pop, _SAMPLE[1:])
    streamer, loop = inputs.pop("streamer", None), import_module("torch_custom._generation.loop")
    inputs["synced_gpus"] = inputs.get("synced_gpus") or None
    inputs.pop("tokenizer", None)  # for stop strings, whose criterion is made already
    try:
        step = loop.step_for(model, input_ids, processors, config, inputs)
    except Untraceable as reason:
        _log.info("generate takes the ordinary loop, since %s.", reason)
        step = None
    if step is None:
        return ordinary(*args, **kwargs)
    del inputs["synced_gpus"]
    return loop.generate(model, step, input_ids, processors, criteria, config, streamer, inputs)


def _patch_attention(home: ModuleType) -> None:
    functions: Any = getattr(home, "ALL_ATTENTION_FUNCTIONS", None)
    if hasattr(functions, "register"):
        functions.register("sdpa", _with_pages(functions["sdpa"]))


def _with_pages(sdpa: Any) -> Any:
    """A plain function, which Dynamo can trace."""

    @functools.wraps(sdpa)
    def attend(module: Any, query: Any, *args: Any, **kwargs: Any) -> Any:
        if "k_cache" in kwargs and query.device.type == "custom":
            return _batching().attend(query, *args[:2], kwargs), None
        home = None if is_compiling() else sys.modules.get("torch_custom._generation.model_step")
        out = home.attend_while_tracing(query, *args, kwargs) if home and len(args) == 3 else None
        return sdpa(module, query, *args, **kwargs) if out is None else (out, None)

    return attend


def _patch_batching(home: ModuleType) -> None:
    cache = getattr(home, "PagedAttentionCache", None)
    if hasattr(cache, "_infer_max_block_table_length"):  # then it hands its pages to any attention
        wrapt.wrap_function_wrapper(home, "resolve_continuous_batching_config", _resolve_config)
        wrapt.wrap_function_wrapper(home, "ModelRunner._forward_process_and_sample", _run_batch)


def _batching() -> Any:
    return import_module("torch_custom._generation.batching")


def _resolve_config(ordinary: Any, _: Any, args: Any, kwargs: Any) -> Any:
    return _batching().resolve_config(ordinary, *args, **kwargs)


def _run_batch(ordinary: Any, runner: Any, args: Any, kwargs: Any) -> Any:
    model, batch, *rest = args
    if model.device.type == "custom":
        model = _batching().forward_for(runner, model, batch)
    return ordinary(model, batch, *rest, **kwargs)
