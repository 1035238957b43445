"""Draws the README's picture from the tables of whole programs in docs/performance.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
NAMES = {
    "gpt2_generate": "GPT-2, generating",
    "gpt2_train": "GPT-2, training",
    "minilm_embed": "MiniLM, embedding",
    "resnet50_infer": "ResNet-50, inference",
    "gnn_train": "Graph network, training",
    "dlrm_train": "DLRM, training",
    "moe_train": "Mixture of experts, training",
    "t5_translate": "T5, translating",
    "whisper_transcribe": "Whisper, transcribing",
    "dinov2_features": "DINOv2, inference",
    "lora_train": "LoRA, training",
    "lstm_train": "LSTM, training",
    "speech_ctc_train": "Speech with CTC, training",
    "mobilenet_train": "MobileNet, training",
    "diffusion_train": "Diffusion, training",
    "gat_train": "Graph attention, training",
    "ppo_train": "PPO, training",
}

section = (DOCS / "performance.md").read_text().split("## Whole programs")[1].split("\n## ")[0]
rows = re.findall(r"^\| (\w+) \|.* ([\d.]+)x \| \S+ \| \S+ \|$", section, re.MULTILINE)
speeds, names = zip(*sorted((float(speed), NAMES[name]) for name, speed in rows), strict=True)

figure = Figure(figsize=(8, 5), layout="constrained")
axes = figure.subplots()
axes.bar_label(axes.barh(names, speeds, color="#2b6cb0"), fmt="%.1fx", padding=3)
axes.axvline(1, color="#dd6b20", label="PyTorch's CPU kernels")
axes.set_title("Speed on the same two cores of an AMD EPYC, in eager float32", loc="left")
axes.xaxis.set_major_formatter("{x:g}x")
axes.tick_params(axis="y", length=0)
axes.margins(y=0.02)
axes.spines[["top", "right", "left"]].set_visible(False)
axes.legend(loc="lower right", frameon=False)
figure.savefig(DOCS / "speed.png", dpi=110)
