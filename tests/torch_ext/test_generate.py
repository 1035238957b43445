"""Replayed decoding gives what transformers' own loop gives."""

import contextlib
import copy
import gc
import logging
import weakref

import pytest
import torch

import torch_custom
from custom_backend.kernels.attention import paged
from tiny_models import tiny
from torch_custom import quant

transformers = pytest.importorskip("transformers")

PROMPTS = torch.tensor([[5, 9, 3, 17, 22, 8], [0, 0, 31, 4, 11, 6], [0, 0, 0, 0, 0, 7]])
DETAILS = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}


def model_of(family="llama", **config):
    config = {"num_hidden_layers": 2, "num_key_value_heads": 1, "eos_token_id": None} | config
    return tiny(family, bos_token_id=1, pad_token_id=0, **config).to("custom")


@contextlib.contextmanager
def counted_calls(model):
    """Of the model's Python. A hook would itself force the ordinary loop."""
    calls, kind = [], type(model)
    with pytest.MonkeyPatch.context() as patch:
        call = kind.__call__
        patch.setattr(
            kind, "__call__", lambda *args, **kwargs: calls.append(1) or call(*args, **kwargs)
        )
        yield calls


def run(model, prompts, options):
    torch.manual_seed(3)
    prompts = prompts.to(model.device)
    return model.generate(prompts, attention_mask=prompts != 0, **{"max_new_tokens": 12} | options)


def replayed(model, prompts=PROMPTS, **options):
    with counted_calls(model) as calls:
        result = run(model, prompts, options)
    assert len(calls) <= 2  # the prompt and the trace
    return result


def ordinary(model, prompts=PROMPTS, **options):
    with model.register_forward_hook(lambda *_: None):
        return run(model, prompts, options)


def assert_same_output(actual, expected, **tolerance):
    assert actual.sequences.tolist() == expected.sequences.tolist()
    layers = [
        [(layer.keys, layer.values) for layer in out.cache.layers] for out in (actual, expected)
    ]
    torch.testing.assert_close(
        [actual.logits, actual.scores, layers[0]], [expected.logits, expected.scores, layers[1]],
        check_device=False, **tolerance,
    )  # fmt: skip
    assert actual.cache.get_seq_length() == expected.cache.get_seq_length()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_replayed_step_rounds_as_the_ordinary_one(dtype):
    model, prompt = model_of().to(dtype), PROMPTS[:1]
    with torch_custom.readback.strict():
        actual = replayed(model, prompt, **DETAILS)
    assert_same_output(actual, ordinary(model, prompt, **DETAILS), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {}),
        ("gpt2", {"num_key_value_heads": 2}),
        ("qwen3", {}),
        ("mistral", {"sliding_window": 4}),
        (
            "gemma3_text",
            {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
        ),
        ("mixtral", {}),
    ],
)
def test_padded_batches_agree_with_the_cpu(family, config):
    model = model_of(family, **config)
    expected = run(copy.deepcopy(model).cpu(), PROMPTS, DETAILS)
    assert_same_output(replayed(model, **DETAILS), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 2.0, "top_k": 20, "top_p": 0.9},
        {"do_sample": True, "min_p": 0.1, "repetition_penalty": 1.4, "eos_token_id": [2, 3, 4, 5]},
        {"eos_token_id": list(range(1, 30)), "min_new_tokens": 5, "suppress_tokens": [31]},
    ],
    ids=["top_p", "penalty", "minimum"],
)
def test_seeds_processors_and_end_tokens(options):
    model = model_of()
    actual, state = replayed(model, **options, **DETAILS), torch.custom.get_rng_state()
    assert_same_output(actual, ordinary(model, **options, **DETAILS))
    assert torch.equal(state, torch.custom.get_rng_state())


def test_streamers_and_a_stopping_criterion_of_the_user():
    class Streamer(list):
        def put(self, tokens):
            self.append(tokens.tolist())

        def end(self):
            self.append("end")

    def stops(sequences, scores):
        return (sequences != 0).sum(1) >= 8

    model, streams = model_of(), []
    for loop in (replayed, ordinary):
        result = loop(
            model,
            streamer=(streamer := Streamer()),
            stopping_criteria=[stops],
            tokenizer=object(),
            eos_token_id=39,
        )
        streams.append((streamer, result.tolist()))
    assert streams[0] == streams[1]
    assert len(streams[0][0]) == 9


def test_a_chat_continues_its_cache_past_a_page_and_is_traced_once():
    model, turns = model_of(), []
    for loop in (replayed, ordinary):
        text, cache = (
            torch.randint(1, 40, (1, 240), generator=torch.manual_seed(0)),
            transformers.DynamicCache(),
        )
        with counted_calls(model) as calls:
            for turn in range(3):
                text = torch.cat([loop(model, text, cache=cache).cpu(), PROMPTS[:1, : turn + 1]], 1)
        turns.append((text.tolist(), cache.get_seq_length(), len(calls)))
    assert turns[0][:2] == turns[1][:2]
    assert turns[0][2] == 3 + 1


