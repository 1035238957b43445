"""Whole programs under torch.compile."""

import copy

import pytest
import torch
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from agreement import agree, noise
from compiling import CLOSE, compiled, fuses, on_device, tracked, with_gradients
from processes import output_of, python, run
from torch_custom import grouped, quant, readback

pytestmark = pytest.mark.xdist_group("compiler")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.project = nn.Embedding(10, 8), nn.LayerNorm(8), nn.Linear(8, 24)

    def forward(self, ids):
        q, k, v = (
            self.project(self.norm(self.embed(ids))).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        )
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return functional.cross_entropy(functional.gelu(mixed).mean((1, 2)), ids[:, 0] % 4)


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_compiled_models_give_the_eager_results(backend):
    model = Model().to("custom")
    fused = torch.compile(model, backend=backend, fullgraph=True)
    for length in (5, 7):  # the second makes the shapes symbolic
        ids = (noise((3, length), torch.int64) % 10).to("custom")
        with readback.strict():
            losses = [module(ids) for module in (fused, model)]
            results = [
                (loss, *torch.autograd.grad(loss, list(model.parameters()))) for loss in losses
            ]
        torch.testing.assert_close(*results)


def test_reduce_overhead_repeats_the_whole_graph_as_one_op(replaying):
    model = Model().to("custom")
    fused, kept, weights = compiled(model, mode="reduce-overhead"), [], list(model.parameters())
    for seed in range(3):
        ids = (noise((3, 5), torch.int64, seed) % 10).to("custom")
        with readback.strict(), readback.track() as seen:
            loss = fused(ids)
            kept.append((ids, loss, torch.autograd.grad(loss, weights)))
    assert (seen.hits, seen.misses) == (
        3,
        0,
    ) and seen.launches > 15  # forward, a seed of 1, backward
    for ids, loss, gradients in kept:  # a later call has not written over them
        expected = model(ids)
        torch.testing.assert_close(
            (loss, gradients), (expected, torch.autograd.grad(expected, weights))
        )


def test_replays_draw_anew_and_take_dynamic_shapes():
    def noisy(x):
        heads = x[None, None]
        attended = functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.5)
        return functional.dropout(x), attended, x[1:].T, len(x) * 2

    fused = compiled(noisy, mode="reduce-overhead", dynamic=True)
    for rows in (9, 12):
        first, second, third = (torch.rand(rows + 1, 8, device="custom")[1:] for _ in range(3))
        fused(first)
        results = [fused(second), fused(second), fused(third)]
        assert not any(map(torch.equal, results[0][:2], results[1][:2]))
        assert results[2][2].data_ptr() == third[1:].data_ptr() and results[2][3] == 2 * rows


@pytest.mark.parametrize(
    "options", [{"capturable": True}, {}], ids=["on the device", "with steps on the CPU"]
)
def test_an_optimizer_step_fuses(options):
    models = [nn.Linear(30, 20).to("custom")]
    models.append(copy.deepcopy(models[0]))
    optimizers = [torch.optim.AdamW(module.parameters(), 0.1, **options) for module in models]
    steps = optimizers[0].step, compiled(optimizers[1].step, fullgraph=False)
    for seed in range(3):
        for model, step in zip(models, steps, strict=True):
            for parameter in model.parameters():
                parameter.grad = noise(parameter.shape, parameter.dtype, seed).to("custom")
            seen = tracked(step)
    # Later versions of Dynamo move the counts to the device themselves.
    counts_on_cpu = all(state["step"].is_cpu for state in optimizers[1].state.values())
    assert seen.launches <= (2 if counts_on_cpu else 4) and not seen.downloads and not seen.misses
    torch.testing.assert_close(*(module.state_dict() for module in models), **CLOSE)


def test_a_graph_may_mix_the_cpu_and_the_device():
    def mixed(x, scale):
        return ((x + 1).to("custom") * scale).sum(0).cpu() - 1

    x = noise((4, 9), torch.float32)
    torch.testing.assert_close(compiled(mixed)(x, torch.tensor(2.0)), (x + 1).sum(0) * 2 - 1)


def test_a_graph_may_draw_on_the_cpu_too():
    def noisy(x):
        return x + torch.rand(4).to("custom")

    results = []
    for version in (noisy, compiled(noisy)):
        torch.manual_seed(0)
        results.append(version(torch.ones(4, device="custom")))
    assert torch.equal(*results)


