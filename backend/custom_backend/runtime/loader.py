"""Lists OpenCL platforms, with those of libraries that no ICD file names to the loader."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

import pyopencl as cl

from custom_backend import compiled
from custom_backend.cache import writable_folder

# By PCI vendor. A container may have a driver's libraries without its ICD file, as NVIDIA's do.
VENDOR_LIBRARIES = {
    0x10DE: "libnvidia-opencl.so.1",
    0x1002: "libamdocl64.so",
    0x8086: "libigdrcl.so",
}
_ICD_FOLDER = Path("/etc/OpenCL/vendors")
_ICD2_TAG = int.from_bytes(
    b"OPENCL31"
)  # cl_khr_icd 2.0: such a platform works only through the loader
_MOST_PLATFORMS = 16

_unlisted: list[cl.Platform] = []


def platforms() -> list[cl.Platform]:
    """Once `starting` has been entered."""
    return _listed() + _unlisted


@contextmanager
def starting() -> Iterator[list[str]]:
    """For the first enumeration. Gives a sentence for each runtime that is installed and unusable."""
    problems: list[str] = []
    # PoCL cannot start without a cache folder.
    with _environment(
        POCL_CACHE_DIR=os.environ.get("POCL_CACHE_DIR") or str(writable_folder("pocl"))
    ):
        libraries = {name: library for name in _vendor_libraries() if (library := load(name))}
        if embedded := _embedded_runtime():
            try:
                libraries[embedded] = _load_embedded(embedded)
            except (OSError, ImportError) as error:
                problems.append(f"The embedded CPU runtime cannot be loaded: {error}")
        names = filter(None, [os.environ.get("OCL_ICD_FILENAMES"), *libraries])
        with _environment(OCL_ICD_FILENAMES=os.pathsep.join(names)):
            listed = {platform.int_ptr for platform in _listed()}
        # The loader reads its variables once, so it misses these if other code has asked it before.
        _unlisted.clear()
        for name, library in libraries.items():
            for handle in _platforms_of(library) - listed:
                if _needs_the_loader(handle):
                    problems.append(
                        f"{name} must be found before other code lists OpenCL's platforms."
                    )
                else:
                    _unlisted.append(cl.Platform.from_int_ptr(handle))
        yield problems


def load(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name)
    except OSError:
        return None


def _listed() -> list[cl.Platform]:
    try:
        return list(cl.get_platforms())
    except cl.Error:
        return []


@contextmanager
def _environment(**changes: str) -> Iterator[None]:
    """An empty value changes nothing."""
    changes = {name: value for name, value in changes.items() if value}
    before = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes:
            del os.environ[name]
        os.environ.update(before)


def _vendor_libraries() -> list[str]:
    if os.environ.get("OCL_ICD_VENDORS"):  # the user has chosen the drivers
        return []
    named = " ".join(file.read_text(errors="replace") for file in _ICD_FOLDER.glob("*.icd"))
    return [name for name in VENDOR_LIBRARIES.values() if name not in named]


def _embedded_runtime() -> str | None:
    """The library of the intel-opencl-rt wheel, whose .icd file holds a wrong path."""
    # When OCL_ICD_VENDORS names a file, adding to OCL_ICD_FILENAMES hides every runtime.
    if os.path.isfile(os.environ.get("OCL_ICD_VENDORS", "")):
        return None
    try:
        files = metadata.files("intel-opencl-rt") or []
    except metadata.PackageNotFoundError:
        return None
    paths = (os.path.abspath(file.locate()) for file in files if file.name == "libintelocl.so")
    return next(filter(os.path.exists, paths), None)


def _load_embedded(path: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(path)
    except OSError as error:
        if "tbb" not in str(error):
            raise
    # Another package has loaded an older libtbb.so.12, which the runtime would get by that name. An empty
    # library that names the runtime's own TBB by its path puts that first, for the runtime alone.
    needed = [os.path.join(os.path.dirname(path), "libtbb.so.12"), path]
    flags = [word for name in needed for word in ("-Xlinker", f"--auxiliary={name}")]
    empty = compiled.Library(
        "tbb", "a link to the runtime's TBB", writable_folder("tbb"), flags=flags
    )
    ctypes.CDLL(str(compiled.library_path(empty)), os.RTLD_DEEPBIND)
    return ctypes.CDLL(path)


def _platforms_of(library: ctypes.CDLL) -> set[int]:
    """As the loader asks for them, by cl_khr_icd."""
    pointer = ctypes.c_void_p
    look_up = ctypes.CFUNCTYPE(pointer, ctypes.c_char_p)(("clGetExtensionFunctionAddress", library))
    if not (address := look_up(b"clIcdGetPlatformIDsKHR")):
        return set()
    handles = (pointer * _MOST_PLATFORMS)()
    ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint, pointer, pointer)(address)(
        len(handles), handles, None
    )
    return set(filter(None, handles))


def _needs_the_loader(platform: int) -> bool:
    dispatch_table = ctypes.c_size_t.from_address(platform).value
    return ctypes.c_size_t.from_address(dispatch_table).value == _ICD2_TAG
