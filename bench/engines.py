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
from torch_custom import quant, readback

ROUNDS = 7
CALLS_TO_PACK = 2  # after the first. The last of them makes the packed copies
SECONDS_A_ROUND = 0.1  # short calls are repeated up to this
# On max |difference| / max |value| against PyTorch's CPU in float32, for every side.
LARGEST_INT8_ERROR = 0.5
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
        layers = (
            (nn.Conv2d(given, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())
            for given in (inputs, width)
        )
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


TEXT_ENCODERS = ("MiniLM-L6, 1 x 24", "MiniLM-L6, 16 x 128", "BERT-base, 1 x 128")


class FirstOutput(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)[0]


def on_device(model, x, dtype, convert=lambda placed: placed):
    torch.compiler.reset()
    compiled = torch.compile(convert(model.to("custom", dtype)), mode="reduce-overhead")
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


def load(name):
    torch.manual_seed(0)
    make_model, make_input = CASES[name]
    return FirstOutput(make_model()).eval(), make_input()


def export(model, x, path):
    torch.onnx.export(model, (x,), path, input_names=["x"], verbose=False)


def with_dynamic_int8(path):
    """As ONNX Runtime's guide has it for transformers."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    exported, target = onnx.load(path), path.with_name("int8.onnx")
    del exported.graph.value_info[:]  # the quantizer infers shapes again, and refuses these
    quantize_dynamic(exported, target, op_types_to_quantize=["MatMul"])
    return target


def compare(name, sides, expected, limit):
    """The milliseconds and the error of each side."""
    errors = {
        side: ((call().float() - expected).abs().max() / expected.abs().max()).item()
        for side, call in sides.items()
    }
    if not all(error <= limit for error in errors.values()):
        sys.exit(f"{name} disagrees with the CPU: {errors}")
    calls = max(int(SECONDS_A_ROUND / harness.seconds(list(sides.values())[-1])), 1)
    with readback.strict():
        harness.repeated(CALLS_TO_PACK, sides["device"])()
        times = harness.alternate(
            [harness.repeated(calls, call) for call in sides.values()], ROUNDS
        )
    return {side: 1e3 * seconds / calls for side, seconds in zip(sides, times, strict=True)}, errors


def measure(name, path, table):
    """Returns the row of the int8 table, if it has one."""
    model, x = load(name)
    export(model, x, path)
    with torch.no_grad():
        expected = model(x)
        for dtype, limit in LARGEST_ERROR.items():
            sides = {
                "device": on_device(copy.deepcopy(model), x, dtype),
                "OpenVINO": on_openvino(path, x, dtype),
            }
            if dtype == torch.float32:  # its CPU provider has no bfloat16 matmul on x86
                sides["ONNX Runtime"] = on_onnx_runtime(path, x)
            ms, errors = compare(f"{name} in {dtype}", sides, expected, limit)
            ours = ms.pop("device")
            times = ours, ms.get("ONNX Runtime"), ms["OpenVINO"], min(ms.values()) / ours
            table.add(name, harness.dtype_name(dtype), *times, errors["device"], errors["OpenVINO"])
        if name not in TEXT_ENCODERS:
            return None
        packed = on_device(
            model, x, torch.float32, partial(quant.quantize_, format="mxint8", activations="int8")
        )
        sides = {"device": packed, "ONNX Runtime": on_onnx_runtime(with_dynamic_int8(path), x)}
        ms, errors = compare(f"{name} in int8", sides, expected, LARGEST_INT8_ERROR)
        return name, *ms.values(), ms["ONNX Runtime"] / ms["device"], *errors.values()


def quieten():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def main():
    names = harness.chosen_names(CASES, __doc__)
    harness.restart_with_warm_malloc()
    quieten()
    torch.custom.synchronize()  # loads the runtime's TBB before OpenVINO can load its older one
    times = {"Device ms": TENTHS, "ONNX Runtime ms": TENTHS}
    columns = (
        {"Model, batch": TEXT, "Dtype": TEXT} | times | {"OpenVINO ms": TENTHS, "Speed": SPEED}
    )
    with Table("engines", columns | {"Our error": ERROR, "OpenVINO's": ERROR}) as table:
        int8_rows = []
        for name in names:
            with tempfile.TemporaryDirectory() as folder:
                int8_rows.append(measure(name, Path(folder, "model.onnx"), table))
    columns = (
        {"Model, batch": TEXT}
        | times
        | {"Speed": SPEED, "Our error": ERROR, "ONNX Runtime's": ERROR}
    )
    with Table("engines_int8", columns) as table:
        for row in filter(None, int8_rows):
            table.add(*row)


if __name__ == "__main__":
    main()
