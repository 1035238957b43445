"""Programs that were written for CUDA. Each runs in turn, and its outcome is printed as JSON."""

import io
import json
import os
import pickle
import sys
import tempfile
import traceback
import zipfile
from pathlib import Path

import pytest
import torch
from torch import distributed, nn

HERE = torch.device("custom", 0)
CUDA = torch.device("cuda")


def every_spelling_reaches_the_device():
    x = torch.ones(2)
    made = [x.cuda(), x.cuda(0), x.cuda(CUDA), x.to("cuda:0"), x.to(device=CUDA), x.to(CUDA, int)]
    made += [torch.tensor([1], device="cuda"), torch.zeros_like(x, device=CUDA)]
    made += [x.new_ones(1, device="cuda"), torch.fft.fftfreq(2, device="cuda")]
    made += [nn.Linear(1, 1).cuda().bias, nn.Linear(1, 1, device="cuda").bias]
    made += [nn.Linear(1, 1).to(CUDA).bias, x.pin_memory().cuda(non_blocking=True)]
    made += [nn.LazyLinear(1).to("cuda")(x.cuda()), nn.LazyLinear(1).cuda()(x.cuda())]
    made += [torch.cuda.LongTensor([1]), x.type(torch.cuda.HalfTensor)]
    assert isinstance(x.type("torch.cuda.IntTensor"), torch.cuda.IntTensor)
    assert not isinstance(x, torch.cuda.FloatTensor) and x.type() == "torch.FloatTensor"
    assert x.type(torch.LongTensor).dtype == x.type(torch.int64).dtype == torch.int64
    with torch.device("cuda"):
        made.append(torch.ones(1))
    assert [(tensor.device, tensor.is_cuda) for tensor in made] == [(HERE, True)] * len(made)
    assert made[0].to("cuda") is made[0].cuda() is made[0] and not x.is_cuda
    with pytest.raises(RuntimeError, match="must be cuda device"):
        x.cuda("cpu")


def ordinary_ops_enter_no_python():
    x, entered = torch.ones(2).cuda(), []
    for watcher in (None, lambda frame, event, _: event == "call" and entered.append(frame)):
        sys.setprofile(watcher)
        torch.add(x, x).view(-1)
        sys.setprofile(None)
    assert entered == []


def mixed_precision_trains():
    torch.manual_seed(0)
    model = nn.DataParallel(nn.Linear(4, 1))
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    scaler = torch.amp.GradScaler(init_scale=8)
    for batch in torch.utils.data.DataLoader(torch.ones(6, 4), 2, pin_memory=True):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            out = model(batch)
            assert torch.is_autocast_enabled() and torch.is_autocast_enabled("cuda")
        assert (out.dtype, out.device) == (torch.float16, HERE)
        losses.append((out.float() - 1).square().mean())
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 8 and losses[-1] < losses[0] / 100
    with torch.cuda.amp.autocast(dtype=torch.bfloat16):
        assert model(batch).dtype == torch.bfloat16
    assert torch.cuda.amp.GradScaler().scale(losses[0]) == losses[0] * 2**16


def generators_repeat():
    generator = torch.Generator(device="cuda").manual_seed(3)
    assert isinstance(generator, torch.Generator | None)
    generator = pickle.loads(pickle.dumps(generator))
    assert type("Mine", (torch.Generator,), {"tag": 1})().tag == 1
    torch.cuda.manual_seed(3)
    state = torch.cuda.random.get_rng_state("cuda")
    first = torch.rand(4, device="cuda")
    assert first.equal(torch.rand(4, device="cuda", generator=generator))
    torch.cuda.set_rng_state(state, CUDA)
    assert first.equal(torch.rand(4, device="cuda"))


