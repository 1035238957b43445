"""Convolutional training steps, and their ops, against PyTorch's CPU. Batches hold 8 images."""

from functools import partial

import torch
import transformers
from torch.nn import functional as F

import harness
from tables import SPEED, TENTHS, TEXT, Table
from torch_custom import readback

LAYOUTS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}
MODELS = {
    "ResNet-18": transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]
    ),
    "MobileNetV2": transformers.MobileNetV2Config(tf_padding=False, classifier_dropout_prob=0),
}
# Each is the input's channels and side, and a layer.
LAYERS = {
    "3 x 3 convolution, 128 x 28²": (128, 28, partial(torch.nn.Conv2d, 128, 128, 3, padding=1)),
    "1 x 1 convolution, 512 x 28²": (512, 28, partial(torch.nn.Conv2d, 512, 128, 1)),
    "Depthwise 3 x 3, 144 x 56²": (144, 56, partial(torch.nn.Conv2d, 144, 144, 3, 1, 1, 1, 144)),
    "Transposed 4 x 4, 128 x 28²": (128, 28, partial(torch.nn.ConvTranspose2d, 128, 64, 4, 2, 1)),
    "Batch norm, 64 x 56²": (64, 56, partial(torch.nn.BatchNorm2d, 64)),
    "Max pool, 64 x 112²": (64, 112, partial(torch.nn.MaxPool2d, 3, 2, 1)),
    "Average pool, 64 x 56²": (64, 56, partial(torch.nn.AvgPool2d, 2)),
    "Bilinear x 2, 64 x 56²": (64, 56, partial(torch.nn.Upsample, None, 2, "bilinear")),
}


def training_step(config, device, layout):
    torch.manual_seed(0)
    model = transformers.AutoModelForImageClassification.from_config(config)
    model.to(device, memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    images = torch.randn(8, 3, 224, 224).to(device, memory_format=layout)
    labels = torch.randint(2, (8,)).to(device)

    def step():
        optimizer.zero_grad()
        F.cross_entropy(model(images).logits, labels).backward()
        optimizer.step()

    return step


def forward_and_backward(channels, side, make, device, layout):
    layer = make().to(device, memory_format=layout)
    x = torch.randn(8, channels, side, side).to(device, memory_format=layout).requires_grad_()
    gradient = torch.ones_like(layer(x))
    return lambda: torch.autograd.grad(layer(x), [x, *layer.parameters()], gradient)


CASES = {
    **{f"{name}, training step": partial(training_step, config) for name, config in MODELS.items()},
    **{name: partial(forward_and_backward, *layer) for name, layer in LAYERS.items()},
}


def main():
    names = harness.chosen_names(CASES, __doc__)
    harness.restart_with_warm_malloc()
    columns = {"Forward and backward": TEXT, "Format": TEXT, "CPU ms": TENTHS, "Device ms": TENTHS}
    with Table("convolution", columns | {"Speed": SPEED}) as table, readback.strict():
        for name in names:
            for label, layout in LAYOUTS.items():
                sides = [CASES[name](device, layout) for device in ("cpu", "custom")]
                cpu, device = harness.alternate(sides, 5)
                table.add(name, label, 1e3 * cpu, 1e3 * device, cpu / device)


if __name__ == "__main__":
    main()
