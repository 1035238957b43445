"""Whole models with random weights, and the libraries around them, without any fallback."""

import copy
import os
import warnings

import accelerate
import peft
import pytest
import safetensors
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from transformers.integrations import hub_kernels

from agreement import assert_same, noise
from custom_backend.runtime import counters
from torch_custom import readback
from torch_custom._patches import _cuda_alias

pytestmark = pytest.mark.xdist_group("models")  # one worker imports transformers and builds kernels

WORDS = 50
IDS = noise((2, 9), torch.int64) % WORDS
CLOSE = {"rtol": 1e-3, "atol": 1e-5}
NO_DROPOUT = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}


@pytest.fixture(autouse=True)
def strictly_on_the_device():
    torch.manual_seed(0)
    with readback.strict():
        yield


def gpt2():
    sizes = {"vocab_size": WORDS, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 600}
    special = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    config = transformers.GPT2Config(**sizes, **special, **NO_DROPOUT, initializer_range=0.3)
    return transformers.GPT2LMHeadModel(config)


def mixtral():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4}
    config = transformers.MixtralConfig(
        vocab_size=WORDS, output_router_logits=True, **sizes, **heads
    )
    return transformers.MixtralForCausalLM(config)


def on_both(model, use):
    twin = copy.deepcopy(model).to("custom")
    return use(twin, "custom"), use(model, "cpu")


@pytest.mark.parametrize("make", [gpt2, mixtral])
def test_language_models_have_the_cpus_gradients(make):
    def gradients(model, device):
        loss = model(input_ids=IDS.to(device), labels=IDS.to(device)).loss
        return loss, *torch.autograd.grad(loss, list(model.parameters()))

    for got, wanted in zip(*on_both(make().train(), gradients), strict=True):
        assert_same(got, wanted, **CLOSE)


@pytest.mark.parametrize("options", [{}, {"num_beams": 3, "repetition_penalty": 1.3}])
def test_greedy_and_beam_search_give_the_cpus_tokens(options):
    def generate(model, device):
        mask = torch.ones_like(IDS).index_fill(1, torch.tensor([0]), 0).to(device)
        return model.generate(IDS.to(device), attention_mask=mask, max_new_tokens=6, **options)

    assert_same(*on_both(gpt2().eval(), generate))


def test_sampling_follows_the_seed():
    model, samples = gpt2().eval().to("custom"), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        options = {"do_sample": True, "top_k": 20, "top_p": 0.9, "temperature": 2.0}
        samples.append(
            model.generate(IDS.to("custom"), min_new_tokens=8, max_new_tokens=8, **options)
        )
    assert samples[0].equal(samples[1]) and not samples[0].equal(samples[2])


def test_long_generation_builds_nothing_new_and_keeps_no_memory():
    model, prompt = gpt2().eval().to("custom"), IDS[:1].to("custom")
    model.generate(prompt, min_new_tokens=4, max_new_tokens=4)
    before = counters.totals()["builds"], torch.custom.memory_allocated()
    model.generate(prompt, min_new_tokens=300, max_new_tokens=300)
    assert (counters.totals()["builds"], torch.custom.memory_allocated()) == before


def save_tokenizer(folder):
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0").save_pretrained(
        folder
    )


