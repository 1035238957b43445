"""The `torch-custom` command."""

import argparse
import atexit
import os
import runpy
import sys
import tempfile
import traceback
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from custom_backend.errors import DeviceError
from custom_backend.formats import ROUNDINGS
from torch_custom import __version__, as_cuda, quant, readback
from torch_custom._diagnostics import info, tune
from torch_custom._diagnostics.check import check
from torch_custom._diagnostics.steps import every_step
from torch_custom._fallback import program_report
from torch_custom._patches import _cuda_alias
from torch_custom._shim import library as shim
from torch_custom.quant._convert import convert
from torch_custom.quant._convert_model import convert_model
from torch_custom.quant.tensors._activations import ACTIVATIONS
from torch_custom.quant.tensors._rules import SCALES

_MOST_DEVICES = 64  # as in the shim


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="torch-custom", description="PyTorch on OpenCL devices.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="list the devices, and say what a GPU lacks")
    checking = commands.add_parser("check", help="test and time a device, and write a report")
    checking.add_argument(
        "--output",
        type=_writable_path,
        default="torch-custom-check.txt",
        metavar="FILE",
        help="default: %(default)s",
    )
    tuning = commands.add_parser("tune", help="find a device's best group and tile sizes")
    tuning.add_argument("--reset", action="store_true", help="go back to the usual sizes")
    for command in (checking, tuning):
        command.add_argument("--device", type=_index, default=0, help="default: custom:0")
    run = commands.add_parser(
        "run", help="run an unedited script, then report what left the device"
    )
    run.add_argument(
        "--json", type=_report_path, metavar="FILE", help="also write the ops that it ran, as JSON"
    )
    run.add_argument("--as-cuda", action="store_true", help='make "cuda" name the custom device')
    run.add_argument(
        "-m", dest="is_module", action="store_true", help="run a module, as `python -m` does"
    )
    run.add_argument("command_line", nargs=argparse.REMAINDER, metavar="script.py [args]")
    _describe_quantize(commands.add_parser("quantize", help="quantize a safetensors checkpoint"))
    options = parser.parse_args(arguments)
    if options.command in ("info", "check", "tune"):
        return _diagnose(options)
    if options.command == "quantize":
        return _quantize(options)
    if not options.command_line:
        run.error("name a script to run")
    name = options.command_line[0]
    sys.path[0] = os.getcwd() if options.is_module else os.path.dirname(os.path.realpath(name))
    if options.is_module:
        package = name.partition(".")[0]  # finding the rest would run the package's code
        if not (package and find_spec(package)):
            run.error(f"cannot find the module {name!r}")
    elif not os.path.exists(name):
        run.error(f"cannot find the script {name!r}")
    if options.as_cuda:
        as_cuda()
    return _run(options.command_line, options.is_module, options.json)


def _index(text: str) -> int:
    number = "0" if text.lower() == "custom" else text.lower().removeprefix("custom:")
    if not (number.isdecimal() and int(number) < _MOST_DEVICES):
        raise argparse.ArgumentTypeError(f"{text!r} is not a device such as custom:0")
    return int(number)


def _report_path(text: str) -> Path:
    if (
        Path(text).suffix != ".json" or Path(text).is_dir()
    ):  # `--json train.py` must not overwrite the script
        raise argparse.ArgumentTypeError(f"{text!r} must name a file that ends in .json")
    return _writable_path(text)


def _writable_path(text: str) -> Path:
    """Checked before work that may take hours, and absolute since a script may change folder."""
    path = Path(text).absolute()
    if path.exists() and not path.is_file():
        raise argparse.ArgumentTypeError(f"{text!r} is not a file")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot write {text!r}: {error.strerror}") from None
    return path


def _diagnose(options: argparse.Namespace) -> int:
    try:
        if options.command == "check":
            return 0 if check(every_step(options.device), options.output) else 1
        if options.command == "tune":
            (tune.reset if options.reset else tune.tune)(options.device)
        else:
            print(info.versions(), flush=True)
            print(*info.every_device(), sep="\n")
    except (DeviceError, OSError, torch.OutOfMemoryError) as error:
        print(f"torch-custom: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _describe_quantize(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="IN", type=Path, help="a safetensors file, an index, or a model's folder")
    add("target", metavar="OUT", type=Path, help="a new file if IN is one, else a new folder")
    add("--format", required=True, choices=quant.FORMATS)
    add("--scale", default="floor", choices=SCALES)
    add("--rounding", default="rint", choices=ROUNDINGS)
    add("--block-size", type=int)
    add("--axis", type=int, help="of the blocks; by default each layer's input dimension")
    patterns: dict[str, Any] = {"action": "append", "default": [], "metavar": "PATTERN"}
    add("--only", **patterns, help="quantize these tensors, such as '*.mlp.*', not the usual ones")
    add("--skip", **patterns, help="leave these tensors as they are")
    add("--tied", choices=quant.FORMATS, help="also pack a tied embedding and head, in this format")
    add("--activations", choices=ACTIVATIONS, help="quantize the layers' inputs on the fly")
    add("--calibrate", type=Path, metavar="TEXT", help="choose codes and scales from a UTF-8 file")
    add(
        "--calibration-tokens",
        type=int,
        default=16384,
        metavar="N",
        help="how much of it to use (default: 16384)",
    )
    add("--device", default="custom", help="where to compute (default: custom)")


def _quantize(options: argparse.Namespace) -> int:
    arguments = {name: value for name, value in vars(options).items() if name != "command"}
    for_models = {name: arguments.pop(name) for name in ("tied", "calibrate", "calibration_tokens")}
    needs_model = options.tied or options.calibrate
    try:
        report = convert_model(**arguments, **for_models) if needs_model else convert(**arguments)
        print(report.table())
    except (OSError, ValueError, RuntimeError) as error:
        print(f"torch-custom: {error}", file=sys.stderr)
        return 1
    return 0


def _report(tracker: readback.Tracker) -> str:
    if tracker.launches or tracker.uploads or tracker.downloads or tracker.fallbacks:
        return tracker.report()
    idle = "Readback report: this process never used the device. Child processes are not counted."
    if _cuda_alias.is_on:
        return idle
    return f'{idle}\nIf the program asks for "cuda", run it with `torch-custom run --as-cuda`.'


def _run(command_line: list[str], is_module: bool, json: Path | None) -> int:
    """Run a script as `python` would. Its SystemExit passes through, and so keeps its status."""
    script = command_line[0]
    sys.argv = list(command_line)
    os.environ.setdefault("TORCH_CUSTOM_AUTOLOAD", "1")  # for the processes that it starts
    tracking, process = ExitStack(), os.getpid()
    tracker = tracking.enter_context(readback.track())
    if json:
        shim.start_census()

    @atexit.register  # by then the script's threads and its own exit handlers have finished
    def report() -> None:
        if os.getpid() == process:
            tracking.close()
            print(f"\n{_report(tracker)}", file=sys.stderr)
            try:
                if json:
                    program_report.write(json, command_line, tracker)
            except OSError as error:
                print(f"torch-custom: cannot write {json}: {error.strerror}", file=sys.stderr)

    try:
        if is_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(script, run_name="__main__")
    except Exception as error:
        frame = error.__traceback__
        while frame and frame.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frame = frame.tb_next
        traceback.print_exception(type(error), error, frame)
        return 1
    return 0
