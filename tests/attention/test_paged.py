import pytest
import torch

from agreement import agree, noise, same_error
from torch_custom import readback
from torch_custom.ops.attention.paged import append_to_pages, check_pages

paged_attention = torch.ops.torch_custom.paged_attention
CLOSE = {"rtol": 1e-4, "atol": 2e-5}


def operands(lengths, rows=4, width=8, value_width=8, heads=(4, 2), dtype=torch.float32):
    """The pages are shuffled. Unused rows hold NaN, and unused entries -1."""
    entries = -(-max(lengths) // rows) + 1
    count = len(lengths) * entries
    table = torch.randperm(count, generator=torch.manual_seed(0)).view(-1, entries).int()
    pages = [noise((count, rows, heads[1], size), dtype, size) / 3 for size in (width, value_width)]
    pages[1] = pages[1].flip(0)
    lengths = torch.tensor(lengths)
    is_unused = torch.arange(entries * rows).view(entries, rows) >= lengths[:, None, None]
    for part in pages:
        part[table] = part[table].masked_fill(is_unused[..., None, None], torch.nan)
    query = noise((len(lengths), heads[0], width), dtype) / 3
    return (
        query,
        *(part.transpose(1, 2) for part in pages),
        table.masked_fill(is_unused[..., 0], -1),
        lengths,
    )


@pytest.mark.kernels
@pytest.mark.parametrize("window", [None, 6])
def test_lengths_and_windows(window):
    agree(paged_attention, *operands([1, 0, 4, 19]), 0.7, window, **CLOSE)


@pytest.mark.kernels
def test_a_long_context_is_split_along_keys():
    agree(paged_attention, *operands([300, 3], rows=48, heads=(1, 1)), **CLOSE)


@pytest.mark.kernels
@pytest.mark.large
@pytest.mark.parametrize(
    ("width", "value_width", "heads", "dtype"),
    [
        (64, 64, (9, 3), torch.float32),
        (40, 24, (20, 1), torch.float32),
        (128, 128, (2, 2), torch.bfloat16),
    ],
)
def test_heads_of_other_shapes(width, value_width, heads, dtype):
    close = CLOSE if dtype == torch.float32 else {"rtol": 1.6e-2, "atol": 4e-3}
    given = operands([1025, 256, 700], 32, width, value_width, heads, dtype)
    agree(paged_attention, *given, None, 500, **close)


@pytest.mark.kernels
@pytest.mark.parametrize(("operand", "value"), [(3, -1), (3, 8), (4, -1), (4, 17)])
def test_a_bad_page_or_length_raises(operand, value):
    given = operands([5, 9])
    given[operand].view(-1)[1] = value
    same_error(paged_attention, *given)


@pytest.mark.kernels
def test_appending_rotates_and_a_failed_check_stops_it():
    query, keys, values, table, lengths = (part.to("custom") for part in operands([5, 0]))
    key, value, cos, sin = (
        noise((2, heads, 8), torch.float32, n).to("custom") for n, heads in enumerate((2, 2, 1, 1))
    )
    expected = keys.clone(), values.clone()

    def rotated(x):
        return x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin

    def append(key, lengths):
        return append_to_pages(
            key, value, keys, values, *check_pages(table, lengths, keys), [query, cos, sin]
        )

    assert torch.equal(append(key, lengths), rotated(query))
    with pytest.raises(IndexError, match="length"), torch.custom.bounds_check("deferred"):
        append(key + 1, lengths - 1).cpu()
    for pages, new in zip(expected, (rotated(key), value), strict=True):
        pages[table[0, 1].item(), :, 0] = new[0]
    torch.testing.assert_close((keys, values), expected, rtol=0, atol=0, equal_nan=True)


def test_lengths_are_not_read_on_the_host():
    given = [part.to("custom") for part in operands([5, 9])]
    with torch.custom.bounds_check("deferred"), readback.track() as seen:
        paged_attention(*given)
    assert seen.downloads == 0


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda q, k, v, t, n: (q.half(), k, v, t, n), TypeError, "one dtype"),
        (lambda q, k, v, t, n: (q, k, v, t.float(), n), TypeError, "int32 or int64"),
        (lambda q, k, v, t, n: (q[:, :3], k, v, t, n), RuntimeError, "a divisor of heads"),
        (lambda q, k, v, t, n: (q, k, v, t, n, None, 0), ValueError, "window"),
        (lambda q, k, v, t, n: (q.requires_grad_(), k, v, t, n), RuntimeError, "no gradient"),
    ],
)
def test_refusals(change, error, message):
    with pytest.raises(error, match=message):
        paged_attention(*change(*(part.to("custom") for part in operands([5, 9]))))
