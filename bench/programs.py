"""Ten more ordinary programs, of other kinds than those in workloads.py and in the same form.

`torch-custom run bench/programs.py NAME` runs two steps of one and reports what left the device.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

from workloads import EAGER, TEXT


def _trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _training(mode, model, optimizer, loss_of):
    """A step that returns its loss, and the gradient of the largest parameter."""
    largest = max(_trainable(model), key=torch.numel)
    loss_of, update = mode.fuse(loss_of), mode.fuse(optimizer.step)

    def step():
        optimizer.zero_grad()
        loss = loss_of()
        loss.backward()
        gradient = largest.grad.clone()
        update()
        return loss.detach(), gradient

    return step


def _chirps(count, samples):
    time = torch.arange(samples) / 16000
    pitches = 200 + 600 * torch.rand(count, 1)
    return (
        torch.sin(2 * torch.pi * pitches * time * (1 + time / 4)) / 2
        + torch.randn(count, samples) / 20
    )


def work_t5_translate(dev, mode=EAGER):
    """An encoder-decoder with relative position biases, and beam search."""
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    model = AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small").to(dev).eval()
    prompts = [f"translate English to German: {sentence}." for sentence in TEXT.split(". ")[:4]]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(dev)
    model.encoder.forward = mode.fuse(model.encoder.forward)
    model.forward = mode.fuse(model.forward)  # beam search does not compile itself
    return lambda: (model.generate(**inputs, num_beams=4, max_new_tokens=24, **mode.generation),)


def work_whisper_transcribe(dev, mode=EAGER):
    """Speech recognition: convolutions, attention over 1,500 frames, and greedy decoding."""
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    processor = WhisperProcessor.from_pretrained("openai/whisper-tiny")
    model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny").to(dev).eval()
    torch.manual_seed(0)
    heard = processor(_chirps(1, 80000)[0].numpy(), sampling_rate=16000, return_tensors="pt")
    features = heard.input_features.to(dev)
    model.model.encoder.forward = mode.fuse(model.model.encoder.forward)
    options = {"language": "en", "min_new_tokens": 16, "max_new_tokens": 16, **mode.generation}
    return lambda: (model.generate(features, **options),)


def work_lora_train(dev, mode=EAGER):
    """peft's LoRA adapters on a frozen DistilGPT-2, with activation checkpointing."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    base = AutoModelForCausalLM.from_pretrained(name, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    base.gradient_checkpointing_enable()
    torch.manual_seed(0)
    config = LoraConfig(
        r=8, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False
    )
    model = get_peft_model(base, config).to(dev).train()
    ids = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids[:, :128].to(dev)
    optimizer = torch.optim.AdamW(_trainable(model), 1e-4)
    return _training(mode, model, optimizer, lambda: model(ids, labels=ids, use_cache=False).loss)


def work_dinov2_features(dev, mode=EAGER):
    """A vision transformer, whose position embeddings are resized bicubically."""
    from transformers import AutoModel

    model = AutoModel.from_pretrained("facebook/dinov2-small").to(dev).eval()
    torch.manual_seed(0)
    images = F.interpolate(torch.randn(4, 3, 14, 14), size=224, mode="bilinear").to(dev)
    return torch.inference_mode()(mode.fuse(lambda: (model(images).pooler_output,)))


def work_lstm_train(dev, mode=EAGER):
    """A two-layer LSTM language model."""
    torch.manual_seed(0)
    parts = nn.ModuleList([nn.Embedding(5000, 256), nn.LSTM(256, 512, 2), nn.Linear(512, 5000)])
    embed, recur, project = parts.to(dev)
    words = torch.randint(5000, (36, 32)).to(dev)

    def loss():
        return F.cross_entropy(
            project(recur(embed(words[:-1]))[0]).flatten(0, 1), words[1:].flatten()
        )

    return _training(mode, parts, torch.optim.SGD(parts.parameters(), 0.1, momentum=0.9), loss)


