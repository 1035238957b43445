"""Traces a model's decoding step over paged keys and values. See Note [Replayed decoding]."""

import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from transformers import DynamicCache

from torch_custom._compat import private
from torch_custom._dispatch import ambient
from torch_custom._generation import fusions
from torch_custom._generation.fingerprint import fingerprint_of
from torch_custom._generation.tracing import Program, Tracer, Untraceable, evaluate
from torch_custom.ops.attention.paged import append_to_pages, attend_to_pages, check_pages

_MOST_BATCH_SIZES = 16  # whose traces a model keeps
_tracing = threading.local()


class LayerShape(NamedTuple):
    heads: int
    width: int
    value_width: int
    dtype: torch.dtype


class _TracedCache(DynamicCache):
    """Gives the model stand-ins for whatever depends on a length. Only attention may use them."""

    def __init__(self, config: Any, tracer: Tracer, batch: int, device: torch.device) -> None:
        super().__init__(config=config)
        self.windows = windows_of(self)
        self._tracer, self._stand_ins = tracer, []  # type: tuple[Tracer, list[fx.Node]]
        self._new = partial(torch.zeros, device=device)
        self.tokens, self.positions = (self._new(batch, 1, dtype=torch.int64) for _ in range(2))
        self._table = torch.arange(batch, device=device)[:, None]
        self._lengths, self._seen = (
            self._new(batch, dtype=torch.int64) + 1,
            self._new(batch, 1) == 0,
        )
        for tensor in (self.tokens, self.positions, self._table, self._lengths, self._seen):
            tracer.add_input(tensor)
        self.mask = self._stand_in(self._new(batch, 1, 1, 1) == 0)
        self._length = self._stand_in(self._new((), dtype=torch.int64))
        self.shapes: dict[int, LayerShape] = {}
        self._pages: dict[int, tuple[Any, ...]] = {}  # by the id of the keys' stand-in

    def _stand_in(self, tensor: Tensor) -> Tensor:
        self._stand_ins.append(self._tracer.placeholder(tensor))
        return tensor

    def get_seq_length(self, *_: Any, **__: Any) -> Any:
        return self._length

    get_query_offset = get_seq_length

    def get_mask_sizes(self, *_: Any, **__: Any) -> Any:
        raise Untraceable("it makes a mask of its own")

    def update(self, key: Tensor, value: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        (batch, heads, rows, width), shape = key.shape, (len(self.tokens), 1)
        if layer_idx in self.shapes or (batch, rows) != shape or value.shape[:3] != key.shape[:3]:
            raise Untraceable("it does not add one key and one value to each layer's cache")
        self.shapes[layer_idx] = LayerShape(heads, width, value.shape[3], key.dtype)
        keys, values, *stand_ins = (
            self._new(new.shape, dtype=key.dtype) for new in (key, value) * 2
        )
        self._tracer.add_input(keys)
        self._tracer.add_input(values)
        if not self._pages:
            self._table, self._lengths = check_pages(self._table, self._lengths, keys)
        pages = keys, values, self._table, self._lengths
        append_to_pages(key[:, :, 0], value[:, :, 0], *pages, [])
        self._pages[id(stand_ins[0])] = stand_ins[1], pages, self.windows[layer_idx]
        return tuple(map(self._stand_in, stand_ins))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: Any) -> Tensor:
        own_value, pages, window = self._pages.get(id(key), (None, (), None))
        if value is not own_value or mask is not self.mask or query.shape[2] != 1:
            raise Untraceable("its attention does not take the cache and the mask as they are")
        out: Tensor = attend_to_pages(query[:, :, 0], *pages, self._seen, scale, window)
        return out[:, None]

    def check_use(self) -> None:
        if any(node.users for node in self._stand_ins) or not self.shapes:
            raise Untraceable("it uses its cache, its mask or their length outside SDPA")


def attend_while_tracing(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]
) -> Tensor | None:
    """For transformers' SDPA function. None unless this thread is tracing a step."""
    cache: _TracedCache | None = getattr(_tracing, "cache", None)
    if cache is None:
        return None
    if not is_plain_attention(options):
        raise Untraceable("its attention has dropout, a bias or a soft cap")
    return cache.attend(query, key, value, mask, options.get("scaling"))


def is_plain_attention(options: dict[str, Any]) -> bool:
    extras = (options.get(name) for name in ("position_bias", "softcap", "s_aux"))
    return not options.get("dropout") and all(extra is None for extra in extras)