def test_a_checkpoint_draws_the_same_dropout_again():
    def attend(value):
        heads = torch.ones_like(value)
        return functional.dropout(
            functional.scaled_dot_product_attention(heads, heads, value * 1, dropout_p=0.5)
        )

    value = torch.rand(1, 2, 9, 8, device="custom", requires_grad=True)
    total = compiled(lambda value: checkpoint(attend, value, use_reentrant=False))(value).sum()
    total.backward()
    torch.testing.assert_close(
        (value.grad * value).sum(), total
    )  # since it is linear in the values


def test_a_checkpoint_keeps_a_draw_that_does_not_fuse():
    def noisy(x):
        return x * torch.poisson(x.detach() * 3)

    x = torch.ones(50, device="custom", requires_grad=True)
    result = compiled(lambda x: checkpoint(noisy, x, use_reentrant=False))(x)
    result.sum().backward()
    assert torch.equal(x.grad, result) and result.unique().numel() > 3


def test_the_branches_of_a_condition_are_compiled_and_checked():
    def either(x, i):
        return torch.cond(x.sum() > 0, lambda: x[i].sin(), lambda: x[i].cumsum(0)) + 1

    fused, (x, i) = compiled(either), on_device(torch.rand(3, 5), torch.tensor([2, 0]))
    torch.testing.assert_close((fused(x, i), fused(-x, i)), (x[i].sin() + 1, 1 - x[i].cumsum(0)))
    with pytest.raises(IndexError):
        fused(x, i + 1)


def test_the_tables_are_as_before_for_the_cpu():
    from torch._inductor.decomposition import select_decomp_table
    from torch.fx.experimental.proxy_tensor import make_fx

    def targets(device):
        trace = make_fx(lambda x, i: functional.gelu(x[i]).var(0), select_decomp_table())
        graph = trace(torch.ones(3, 2, device=device), torch.arange(2, device=device)).graph
        return {str(node.target) for node in graph.nodes}

    theirs = {"aten.index.Tensor", "aten.erf.default", "aten.var.correction"}
    compiled(lambda x: -x)(torch.ones(1, device="custom"))
    assert theirs <= targets("cpu") and theirs.isdisjoint(targets("custom"))


def test_inductor_still_finds_its_lowering_of_each_op():
    from torch._inductor.lowering import lowerings

    compiled(lambda x: -x)(torch.ones(1, device="custom"))
    for op in [op for op in lowerings if isinstance(op, torch._ops.OpOverload)]:
        assert getattr(op.overloadpacket, op._overloadname) is op


def test_our_kernels_are_not_traced_between_graphs():
    def broken(x):
        return torch.compiler.disable(lambda: x.clamp(min=0.25), recursive=False)() * 2

    assert compiled(broken, fullgraph=False)(torch.zeros(2, device="custom")).tolist() == [0.5] * 2


def test_generate_compiles_itself_for_a_static_cache():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=2,
        eos_token_id=None,
    )
    model, ids = LlamaForCausalLM(config).eval(), torch.tensor([[1, 7, 9]])
    expected = model.generate(ids, max_new_tokens=6, cache_implementation="static")
    assert not hasattr(model, "_compiled_call")
    with readback.strict():
        found = model.to("custom").generate(
            ids.to("custom"), max_new_tokens=6, cache_implementation="static"
        )
    assert found.tolist() == expected.tolist() and hasattr(model, "_compiled_call")


def test_packed_layers_and_grouped_matmuls_need_no_graph_break():
    layer = nn.Sequential(nn.Linear(32, 30)).to("custom")
    quant.quantize_(layer, "mxint8")
    weights, ends = on_device(
        noise((2, 30, 7), torch.float32), torch.tensor([1, 5], dtype=torch.int32)
    )

    def experts(x, weights):
        hidden = layer(x).relu()
        return functional.grouped_mm(hidden, weights, offs=ends) + grouped.matmul_nt(
            hidden, weights.mT, ends
        )

    x = noise((5, 32), torch.float32).to("custom")
    with readback.strict():
        found, expected = (
            with_gradients(function)(x, weights) for function in (compiled(experts), experts)
        )
    torch.testing.assert_close(found, expected, **CLOSE)


