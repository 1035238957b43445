"""Inference under torch.compile, beside ONNX Runtime and OpenVINO on the same cores.

Every side takes its input from the host and gives its output back there.
"""

import copy
import sys
import tempfile
from functools import partial
from itertools import chain
from pathlib import Path

import torch
import transformers
from torch import nn

import harness
from tables import ERROR, SPEED, TENTHS, TEXT, Table
from torch_custom import readback

ROUNDS = 7
SECONDS_A_ROUND = 0.1  # short calls are repeated up to this
# On max |difference| / max |value| against PyTorch's CPU in float32, for every side.
LARGEST_ERROR = {torch.float32: 1e-3, torch.bfloat16: 0.25}
OPENVINO_PRECISIONS = {torch.float32: "f32", torch.bfloat16: "bf16"}


def tokens(*shape):
    return partial(torch.randint, 1000, 20_000, shape)


def images(batch):
    return lambda: nn.functional.interpolate(torch.randn(batch, 3, 14, 14), 224, mode="bilinear")


def pretrained(name, kind=transformers.AutoModel):
    return partial(kind.from_pretrained, name, dtype=torch.float32)


def mobilenet():
    """Random weights. One batch sets the batch norms' statistics, or the signal would die out."""
    model = transformers.MobileNetV2Model(transformers.MobileNetV2Config(tf_padding=False))
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1
            nn.init.constant_(
                module.bias, 2
            )  # fewer units at the edge of a ReLU amplify rounding less
    with torch.no_grad():
        model.train()(images(4)())
    return model


def convnext():
    """Random weights. Its blocks would start as next to nothing."""
    return transformers.ConvNextModel(transformers.ConvNextConfig(layer_scale_init_value=0.5))


def whisper_encoder():
    return pretrained("openai/whisper-tiny")().encoder


class UNet(nn.Module):
    """As used for segmentation, with random weights."""

    def __init__(self, widths=(32, 64, 128, 256)):
        super().__init__()
        self.down = nn.ModuleList(map(self._block, (3, *widths), widths))
        self.up = nn.ModuleList(self._block(3 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    @staticmethod
    def _block(inputs, width):
        layers = ((nn.Conv2d(given, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()) for given in (inputs, width))
        return nn.Sequential(*chain(*layers))

    def forward(self, x):
        skipped = [self.down[0](x)]
        for block in self.down[1:]:
            skipped.append(block(nn.functional.max_pool2d(skipped[-1], 2)))
        x = skipped.pop()
        for block in self.up:
            x = block(torch.cat([nn.functional.interpolate(x, scale_factor=2), skipped.pop()], 1))
        return (self.head(x),)


MINILM, RESNET = (
    pretrained("sentence-transformers/all-MiniLM-L6-v2"),
    pretrained("microsoft/resnet-50"),
)
# With its classifier. Its hidden states cannot be compared in bfloat16: rounding the weights
# alone moves a patch or two by as much as the largest value, on the CPU too.
VIT = pretrained("google/vit-base-patch16-224", transformers.AutoModelForImageClassification)
CASES = {
    "MiniLM-L6, 1 x 24": (MINILM, tokens(1, 24)),
    "MiniLM-L6, 16 x 128": (MINILM, tokens(16, 128)),
    "BERT-base, 1 x 128": (pretrained("google-bert/bert-base-uncased"), tokens(1, 128)),
    "ViT-base, 1": (VIT, images(1)),
    "ResNet-50, 1": (RESNET, images(1)),
    "ResNet-50, 8": (RESNET, images(8)),
    "MobileNetV2, 1": (mobilenet, images(1)),
    "ConvNeXt-T, 1": (convnext, images(1)),
    "Whisper-tiny's encoder, 1": (whisper_encoder, partial(torch.randn, 1, 80, 3000)),
    "U-Net, 1": (UNet, images(1)),
}


class FirstOutput(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)[0]


def on_device(model, x, dtype):
    torch.compiler.reset()
    compiled = torch.compile(copy.deepcopy(model).to("custom", dtype), mode="reduce-overhead")
    input_dtype = dtype if x.is_floating_point() else x.dtype
    return lambda: compiled(x.to("custom", input_dtype)).cpu()


def on_onnx_runtime(path, x):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Between its calls its workers would spin on the cores of the side that is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def on_openvino(path, x, dtype):
    import openvino

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": OPENVINO_PRECISIONS[dtype],
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,  # or two virtual cores may count as one
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda: torch.from_numpy(request.infer([x.numpy()])[0])


def measure(name, folder, table):
    torch.manual_seed(0)
    make_model, make_input = CASES[name]
    model, x, path = FirstOutput(make_model()).eval(), make_input(), Path(folder, "model.onnx")
    torch.onnx.export(model, (x,), path, input_names=["x"], verbose=False)
    with torch.no_grad():
        expected = model(x)
        for dtype, limit in LARGEST_ERROR.items():
            sides = {"device": on_device(model, x, dtype), "OpenVINO": on_openvino(path, x, dtype)}
            if dtype == torch.float32:  # its CPU provider has no bfloat16 matmul on x86
                sides["ONNX Runtime"] = on_onnx_runtime(path, x)
            errors = {
                side: ((call().float() - expected).abs().max() / expected.abs().max()).item()
                for side, call in sides.items()
            }
            if not all(error <= limit for error in errors.values()):
                sys.exit(f"{name} in {dtype} disagrees with the CPU: {errors}")
            calls = max(int(SECONDS_A_ROUND / harness.seconds(sides["OpenVINO"])), 1)
            with readback.strict():
                times = harness.alternate(
                    [harness.repeated(calls, call) for call in sides.values()], ROUNDS
                )
            ms = {side: 1e3 * seconds / calls for side, seconds in zip(sides, times, strict=True)}
            ours = ms.pop("device")
            table.add(
                name,
                harness.dtype_name(dtype),
                ours,
                ms.get("ONNX Runtime"),
                ms["OpenVINO"],
                min(ms.values()) / ours,
                errors["device"],
                errors["OpenVINO"],
            )


def main():
    names = harness.chosen_names(CASES, __doc__)
    harness.restart_with_warm_malloc()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.custom.synchronize()  # loads the runtime's TBB before OpenVINO can load its older one
    columns = {"Model, batch": TEXT, "Dtype": TEXT, "Device ms": TENTHS, "ONNX Runtime ms": TENTHS}
    columns |= {"OpenVINO ms": TENTHS, "Speed": SPEED, "Our error": ERROR, "OpenVINO's": ERROR}
    with Table("engines", columns) as table:
        for name in names:
            with tempfile.TemporaryDirectory() as folder:
                measure(name, folder, table)


if __name__ == "__main__":
    main()