def test_packed_weights_are_replayed():
    model = model_of()
    quant.quantize_(model, "mxfp4", tied="mxint8")
    assert_same_output(replayed(model, **DETAILS), ordinary(model, **DETAILS))


def test_a_change_of_the_model_is_seen():
    model = model_of()
    layer, results = model.model.layers[0], [replayed(model, **DETAILS)]
    for change in (
        lambda: layer.mlp.up_proj.weight.data.mul_(-2),
        lambda: setattr(layer.mlp.down_proj.weight, "data", layer.mlp.down_proj.weight.flip(0)),
        lambda: setattr(layer.self_attn, "scaling", 0.01),
        lambda: setattr(layer.mlp, "act_fn", torch.nn.Tanh()),
    ):
        change()
        results.append(replayed(model, **DETAILS))
        assert_same_output(results[-1], ordinary(model, **DETAILS))
        assert not torch.equal(results[-1].logits[1], results[-2].logits[1])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"no_repeat_ngram_size": 2}, "NoRepeatNGramLogitsProcessor"),
        (
            {"output_hidden_states": True, "return_dict_in_generate": True},
            "more than tokens|given output",
        ),
        ({"use_cache": False}, "DynamicCache"),
    ],
)
def test_other_options_take_the_ordinary_loop(options, reason, caplog):
    model, options = model_of(), options | {"return_dict_in_generate": True}
    with caplog.at_level(logging.INFO, "torch_custom.generation"):
        actual = run(model, PROMPTS, options)
    assert any(part in caplog.text for part in reason.split("|"))
    assert actual.sequences.tolist() == run(model.cpu(), PROMPTS, options).sequences.tolist()


def test_ctrl_c_leaves_a_cache_that_can_be_continued():
    class Interrupting(list):
        def put(self, tokens):
            self.append(tokens.view(1, -1))
            if len(self) == 5:
                raise KeyboardInterrupt

    model, cache, streamed = model_of(), transformers.DynamicCache(), Interrupting()
    with pytest.raises(KeyboardInterrupt):
        replayed(model, PROMPTS[:1], cache=cache, streamer=streamed)
    continued = replayed(model, torch.cat(streamed, 1), cache=cache, max_new_tokens=8)
    assert continued.tolist() == ordinary(model, PROMPTS[:1]).tolist()


def test_a_bad_token_raises_and_changes_no_cache():
    """The head has more rows than the embedding, and a step is given one of them."""
    model, cache = model_of("mistral"), transformers.DynamicCache()
    model.lm_head = torch.nn.Linear(64, 50, device="custom")
    expected = model(PROMPTS[:1].to("custom")).cache
    with pytest.raises(IndexError, match="out of range"):
        replayed(model, PROMPTS[:1], cache=cache, suppress_tokens=list(range(40)))
    for layer, before in zip(cache.layers, expected.layers, strict=True):
        assert torch.equal(layer.keys, before.keys)
        assert torch.equal(layer.values, before.values)
    options = {"suppress_tokens": list(range(40, 50))}
    assert replayed(model, **options).tolist() == ordinary(model, **options).tolist()


def test_a_trace_keeps_no_weights_alive():
    model = model_of()
    replayed(model)
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    del model
    gc.collect()
    assert weight() is None
    assert torch.custom.memory_allocated() == 0


@pytest.mark.parametrize("has_hook", [False, True])
def test_continuous_batching_reads_its_block_tables(has_hook):
    model, steps = model_of(), 10
    prompts = [PROMPTS[0].tolist() * 3, [7], [31, 4, 11], [9] * 8, [3, 2]]
    expected = [
        run(model, torch.tensor([prompt]), {"max_new_tokens": steps})[0, -steps:].tolist()
        for prompt in prompts
    ]
    if has_hook:
        model.register_forward_hook(lambda *_: None)
    config = transformers.GenerationConfig(max_new_tokens=steps, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(
        page_size=8, max_batch_tokens=16, max_requests_per_batch=3
    )
    with counted_calls(model) as calls, pytest.MonkeyPatch.context() as patch:
        launches, append = [], paged.append
        patch.setattr(paged, "append", lambda *views: launches.append(1) or append(*views))
        results = model.generate_batch(
            prompts, config, continuous_batching_config=batching, progress_bar=False
        )
    assert [result.generated_tokens for result in results.values()] == expected
    assert launches
    assert torch.custom.max_memory_allocated() < 8 << 20
    assert (len(calls) >= 2 * steps) == has_hook