def test_libraries_pick_the_device_where_cuda_is_present_too(tmp_path, monkeypatch):
    from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
    from sentence_transformers.util import get_device_name
    from torch.distributed.checkpoint import filesystem

    save_tokenizer(tmp_path)
    gpt2().to("custom").save_pretrained(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert get_device_name() == filesystem._get_available_device_type() == "custom"
    assert _AcceleratorConnector._choose_gpu_accelerator_backend() == "custom"
    assert transformers.pipeline("text-generation", str(tmp_path)).device.type == "custom"
    assert not nn.DataParallel(nn.Linear(2, 1)).device_ids


def test_sentence_transformers_picks_the_device(tmp_path):
    from sentence_transformers import SentenceTransformer

    save_tokenizer(tmp_path)
    config = transformers.BertConfig(
        vocab_size=WORDS,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=24,
    )
    transformers.BertModel(config).save_pretrained(tmp_path)
    sides, sentences = (
        [SentenceTransformer(str(tmp_path), device=device) for device in (None, "cpu")],
        ["w3 w7 w1", "w9"],
    )
    assert [side.device.type for side in sides] == ["custom", "cpu"]
    found, expected = (side.encode(sentences, convert_to_tensor=True) for side in sides)
    assert_same(sides[0].similarity(found, found), sides[1].similarity(expected, expected), **CLOSE)
    assert_same(torch.from_numpy(sides[0].encode(sentences)), expected, **CLOSE)


def test_a_diffusers_pipeline_gives_the_cpus_image():
    from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel

    blocks = {"down_block_types": ("AttnDownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = UNet2DModel(8, block_out_channels=(8,), layers_per_block=1, norm_num_groups=2, **blocks)

    def image(unet, device):
        pipeline = DDIMPipeline(unet, DDIMScheduler()).to(device)
        made = pipeline(
            num_inference_steps=2, generator=torch.Generator().manual_seed(0), output_type="np"
        )
        return torch.from_numpy(made.images)

    assert_same(*on_both(unet, image), rtol=1e-3, atol=1e-3)


def test_loading_onto_the_device_and_pipelines(tmp_path):
    save_tokenizer(tmp_path)
    gpt2().to("custom").save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="custom")
    assert model.train().device.type == "custom"
    assert model.lm_head.weight is model.transformer.wte.weight
    texts = []
    on_the_device = [{}, {"device": 0}, {"device": "custom"}, {"device_map": "auto"}]
    for options in [*on_the_device, {"device": "cpu"}, {"device": -1}]:
        generator = transformers.pipeline("text-generation", str(tmp_path), **options)
        assert generator.device == generator.model.device or options == {"device": "custom"}
        assert (generator.model.device.type == "custom") == (options in on_the_device)
        texts.append(generator("w3 w7", max_new_tokens=5, do_sample=False))
    assert all(text == texts[-1] for text in texts)


@pytest.mark.parametrize("as_cuda, wanted", [(True, "custom"), (False, "cuda")])
def test_as_cuda_asks_the_hub_for_no_cuda_layers(monkeypatch, as_cuda, wanted):
    monkeypatch.setattr(_cuda_alias, "is_on", as_cuda)
    assert hub_kernels.get_device_type(torch.device("cuda")) == wanted


@pytest.fixture
def make_trainer(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # TrainingArguments writes there

    def make(model, **options):
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        steps = {"max_steps": 6, "save_steps": 3, "logging_steps": 1}
        arguments = transformers.TrainingArguments(
            tmp_path, learning_rate=3e-2, disable_tqdm=True, **steps, **options
        )
        data = [{"input_ids": row, "labels": row} for row in IDS]
        return transformers.Trainer(model, arguments, train_dataset=data)

    return make


def with_lora(dropout=0.0):
    torch.manual_seed(0)
    options = {"target_modules": ["c_attn"], "fan_in_fan_out": True, "init_lora_weights": False}
    config = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=dropout, **options)
    return peft.get_peft_model(gpt2(), config)


@pytest.mark.parametrize(
    "options, device, dtype",
    [
        ({}, "custom", torch.float32),
        ({"bf16": True}, "custom", torch.bfloat16),
        ({"use_cpu": True}, "cpu", torch.float32),
    ],
)
def test_trainer_picks_the_device(make_trainer, options, device, dtype):
    trainer, seen = make_trainer(gpt2(), **options), set()
    trainer.model.lm_head.register_forward_hook(
        lambda _, inputs, out: seen.add((out.device.type, out.dtype))
    )
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert seen == {(device, dtype)} and losses[-1] < 0.7 * losses[0]


@pytest.mark.parametrize("make", [gpt2, lambda: with_lora(dropout=0.5)], ids=["whole", "lora"])
def test_trainer_resumes_with_the_same_dropout_masks(make_trainer, tmp_path, make):
    trainer = make_trainer(make())
    trainer.train()
    resumed = make_trainer(make())
    resumed.train(str(tmp_path / "checkpoint-3"))
    for got, wanted in zip(resumed.model.parameters(), trainer.model.parameters(), strict=True):
        assert_same(got, wanted.cpu())


@pytest.mark.parametrize("device", ["custom", "cpu"])
def test_peft_loads_an_adapter(tmp_path, device):
    saved = with_lora().eval()
    saved.save_pretrained(tmp_path)
    torch.manual_seed(0)
    loaded = peft.PeftModel.from_pretrained(gpt2().to(device), tmp_path)
    logits = loaded(IDS.to(device)).logits
    assert logits.device.type == device
    torch.testing.assert_close(logits.cpu(), saved(IDS).logits, **CLOSE)


@pytest.mark.parametrize("device", ["custom", "custom:0", torch.device("custom")])
def test_safetensors_loads_onto_the_device(tmp_path, device):
    save_file({"ids": IDS}, tmp_path / "file")
    with safetensors.safe_open(tmp_path / "file", "pt", device) as file:
        assert isinstance(file, safetensors.safe_open)
        loaded = [file.get_slice("ids")[:], load_file(tmp_path / "file", device=device)["ids"]]
    assert all(tensor.is_custom and tensor.cpu().equal(IDS) for tensor in loaded)


def test_accelerate_dispatches_a_checkpoint(tmp_path):
    saved, file = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1)), str(tmp_path / "m.safetensors")
    save_file(saved.state_dict(), file, {"format": "pt"})
    empty = copy.deepcopy(saved).to("meta")
    model = accelerate.load_checkpoint_and_dispatch(empty, file, {"0": "custom", "1": "cpu"})
    assert model[0].weight.is_custom
    torch.testing.assert_close(model(torch.ones(2)).cpu(), saved(torch.ones(2)), **CLOSE)


@pytest.mark.parametrize("norm_first", [False, True])
def test_a_transformer_encoder_infers_with_padding(norm_first):
    def infer(model, device):
        x, padding = noise((2, 4, 8), torch.float32).to(device), torch.arange(4).expand(2, 4) == 3
        with torch.no_grad():
            encoded = model(x, src_key_padding_mask=padding.to(device))[:, :3]
            return encoded, *model.layers[0].self_attn(x, x, x, key_padding_mask=padding.to(device))

    with warnings.catch_warnings(action="ignore"):
        layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True, norm_first=norm_first)
        for got, wanted in zip(
            *on_both(nn.TransformerEncoder(layer, 1).eval(), infer), strict=True
        ):
            assert_same(got, wanted, **CLOSE)
