"""What bench/ times, as calls for a GPU on paper. Each maker returns its call.

Pretrained models are built from their sizes alone, with one layer of each kind.
"""

import sys
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

from torch_custom import quant
from torch_custom.grouped import matmul_nt, matmul_nt_backward

sys.path.append(str(Path(__file__).parents[2] / "bench"))

VOCABULARY = 151_936


def on(function, *shapes, dtype=torch.float32):
    return lambda: partial(function, *(torch.empty(shape, dtype=dtype) for shape in shapes))


def with_gradients(function):
    def call(*inputs):
        inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        out = function(*inputs)
        torch.autograd.grad(out, inputs, torch.empty_like(out))

    return call


def after_compiling(function, *arguments, **options):
    """What the compiler itself launches depends on its caches."""
    call = partial(torch.compile(function, **options), *arguments)
    with torch.device("cpu"):
        call()
    return call


def _indexing():
    import indexing

    for name, (case, _) in indexing.CASES.items():
        for scale in (1, 10) if name in indexing.SCALED else (1,):
            yield (
                f"{name}, x{scale}",
                lambda c=case, s=scale: partial(c, indexing.operands("custom", s)),
            )


def _single_ops():
    import linalg
    import random_numbers
    import reductions
    import small_ops

    for name, function, *makers in reductions.CASES:
        yield name, lambda f=function, ms=makers: partial(f, *(make() for make in ms))
    for name, (shape, _, op) in random_numbers.CASES.items():
        yield name, on(op, shape)
    for name, (op, make, shape) in linalg.CASES.items():
        yield name, lambda o=op, m=make, s=shape: partial(o, m(*s))
    yield "small ops", lambda: partial(_call_each, small_ops.cases("custom").values())


def _call_each(calls):
    for call in calls:
        call(0)


def _products():
    import grouped
    import matmul

    def product(dtype, m, k, n, is_transposed):
        a, b = torch.empty(m, k, dtype=dtype), torch.empty(k * n, dtype=dtype)
        b = b.view(n, k).T if is_transposed else b.view(k, n)
        return partial(torch._int_mm if dtype == torch.int8 else torch.mm, a, b)

    def experts(rows, k, n):
        x, w, grad = map(torch.empty, [(sum(rows), k), (len(rows), n, k), (sum(rows), n)])
        ends = torch.empty(len(rows), dtype=torch.int32)
        return lambda: (matmul_nt(x, w, ends), matmul_nt_backward(x, w, grad, ends))

    for dtype, *shape in matmul.CASES:
        yield f"mm {matmul.label(*shape)}, {str(dtype)[6:]}", partial(product, dtype, *shape)
    for rows, k, n in grouped.SHAPES:
        yield f"grouped {len(rows)}, {sum(rows)}, {k}, {n}", partial(experts, rows, k, n)


def packed_layer(format, rows, size=4096, **options):
    layer = quant.quantize_(nn.Sequential(nn.Linear(size, size, bias=False)), format, **options)
    return partial(layer, torch.empty(rows, size))


def _quantized():
    def convert(format, axis, x):
        quant.quantize(x, format, axis=axis).dequantize()

    for format in ("mxfp4", "mxfp8_e4m3", "nvfp4", "hif4"):
        for axis in (0, 1):
            yield (
                f"quantize {format}, axis {axis}",
                on(partial(convert, format, axis), (4096, 4096)),
            )
        for rows in (1, 16, 256):
            yield f"packed {format}, {rows} rows", partial(packed_layer, format, rows)


def _convolutions():
    import convolution

    for label, layout in convolution.LAYOUTS.items():
        for name, make in convolution.CASES.items():
            yield (
                f"{name.removesuffix(', training step')}, {label}",
                partial(make, "custom", layout),
            )


def _compiled():
    import fusion

    def compiled(function):
        return after_compiling(function, *fusion.cases()[function], dynamic=False)

    with torch.device("meta"):
        functions = list(fusion.cases())
    for function in functions:
        yield f"compiled {function.__name__}", partial(compiled, function)


