"""What PyTorch's own parts and other libraries expect of any device."""

import multiprocessing
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

import processes

LOADER = """
import torch, torch_custom

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, row):
        return torch.full((2,), row, device="custom")

if __name__ == "__main__":
    loader = torch.utils.data.DataLoader(Rows(), 2, num_workers=1, multiprocessing_context="spawn", timeout=100)
    print([(batch.device.type, batch.tolist()) for batch in loader])
"""


def test_a_spawned_worker_returns_device_tensors(tmp_path):
    (script := tmp_path / "load.py").write_text(LOADER)
    result = processes.run([processes.SCRIPTS / "python", script])
    assert result.stdout == "[('custom', [[0, 0], [1, 1]]), ('custom', [[2, 2], [3, 3]])]\n", (
        result.stderr
    )


def test_sharing_memory_with_another_process_is_refused():
    x, queue = torch.ones(2, device="custom"), multiprocessing.get_context("spawn").Queue()
    queue.put(x)
    for action in (x.share_memory_, lambda: ForkingPickler.dumps(x), lambda: queue.get(timeout=60)):
        with pytest.raises(NotImplementedError, match="memory of the custom device"):
            action()
    queue.close()
    queue.join_thread()
    assert not x.is_shared() and x.cpu().share_memory_().is_shared()


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("made_on", ["cpu", "custom"])
def test_strided_nested_tensors_are_refused_with_an_exception(requires_grad, made_on):
    parts = [torch.ones(n, device=made_on, requires_grad=requires_grad) for n in (2, 3)]
    with pytest.raises(NotImplementedError, match="custom device"):
        torch.nested.as_nested_tensor(parts).to("custom").sin()


def test_transformers_offloads_its_cache():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)).to(
        "custom"
    )
    prompt = torch.tensor([[3, 4, 5]], device="custom")
    offloaded = model.generate(prompt, max_new_tokens=4, cache_implementation="offloaded")
    assert offloaded.equal(model.generate(prompt, max_new_tokens=4))


def test_torchvisions_ops_get_kernels_when_it_is_imported(tmp_path):
    """With a stand-in, since no build of torchvision fits the CPU's torch."""
    (tmp_path / "torchvision.py").write_text(
        "import torch\n"
        "library = torch.library.Library('torchvision', 'DEF')\n"
        "library.define('nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor')\n"
    )
    code = """
        import torchvision
        boxes = torch.tensor([[0.0, 0, 2, 2], [0, 0, 2, 3], [5, 5, 6, 6]], device="custom")
        print(torch.ops.torchvision.nms(boxes, boxes[:, 3], 0.5).tolist())
    """
    result = processes.run(processes.python(code), tmp_path)
    assert result.stdout == "[2, 1]\n", result.stderr
