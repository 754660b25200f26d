"""Stands in for a device without float64, such as Apple's GPUs, by following what comes from parameters."""

import sys
import traceback
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary


class Float64Watch(TorchFunctionMode):
    """``places`` gets each line that makes or uses float64 on the network's device.

    Parameters are on the device, and so is whatever is computed from them or sent to a ``torch.device``,
    until ``.cpu()`` or ``.to("cpu")``. The ``device`` of a tensor that is not there does not count.
    """

    def __init__(self):
        super().__init__()
        self.places = set()
        self._on_device, self._host = WeakIdKeyDictionary(), torch.device("cpu")

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.device):
            return result if result.type == "meta" or self._is_there(args[0]) else self._host
        if not isinstance(result, Tensor | tuple) or function is Tensor.__setitem__:
            return result
        if sys._getframe(1).f_code.co_name.startswith("_rebuild"):  # torch.load, to the CPU.
            return result
        given = tree_leaves((args, kwargs))
        if function is Tensor.cpu or any(self._is_host(it) for it in given):
            return result.view_as(result) if any(result is it for it in given) else result
        if function is Tensor.copy_:  # It crosses devices.
            given = given[:1]
        if function in (Tensor.to, Tensor.type_as):
            given = [it for it in given[1:] if isinstance(it, Tensor | torch.device)] or given
            result = result.view_as(result) if result is args[0] and not self._is_there(result) else result
        if any(isinstance(it, torch.device) or self._is_there(it) for it in given):
            for tensor in filter(torch.is_tensor, tree_leaves(result)):
                self._on_device[tensor] = True
                if tensor.dtype in (torch.float64, torch.complex128):
                    self.places.add(_caller())
        return result

    def _is_there(self, value):
        return isinstance(value, nn.Parameter) or (isinstance(value, Tensor) and value in self._on_device)

    def _is_host(self, value):
        return value is self._host or (isinstance(value, str) and value == "cpu")


def _caller():
    frames = [frame for frame in traceback.extract_stack() if frame.filename != __file__]
    libraries = (sys.prefix, sys.base_prefix)
    own = next(frame for frame in reversed(frames) if not frame.filename.startswith(libraries))
    return f"{Path(*Path(own.filename).parts[-3:])}:{own.lineno}"