def _tokens(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def _generation(model, batch, prompt, **inputs):
    """The prompt, and then one token."""
    name = "decoder_input_ids" if inputs else "input_ids"

    @torch.no_grad()
    def call():
        cache = model(**inputs, **{name: _tokens(batch, prompt).custom()}).past_key_values
        last = {name: _tokens(batch, 1).custom(), "past_key_values": cache}
        model(**inputs, **last).logits[:, -1].log_softmax(1).argmax(1)

    model.eval()
    return call


def _training(model, ids):
    optimizer = torch.optim.AdamW(
        [parameter for parameter in model.parameters() if parameter.requires_grad]
    )

    def call():
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return call


def _pretrained():
    import transformers as t

    def gpt2():
        return t.GPT2LMHeadModel(t.GPT2Config(n_layer=1, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0))

    def lora():
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
        return _training(get_peft_model(gpt2(), config), _tokens(1, 128))

    def llama(format):
        config = t.LlamaConfig(
            vocab_size=49152, hidden_size=576, intermediate_size=1536, num_hidden_layers=1,
            num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True,
        )  # fmt: skip
        model = t.LlamaForCausalLM(config)
        return _generation(
            quant.quantize_(model, format, tied="mxint8", activations="int8"), 1, 256
        )

    def t5():
        model = t.T5ForConditionalGeneration(t.T5Config(num_layers=1))
        return _generation(model, 16, 12, input_ids=_tokens(16, 40))

    def whisper():
        model = t.WhisperForConditionalGeneration(
            t.WhisperConfig(encoder_layers=1, decoder_layers=1)
        )
        return _generation(model, 1, 4, input_features=torch.empty(1, 80, 3000))

    def inference(model, x):
        return torch.no_grad()(partial(model.eval(), x))

    small = {"hidden_size": 384, "num_hidden_layers": 1}
    yield "gpt2_generate", lambda: _generation(gpt2(), 1, 16)
    yield "gpt2_train", lambda: _training(gpt2(), _tokens(2, 64))
    yield "lora_train", lora
    yield "t5_translate", t5
    yield "whisper_transcribe", whisper
    yield from ((f"llama {fmt}", partial(llama, fmt)) for fmt in ("mxint8", "mxfp4"))
    minilm = t.BertConfig(**small, intermediate_size=1536)
    yield "minilm_embed", lambda: inference(t.BertModel(minilm), _tokens(32, 70))
    dinov2, images = t.Dinov2Config(**small, num_attention_heads=6, image_size=518), (3, 224, 224)
    yield "dinov2_features", lambda: inference(t.Dinov2Model(dinov2), torch.empty(4, *images))
    resnet = t.ResNetConfig(depths=[2] * 4)
    yield "resnet50_infer", lambda: inference(t.ResNetModel(resnet), torch.empty(8, *images))


def _programs():
    import programs
    import workloads

    def made_on_the_host(work):
        with torch.device("cpu"):
            return work("custom")

    yield "dlrm_train", partial(made_on_the_host, workloads.work_dlrm_train)
    for module, names in (
        (workloads, "gnn moe"),
        (programs, "lstm speech_ctc mobilenet diffusion"),
    ):
        for name in names.split():
            yield f"{name}_train", partial(getattr(module, f"work_{name}_train"), "custom")


def _large_models():
    """Sizes that are usual on a GPU, and too slow to time on a CPU."""
    attend, row = F.scaled_dot_product_attention, (1, VOCABULARY)
    yield "vocabulary softmax", on(with_gradients(lambda x: x.softmax(1)), row)
    yield "vocabulary log_softmax", on(with_gradients(lambda x: x.log_softmax(1)), row)
    yield "vocabulary multinomial", on(lambda x: x.multinomial(1), row)
    yield "vocabulary topk", on(lambda x: x.topk(50), row)
    yield "vocabulary top-p", on(lambda x: x.sort()[0].cumsum(1), row)
    yield (
        "group_norm of one image",
        on(with_gradients(lambda x: F.group_norm(x, 32)), (1, 128, 512, 512)),
    )
    yield "mm 256 cubed", on(torch.mm, (256, 256), (256, 256))
    yield "mm 8192 cubed", on(torch.mm, (8192, 8192), (8192, 8192))
    yield (
        "convolution 64 x 256 x 128²",
        on(with_gradients(F.conv2d), (64, 256, 128, 128), (256, 256, 3, 3)),
    )
    yield "attention, decoding 8,192 keys", on(attend, (1, 8, 1, 128), *[(1, 8, 8192, 128)] * 2)
    yield "attention 1 x 8 x 512", on(with_gradients(attend), *[(1, 8, 512, 64)] * 3)
    yield "attention 1 x 32 x 8,192", on(with_gradients(attend), *[(1, 32, 8192, 128)] * 3)


def makers():
    parts = (_indexing, _single_ops, _products, _quantized, _convolutions, _compiled)
    parts += (_pretrained, _programs, _large_models)
    return {name.replace("`", ""): make for part in parts for name, make in part()}