def events_graphs_and_memory():
    torch.cuda.set_device("cuda:0")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    x, graph, side = torch.ones(256, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream(CUDA)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.device(CUDA), torch.cuda.stream(side), torch.cuda.nvtx.range("work"):
        start.record()
        with torch.cuda.graph(graph):
            x.add_(x)
        graph.replay()
        graph.replay()
        end.record()
    torch.cuda.synchronize(CUDA)
    torch.accelerator.synchronize("cuda:0")
    assert isinstance(torch.cuda.device(0), torch.cuda.device)
    assert [torch.cuda._utils._get_device_index(place, True) for place in (CUDA, HERE)] == [0, 0]
    assert x[0] == 4 and start.elapsed_time(end) > 0 and isinstance(side, torch.cuda.Stream)
    assert torch.cuda.memory_allocated("cuda:0") == torch.custom.memory_allocated() >= 1024


def checkpoints_load():
    saved, from_cuda = io.BytesIO(), io.BytesIO()
    torch.save(torch.arange(3.0), saved)
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(from_cuda, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:0"))
    for file, where in (
        (from_cuda, None),
        (saved, "cuda"),
        (saved, CUDA),
        (saved, {"cpu": "cuda:0"}),
    ):
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=where)
        assert loaded.device == HERE and loaded.tolist() == [0, 1, 2]
    assert torch.load(io.BytesIO(from_cuda.getvalue()), map_location="cpu").is_cpu


def safetensors_load():
    from safetensors.torch import load_file, save_file

    with tempfile.NamedTemporaryFile() as file:
        save_file({"x": torch.ones(2)}, file.name)
        assert load_file(file.name, device="cuda")["x"].device == HERE


def _add_ones(x):
    return x + torch.ones(2, device=x.device) + torch.zeros_like(x)


def factories_still_script_compile_and_pickle():
    def moved(x):
        device = "cuda" if torch.cuda.is_available() else "cpu"
        return _add_ones(x.to(device)) + torch.ones(2, device="cuda") + x.cuda()

    if hasattr(torch.jit, "script"):  # torch 2.16 has no TorchScript
        assert torch.jit.script(_add_ones)(torch.ones(2).cuda()).tolist() == [2, 2]
    assert torch.compile(moved, backend="aot_eager")(torch.ones(2)).tolist() == [4, 4]
    assert pickle.loads(pickle.dumps(torch.zeros)) is torch.zeros


def inductor_compiles_a_training_step():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.LogSigmoid()).cuda()
    tokens, gradients = torch.arange(6).cuda(), []
    for run in (model, torch.compile(model, fullgraph=True)):
        with torch.autocast("cuda", torch.bfloat16):
            loss = run(tokens).float().sum()
        gradients.append(torch.autograd.grad(loss, model[0].weight))
    torch.testing.assert_close(*gradients, rtol=2**-6, atol=0)


def compiled_code_sees_what_eager_code_sees():
    def ask(x):
        with torch.autocast("cuda"), torch.cuda.device(x.device):
            cast = (x @ x).dtype, torch.is_autocast_enabled(), torch.get_autocast_dtype("cuda")
        kinds = [isinstance(x, torch.cuda.FloatTensor), isinstance(x, torch.cuda.HalfTensor)]
        places = x.is_cuda, (x + 1).is_cuda, x.cpu().is_cuda, x.type(), x.cpu().type()
        state = torch.cuda.is_available(), torch.cuda.is_initialized(), torch.cuda.current_device()
        return x.type(torch.cuda.IntTensor), cast, kinds, places, state

    x = torch.ones(2, 2).cuda()
    assert repr(torch.compile(ask, fullgraph=True)(x)) == repr(ask(x))


def storages_and_scripts_move():
    saved = io.BytesIO()
    torch.save(torch.arange(2.0), saved)
    moved = torch.load(
        io.BytesIO(saved.getvalue()), map_location=lambda storage, _: storage.cuda(0)
    )
    assert moved.device == HERE and moved.tolist() == [0, 1] and moved.untyped_storage().is_cuda
    assert torch.ones(1).untyped_storage().cuda().device == HERE
    if hasattr(torch.jit, "script"):
        script = io.BytesIO()
        torch.jit.save(torch.jit.script(nn.Linear(2, 2)), script)
        for place in ("cuda", CUDA):
            assert torch.jit.load(io.BytesIO(script.getvalue()), place).weight.device == HERE


