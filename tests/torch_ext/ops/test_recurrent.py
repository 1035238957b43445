import copy

import pytest
import torch
from torch import nn

from agreement import agree, noise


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