def work_speech_ctc_train(dev, mode=EAGER):
    """Spectrograms, a strided convolution, a bidirectional GRU and the CTC loss."""
    torch.manual_seed(0)
    layers = [
        nn.Conv1d(257, 192, 5, stride=2),
        nn.GRU(192, 192, bidirectional=True),
        nn.Linear(384, 30),
    ]
    parts = nn.ModuleList(layers).to(dev)
    sound, window = _chirps(16, 24000).to(dev), torch.hann_window(512).to(dev)
    letters = torch.randint(1, 30, (16, 12)).to(dev)

    def loss():
        power = torch.stft(sound, 512, 160, window=window, return_complex=True).abs().log1p()
        frames = parts[1](F.gelu(parts[0](power)).permute(2, 0, 1))[0]
        return F.ctc_loss(parts[2](frames).log_softmax(2), letters, [len(frames)] * 16, [12] * 16)

    return _training(mode, parts, torch.optim.Adam(parts.parameters(), 1e-3), loss)


def work_mobilenet_train(dev, mode=EAGER):
    """MobileNetV2, with depthwise convolutions and batch norm, on small images."""
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    torch.manual_seed(0)
    config = MobileNetV2Config(num_labels=10, classifier_dropout_prob=0, hidden_act="hardswish")
    model = MobileNetV2ForImageClassification(config).to(dev).train()
    images, labels = torch.randn(16, 3, 96, 96).to(dev), torch.randint(10, (16,)).to(dev)
    optimizer = torch.optim.RMSprop(model.parameters(), 1e-4)
    return _training(mode, model, optimizer, lambda: model(images, labels=labels).loss)


def work_diffusion_train(dev, mode=EAGER):
    """diffusers' U-Net, with group norm, attention and upsampling, learning to remove noise."""
    from diffusers import DDPMScheduler, UNet2DModel

    torch.manual_seed(0)
    model = UNet2DModel(
        block_out_channels=(64, 128),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        attention_head_dim=32,
    ).to(dev)
    images, noise = torch.randn(2, 8, 3, 32, 32).to(dev)
    times, schedule = torch.randint(1000, (8,)).to(dev), DDPMScheduler()

    def loss():
        return F.mse_loss(model(schedule.add_noise(images, noise, times), times).sample, noise)

    return _training(mode, model, torch.optim.AdamW(model.parameters(), 1e-4, fused=True), loss)


def work_gat_train(dev, mode=EAGER):
    """PyTorch Geometric's graph attention network."""
    from torch_geometric.nn import GAT

    torch.manual_seed(0)
    model = GAT(64, 64, 2, 16, heads=4).to(dev)
    x, edges = torch.randn(20_000, 64).to(dev), torch.randint(20_000, (2, 200_000)).to(dev)
    labels = torch.randint(16, (20_000,)).to(dev)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    return _training(mode, model, optimizer, lambda: F.cross_entropy(model(x, edges), labels))


def work_ppo_train(dev, mode=EAGER):
    """A policy-gradient update with torch.distributions: many small ops."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(32, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 17)
    )
    model.to(dev)
    states, actions = torch.randn(2048, 32).to(dev), torch.randn(2048, 8).to(dev)
    returns, before = torch.randn(2048).to(dev), (torch.randn(2048) / 4 - 12).to(dev)

    def loss():
        mean, spread, value = model(states).split([8, 8, 1], 1)
        policy = torch.distributions.Normal(mean, F.softplus(spread) + 0.3)
        ratio = (policy.log_prob(actions).sum(1) - before).exp()
        gain = (returns - returns.mean()) / returns.std()
        clipped = torch.minimum(ratio * gain, ratio.clamp(0.8, 1.2) * gain).mean()
        return F.smooth_l1_loss(value.squeeze(1), returns) - clipped - policy.entropy().mean() / 100

    return _training(mode, model, torch.optim.Adam(model.parameters(), 3e-4), loss)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        step = globals()[f"work_{name}"]("custom")
        for _ in range(2):
            print(name, step()[0].flatten()[:4].tolist())
