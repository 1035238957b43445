"""Greedy search and sampling with replayed steps, in place of transformers' `_sample`."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationMixin
from transformers.generation import EosTokenCriteria, GenerateDecoderOnlyOutput, MaxLengthCriteria

from torch_custom._generation.model_step import ModelStep, steps_of, windows_of
from torch_custom._generation.sampling import State, lasts_until, sampler_for
from torch_custom._generation.tracing import Untraceable

_KNOWN_INPUTS = {"attention_mask", "position_ids", "cache", "use_cache", "logits_to_keep"}
_LOOP_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_prefill")
_MIN_CAPACITY = 256


def step_for(
    model: Any, input_ids: Tensor, processors: Any, config: Any, inputs: dict[str, Any]
) -> ModelStep:
    """Raises Untraceable, and has changed nothing, if this call needs the ordinary loop."""
    given, cache = (
        {name for name, value in inputs.items() if value is not None},
        inputs.get("cache"),
    )
    if others := given - _KNOWN_INPUTS:
        raise Untraceable(f"it is given {others.pop()}")
    if type(cache) is not DynamicCache or cache.offloading or not inputs.get("use_cache"):
        raise Untraceable("its cache is not a plain DynamicCache")
    ranks = [inputs[name].dim() for name in given & {"attention_mask", "position_ids"}]
    is_usual = input_ids.numel() and input_ids.device == model.device and set(ranks) == {2}
    if not is_usual or "position_ids" not in given:
        raise Untraceable("its tokens, mask or positions are not of the usual kind")
    if config.output_attentions or config.output_hidden_states or config.is_assistant:
        raise Untraceable("it gives more than tokens and scores")
    for name in _LOOP_METHODS:
        if getattr(getattr(model, name), "__func__", None) is not getattr(GenerationMixin, name):
            raise Untraceable(f"it has a {name} of its own")
    for processor in processors:
        lasts_until(processor)
        ignored = getattr(processor, "prompt_ignore_length", None)
        if (
            ignored is not None
            and max(torch.as_tensor(ignored).cpu().view(-1)) >= input_ids.shape[1]
        ):
            raise Untraceable("its repetition penalty leaves out the whole prompt")
    step = steps_of(model).for_batch(model, len(input_ids))
    windows = windows_of(cache)  # a cache that was made without a config adds its layers later
    if windows + [None] * (len(step.windows) - len(windows)) != step.windows:
        raise Untraceable("its cache does not have the model's sliding windows")
    return step


class _Pages:
    """A page for each sequence and layer, which the layers of the DynamicCache are views of."""

    def __init__(self, step: ModelStep, cache: Any, mask: Tensor | None) -> None:
        self._layers = [cache.layers[index] for index in step.layers]
        self.length: int = self._layers[0].get_seq_length()
        self.capacity, self.mask = 0, None if mask is None or mask.all() else mask != 0
        self.tensors: list[Tensor] = []

    def grow(self, capacity: int) -> None:
        self.share()
        self.capacity, self.tensors = capacity, []
        for layer in self._layers:
            for name in ("keys", "values"):
                old = getattr(layer, name)
                new = old.new_empty(*old.shape[:2], capacity, old.shape[3])
                setattr(layer, name, new[:, :, self.length - old.shape[2] : self.length].copy_(old))
                self.tensors.append(new)
        if self.mask is not None:
            self.mask = torch.nn.functional.pad(
                self.mask, (0, capacity - self.mask.shape[1]), value=True
            )

    def share(self, as_copies: bool = False) -> None:
        """Brings the cache up to date. Copies leave out the memory that was never written."""
        changes = []
        for layer, keys, values in zip(
            self._layers, self.tensors[::2], self.tensors[1::2], strict=False
        ):
            first = max(self.length - layer.sliding_window + 1, 0) if layer.is_sliding else 0
            parts = {
                "keys": keys[:, :, first : self.length],
                "values": values[:, :, first : self.length],
            }
            parts = {name: part.clone() if as_copies else part for name, part in parts.items()}
            changes.append(parts | ({"cumulative_length": self.length} if layer.is_sliding else {}))
        # In one call of C, so that Ctrl-C cannot leave the layers at different lengths.
        list(map(dict.update, map(vars, self._layers), changes))


def _capacity_for(needed: int) -> int:
    """Powers of two, since each has a plan of its own."""
    return max(1 << (needed - 1).bit_length(), _MIN_CAPACITY)


def _widened(sequences: Tensor, capacity: int) -> Tensor:
    spare = sequences[:, -1:].expand(-1, capacity - sequences.shape[1])
    return torch.cat([sequences, spare], 1)


def generate(
    model: Any, step: ModelStep, input_ids: Tensor, processors: Any, criteria: Any, config: Any,
    streamer: Any, inputs: dict[str, Any],
) -> Any:  # fmt: skip
    (batch, count), device, cache = input_ids.shape, input_ids.device, inputs["cache"]
    limits = [rule.max_length for rule in criteria if type(rule) is MaxLengthCriteria]
    limit = min(limits, default=1 << 62)
    end_rules = [rule for rule in criteria if type(rule) is EosTokenCriteria]
    other_rules = [
        rule for rule in criteria if type(rule) not in (MaxLengthCriteria, EosTokenCriteria)
    ]
    ends = []
    if any(hasattr(rule, "eos_token_id") for rule in criteria):
        end_tokens = [rule.eos_token_id.to(device).flatten() for rule in end_rules]
        ends = [
            torch.cat([input_ids.new_empty(0), *end_tokens]),
            config._pad_token_tensor.to(device),
        ]
    is_detailed = config.return_dict_in_generate
    all_scores: Any = () if is_detailed and config.output_scores else None
    all_logits: Any = () if is_detailed and config.output_logits else None

    logits = model._prefill(input_ids, config, inputs, is_first_iteration=True).logits
    logits = logits[:, -1].to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    pages = _Pages(step, cache, inputs.get("attention_mask"))
    new = input_ids.long().new_full
    last_positions = inputs["position_ids"][:, -1:].to(device, torch.int64).expand(batch, 1)
    state = State(
        input_ids.long(), new((batch, 1), count), new((batch, 1), 0),
        last_positions.clone(memory_format=torch.contiguous_format), new((batch,), pages.length), new((batch,), 1),
    )  # fmt: skip
    block_table = torch.arange(batch, device=device)[:, None]
    next_change: float = 0  # the count at which the sampler no longer fits
    try:
        while True:
            if count >= next_change:
                room = _capacity_for(min(count + _MIN_CAPACITY, max(limit, count + 1)))
                state = state._replace(sequences=_widened(state.sequences[:, :count], room))
                active = [processor for processor in processors if count < lasts_until(processor)]
                next_change = min(room, *map(lasts_until, active), room)
                sample = sampler_for(active, state, logits, config.do_sample, ends)
            scores, report = sample(logits)
            count += 1
            all_scores = None if all_scores is None else (*all_scores, scores)
            all_logits = None if all_logits is None else (*all_logits, logits)
            for rule in other_rules:
                state.unfinished.mul_(~rule(state.sequences[:, :count].clone(), all_scores))
                report[1] = state.unfinished
            tokens, unfinished = report.cpu()
            if streamer is not None:
                streamer.put(tokens)
            if count >= limit or not any(unfinished.tolist()):
                break
            if pages.length >= pages.capacity:
                pages.grow(_capacity_for(pages.length + min(limit - count, _MIN_CAPACITY)))
                forward = step.bound_to(
                    state.tokens,
                    state.positions,
                    block_table,
                    state.lengths,
                    pages.mask,
                    pages.tensors,
                )
            (logits,) = forward()
            pages.length += 1
    finally:
        pages.share(as_copies=is_detailed or getattr(cache, "_is_user_defined", False))
    if streamer is not None:
        streamer.end()
    sequences: Any = state.sequences[:, :count].clone(memory_format=torch.contiguous_format)
    if not is_detailed:
        return sequences
    return GenerateDecoderOnlyOutput(
        sequences=sequences, scores=all_scores, logits=all_logits, cache=cache
    )
