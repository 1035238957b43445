"""How csrc/ is compiled against the installed torch."""

from pathlib import Path

import torch

from custom_backend import ahead, compiled
from custom_backend.runtime import native

_TORCH = Path(torch.__file__).parent
_SHIM = compiled.Library(
    name="shim",
    title=f"its C++ shim for torch {torch.__version__}",
    sources=Path(__file__).with_name("csrc"),
    headers=[native.SOURCES],
    flags=[
        "-fvisibility=hidden",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
    ],
    locations=[
        *("-isystem", str(_TORCH / "include"), "-isystem", str(_TORCH / "include" / "kineto")),
        *(f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu"),
    ],
    built_for=(torch.__version__, torch.version.git_version),
    notice="This happens once and takes under a minute.",
    meanwhile=ahead.building,
)


def library_path() -> Path:
    return compiled.library_path(_SHIM)
