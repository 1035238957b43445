"""Which of PyTorch's test files a run takes, and the suite that each becomes."""

import ast
from pathlib import Path

from custom_gate.files import UsageError

PREFIX = "upstream/"
DEFAULT_FILES = (
    "test_indexing",
    "test_scatter_gather_ops",
    "test_sort_and_select",
    "test_shape_ops",
    "test_view_ops",
    "test_reductions",
    "test_tensor_creation_ops",
    "test_type_promotion",
    "test_binary_ufuncs",
    "test_unary_ufuncs",
    "test_torch",
    "test_nn",
    "nn/test_embedding",
    "nn/test_pooling",
    "nn/test_convolution",
    "nn/test_dropout",
)
_WANTED = "--tests takes the test/ folder of PyTorch's sources"


def path_of(folder: Path, suite: str) -> Path:
    return folder / f"{file_of(suite)}.py"


def file_of(suite: str) -> str:
    return suite.removeprefix(PREFIX)


def suites_in(folder: Path, files: list[str]) -> list[str]:
    """Every file must be there: a run that passes has not quietly left one out."""
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder; {_WANTED}")
    names = dict.fromkeys(Path(name).as_posix().removesuffix(".py") for name in files)
    suites = [PREFIX + name for name in names or DEFAULT_FILES]
    missing = [f"{file_of(suite)}.py" for suite in suites if not path_of(folder, suite).is_file()]
    if len(missing) == len(suites) and not files:
        raise UsageError(f"{folder} holds none of the test files, such as {missing[0]}; {_WANTED}")
    if missing:
        raise UsageError(f"{folder} lacks {', '.join(missing)}; --files picks the files to run")
    for suite in suites:
        _check_source(path_of(folder, suite))
    return suites


def _check_source(path: Path) -> None:
    try:
        tree = ast.parse(path.read_bytes(), path)
    except (OSError, SyntaxError, ValueError) as error:
        raise UsageError(f"{path} cannot be read as Python: {error}") from None
    if not any("instantiate_device_type_tests" in ast.dump(node) for node in tree.body):
        raise UsageError(
            f"{path} has no device-generic tests: it never calls instantiate_device_type_tests"
        )
