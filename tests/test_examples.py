"""The examples on ragged and sparse data learn their tasks. Each forbids host fallbacks itself."""

import pytest

import processes

# Where torchvision is not installed, its three functions are made from the ops' schemas.
PRELUDE = """
import runpy, sys, types, torch, torch_custom, vision_reference as reference
if isinstance(reference.install(), torch.library.Library):
    def deform_conv2d(x, offset, weight, padding):
        none = x.new_zeros(len(x), 1), x.new_zeros(len(weight))
        return reference.ops.deform_conv2d(x, weight, offset, *none, 1, 1, padding, padding, 1, 1, 1, 1, False)
    def roi_align(x, rois, bins, aligned):
        return reference.ops.roi_align(x, rois, 1.0, bins, bins, -1, aligned)
    ops = types.SimpleNamespace(nms=reference.ops.nms, deform_conv2d=deform_conv2d, roi_align=roi_align)
    sys.modules["torchvision"] = types.SimpleNamespace(ops=ops)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "least"), [("graph_unet", 0.85), ("sequence_recommender", 0.8), ("detector_head", 0.8)]
)
def test_it_learns(name, least):
    code = (
        f"runpy.run_path({str(processes.ROOT / 'examples' / name)!r} + '.py', run_name='__main__')"
    )
    prelude = PRELUDE if name == "detector_head" else "import runpy\n"
    result = processes.run(processes.python(code, prelude), processes.ROOT / "tests")
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.split()[-1]) >= least
