"""Runs Triton's real compiler and launchers on meta tensors, against a stub of libcuda.

It needs a process of its own: Triton decides at import whether it interprets, and a process can
load only one libcuda.
"""

import ctypes.util
import hashlib
import os
import re
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.nvidia import driver as nvidia
from triton.runtime.cache import get_cache_manager

from ndsgd_kernels import backends
from ndsgd_kernels.backends.triton import launch
from ndsgd_kernels.ops import routing

ROOT = Path(__file__).parents[3]
SOURCE = Path(__file__).with_name("stub_libcuda.c")
STREAM = 0x5717EA
SCRATCH_POINTERS = [0, 0]  # Triton appends these two to every kernel's parameters
FORMATS = {"u32": "i", "b32": "i", "u64": "q", "b64": "q", "f32": "f", "f64": "d"}


class LaunchConfig(ctypes.Structure):
    """The start of cuda.h's CUlaunchConfig."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
    )


def run_module(module, *arguments):
    """The output of `python -m module` in a process that does not interpret and sees no GPU."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", module, *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def has_real_driver():
    return ctypes.util.find_library("cuda") is not None


def build():
    """Kept in Triton's cache, whose own builds are keyed by the library's folder."""
    cache = get_cache_manager(hashlib.sha256(SOURCE.read_bytes()).hexdigest())
    if not (path := cache.get_file("libcuda.so.1")):
        with tempfile.NamedTemporaryFile() as built:
            options = "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{nvidia.include_dirs[0]}"
            subprocess.run(["gcc", *options, SOURCE, "-o", built.name], check=True)
            path = cache.put(Path(built.name).read_bytes(), "libcuda.so.1")
    return Path(path)


def install(arch=90):
    """From now on meta tensors stand for a GPU's, and the ops launch their Triton kernels."""
    torch.cuda.is_available()  # so that CUDA's runtime gives up before it can meet the stub
    path = build()
    library = ctypes.CDLL(str(path))
    triton.knobs.nvidia.libcuda_path = str(path.parent)
    driver = nvidia.CudaDriver()
    driver.get_device_capability = lambda device: divmod(arch, 10)
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device: STREAM
    triton.runtime.driver.set_active(driver)
    backends.PREFERENCES["meta"] = ("triton", "reference")
    backends.triton.obstacle = backends.triton._failure_to_start
    routing.PLAIN_TENSORS.add(torch._C._dispatch_keys(torch.empty(0, device="meta")).raw_repr())
    return library


def check_launches(library):
    """From now on, fail a launch unless the driver gets what the kernel's PTX declares.

    Returns a list that each launch adds its compiled kernel to.
    """
    kernels, received, start = [], [], launch.start

    def address(tensor):
        """A meta tensor has none of its own."""
        return (tensor.untyped_storage()._cdata << 8) + tensor.storage_offset() * tensor.itemsize

    @ctypes.CFUNCTYPE(
        None, ctypes.POINTER(LaunchConfig), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)
    )
    def on_launch(config, function, parameters):
        codes = enumerate(_parameter_formats(kernels[-1]))
        values = [ctypes.string_at(parameters[i], struct.calcsize(code)) for i, code in codes]
        received.append((function, config[0].grid[:], config[0].block[:], config[0].stream, values))

    def checked_start(source, programs, index, args, constants):
        # Triton's own choice of the compiled kernel, which `start` must arrive at too.
        kernels.append(kernel := launch.compile_for(source, args, constants))
        named = dict(zip(source.arg_names, args, strict=False)) | constants
        passed = tuple(named[name] for name in source.arg_names)
        values = [*_flatten(passed, tuple(kernel.src.signature.values())), *SCRATCH_POINTERS]
        pairs = zip(_parameter_formats(kernel), values, strict=True)
        packed = [struct.pack(code, value) for code, value in pairs]  # raises if one is too wide
        received.clear()
        start(source, programs, index, args, constants)
        block = [32 * kernel.metadata.num_warps, 1, 1]
        assert received == [(kernel.function, [programs, 1, 1], block, STREAM, packed)], kernel.name

    torch.Tensor.data_ptr = address
    library.watch_launches(on_launch)
    checked_start.callback = on_launch  # keeps it alive
    launch.start = checked_start
    return kernels


def _parameter_formats(kernel):
    declaration = re.search(r"\.entry \w+\((.*?)\)", kernel.asm["ptx"], re.DOTALL)[1]
    return [FORMATS[kind] for kind in re.findall(r"\.param \.(\w+)", declaration)]


def _flatten(value, kind):
    """The arguments that are left for run time, as numbers."""
    if isinstance(kind, tuple):
        for pair in zip(value, kind, strict=True):
            yield from _flatten(*pair)
    elif kind != "constexpr":
        yield value.data_ptr() if isinstance(value, torch.Tensor) else value
