import os

from custom_backend.runtime import missing

AMD = 0x1002


def test_each_thing_that_a_gpu_can_lack_is_named_in_turn(tmp_path, monkeypatch):
    def said():
        return " ".join(missing.about_gpus([], tmp_path))

    def make(path, text=""):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)

    card = "sys/bus/pci/devices/0000:03:00.0"
    make(f"{card}/vendor", f"{AMD:#x}\n")
    make(f"{card}/class", "0x040300\n")  # its sound device
    assert said() == "No GPU of AMD, Intel or NVIDIA is attached to this machine."
    make(f"{card}/class", "0x030000\n")
    assert (
        said()
        == "The AMD GPU at 0000:03:00.0 is not listed: it has no kernel driver. Install or load amdgpu."
    )
    (tmp_path / card / "driver").symlink_to(tmp_path / "amdgpu")
    assert "no ICD file" in said() and "mesa-opencl-icd" in said()
    make("etc/OpenCL/vendors/rusticl.icd")
    assert "pass the device in" in said()
    make("dev/dri/renderD128")
    assert "RUSTICL_ENABLE" in said()
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert "Join its group" in said()
    assert missing.about_gpus([AMD], tmp_path) == []
