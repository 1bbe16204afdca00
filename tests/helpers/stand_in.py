"""A stand-in for a GPU. Its tensors live on the CPU, and refuse what CUDA's or MPS's would."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from lmtrain.core import hardware

DEVICE = torch.device("mps")
_MAY_MIX = ("copy_", "_has_compatible_shallow_copy_type", "new_tensor", "type_as", "__set__")


class OnDevice(torch.Tensor):
    pass


def _is_device(value):
    return isinstance(value, torch.device | str) and str(value) == str(DEVICE)


class _Rules(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = function.__name__, options or {}
        leaves = tree_leaves((arguments, options))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        is_there = any(isinstance(tensor, OnDevice) for tensor in tensors)
        if is_there and name == "__get__" and function.__self__.__name__ in ("device", "is_cpu"):
            return DEVICE if function.__self__.__name__ == "device" else False
        if name == "_parse_to":
            return function(*arguments, **options)
        if is_there:
            assert name not in ("numpy", "__array__"), "numpy cannot read a tensor on a device"
            if name in ("__getitem__", "__setitem__"):  # indices may come from the CPU
                assert isinstance(arguments[0], OnDevice), "a CPU's tensor is indexed from the device"
                tensors = [value for value in arguments[2:] if isinstance(value, torch.Tensor) and value.ndim]
            strays = [tensor for tensor in tensors if tensor.ndim and not isinstance(tensor, OnDevice)]
            assert not strays or name in (*_MAY_MIX, "__setitem__"), f"{name} mixes two devices"

        goes = any(map(_is_device, leaves))
        comes = name == "cpu" or (
            name == "to" and any(str(leaf) == "cpu" for leaf in leaves[1:] if not torch.is_tensor(leaf))
        )
        arguments, options = tree_map(lambda leaf: "cpu" if _is_device(leaf) else leaf, (arguments, options))
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*arguments, **options)
            if name in ("__get__", "__set__", "__deepcopy__") and not isinstance(result, torch.Tensor):
                return result
            kind = OnDevice if goes or (is_there and not comes) else torch.Tensor
            if (is_there or goes) and not (
                name == "copy_" or (name == "__get__" and function.__self__.__name__ == "grad")
            ):
                result = tree_map_only(torch.Tensor, lambda one: _as(one, kind), result)
        return result


def _as(tensor, kind):
    assert kind is not OnDevice or tensor.dtype != torch.float64, "MPS has no float64"
    return tensor if type(tensor) is kind else tensor.as_subclass(kind)


@contextmanager
def stand_in_device():
    """Within it, `auto` is the stand-in."""
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    try:
        with (
            mock.patch.object(hardware, "find_device", lambda name: DEVICE),
            mock.patch.object(torch.mps, "manual_seed"),
            _Rules(),
        ):
            yield
    finally:
        torch.__future__.set_overwrite_module_params_on_conversion(False)
