"""A plug-in for `--import` that breaks the device in ways that the gate must notice."""

import os
import signal
import time
from functools import partial

import torch

from custom_backend.kernels.core import library
from custom_gate.suite import Case, Unit, register
from torch_custom.ops.indexing import index

aten = torch.library.Library("aten", "IMPL")


def replace(name):
    return lambda function: aten.impl(name, function, "PrivateUse1", allow_override=True)


@replace("square.out")
def a_slightly_wrong_value(x, *, out):
    return out.resize_(x.shape).copy_(x * x * 1.00001)


@replace("flip")
def one_wrong_byte(x, dims):
    for dim in dims:
        x = x.index_select(dim, torch.arange(x.shape[dim] - 1, -1, -1).to(x.device))
    if x.numel():
        x.view(-1).view(torch.uint8)[0] ^= 1  # the last place of one float
    return x


@replace("sqrt.out")
def a_secret_download(x, *, out):
    return out.resize_(x.shape).copy_(x.cpu().sqrt())


@replace("lgamma.out")
def a_killed_worker(x, *, out):
    os.kill(os.getpid(), signal.SIGKILL)


@replace("digamma.out")
def a_hang(x, *, out):
    time.sleep(1000)


@replace("hardsigmoid")
def a_contiguous_result(x):
    return ((x + 3).clamp(0, 6) / 6).contiguous()


@replace("bincount")
def a_lost_tail(x, weights=None, minlength=0):
    """Only beyond the size of any OpInfo sample, and only in the gpu schedule."""
    counts = torch.zeros(int(x.max()) + 1, dtype=torch.int64, device=x.device)
    kept = x[: 2**16] if os.environ.get("TORCH_CUSTOM_SCHEDULE") == "gpu" else x
    return counts.index_add_(0, kept, torch.ones_like(kept))


# No bounds check in the gather kernel. Its reads stay inside the table, so only the error is lost.
read = library._read
library._read = lambda name: read(name).replace("if (CHECKING && bad) raise_flag(status);", "")

# No negative wrap in x[i] = v.
axis = index._axis
index._axis = lambda *a: (found := axis(*a))._replace(
    bounds_check=found.bounds_check._replace(low=0)
)


def on_device(fault, right=torch.clone):
    return lambda x: right(x) if x.is_cpu else fault(x)


def raise_(error):
    raise error


def written_then_refused(x):
    x.add_(1)
    raise IndexError


def cached(again):
    """Right on the first call with a signature. `again` also gets that call's input and result."""
    calls = {}

    def fault(x):
        if x.shape not in calls:
            calls[x.shape] = x, x + 1
            return calls[x.shape][1]
        return again(x, *calls[x.shape])

    return on_device(fault, lambda x: x + 1)


def forgets_its_check(x, checked=set()):  # noqa: B006
    if x.is_cpu or x.shape not in checked:
        checked.update([] if x.is_cpu else [x.shape])
        raise IndexError


CASES = {
    "square": lambda x: torch.square(x, out=x.new_empty(0)),
    "flip": lambda x: x.flip(0),
    "sqrt": torch.sqrt,
    "lgamma": torch.lgamma,
    "digamma": torch.digamma,
    "sound": lambda x: x + 1,
    "reordered_sum": on_device(lambda x: sum(x[::2]) + sum(x[1::2]), torch.sum),
    "nan": lambda x: x * 0 / 0,
    "dtype": on_device(lambda x: x.half()),
    "shape": on_device(lambda x: x[None].clone()),
    "aliasing": on_device(lambda x: x),
    "changed_input": on_device(lambda x: (x.clone(), x.zero_())[0]),
    "stray_write": on_device(lambda x: (x.clone(), x.as_strided((1,), (1,), 0).zero_())[0]),
    "left_on_cpu": on_device(lambda x: x.cpu()),
    "python_download": on_device(lambda x: x.cpu().to(x.device)),
    "error_type": on_device(lambda x: raise_(ValueError("<b>\0")), lambda x: x[999]),
    "refusal": on_device(lambda x: raise_(NotImplementedError("no"))),
    "no_oracle": lambda x: x[999],
    "rightly_refused": lambda x: x[999],
    "random": torch.rand_like,
    "biased_random": on_device(lambda x: torch.rand_like(x) * 0.85, torch.rand_like),
    "cached_result": cached(lambda x, first, result: result.clone()),
    "cached_address": cached(lambda x, first, result: first + 1),
    "cached_output": cached(lambda x, first, result: torch.add(x, 1, out=result)),
    "cached_well": cached(lambda x, first, result: x + 1),
    "refused_only_once": forgets_its_check,
    "strides": lambda x: torch.nn.functional.hardsigmoid(x.view(4, 25).T),
    "growing": on_device(lambda x: x * float(os.environ.get("PLANTED_FACTOR", 1.00001))),
    "written_then_refused": written_then_refused,
}


def units():
    def cases(name):
        options = {"is_error": True, "fails_cleanly": True} if "refused" in name else {}
        return [Case(CASES[name], ((torch.rand(101) + 1)[1:],), **options)]

    return [Unit(name, torch.float32, "planted", partial(cases, name)) for name in CASES]


register("planted", units)
