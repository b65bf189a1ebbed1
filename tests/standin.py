"""A second device for machines with no GPU: host memory, CPU kernels, and CUDA's rules.

Its tensors are plain `torch.Tensor`s, so autograd, `torch.func` and tracing treat them as they do
CUDA's. An operator views its arguments as CPU tensors, runs there, and relabels its results.
They cannot be pickled.
"""

import contextlib
import ctypes
import functools

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
HOST = torch.device("cpu")
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
KERNELS = torch.library.Library("aten", "IMPL")

CHOOSE_BY_DEVICE = {"copy_", "convolution", "convolution_backward"}
KEPT_DENSE = {
    "_efficientzerotensor": torch.zeros,
    "_nested_tensor_from_mask_left_aligned": lambda tensor, mask: False,
}
TAKE_HOST_INDICES = {"index", "_index_put_impl_"}
TAKE_A_HOST_SCALAR = {"_index_put_impl_", "fill_", "masked_fill_", "index_fill_"}
FLOATING_ONLY = {"mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addmv"}


def refuse_as_cuda_does(op, args, kwargs):
    name = op.overloadpacket.__name__
    if name == "copy_":
        return
    if name in FLOATING_ONLY and not args[0].is_floating_point():
        raise NotImplementedError(f"{op} is not implemented for {args[0].dtype}")
    if name == "linalg_solve_triangular" and max(args[1].shape[-2:]) > 524_280:
        raise RuntimeError(f"{op} is silently wrong for so many right-hand sides on CUDA 13.0")
    if name in TAKE_HOST_INDICES:
        args = (args[0], *args[2:])
    takes_scalar = name in TAKE_A_HOST_SCALAR or (
        torch.Tag.pointwise in op.tags and not name.startswith("clamp")
    )
    written = args[0] if name.endswith("_") else kwargs.get("out")
    for value in tree_leaves((args, kwargs)):
        if isinstance(value, torch.Generator):
            raise RuntimeError(f"{op} expected a generator on {device()}, but found one on cpu")
        on_host = isinstance(value, torch.Tensor) and value.is_cpu
        if on_host and (value.ndim or not takes_scalar or value is written):
            raise RuntimeError(f"{op} expected all tensors on {device()}, but found one on cpu")


def run_on_host(op, *args, **kwargs):
    refuse_as_cuda_does(op, args, kwargs)
    originals = {}

    def to_host(value):
        if not isinstance(value, torch.Tensor):
            return HOST if isinstance(value, torch.device) else value
        view = (
            value if value.is_cpu else point(torch.empty(0, dtype=value.dtype, device=HOST), value)
        )
        originals[id(view)] = value
        return view

    def to_device(value):
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in originals:
            return point(torch._C._acc.create_empty_tensor((0,), value.dtype), value)
        written = originals[id(value)]
        return written if written.is_cpu or written.shape == value.shape else point(written, value)

    args, kwargs = tree_map(to_host, (args, kwargs))
    if torch.Tag.pointwise in op.tags and not all(map(torch.is_tensor, args)):
        op = op.overloadpacket  # a number may have arrived in the place of a tensor
    results = op(*args, **kwargs)
    if op is aten.linalg_cholesky_ex.default:  # cuSOLVER fails into NaN, and does not always say so
        results[0][results[1] > 0], results[1][...] = torch.nan, 0
    return tree_map(to_device, results)


def run_on_copies(op, *args):
    refuse_as_cuda_does(op, args, {})
    results = op(*tree_map_only(torch.Tensor, torch.Tensor.cpu, args))
    return tuple(result.to(device()) for result in results)


def point(tensor, source):
    """Makes `tensor` a view of `source`, which is on the other device."""
    memory = source.untyped_storage()
    storage = memory.host if tensor.is_cpu else relabel(memory)
    return aten.set_.source_Storage_storage_offset.redispatch(
        CPU_KERNEL, tensor, storage, source.storage_offset(), source.shape, source.stride()
    )


def relabel(memory):
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), device(), memory.nbytes()
    )
    storage.host = memory
    return storage


@functools.cache
def device():
    """Registers the device for good. torch then takes it for the process's one accelerator."""
    _setup_privateuseone_for_python_backend("standin", device_guard=Guard())
    for name in torch._C._dispatch_get_all_op_names():
        packet, _, overload = name.removeprefix("aten::").partition(".")
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU")
        if name.startswith("aten::") and (has_kernel or packet in CHOOSE_BY_DEVICE):
            op = getattr(getattr(aten, packet), overload or "default")
            if op.is_view or packet == "set_":  # they touch no data
                kernel = functools.partial(op.redispatch, CPU_KERNEL)
            else:
                kernel = KEPT_DENSE.get(packet, functools.partial(run_on_host, op))
            KERNELS.impl(op, kernel, "PrivateUse1")
    for op in (aten.lstm.input, aten.gru.input):  # or they would call CUDA's fused cells
        KERNELS.impl(op, functools.partial(run_on_copies, op), "AutogradPrivateUse1")
    supply_what_a_python_device_lacks()
    return torch.device("standin", 0)


def supply_what_a_python_device_lacks():
    vars(torch.standin).update(
        device=contextlib.nullcontext,
        mem_get_info=lambda device=None: (2**31, 2**31),
        memory_allocated=lambda device=None: 0,
        memory_reserved=lambda device=None: 0,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    )
    # As with CUDA, `module.to` should keep each parameter's identity, and so its ties.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        KERNELS.impl("_has_compatible_shallow_copy_type", lambda old, new: True, key)
    # There is no allocator for `copy.deepcopy` to call, and no autograd thread.
    clone, backward = torch.UntypedStorage.clone, torch.autograd._engine_run_backward

    def on_this_thread(*args, **kwargs):
        with torch.autograd.set_multithreading_enabled(False):
            return backward(*args, **kwargs)

    torch.autograd._engine_run_backward = on_this_thread
    torch.UntypedStorage.clone = lambda storage: (
        relabel(clone(storage.host)) if hasattr(storage, "host") else clone(storage)
    )


class Guard(torch._C._acc.DeviceGuard):
    def type_(self, raise_pending=ctypes.pythonapi.PyErr_Occurred):
        # Autograd calls this with a hook's exception pending, which would abort the process.
        # Dropped here, it reaches the caller of the backward pass as a SystemError.
        try:  # noqa: SIM105
            raise_pending()
        except Exception:
            pass
        return torch._C._autograd.DeviceType.PrivateUse1
