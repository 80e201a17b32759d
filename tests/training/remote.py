"""A device that is not the CPU, written in Python. Its tensors hold CPU values, so training really runs.

It refuses to mix its tensors with the host's, and lists each time that the host would wait for a GPU.
"""

import sys
import traceback

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

NAME = "remote"
IS_POSSIBLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
WAITS = []
READ_BACK = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "bincount"}
COPIES = {"_to_copy", "copy_"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {
            "strides": values.stride(),
            "storage_offset": values.storage_offset(),
            "dtype": values.dtype,
        }
        tensor = cls._make_wrapper_subclass(cls, values.shape, device=f"{NAME}:0", **layout)
        tensor.values_ = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return run(operation, args, kwargs or {})

    def numpy(self, force=False):
        assert force, "A tensor on the device was given to numpy."
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.cpu().tolist()

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return memo.setdefault(
            id(self), torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy
        )


class Creating(TorchDispatchMode):
    """Catches the operations that have no tensor of ours yet."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return run(operation, args, kwargs or {})


def run(operation, args, kwargs):
    name = operation.overloadpacket.__name__
    tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
    remote = [each for each in tensors if isinstance(each, Remote)]
    has_host_data = any(each.ndim for each in tensors if not isinstance(each, Remote))
    ends_remote = kwargs["device"].type == NAME if kwargs.get("device") else bool(remote)
    if name == "copy_":
        ends_remote = isinstance(args[0], Remote)
    if not (remote or ends_remote):
        return operation(*args, **kwargs)

    if name in COPIES:
        is_upload = ends_remote and len(remote) < len(tensors)
        # `send` pins its tensor on a real GPU, and then does not wait.
        waits = not ends_remote or (is_upload and "send" not in callers())
    elif name in INDEXING:
        assert isinstance(args[0], Remote), "A host tensor was indexed from the device."
        waits = has_host_data or any(each is not None and each.dtype == torch.bool for each in args[1])
    else:
        assert not (remote and has_host_data), f"{name} mixes the host and the device."
        waits = name in READ_BACK
    if waits:
        WAITS.append(f"{name} in {callers()[:8]}")

    if kwargs.get("device"):
        kwargs = kwargs | {"device": torch.device("cpu")}
    args, kwargs = tree_map_only(Remote, lambda each: each.values_, (args, kwargs))
    results = operation(*args, **kwargs)
    if not ends_remote:
        return results
    changed = {id(each.values_): each for each in remote if operation._schema.is_mutable}
    return tree_map_only(
        torch.Tensor, lambda each: changed[id(each)] if id(each) in changed else Remote(each), results
    )


def callers():
    return [frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe(2))]


def install():
    """It cannot be undone, so it needs a process of its own."""

    class Backend(backend_registration._DummyBackendModule):
        def get_amp_supported_dtype(self):
            return [torch.half, torch.bfloat16]

    backend_registration._setup_privateuseone_for_python_backend(NAME, Backend())
    torch.accelerator.is_available = lambda: False  # It has no streams, and pins no memory.
    torch.accelerator.current_accelerator = lambda **_: None
    torch.autograd.set_multithreading_enabled(False)
    torch.__future__.set_swap_module_params_on_conversion(True)
    torch._C._set_only_lift_cpu_tensors(True)
    return Creating()
