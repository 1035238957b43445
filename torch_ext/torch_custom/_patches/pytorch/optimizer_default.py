"""Makes optimizers step one parameter at a time unless asked otherwise, as they do on the CPU.

The device's foreach ops are loops over tensors, so they are no faster, and a foreach step holds its
temporaries for all the parameters at once.
"""

from importlib import import_module


def install() -> None:
    optimizers, name = (
        import_module("torch.optim.optimizer"),
        "_get_foreach_kernels_supported_devices",
    )
    if supported := getattr(optimizers, name, None):
        setattr(optimizers, name, lambda: [device for device in supported() if device != "custom"])
