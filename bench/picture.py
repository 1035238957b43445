"""The README's picture: where whole programs win and where they lose."""

from matplotlib.figure import Figure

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
FASTER, SLOWER = "#2b6cb0", "#dd6b20"


def _speeds(table, label):
    return {
        label(*row): speed for row, speed in zip(table.rows, table.values("Speed"), strict=True)
    }


def _panel(axes, title, speeds):
    """Bars start at 1x on a logarithmic axis, so half the speed looks as large as twice."""
    names = sorted(speeds, key=speeds.get)
    values = [speeds[name] for name in names]
    colours = [FASTER if value >= 1 else SLOWER for value in values]
    axes.barh(names, [value - 1 for value in values], left=1, color=colours)
    for name, value in zip(names, values, strict=True):
        axes.annotate(
            f"{value:.2f}x", (max(value, 1), name), (3, 0), textcoords="offset points", va="center"
        )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_title(title, loc="right", fontweight="bold", fontsize=10)
    axes.tick_params(which="both", length=0, labelbottom=False)
    axes.margins(x=0.2, y=0.02)
    axes.spines[:].set_visible(False)


def draw(tables, caption, path):
    figure = Figure(figsize=(10, 7.2), layout="constrained")
    panels = figure.subplot_mosaic(
        [["models", "loops"], ["models", "engines"]], height_ratios=[5, 10], sharex=True
    )
    _panel(
        panels["models"],
        "One shape, repeated: against PyTorch's CPU",
        _speeds(tables["models"], lambda name, *_: NAMES[name]),
    )
    _panel(
        panels["loops"],
        "Small steps and changing sizes: against PyTorch's CPU",
        _speeds(
            tables["loops"],
            lambda name, *_: name.replace("_", " ").capitalize().replace("cpu", "CPU"),
        ),
    )
    _panel(
        panels["engines"],
        "Inference: against ONNX Runtime or OpenVINO",
        _speeds(tables["engines"], lambda name, dtype, *_: f"{name}, {dtype}"),
    )
    figure.supxlabel(caption, fontsize=9)
    figure.savefig(path, dpi=110)
