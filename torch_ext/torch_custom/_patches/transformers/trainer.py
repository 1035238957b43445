"""Makes transformers' Trainer, which knows devices by name, treat ours as it treats a GPU."""

from collections.abc import Callable
from functools import cached_property, wraps
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import wrapt

from torch_custom._device import module as custom


def install() -> None:
    wrapt.register_post_import_hook(_choose_the_device, "transformers.training_args")
    wrapt.register_post_import_hook(_checkpoint_the_generator, "transformers.trainer")


def _choose_the_device(home: ModuleType) -> None:
    setup = getattr(getattr(home, "TrainingArguments", None), "_setup_devices", None)
    has_bf16 = getattr(home, "is_torch_bf16_gpu_available", None)
    if not (isinstance(setup, cached_property) and has_bf16):
        return
    choose = setup.func

    @wraps(choose)
    def agree_with_accelerate(arguments: Any) -> torch.device:
        device = choose(arguments)
        theirs: Any = getattr(arguments.distributed_state, "device", device)
        return theirs if theirs.type == "custom" and not arguments.use_cpu else device

    setup.func = agree_with_accelerate
    vars(home)["is_torch_bf16_gpu_available"] = lambda: has_bf16() or custom.is_available()


def _checkpoint_the_generator(home: ModuleType) -> None:
    trainer: Any = getattr(home, "Trainer", None)
    if hasattr(trainer, "_save_rng_state") and hasattr(trainer, "_load_rng_state"):
        trainer._save_rng_state = _followed_by(trainer._save_rng_state, _save)
        trainer._load_rng_state = _followed_by(trainer._load_rng_state, _load)


def _followed_by(method: Callable[..., None], step: Callable[[Path, torch.device], None]) -> Any:
    @wraps(method)
    def both(trainer: Any, *args: Any, **kwargs: Any) -> None:
        method(trainer, *args, **kwargs)
        folder, arguments = next(iter((*args, *kwargs.values())), None), trainer.args
        if folder is not None and arguments.device.type == "custom":
            step(Path(folder, f"custom_rng_state_{arguments.process_index}.pth"), arguments.device)

    return both


def _save(file: Path, device: torch.device) -> None:
    torch.save(custom.get_rng_state(device), file)


def _load(file: Path, device: torch.device) -> None:
    if file.exists():  # a checkpoint from another device has none
        custom.set_rng_state(torch.load(file, map_location="cpu", weights_only=True), device)
