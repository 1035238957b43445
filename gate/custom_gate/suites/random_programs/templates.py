"""The lines that programs are made of.

`x` and `y` are earlier tensors, `d` and `e` dimensions of `x`, and `c` a small constant. Of the program's
arguments, `i` holds distinct indices, `k` is an int and `s` a float. No line's result depends on the order of
parallel writes, or on what C leaves undefined.
"""

_RANGE = "torch.arange({x}.shape[{d}], device={x}.device)"
_LAST_RANGE = "torch.arange({x}.shape[-1], device={x}.device)"

VIEWS = [
    "{x}.transpose({d}, {e})", "{x}[..., ::2]", "{x}[1:]", "{x}[:-1]", "{x}[0]", "{x}[-1]", "{x}[k:]",
    "{x}.select({d}, k)", "{x}.narrow({d}, {x}.shape[{d}] // 2, {x}.shape[{d}] // 2)", "{x}.view(-1)",
    "{x}.reshape({x}.shape[::-1])", "{x}.flatten()", "{x}.unsqueeze({d})", "{x}[None].expand(2, *{x}.shape)",
    "{x}.diagonal()", "{x}.chunk(2, {d})[1]", "{x}.split(2, {d})[0]", "{x}.unfold({d}, 2, {c} % 3 + 1)",
    "{x}.as_strided((2, 3), (3, 1))", "{x}.as_strided((2, 2), (1, 3), 1)", "{x}.view(torch.int32)",
    "{x}.view(torch.int64)", "{x}.view(torch.uint8)", "{x}.view(torch.float32)", "{x}.detach()", "{x}.contiguous()",
]  # fmt: skip

# A compiler may take these for no-ops, but each makes a new tensor.
COPIES = [
    "{x}.clone()", "{x}.clone()", "{x} + 0", "{x} * 1", "{x} / 1", "{x} * 0", "{x} - {x}", "-(-{x})", "{x} ** 1",
    "{x} + torch.zeros_like({x})", "{x} * torch.ones_like({y})", "torch.cat([{x}])", "{x}.repeat([1] * {x}.dim())",
    "F.pad({x}, (0, 0))", "{x}.to({x}.dtype, copy=True)", "{x}.flip({d}).flip({d})", "{x}.roll(0, {d})",
    "torch.empty_like({x}).copy_({y})", "torch.cat([{x}, {y}.new_empty(0)])",
]  # fmt: skip

POINTWISE = [
    "{x} + {y}", "{x} - 2 * {y}", "{x} * {y}", "torch.maximum({x}, {y})", "torch.where({x} > {y}, {x}, {c})",
    "{x}.abs()", "{x}.relu()", "{x}.sign()", "{x} > {c}", "{x} == {y}", "{x} % 5", "{x} // 2", "{x}.fmod(3)",
    "{x}.div(-3, rounding_mode='trunc')", "{x}.clamp(-3, {c})", "{x}.masked_fill({y} < 0, {c})", "{x}.floor()",
    "~{x}", "{x} & {y}", "{x} ^ 5", "{x} >> 1", "{x}.square()", "{x} + 0.5", "{x}.isnan()",
]  # fmt: skip

NUMBERS = [
    "{x} * s", "{x} + s", "{x}.clamp(max=s)", "({x} * s).clamp(min=s)", "{x} > s", "torch.add({x}, {y}, alpha=k)",
    "{x} // k", "{x} % k", "{x} * k + s", "{x}.masked_fill({x} > k, s)", "torch.full_like({x}, s)",
    "{x} * (s * k - 1)", "torch.where({x} < k, {x}, s)", "{x} + {x}.shape[{d}]", "{x} - ({x}.shape[{d}] - 9) // 2",
    "{x} + (k - {x}.numel()) % 3", "{x}.new_full((2,), {x}.shape[{d}], dtype={dtype})", "F.leaky_relu({x}, s)",
]  # fmt: skip

CASTS = [
    "{x}.to({floating})", "{x}.to({floating}).to({x}.dtype)", "{x}.bool()", "{x}.nan_to_num(0, 9, -9).long()",
    "{x}.nan_to_num(0, 9, -9).int().to({dtype})", "({x}.nan_to_num(0, 9, -9).long() * 31).to({dtype})",
    f"({_RANGE} * 50 + 127).to({{dtype}})", f"({_LAST_RANGE} - {{c}}).to({{dtype}}) + {{x}}",
    "torch.full_like({x}, 257, dtype=torch.int64).to({dtype})", "{x}.new_ones({x}.shape, dtype={dtype})",
]  # fmt: skip