def windows_of(cache: Any) -> list[int | None]:
    kinds = {type(layer).__name__ for layer in cache.layers}
    if others := kinds - {"DynamicLayer", "DynamicSlidingWindowLayer"}:
        raise Untraceable(f"its cache has a {others.pop()}")
    return [layer.sliding_window if layer.is_sliding else None for layer in cache.layers]


class ModelStep:
    """One new token for each of `batch` sequences. It does not keep the model's weights alive."""

    def __init__(self, model: Any, batch: int) -> None:
        tracer = Tracer(harmless_writes=[append_to_pages])
        with torch.inference_mode(False), torch.no_grad():
            cache = _TracedCache(model.config, tracer, batch, model.device)
            inputs = {
                "input_ids": cache.tokens,
                "position_ids": cache.positions,
                "attention_mask": cache.mask,
            }
            try:
                _tracing.cache = cache
                with tracer:
                    logits = model(**inputs, cache=cache, use_cache=True, return_dict=True).logits
                    tracer.finish(logits[:, -1].float().contiguous())
            except (RuntimeError, TypeError, ValueError, AttributeError, LookupError) as error:
                raise Untraceable(f"tracing it raised {error!r}") from None
            finally:
                _tracing.cache = None
        cache.check_use()
        fusions.fuse(tracer.graph)
        self.layers, self.windows = (
            cache.shapes,
            cache.windows,
        )  # the first is in the order of the pages
        owned = set(map(id, (*model.parameters(), *model.buffers())))
        captured = {node: tensor for node, tensor in tracer.captured.items() if node.users}
        self._captured = [
            weakref.ref(tensor) if id(tensor) in owned else partial(lambda held: held, tensor)
            for tensor in captured.values()
        ]
        run = partial(_logits, tracer.graph, [*tracer.inputs, *captured])
        self._program = Program(run, 1, model.device)

    @property
    def is_stale(self) -> bool:
        return any(held() is None for held in self._captured)

    def bound_to(
        self, tokens: Tensor, positions: Tensor, block_table: Tensor, lengths: Tensor,
        mask: Tensor | None, pages: Sequence[Tensor],
    ) -> Callable[[], Sequence[Tensor]]:  # fmt: skip
        """Each call gives the float32 logits. `pages` has the keys and then the values of each of `layers`."""
        captured = [held() for held in self._captured]
        return self._program.bound_to(
            [tokens, positions, block_table, lengths, mask, *pages, *captured]
        )


def _logits(graph: fx.Graph, inputs: list[fx.Node], values: list[Any]) -> list[Tensor]:
    return [evaluate(graph, inputs, values)]


class Steps:
    """The traces of a model as it is now, by batch size."""

    def __init__(self, fingerprint: Any) -> None:
        self.fingerprint = fingerprint
        self._steps: dict[int, ModelStep | str] = {}

    def for_batch(self, model: nn.Module, batch: int) -> ModelStep:
        step = self._steps.pop(batch, None)
        if step is None or (isinstance(step, ModelStep) and step.is_stale):
            try:
                step = ModelStep(model, batch)
            except Untraceable as reason:
                step = str(reason)
        self._steps = dict(list(self._steps.items())[1 - _MOST_BATCH_SIZES :]) | {batch: step}
        if isinstance(step, str):
            raise Untraceable(step)
        return step


_steps: "weakref.WeakKeyDictionary[nn.Module, Steps]" = weakref.WeakKeyDictionary()


def steps_of(model: Any) -> Steps:
    config = model.config.get_text_config(decoder=True)
    layer_types = set(getattr(config, "layer_types", None) or ())
    if model.config.is_encoder_decoder or not model._can_compile_fullgraph:
        raise Untraceable("it is not a decoder that can run with a static cache")
    if config._attn_implementation != "sdpa" or not ambient.read("fused_attention"):
        raise Untraceable("its attention is not fused SDPA")
    if layer_types - {"full_attention", "sliding_attention"} or getattr(
        config, "attention_chunk_size", None
    ):
        raise Untraceable("it has layers of other kinds than full and sliding attention")
    if (
        torch.is_autocast_enabled("custom")
        or private.is_dispatch_mode_active()
        or torch.compiler.is_compiling()
    ):
        raise Untraceable("autocast, a dispatch mode or the compiler is active")
    fingerprint = fingerprint_of(model)
    if model not in _steps or _steps[model].fingerprint != fingerprint:
        _steps[model] = Steps(fingerprint)
    return _steps[model]
