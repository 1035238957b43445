"""Seeded programs of ops, run on the CPU, on the device without plans, and on it with them."""

import random
import warnings
from contextlib import ExitStack, contextmanager

import torch
from torch.nn import functional as F

from torch_custom import readback
from torch_custom._shim import library as shim

NUMBERS = [0, 1, -1, 2, 3, 7, 0.0, -0.0, 1.0, 0.5, -2.25, 4.0, 70000.0, 2**31, 1e300, True]
# Each takes three views of one shape, indices for their rows, and a number. All are exact on small integers.
OPS = {
    "add": lambda a, b, c, i, n: a + b,
    "scale": lambda a, b, c, i, n: a * n,
    "halve": lambda a, b, c, i, n: a / 2,
    "compare": lambda a, b, c, i, n: a > n,
    "add_": lambda a, b, c, i, n: a.add_(b, alpha=n),
    "mul out": lambda a, b, c, i, n: torch.mul(a, b, out=c),
    "empty out": lambda a, b, c, i, n: torch.sub(a, n, out=a.new_empty(0)),
    "fill_": lambda a, b, c, i, n: a.fill_(n),
    "masked_fill_": lambda a, b, c, i, n: a.masked_fill_(b > 0, n),
    "clamp": lambda a, b, c, i, n: a.clamp(max=n),
    "copy_": lambda a, b, c, i, n: a.copy_(b),
    "upload": lambda a, b, c, i, n: a.copy_(b.cpu().contiguous()),
    "cat": lambda a, b, c, i, n: torch.cat([a, b, c], 1),
    "sum": lambda a, b, c, i, n: a.sum(int(n > 0)),
    "mm": lambda a, b, c, i, n: a @ b.T,
    "sort": lambda a, b, c, i, n: a.sort(stable=True, descending=n > 1)[1],
    "roll": lambda a, b, c, i, n: a.roll(int(n > 0) + 1, 1),
    "item": lambda a, b, c, i, n: torch.tensor(a[1, 1].item()),
    "index": lambda a, b, c, i, n: a[i],
    "host index": lambda a, b, c, i, n: a[i.cpu()],
    "index_put_": lambda a, b, c, i, n: a.index_put_((i,), b.clone(), accumulate=n > 0),
    "index_select out": lambda a, b, c, i, n: torch.index_select(a.clone(), 0, i, out=c),
    "embedding": lambda a, b, c, i, n: F.embedding(i, a),
    "nll_loss": lambda a, b, c, i, n: F.nll_loss(a.float(), i, reduction="none"),
}
DRAWS = {
    "random_": lambda a, b, c, i, n: a.random_(9),
    "dropout": lambda a, b, c, i, n: F.dropout(a.float(), 0.5),
}


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextmanager
def replay_mode(mode):
    """As TORCH_CUSTOM_REPLAY does."""
    before = shim.exchange_replay_mode(mode)
    try:
        yield
    finally:
        shim.exchange_replay_mode(before)


MODES = [
    ExitStack,
    ExitStack,
    torch.no_grad,
    lambda: torch.custom.bounds_check("deferred"),
    lambda: default_dtype(torch.bfloat16),
]


def calls(seed, count):
    """One op after another. Each call changes one thing, so that near keys meet."""
    chance = random.Random(seed)
    choices = {
        "dtype": [torch.float32, torch.int32, torch.int64],
        "shape": [(3, 4), (2, 4), (3, 3)],
        "number": NUMBERS,
        "mode": MODES,
        "bad": [None, None, None, 5, 77],
        **{f"strides {n}": [(4, 1), (4, 1), (1, 3), (8, 2)] for n in range(3)},
        **{f"base {n}": range(2) for n in range(3)},
        **{f"offset {n}": [0, 1, 2, 4, 12, 13, 24, 36] for n in range(4)},
    }
    for op in chance.sample(sorted(OPS | DRAWS), len(OPS | DRAWS)):
        call = {name: chance.choice(values) for name, values in choices.items()}
        for _ in range(count):
            name = chance.choice([*choices, "number", "number", "offset 0", "dtype", "mode"])
            call = call | {name: chance.choice(choices[name]), "seed": chance.randrange(2**31)}
            yield op, call


def outcome(op, call, device):
    generator = torch.Generator().manual_seed(call["seed"])
    bases = [torch.randint(-4, 5, (64,), generator=generator) for _ in range(2)]
    bases = [base.to(call["dtype"]).to(device) for base in bases]
    views = [
        bases[call[f"base {n}"]].as_strided(
            call["shape"], call[f"strides {n}"], call[f"offset {n}"]
        )
        for n in range(3)
    ]
    rows, start = call["shape"][0], call["offset 3"]
    indices = torch.randint(rows, (40,), generator=generator)
    if call["bad"]:
        indices[start + 1] = call["bad"]
    indices = indices.to(device)[start : start + rows]
    torch.custom.manual_seed(call["seed"])
    with readback.track() as seen, warnings.catch_warnings(action="ignore"):
        try:
            with call["mode"]():
                result = (OPS | DRAWS)[op](*views, indices, call["number"])
            torch.custom.synchronize()  # a wrong plan may leave its error for later
        except (RuntimeError, IndexError) as error:
            result = error
    is_tensor = isinstance(result, torch.Tensor)
    return {
        "result": (result.dtype, repr(result.tolist())) if is_tensor else type(result),
        "memory": repr([base.tolist() for base in bases]),
        "details": (result.stride(), result.storage_offset()) if is_tensor else str(result),
        "downloads": (seen.downloads, seen.download_bytes, seen.downloads_by_purpose),
        "generator": torch.custom.get_rng_state().tolist(),
    }, seen.hits


def _may_read_what_it_wrote(call):
    """The CPU leaves the result open where an operand with gaps overlaps what is written."""
    bases = [call[f"base {n}"] for n in range(3)]
    gaps = any(call[f"strides {n}"] != (call["shape"][1], 1) for n in range(3))
    return len(set(bases)) < 3 and gaps


def differences_in(seed, count, hits=None):
    """`hits` gets, for each call, how many plans it repeated."""
    for op, call in calls(seed, count):
        with replay_mode("0"):
            first, _ = outcome(op, call, "custom")
        repeated, repeats = outcome(op, call, "custom")
        if hits is not None:
            hits.append(repeats)
        if repeated != first:
            yield op, call, first, repeated
        if op in DRAWS or (op.endswith(("_", "out")) and _may_read_what_it_wrote(call)):
            continue
        cpu, _ = outcome(op, call, "cpu")
        # A failed op on the CPU may have written half of its result.
        names = ["result"] if isinstance(cpu["result"], type) else ["result", "memory"]
        if any(cpu[name] != repeated[name] for name in names):
            yield op, call, cpu, repeated
