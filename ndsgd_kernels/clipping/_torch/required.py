"""The private names of torch that `attach` needs, checked before it changes anything."""

import functools
import pkgutil

import torch

from ndsgd_kernels.clipping.errors import ClippingError

NAMES = (
    "torch.autograd:_engine_run_backward",
    "torch.autograd:_get_sequence_nr",
    "torch.autograd.graph:Node._input_metadata",
    "torch:_C._functions.AccumulateGrad",
    "torch:_C._current_graph_task_id",
    "torch:_C._DisableAutocast",
    "torch:_C.DisableTorchFunctionSubclass",
    "torch:_C._dispatch_has_kernel_for_dispatch_key",
    "torch:_VF._pad_packed_sequence",
    "torch:_foreach_mul_",
    "torch:_foreach_norm",
    "torch.nn.parallel:DistributedDataParallel._get_active_ddp_module",
    "torch.utils._python_dispatch:TorchDispatchMode",
    "torch.utils.checkpoint:_Holder",
    "torch.utils.checkpoint:_Handle",
)


@functools.cache
def check_torch() -> None:
    for name in NAMES:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            raise ClippingError(
                f"attach needs {name.replace(':', '.')}, which torch {torch.__version__} lacks. "
                "Upgrade ndsgd_kernels or install an earlier torch; the ops work without it"
            ) from error
