"""The gradients of gamma and Dirichlet samples in their parameters, for `rsample`."""

from torch_custom.ops.pointwise._elementwise import PointwiseSpec, register


def _spec(expression: str, inputs: str) -> PointwiseSpec:
    header = "random/sample_gradients.cl"
    return PointwiseSpec(expression, "float", inputs=inputs, header=header, in_float64=True)


register("_standard_gamma_grad", _spec("gamma_gradient(a, b)", "a b"))
register("_dirichlet_grad", _spec("dirichlet_gradient(a, b, c)", "a b c"))
