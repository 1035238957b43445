"""Runs a function through torch.compile on the device, against its eager result on the CPU."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from agreement import agree
from torch_custom import readback

CLOSE = {"rtol": 2e-5, "atol": 2e-5}


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, **{"fullgraph": True, "dynamic": False} | options)


def on_device(*values):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to("custom"), values)


def tracked(function, *arguments):
    with readback.strict(), readback.track() as seen:
        function(*arguments)
    return seen


def fuses(function, *arguments, launches=None, **tolerance):
    """Bit for bit, unless a tolerance is given. `launches` is the most that a call may take."""
    fused = compiled(function)
    agree(fused, *arguments, oracle=function, **tolerance)
    if launches is not None:
        assert tracked(fused, *on_device(*arguments)).launches <= launches


def as_in_eager_mode(function, *calls, place=on_device, options=None, **tolerance):
    """Each call gives eager mode's results on the device, its inputs and its aliases, or its exception.

    A call is a tuple, which `place` turns into fresh arguments. Equal, unless a tolerance is given.
    """

    def outcome(version, call):
        arguments = place(*call)
        leaves = tree_leaves((version(*arguments), arguments))
        storages = [leaf.untyped_storage() for leaf in leaves if torch.is_tensor(leaf)]
        return leaves, list(map(storages.index, storages))

    fused = compiled(function, **{"dynamic": None} | (options or {}))
    for call in calls:
        try:
            wanted = outcome(function, call)
        except (IndexError, RuntimeError) as error:
            with pytest.raises(type(error)) as raised:
                outcome(fused, call)
            # Tracing may meet the error first, and wrap it.
            assert type(getattr(raised.value, "inner_exception", raised.value)) is type(error)
        else:
            found, tolerance = outcome(fused, call), tolerance or {"rtol": 0, "atol": 0}
            torch.testing.assert_close(found, wanted, equal_nan=True, **tolerance)


def with_gradients(function):
    """A function that returns its result, and the gradients of its float arguments."""

    def both(*arguments):
        leaves = [
            argument.detach().requires_grad_(argument.is_floating_point()) for argument in arguments
        ]
        result = function(*leaves)
        weights = torch.arange(result.numel(), device=result.device).view(result.shape) % 5 - 2
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        return result, torch.autograd.grad(result, wanted, weights.to(result.dtype))

    return both
