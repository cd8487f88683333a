"""A stand-in for a GPU. It shows that tensors are on the right device, and nothing about CUDA's own kernels."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

CUDA = torch.device("cuda:0")
CROSSING = "copy_", "__set__", "__getitem__", "_has_compatible_shallow_copy_type"  # which may span two devices


def tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def marked(storage: Any) -> bool:
    return hasattr(storage, "on_second_device")


class SecondDevice(TorchFunctionMode):
    """Within it, "cuda" is ordinary memory with a mark on it. Results inherit the mark, and files record it.

    As on a GPU, a marked tensor cannot meet an unmarked one, or become a NumPy array.
    """

    def __enter__(self) -> Any:
        self.tags = mock.patch(
            "torch.serialization.location_tag", lambda storage: "cuda:0" if marked(storage) else "cpu"
        )
        self.tags.start()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self.tags.stop()
        super().__exit__(*error)

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        name = function.__name__
        if name == "_parse_to":
            return function(*args, **kwargs)
        if name == "cuda":
            if torch.device(args[1]).type != "cuda":
                raise RuntimeError("Invalid device, must be cuda device")
            return self.__torch_function__(torch.Tensor.to, types, args)
        inputs = tensors([args, list(kwargs.values())])
        there = any(marked(tensor.untyped_storage()) for tensor in inputs)
        if there and function == torch.Tensor.device.__get__:
            return CUDA
        if there and name in ("numpy", "__array__"):
            raise RuntimeError("A tensor on another device cannot become a NumPy array")
        if there and name not in CROSSING and any(t.ndim and not marked(t.untyped_storage()) for t in inputs):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")

        asked = "cpu" if name == "cpu" else kwargs.get("device")
        if name == "to" and len(args) > 1 and isinstance(args[1], str | torch.device):
            asked, args = args[1], (args[0], "cpu", *args[2:])
        if kwargs.get("device"):
            kwargs["device"] = "cpu"
        result = function(*args, **kwargs)
        if asked and (torch.device(asked).type == "cuda") != there:
            result, there = result.clone(), not there  # a copy, across the devices
        if there and name != "copy_":
            for tensor in tensors(result):
                vars(tensor.untyped_storage())["on_second_device"] = True
        return result