PROGRAM = """
    from torch_custom import readback
    from torch._dynamo.utils import counters
    from custom_backend.runtime.counters import totals
    x = torch.ones(3, 20).to("custom")
    with readback.track() as seen:
        print(torch.compile(lambda x: (x * 1.375).sum(1))(x).tolist(), end=" ")
    print(counters["inductor"]["fxgraph_cache_miss"], totals()["builds"], seen.launches)
"""


@pytest.mark.slow
def test_the_source_is_logged_and_a_second_process_finds_everything_cached(tmp_path):
    first = run(python(PROGRAM), TORCHINDUCTOR_CACHE_DIR=tmp_path, TORCH_LOGS="output_code")
    assert (
        first.stdout.startswith("[27.5, 27.5, 27.5] 1") and "KERNEL fused_mul_sum(" in first.stderr
    )
    assert output_of(PROGRAM, TORCHINDUCTOR_CACHE_DIR=tmp_path) == "[27.5, 27.5, 27.5] 0 0 1"


@pytest.mark.slow
def test_an_inductor_that_does_not_fit_gets_one_warning_and_no_fusion():
    result = run(
        python("""
        from torch._inductor.ops_handler import OpsHandler
        import torch._inductor.lowering, warnings
        del OpsHandler.inline_asm_elementwise
        warnings.simplefilter("always")
        x = torch.ones(2).to("custom")
        print(torch.compile(lambda x: x * 2 + 1)(x).tolist(), torch.compile(lambda x: -x)(x).tolist())
    """)
    )
    assert result.stdout == "[3.0, 3.0] [-1.0, -1.0]\n"
    assert result.stderr.count("UserWarning: torch-custom does not fit") == 1


@pytest.mark.parametrize("widths, folds", [((2, 2, 1, 1), True), ((0, 1, 0, 1), False)])
def test_even_padding_goes_into_the_convolution_and_its_gradients(widths, folds):
    def padded(x, weight):
        return functional.conv2d(functional.pad(x, widths), weight, stride=2, padding=(0, 1))

    operands = noise((2, 3, 6, 7), torch.float32), noise((4, 3, 3, 3), torch.float32)
    fused = with_gradients(compiled(padded))
    agree(fused, *operands, oracle=with_gradients(padded), rtol=1e-5, atol=1e-4)
    launches = tracked(fused, *on_device(*operands)).launches
    unpadded = with_gradients(
        lambda x, weight: functional.conv2d(x, weight, stride=2, padding=(1, 3))
    )
    assert (launches == tracked(unpadded, *on_device(*operands)).launches) == folds


def test_a_table_that_is_read_many_times_is_computed_once():
    x = noise((10, 8), torch.float32)
    for count, launches in ((10, 3), (100, 4)):
        rows, fused = noise((count,), torch.int64) % 10, compiled(lambda x, rows: x.exp()[rows])
        agree(fused, x, rows, oracle=lambda x, rows: x.exp()[rows], **CLOSE)
        assert tracked(fused, *on_device(x, rows)).launches == launches


def test_a_cat_of_costly_parts_computes_each_once():
    def halves(x):
        a, b = x.chunk(2, -1)
        return torch.cat([a.exp() * b + a.sin() * b - a, b.tanh() * a / (b * b + 1) + b], -1)

    x, fused = noise((5, 38), torch.float32), compiled(halves)
    _, (code,) = run_and_get_code(fused, x.to("custom"))
    assert "tanh_of" in code and " where_" not in code
    fuses(halves, x, launches=1, **CLOSE)


ON_THE_WAY = """
    from torch._dynamo.utils import counters
    function = lambda x: x.to("custom").softmax(1)
    fused, x = torch.compile(function), torch.rand(3, 20)
    for index in (0, 1, 0):
        torch.custom.set_device(index)
        torch.testing.assert_close(fused(x), function(x))
    print(counters["inductor"]["fxgraph_cache_hit"])
"""


@pytest.mark.slow
def test_the_current_device_and_its_schedule_are_in_the_key(tmp_path):
    """LOCAL_RANK=1 makes a second device exist. None is open when the key is first made."""
    settings = {"TORCHINDUCTOR_CACHE_DIR": tmp_path, "LOCAL_RANK": "1"}
    hits = [
        output_of(ON_THE_WAY, TORCH_CUSTOM_SCHEDULE=schedule, **settings)
        for schedule in ("cpu", "gpu", "cpu")
    ]
    assert hits == ["0", "0", "2"]
