"""Products from packed weights, and the layers that use them."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from agreement import agree, assert_same, noise
from torch_custom import quant, readback


def linear_and_gradients(weight):
    def function(x, bias, gradient):
        x, bias = x[..., 1:].requires_grad_(), bias[::2].requires_grad_()
        if x.is_cpu:
            y = functional.linear(x.double(), weight.dequantize().double(), bias.double()).to(
                x.dtype
            )
        else:
            y = functional.linear(x, weight.to(x.device), bias)
        return y, *torch.autograd.grad(y, (x, bias), gradient)

    return function


def check_linear(format, dtype, rows, n, k, **options):
    weight = quant.quantize(noise((n, k), torch.float32) / 30, format, **options)
    operands = [noise(shape, dtype, 1) for shape in ((*rows, k + 1), (2 * n,), (*rows, n))]
    tolerance = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}[dtype]
    agree(linear_and_gradients(weight), *operands, rtol=tolerance, atol=tolerance)


@pytest.mark.kernels
@pytest.mark.parametrize("rows", [(), (2, 3), (26,)])
def test_matmuls(rows):
    check_linear("mxfp4", torch.float32, rows, 19, 83)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("format", "dtype"), [("nvfp4", torch.bfloat16), ("mxfp8_e4m3", torch.float16)]
)
def test_matmuls_of_narrow_inputs(format, dtype):
    check_linear(format, dtype, (5,), 7, 70)


@pytest.mark.parametrize(
    ("rows", "n", "k"), [(1, 700, 900), (400, 300, 800), (0, 4, 32), (3, 0, 32), (3, 4, 0)]
)
def test_matmuls_of_many_tiles_or_none(rows, n, k):
    check_linear("mxfp4", torch.float32, (rows,), n, k)


def test_invalid_matmuls():
    weight, x = quant.quantize(torch.ones(4, 32), "mxfp4").to("custom"), torch.ones(32).to("custom")
    for error, text, call in [
        (RuntimeError, "cannot be multiplied", lambda: functional.linear(x[:31], weight)),
        (RuntimeError, "The bias must be", lambda: functional.linear(x, weight, x)),
        (RuntimeError, "same device", lambda: functional.linear(x.cpu(), weight)),
        (TypeError, "int64", lambda: functional.linear(x.long(), weight)),
        (
            ValueError,
            "last axis",
            lambda: functional.linear(x, weight.cpu().astype("mxfp4", axis=0)),
        ),
        (TypeError, "matmul does not take a ScaledTensor", lambda: torch.matmul(x, weight)),
    ]:
        with pytest.raises(error, match=text):
            call()


@pytest.mark.parametrize("rows", [1, 64])
def test_a_layer_holds_no_decoded_copy(rows):
    layer = quant.quantize_(nn.Linear(1024, 1024).to("custom"), "mxfp4")
    x = torch.ones(rows, 1024, device="custom", requires_grad=True)
    before = torch.custom.memory_allocated()
    torch.custom.reset_peak_memory_stats()
    with readback.strict():
        layer(x).backward(x.detach())
    assert torch.custom.max_memory_allocated() - before < 1024 * 1024
    assert sum(tensor.nbytes for tensor in layer.state_dict().values()) == 1024 * (512 + 32 + 4)


def test_the_filter_picks_layers_and_hooks_survive():
    model = nn.Sequential(nn.Linear(32, 8), nn.Linear(8, 4))
    calls = []
    model[1].register_forward_hook(lambda *_: calls.append(1))
    quant.quantize_(model, "mxfp4", filter=lambda layer, name: name == "1")(torch.ones(32))
    assert [type(layer) for layer in model] == [nn.Linear, quant.QuantizedLinear] and calls


def test_tied_weights_stay_tied():
    model = nn.ModuleList([nn.Embedding(8, 32), *(nn.Linear(32, 8) for _ in range(3))])
    model[1].weight, model[3].weight = model[0].weight, model[2].weight
    picky = quant.quantize_(copy.deepcopy(model), "mxfp4", filter=lambda _, name: name == "2")
    assert picky[2].weight is picky[3].weight
    quant.quantize_(model, "mxfp4").to("custom")
    assert model[1].weight is model[0].weight
    assert model[2].weight.elements.data_ptr() == model[3].weight.elements.data_ptr()


def test_a_failure_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4).double())
    with pytest.raises(TypeError, match=r"1\.weight must be"):
        quant.quantize_(model, "mxfp4")
    assert type(model[0]) is nn.Linear


def test_casting_a_layer_keeps_its_tensor_scale():
    layer = quant.quantize_(nn.Linear(32, 8), "nvfp4")
    before = layer.weight.dequantize()
    assert_same(layer.bfloat16().weight.dequantize(), before)
    assert layer.weight.dtype == layer(torch.ones(32).bfloat16()).dtype == torch.bfloat16


def test_a_state_dict_of_another_format_is_refused():
    first, second = (quant.quantize_(nn.Linear(32, 8), name) for name in ("mxfp4", "mxfp4_e1m2"))
    with pytest.raises(RuntimeError, match="mxfp4_e1m2"):
        second.load_state_dict(first.state_dict())


def test_a_transformer_layer_leaves_its_fused_path():
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    packed = quant.quantize_(copy.deepcopy(layer), "mxint8")
    with torch.no_grad():
        for name in ("linear1", "linear2"):
            getattr(layer, name).weight.copy_(getattr(packed, name).weight.dequantize())
        x = noise((2, 3, 32), torch.float32)
        torch.testing.assert_close(packed(x), layer(x))


@pytest.mark.xdist_group("transformers")
@pytest.mark.parametrize("use_dora", [False, True])
def test_adapters_agree_with_those_over_decoded_weights_and_do_not_merge(use_dora):
    import peft

    torch.manual_seed(0)
    plain, x = nn.Sequential(nn.Linear(64, 8)), noise((3, 64), torch.float32)
    packed = quant.quantize_(copy.deepcopy(plain).to("custom"), "nvfp4")
    plain[0].weight.data = packed[0].weight.dequantize().cpu()
    config = peft.LoraConfig(target_modules=["0"], use_dora=use_dora, init_lora_weights=False)
    theirs, ours = (peft.get_peft_model(model, config) for model in (plain, packed))
    peft.set_peft_model_state_dict(ours, peft.get_peft_model_state_dict(theirs))

    def results(model, x):
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return (y := model(x)), *torch.autograd.grad(y.sin().sum(), trained)

    for safe_merge in (False, True):
        with pytest.raises(AttributeError, match=r"packed weight .* cannot be merged"):
            ours.merge_and_unload(safe_merge=safe_merge)
    for got, wanted in zip(results(ours, x.custom()), results(theirs, x), strict=True):
        assert_same(got, wanted, rtol=1e-3, atol=1e-3)
    assert_same(ours.unload()(x.custom()), theirs.unload()(x), rtol=1e-4, atol=1e-4)


@pytest.mark.xdist_group("transformers")
def test_lora_trains_over_a_packed_gpt2():
    import peft
    import transformers

    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=32, n_layer=1, n_head=2)
    plain = transformers.GPT2LMHeadModel(config).eval()
    packed = quant.quantize_(copy.deepcopy(plain), "mxfp4")
    assert packed.lm_head.weight is packed.transformer.wte.weight
    swapped = [
        name for name, layer in packed.named_modules() if isinstance(layer, quant.QuantizedLinear)
    ]
    assert len(swapped) == 4
    for name in swapped:
        weight = plain.get_submodule(name).weight
        weight.data = quant.fake_quantize(weight.data, "mxfp4", axis=0)
    tokens = torch.arange(8)[None]
    torch.testing.assert_close(packed(tokens).logits, plain(tokens).logits)

    model = peft.get_peft_model(packed, peft.LoraConfig(r=4, target_modules=["c_attn", "c_fc"]))
    optimizer = torch.optim.Adam(
        [parameter for parameter in model.parameters() if parameter.requires_grad], 0.02
    )
    losses = []
    for _ in range(10):
        losses.append(model(tokens, labels=tokens).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.1
