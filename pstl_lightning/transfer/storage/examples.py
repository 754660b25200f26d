"""An example of a network's arguments, at other batch sizes and lengths."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

Length = dict[int, int]
"""The axes that have one length, by the place of their tensor among the arguments."""


class Example(NamedTuple):
    """A call's arguments. The first axis of each tensor is the batch."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, inputs: tuple[Any, ...] | dict[str, Any]) -> "Example":
        return cls((), inputs) if isinstance(inputs, dict) else cls(inputs, {})

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_in(self)

    def give_to(self, network: Callable[..., Any]) -> Any:
        return network(*self.args, **self.kwargs)

    def with_batch(self, size: int) -> "Example":
        return Example(*tree_map_only(Tensor, lambda it: _resized(it, 0, size) if it.ndim else it, self))

    def with_other(self, length: Length) -> "Example":
        """Return the example at about half this length, or at twice a very short one."""
        places = iter(range(len(self.tensors)))

        def resize(tensor: Tensor) -> Tensor:
            if (axis := length.get(next(places))) is None:
                return tensor
            size = tensor.shape[axis]
            return _resized(tensor, axis, size // 2 + 1 if size > 3 else 2 * size)

        return Example(*tree_map_only(Tensor, resize, self))

    def free_lengths(self, network: Callable[..., Any]) -> list[Length]:
        """Return the lengths of sequences that ``network`` also takes at another size."""
        return [length for length in self._lengths() if self.with_other(length)._suits(network)]

    def _lengths(self) -> list[Length]:
        """Sequences are (batch, length) integers or have three axes. A table's columns are no length."""
        tensors = self.tensors
        by_size: dict[tuple[int, int], Length] = defaultdict(dict)
        for place, tensor in enumerate(tensors):
            for axis in range(1, tensor.ndim if tensor.ndim <= 3 else 1):
                by_size[axis, tensor.shape[axis]][place] = axis
        return [
            length
            for (_, size), length in by_size.items()
            if size > 1 and any(tensors[at].ndim == 3 or not tensors[at].is_floating_point() for at in length)
        ]

    def _suits(self, network: Callable[..., Any]) -> bool:
        try:
            self.give_to(network)
        except Exception:  # A network refuses a wrong shape in any way.
            return False
        return True


def tensors_in(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _resized(tensor: Tensor, axis: int, size: int) -> Tensor:
    return tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])