REDUCTIONS = [
    "{x}.sum({d})", "{x}.sum({d}, keepdim=True)", "{x}.sum()", "{x}.sum({d}, dtype={floating})",
    "{x}.amax({d}, keepdim=True)", "{x}.amin({d})", "{x} - {x}.amax({d}, keepdim=True)", "{x}.argmax({d})",
    "{x}.min({d}).indices", "{x}.max({d}).values", "{x}.any({d})", "{x}.all()", "{x}.sign().prod({d})",
    "{x}.count_nonzero({d})", "{x}.cumsum({d})", "{x}.cumsum({d}, dtype={floating})", "{x} @ {y}.mT",
    "{x}.sort(dim={d}, stable=True).values",
]  # fmt: skip

INDEXING = [
    "{x}[i]", "{x}[..., i]", "{x}[i - 1]", "{x}[-i]", "{x}.index_select({d}, i // 2)", "F.embedding(i, {x})",
    f"{{x}}[..., {_LAST_RANGE} - 1]", f"{{x}}[..., {_LAST_RANGE} - k]", f"{{x}}[..., -{_LAST_RANGE} // 2]",
    f"{{x}}.index_select({{d}}, ({_RANGE} * 3 - {{c}}) % {{x}}.shape[{{d}}])", f"{{y}}[{_RANGE}]",
    f"{{x}}[..., ({_LAST_RANGE} - {{c}}).abs().clamp(max={{x}}.shape[-1] - 1)]", f"F.embedding({_RANGE}, {{y}})",
    f"{{x}}[..., ({_LAST_RANGE} - {{c}}).fmod({{x}}.shape[-1])]", f"{{y}}.flatten()[{_RANGE} * 2 + k]",
    "{x}.gather({d}, {x}.nan_to_num(0, 9, -9).long() % {x}.shape[{d}])", "{x}.index_fill({d}, i, {c})",
    "{x}.index_add(0, i // 2, {y}[i])", "{x}.index_put((i,), {y}[i])", "{x}.slice_scatter({y}[1:], 0, 1)",
    "{x}.select_scatter({y}[0], 0, -1)", "F.one_hot(i, {x}.shape[{d}])",
]  # fmt: skip

REARRANGEMENTS = [
    "{x}.flip({d})", "{x}.roll({c}, {d})", "torch.cat([{x}, {y}], {d})", "torch.cat([{x}, -{x}, {x}], {d})",
    "torch.stack([{x}, {y}], {d})", "F.pad({x}, (1, 2), value={c})", "F.pad({x}, (-1, 1))", "{x}.tril({c})",
    "{x}.repeat([2] * {x}.dim())", "{x}.repeat_interleave(2, {d})", "{x}.transpose({d}, {e}).contiguous()",
]  # fmt: skip

# Each changes `x`.
WRITES = [
    "{x}.add_({y})", "{x}.copy_({y})", "{x}.copy_({y})", "{x}[:] = {y}", "{x}.mul_(-1)", "{x}.add_(1)", "{x}.zero_()",
    "{x}.mul_(s)", "{x}.fill_(k)", "{x}.clamp_(min={c})", "{x}.masked_fill_({y} > 0, {c})", "{x}[{x} < 0] = {c}",
    "{x}[0] = {y}[0]", "{x}[-1] = {y}[k]", "{x}[..., :1] = {y}.amin()", "{x}[..., 1::2] = {c}",
    "{x}[1:] = {x}[:-1].clone()", "{x}[:-1] += {x}[1:].clone()", "{x}.sub_({x}.flip({d}))",
    "{x}.copy_({x}.mT.clone())", "{x}.sub_({x}.amax({d}, keepdim=True))", "{x}.copy_({x}.roll(1, {d}))",
    "{x}[i] = {c}", "{x}[i] = {y}[i]", "{x}[i] += 1", "{x}[..., i[:1]] = {y}[..., :1]", "{x}[i] = {x}[i.flip(0)]",
    "{x}.index_add_(0, i // 2, {y}[i])", "{x}.index_put_((i // 2,), {y}[i], accumulate=True)",
    "{x}.index_copy_({d}, i[:1], {y}.narrow({d}, 0, 1))", "{x}.index_fill_({d}, i, {c})",
    "{x}.scatter_({d}, {y}.argmax({d}, keepdim=True), {c})", "torch.add({y}, 1, out={x})",
    "torch._foreach_add_([{x}], [{y}])",
]  # fmt: skip

# Their rounding depends on the order of a sum, so they are returned and never read.
INEXACT = [
    "{x}.mean({d})", "{x}.var({d}, correction=0)", "{x}.softmax({d})", "{x}.log_softmax({d})", "{x}.logsumexp({d})",
    "({x} / 3).sum({d})", "{x}.norm(dim={d})", "{x}.sigmoid().mean()",
]  # fmt: skip

WEIGHTS = [
    (VIEWS, 5), (COPIES, 3), (POINTWISE, 3), (NUMBERS, 2), (CASTS, 2), (REDUCTIONS, 2), (INDEXING, 3),
    (REARRANGEMENTS, 2), (WRITES, 7), (INEXACT, 1),
]  # fmt: skip
