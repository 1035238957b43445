"""The second half of a decoding step: logits processors, the choice of a token, and the test for stopping."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from transformers.generation import logits_process

from torch_custom._generation.tracing import Program, Tracer, Untraceable, evaluate

# They work alike at any length. A repetition penalty does if the spare places repeat a token that it counts.
_LENGTH_FREE = {
    "TemperatureLogitsWarper", "TopKLogitsWarper", "TopPLogitsWarper", "MinPLogitsWarper",
    "TypicalLogitsWarper", "EpsilonLogitsWarper", "SuppressTokensLogitsProcessor",
    "InfNanRemoveLogitsProcessor", "LogitNormalization", "RepetitionPenaltyLogitsProcessor",
}  # fmt: skip
_MOST_PROGRAMS = 32
_programs: dict[Any, Program] = {}


class State(NamedTuple):
    """What a step reads and advances, on the device."""

    sequences: Tensor  # [batch, capacity]
    filled: Tensor  # [batch, 1]: how many tokens each has
    tokens: Tensor  # [batch, 1]
    positions: Tensor  # [batch, 1]
    lengths: Tensor  # [batch]: of the cache, with the token that the model is given next
    unfinished: Tensor  # [batch]


def lasts_until(processor: Any) -> float:
    """The length of the sequences at which a processor stops doing anything."""
    kind = type(processor)
    if kind is logits_process.MinLengthLogitsProcessor:
        return int(processor.min_length)
    if kind is logits_process.MinNewTokensLengthLogitsProcessor:
        return int(processor.prompt_length_to_skip + processor.min_new_tokens)
    is_known = kind.__module__ == logits_process.__name__ and kind.__name__ in _LENGTH_FREE
    if not is_known:
        raise Untraceable(f"it has a {kind.__name__}")
    return float("inf")


def sampler_for(
    processors: Sequence[Any], state: State, logits: Tensor, do_sample: bool, ends: Sequence[Tensor]
) -> Callable[[Tensor], Sequence[Tensor]]:
    """From logits like these to their scores, and a row each of new tokens and of `unfinished`.

    `ends` has the tokens that end a sequence and the one that pads it, or nothing.
    """
    process = partial(_processed, processors)
    tracer = Tracer()
    tracer.add_input(state.sequences)
    tracer.add_input(logits)
    try:
        with tracer:
            tracer.finish(process(state.sequences, logits))
    except Untraceable:  # some release of transformers reads from the device there
        return lambda logits: _choose(process(state.sequences, logits), state, do_sample, ends)
    key = str(tracer.graph), do_sample, len(ends), logits.device
    run = partial(_run, tracer.graph, [*tracer.inputs, *tracer.captured], do_sample, len(ends))
    known = _programs.pop(key, None)
    program = _programs[key] = known or Program(run, 2, logits.device)
    for old in list(_programs)[:-_MOST_PROGRAMS]:
        _programs.pop(old, None)
    captured = list(tracer.captured.values())
    return lambda logits: program.bound_to([logits, *state, *ends, *captured])()


def _processed(processors: Sequence[Any], sequences: Tensor, scores: Tensor) -> Tensor:
    scores = scores.clone() if processors else scores
    for processor in processors:
        is_minimum = lasts_until(processor) < float("inf")  # which no tokens at all fall short of
        scores = processor(sequences[:, :0] if is_minimum else sequences, scores)
    return scores


def _run(
    graph: fx.Graph, inputs: list[fx.Node], do_sample: bool, end_count: int, values: list[Tensor]
) -> list[Tensor]:
    logits, *rest = values
    state, rest = State(*rest[: len(State._fields)]), rest[len(State._fields) :]
    scores = evaluate(graph, inputs, [state.sequences, logits, *rest[end_count:]])
    return _choose(scores, state, do_sample, rest[:end_count])


def _choose(scores: Tensor, state: State, do_sample: bool, ends: Sequence[Tensor]) -> list[Tensor]:
    chosen = scores.softmax(-1).multinomial(1) if do_sample else scores.argmax(-1, keepdim=True)
    if ends:
        end_tokens, padding = ends
        chosen = chosen.where(state.unfinished[:, None] != 0, padding)
        state.unfinished.mul_((chosen != end_tokens).all(1))
    state.sequences.scatter_(1, state.filled, chosen)
    state.tokens.copy_(chosen)
    for count in (state.filled, state.positions, state.lengths):
        count.add_(1)
    return [scores, torch.stack([chosen[:, 0], state.unfinished])]
