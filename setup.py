from setuptools import find_packages, setup

ROOTS = {"custom_backend": "backend", "torch_custom": "torch_ext", "custom_gate": "gate"}

setup(
    packages=[package for root in ROOTS.values() for package in find_packages(root)],
    py_modules=["_torch_custom_entry"],
    package_dir={"": "torch_ext"} | {name: f"{root}/{name}" for name, root in ROOTS.items()},
    package_data={
        "custom_backend.kernels": ["*.cl"],
        "torch_custom": ["csrc/*.cpp", "csrc/*.h"],
        "custom_gate": [
            "baselines/*.json",
            "dashboard/*.css",
            "dashboard/*.html",
            "dashboard/*.js",
        ],
    },
)
