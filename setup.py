import shutil

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

ROOTS = {"custom_backend": "backend", "torch_custom": "torch_ext", "custom_gate": "gate"}


class BuildAfresh(build_py):
    """Every file under ops/ is imported, so one left by a build of an older commit would break it."""

    def run(self) -> None:
        for package in ROOTS:
            shutil.rmtree(f"{self.build_lib}/{package}", ignore_errors=True)
        super().run()


setup(
    cmdclass={"build_py": BuildAfresh},
    packages=[package for root in ROOTS.values() for package in find_packages(root)],
    py_modules=["_torch_custom_entry"],
    package_dir={"": "torch_ext"} | {name: f"{root}/{name}" for name, root in ROOTS.items()},
    package_data={
        "custom_backend": ["common_kernels.json"],
        "custom_backend.kernels": ["*/*.cl"],
        "custom_backend.runtime": ["csrc/*.cpp", "csrc/*.h"],
        "torch_custom._shim": ["csrc/*.cpp", "csrc/*.h"],
        "custom_gate": [
            "baselines/**/*.json",
            "reporting/dashboard/*.css",
            "reporting/dashboard/*.html",
            "reporting/dashboard/*.js",
            "reporting/dashboard/*.json",
        ],
    },
)
