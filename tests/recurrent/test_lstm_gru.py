import copy

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from agreement import agree, noise
from torch_custom import readback


@pytest.mark.kernels
@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell])
def test_cells_and_their_gradients(cell):
    torch.manual_seed(0)
    model = cell(4, 19)

    def run(x):
        twin = copy.deepcopy(model).to(x.device)
        out = twin(x, twin(x))
        hidden = out[0] if cell is nn.LSTMCell else out
        return out, torch.autograd.grad(hidden, list(twin.parameters()), torch.ones_like(hidden))

    agree(run, noise((5, 4), torch.float32), rtol=1e-5, atol=1e-5)


def test_a_cell_refuses_gates_of_the_wrong_shape():
    gates, state = torch.ones(2, 12, device="custom"), torch.ones(2, 3, device="custom")
    with pytest.raises(RuntimeError, match=r"of shape \[2, 12\], but got"):
        torch.ops.aten._thnn_fused_lstm_cell(gates, gates[:1], state)


def _with_layer(kind, use, **options):
    def run(x):
        torch.manual_seed(0)
        return use(kind(5, 6, 2, bidirectional=True, **options).double().to(x.device), x)

    return run


def _second_derivative(layer, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(layer(x)[0].square().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), list(layer.parameters()))


def _gradient_of_the_last_state(layer, x):
    layer.weight_hh_l0.requires_grad_(False)
    output, state = layer(x)
    output.mul_(2)
    wanted = [parameter for parameter in layer.parameters() if parameter.requires_grad]
    return torch.autograd.grad(state[-1].sin().sum(), wanted)


def _forward_mode(layer, x):
    return torch.func.jvp(lambda x: layer(x)[0], (x,), (x,))


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
@pytest.mark.parametrize("options", [{}, {"bias": False, "batch_first": True}])
@pytest.mark.parametrize(
    "use",
    [
        _second_derivative,
        _gradient_of_the_last_state,
        _forward_mode,
        torch.inference_mode()(lambda layer, x: layer(x)),
    ],
)
def test_whole_layers(kind, options, use):
    agree(_with_layer(kind, use, **options), noise((4, 3, 5), torch.float64), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
@pytest.mark.parametrize("batch_first", [False, True])
def test_every_gradient_through_the_same_dropout(kind, batch_first):
    layer = kind(2, 3, 2, bidirectional=True, dropout=0.5, batch_first=batch_first)
    names, weights = zip(*layer.double().custom().named_parameters(), strict=True)

    def run(x, state, *weights):
        torch.manual_seed(0)
        first = (state, state.sin()) if kind is nn.LSTM else state
        parameters = dict(zip(names, weights, strict=True))
        return tuple(tree_leaves(torch.func.functional_call(layer, parameters, (x, first))))

    shapes = ((2, 3, 2) if batch_first else (3, 2, 2)), (4, 2, 3)
    inputs = [noise(shape, torch.float64).custom().requires_grad_() for shape in shapes]
    assert torch.autograd.gradcheck(
        run, (*inputs, *weights), fast_mode=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(run, (*inputs, *weights), fast_mode=True)


def test_dropout_falls_between_layers_in_training_only():
    layer, x = torch.nn.GRU(5, 6, 2, dropout=1.0).to("custom"), torch.ones(4, 3, 5, device="custom")
    assert torch.equal(layer(x)[0], layer(-x)[0])
    assert not torch.equal(layer.eval()(x)[0], layer(-x)[0])


def test_a_step_makes_one_matmul_in_each_pass():
    layer = torch.nn.LSTM(5, 6).to("custom")

    def launches(steps):
        with readback.track() as seen:
            layer(torch.ones(steps, 3, 5, device="custom"))[0].sum().backward()
        layer.zero_grad()
        return seen.launches

    assert launches(10) - launches(9) == 2 + 2  # the others are each pass's cell
