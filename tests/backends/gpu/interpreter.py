"""Makes Triton's interpreter quicker, and closer to a GPU: it rounds to TF32 and sees races."""

import copy
import dataclasses
import operator
import warnings
from collections import defaultdict
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

from ndsgd_kernels.backends.triton.tiles import TILES

Builder = interpreter.InterpreterBuilder
SHIPPED_TILES = copy.deepcopy(TILES)
# The interpreter's time goes by the number of programs, not by their size, so most tests run with
# these larger blocks. test_tiles.py runs the shipped ones.
QUICK_BLOCKS = {
    **{
        name: {"DEPTH": 64}
        for name in TILES
        if name.startswith(("gram", "products", "outer")) and "depthwise" not in name
    },
    "select.32": {"ROWS": 64, "COLUMNS": 64},
    "select.64": {"ROWS": 64, "COLUMNS": 64},
    "filter.narrow": {"ROWS": 128},
    "squares.wide": {"ROWS": 2, "COLUMNS": 1 << 15},
    "sum.wide": {"COLUMNS": 1 << 15},
    "sum.narrow": {"ROWS": 16, "COLUMNS": 2048},
    "copy": {"ROWS": 512, "COLUMNS": 128},
    "noise": {"BLOCKS": 64},
    "search_backward": {"ROWS": 128},
    "threshold": {"ELEMENTS": 1 << 15},
}


def tf32(values):
    """What a tensor core keeps of float32 operands."""
    return (np.ascontiguousarray(values).view(np.uint32) & 0xFFFFE000).view(np.float32)


def remember_types():
    """Triton builds a result's type and shape anew for every operation, in half of its time."""
    make_block, make_tensor = tl.block_type.__init__, tl.tensor.__init__
    numpy_type, broadcast = interpreter._get_np_dtype, TritonSemantic.broadcast_impl_value
    blocks, tensors, numpy_types = {}, {}, {}

    def block(self, element, shape):
        if (key := (element.name, *map(operator.index, shape))) not in blocks:
            make_block(self, element, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle)

    def to_numpy(type):
        if type.name not in numpy_types:
            numpy_types[type.name] = numpy_type(type)
        return numpy_types[type.name]

    def broadcast_unlike(semantic, a, b):
        return (a, b) if a.type.name == b.type.name else broadcast(semantic, a, b)

    tl.block_type.__init__, tl.tensor.__init__ = block, tensor
    interpreter._get_np_dtype, TritonSemantic.broadcast_impl_value = to_numpy, broadcast_unlike


def install():
    remember_types()
    for name, blocks in QUICK_BLOCKS.items():
        TILES[name] |= blocks
    builder = interpreter.interpreter_builder
    # The overflow checks are computed for every integer operation and then thrown away.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    launch, patch_tensor = interpreter.GridExecutor.__call__, interpreter._patch_lang_tensor
    exact_dot, patched = Builder.create_dot, set()

    def quiet_launch(executor, *args, **kwargs):
        patched.clear()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # about the NaNs that tests feed in
            launch(executor, *args, **kwargs)

    def call(function, *args, **kwargs):
        """Triton patches its language again at every call, which is most of its time."""
        if (package := function.fn.__module__.partition(".")[0]) not in patched:
            patched.add(package)
            interpreter._patch_lang(function.fn)
        return function.rewrite()(*args, **kwargs)

    def patch_index(tensor, scope):
        """Triton 3.6 cannot loop over a run-time range under numpy 2.4."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def dot(builder, a, b, total, precision, *rest):
        if a.data.dtype != np.float32 or precision.name == "IEEE":
            return exact_dot(builder, a, b, total, precision, *rest)
        left, right = tf32(a.data), tf32(b.data)
        product = left @ right
        if precision.name == "TF32x3":
            small = tf32(a.data - left) @ right + left @ tf32(b.data - right)
            product += np.where(np.isnan(small), 0, small)
        return interpreter.TensorHandle(product + total.data, total.dtype.scalar)

    interpreter.GridExecutor.__call__ = quiet_launch
    interpreter.InterpretedFunction.__call__ = call
    interpreter._patch_lang_tensor = patch_index
    Builder.create_dot = dot


class Accesses:
    """The addresses that one launch touches, by kind, program and interval between barriers."""

    def __init__(self):
        self.storages = {}
        self.seen = defaultdict(list)
        self.barriers = 0

    def record(self, kind, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if not addresses.size:
            return
        low, high = int(addresses.min()), int(addresses.max())
        owned = any(at <= low and high < at + s.nbytes() for at, s in self.storages.items())
        assert owned, f"a {kind} is out of bounds"
        interval = self.seen[interpreter.interpreter_builder.grid_idx, self.barriers]
        if kind == "store":
            assert len(np.unique(addresses)) == len(addresses), "two threads store to one address"
            # An update in place is ordered by its data.
            interval[:] = [
                a for a in interval if a[0] != "load" or not np.array_equal(a[1], addresses)
            ]
        interval.append((kind, addresses))

    def check_races(self):
        """Whatever is stored may be touched again only by its own program, past a barrier."""
        accesses = [
            (addresses, program[0], barriers, kind == "store", kind == "atomic")
            for (program, barriers), interval in self.seen.items()
            for kind, addresses in interval
        ]
        self.seen.clear()
        if not accesses:
            return
        columns = [
            np.concatenate(c)
            for c in zip(*(np.broadcast_arrays(*a) for a in accesses), strict=True)
        ]
        order = np.lexsort((~columns[3], columns[2], columns[0]))
        address, program, barriers, store, atomic = (column[order] for column in columns)
        again = address[1:] == address[:-1]
        stored = np.isin(address[1:], address[store])
        assert not (again & stored & (program[1:] != program[:-1])).any(), "programs race"
        assert not (again & store[:-1] & (barriers[1:] == barriers[:-1])).any(), "threads race"
        assert not (again & (atomic[1:] != atomic[:-1])).any(), "an atomic races"


@contextmanager
def sanitized():
    """Fail a launch that leaves its tensors, or whose result depends on the order of threads."""
    accesses = Accesses()

    def spy(owner, name, before=None, after=None):
        original = getattr(owner, name)

        def wrapper(*args, **kwargs):
            if before:
                before(*args)
            result = original(*args, **kwargs)
            if after:
                after()
            return result

        return mock.patch.object(owner, name, wrapper)

    def own(tensor):
        accesses.storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    def barrier():
        accesses.barriers += 1

    record = accesses.record
    with (
        spy(torch.Tensor, "data_ptr", own),
        spy(Builder, "create_masked_load", lambda _, at, mask, *rest: record("load", at, mask)),
        spy(
            Builder, "create_masked_store", lambda _, at, x, mask, *rest: record("store", at, mask)
        ),
        spy(Builder, "create_atomic_rmw", lambda *args: record("atomic", args[2], args[4])),
        spy(Builder, "create_barrier", after=barrier),
        spy(interpreter.GridExecutor, "__call__", after=accesses.check_races),
    ):
        yield