def a_default_tensor_type_sets_the_device():
    for kind, dtype in (
        ("torch.cuda.HalfTensor", torch.half),
        (torch.cuda.FloatTensor, torch.float),
    ):
        torch.set_default_tensor_type(kind)
        try:
            made = torch.ones(1), nn.Linear(1, 1).weight
        finally:
            torch.set_default_tensor_type(torch.FloatTensor)
        assert {(tensor.device, tensor.dtype) for tensor in made} == {(HERE, dtype)}
    assert torch.ones(1).is_cpu and torch.ones(1).cuda().type() == "torch.cuda.FloatTensor"


def the_profilers_cuda_activity_is_ours():
    x, kinds = torch.ones(32, 32).cuda(), torch.profiler.ProfilerActivity
    profilers = [
        torch.profiler.profile(activities=[kinds.CPU, kinds.PrivateUse1]),
        torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA]),
        torch.autograd.profiler.profile(use_device="cuda"),
    ]
    kernels = []
    for profiler in profilers:
        with profiler as trace:
            (x @ x).cpu()
        kernels.append([event.key for event in trace.key_averages() if "custom::" in event.key])
    assert kernels[0] == kernels[1] == kernels[2]  # none on a torch whose profiler takes no plug-in


def what_needs_cuda_itself_says_so():
    from torch.utils import cpp_extension

    with pytest.raises(RuntimeError, match="This call needs CUDA itself"):
        torch.cuda.cudart()
    with pytest.raises(RuntimeError, match="A CUDA extension needs CUDA itself"):
        cpp_extension.CUDAExtension("fused", ["fused.cu"])
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        Path(folder, "triton", "runtime").mkdir(parents=True)  # the CPU's torch has no Triton
        Path(folder, "triton", "runtime", "jit.py").write_text("class JITFunction: run = print")
        patch.syspath_prepend(folder)
        from triton.runtime.jit import JITFunction
    with pytest.raises(RuntimeError, match="A Triton kernel needs CUDA itself"):
        JITFunction.run(None)


def _rank(rank, store):
    torch.cuda.set_device(rank)
    device = torch.device("cuda", rank)
    distributed.init_process_group(
        "nccl", f"file://{store}", rank=rank, world_size=2, device_id=device
    )
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1).cuda(), device_ids=[rank])
    model(torch.full((1, 1), 2.0 * rank, device=device)).sum().backward()
    gradient = model.module.weight.grad
    assert gradient.device == torch.device("custom", rank) and gradient.item() == 1
    distributed.all_reduce(gradient, group=distributed.new_group(backend="cpu:gloo,cuda:nccl"))
    assert gradient.item() == 2
    assert distributed.init_device_mesh("cuda", (2,)).device_type == "custom"
    distributed.barrier()
    distributed.destroy_process_group()


def spawned_ranks_use_nccl():
    os.environ |= {"LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (Path(folder, "store"),), nprocs=2)


PROGRAMS = [
    every_spelling_reaches_the_device,
    ordinary_ops_enter_no_python,
    mixed_precision_trains,
    generators_repeat,
    events_graphs_and_memory,
    checkpoints_load,
    safetensors_load,
    factories_still_script_compile_and_pickle,
    inductor_compiles_a_training_step,
    compiled_code_sees_what_eager_code_sees,
    storages_and_scripts_move,
    a_default_tensor_type_sets_the_device,
    the_profilers_cuda_activity_is_ours,
    what_needs_cuda_itself_says_so,
    spawned_ranks_use_nccl,
]

if __name__ == "__main__":
    outcomes = {}
    for program in PROGRAMS:
        try:
            program()
            outcomes[program.__name__] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[program.__name__] = traceback.format_exc()
    print(json.dumps(outcomes))
