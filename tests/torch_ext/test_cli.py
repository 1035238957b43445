import json
import textwrap

import pytest

import processes
from torch_custom import cli

COMMAND = processes.SCRIPTS / "torch-custom"


def run_script(folder, code, *arguments):
    (folder / "my script.py").write_text(textwrap.dedent(code))
    return processes.run([COMMAND, "run", "my script.py", *arguments], cwd=folder)


def test_info_lists_the_devices():
    result = processes.run([COMMAND, "info"])
    assert result.returncode == 0 and "\ncustom:0  " in result.stdout


def test_info_without_a_runtime_says_what_to_install(tmp_path):
    (tmp_path / "none.icd").write_text("libabsent.so\n")
    result = processes.run([COMMAND, "info"], OCL_ICD_VENDORS=tmp_path / "none.icd")
    assert result.returncode == 1 and "pip install intel-opencl-rt" in result.stderr


def test_run_reports_by_op_and_line_costliest_first(tmp_path):
    (tmp_path / "helper.py").write_text("SIZE = 1000")
    code = """\
        import sys, torch, helper; from torch import _compute_linear_combination as hosted
        x = torch.ones(helper.SIZE, device="custom", requires_grad=True)
        torch.sparse.spdiags(x[:3].detach(), torch.tensor([0], device="custom"), (3, 3))
        hosted(x.detach()[None], x.detach()[None, :1])
        x.register_hook(lambda grad: hosted(grad[None, :50] * 2, grad[None, :1]).sum() + grad); x.sum().backward()
        print(__name__, sys.argv[1:])
        sys.exit(7)
    """
    result = run_script(tmp_path, code, "--help", "a b")
    assert (result.returncode, result.stdout) == (7, "__main__ ['--help', 'a b']\n")
    report = result.stderr[result.stderr.index("Readback report: 3 host fallbacks") :]
    order = [
        "aten::_compute_linear_combination",
        "aten::_spdiags",
        "my script.py:4",
        "my script.py:5",
        "my script.py:3",
    ]
    assert sorted(order, key=report.index) == order


def test_run_shows_a_scripts_exception_and_still_reports(tmp_path):
    result = run_script(tmp_path, "raise ValueError('mine')")
    assert result.returncode == 1
    assert "ValueError: mine" in result.stderr and "runpy" not in result.stderr
    assert "Readback report" in result.stderr


def test_run_writes_the_ops_that_used_the_device(tmp_path):
    code = """\
        import os, sys, torch
        os.chdir("..")
        torch.ones(3).cos()
        x = torch.ones(2, 2, device="custom", requires_grad=True)
        for _ in range(3):
            torch.nn.functional.linear(x, x).tanh().sum().backward()
        torch.where(x > 0, x.half(), 0)
        torch.sspaddmm(x.detach().to_sparse(), x.detach().to_sparse(), x.detach())
        x.detach().to_sparse().neg()
        sys.exit(7)
    """
    (tmp_path / "a b.py").write_text(textwrap.dedent(code))
    result = processes.run([COMMAND, "run", "--json", "r.json", "a b.py", "--json"], cwd=tmp_path)
    assert result.returncode == 7, result.stderr
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["command"] == "'a b.py' --json"
    assert report["fallbacks"] == {"aten::sspaddmm.out": 1}
    assert report["hits"] > 0 and report["misses"] > 0
    ops = {entry.pop("op"): tuple(entry.values()) for entry in report["ops"]}
    assert ops["aten::linear"] == ops["aten::tanh_backward"] == ("float32", "dense", 3, [])
    assert ops["aten::ones"] == ("float32", "dense", 1, [])
    assert ops["aten::where.ScalarOther"] == ("float16", "dense", 1, [])
    assert ops["aten::sspaddmm"] == ("float32", "sparse", 1, ["aten::sspaddmm.out"])
    assert ops["aten::neg"] == ("float32", "sparse", 1, [])
    assert not {"aten::cos", "aten::matmul"} & set(ops)  # on the CPU; inside linear


@pytest.mark.parametrize("name, cause", [("a.py", "ends in .json"), ("no/r.json", "No such file")])
def test_run_refuses_a_report_that_it_should_not_write(tmp_path, monkeypatch, capsys, name, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        cli.main(["run", "--json", name, "script.py"])
    assert cause in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_run_needs_a_script():
    result = processes.run([COMMAND, "run", "absent.py"])
    assert result.returncode == 2 and "'absent.py'" in result.stderr


@pytest.mark.parametrize("setting, expected", [("1", "True"), (None, "False")])
def test_autoload_is_opt_in(setting, expected):
    code = (
        "import torch; print(hasattr(torch, 'custom') and torch.ones(1, device='custom').is_custom)"
    )
    assert processes.output_of(code, prelude="", TORCH_CUSTOM_AUTOLOAD=setting) == expected


def test_autoload_beside_an_explicit_import():
    code = "import torch_custom, torch; print(torch.ones(1, device='custom').item())"
    assert processes.output_of(code, prelude="", TORCH_CUSTOM_AUTOLOAD=1) == "1.0"


def test_a_failed_autoload_does_not_break_import_torch(tmp_path):
    broken = {
        "TORCH_CUSTOM_CACHE_DIR": tmp_path,
        "CXX": "no-such-compiler",
        "PYTHONWARNINGS": "error",
    }
    result = processes.run(
        processes.python("import torch; print(torch.ones(1).item())", ""),
        TORCH_CUSTOM_AUTOLOAD=1,
        **broken,
    )
    assert (result.returncode, result.stdout) == (0, "1.0\n")
    assert "not registered" in result.stderr and "apt install g++" in result.stderr
