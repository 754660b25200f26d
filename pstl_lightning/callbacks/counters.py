"""The counters and running sums that a module keeps in plain attributes."""

from collections import deque
from collections.abc import MutableMapping
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn

_SMALL = 4096
"""Anything larger is data, not a counter."""


class Counters:
    """Remembers the numbers on a module, in its containers, and in helpers such as an average meter."""

    def __init__(self, module: nn.Module, stock: set[str]) -> None:
        self._saved: list[tuple[MutableMapping[Any, Any], dict[Any, Any], bool]] = []
        self._lists: list[tuple[list[Any], int]] = []
        self._tensors: list[tuple[Tensor, Tensor]] = []
        own = {name: value for name, value in vars(module).items() if name not in stock}
        self._remember(vars(module), own, closed=False)
        for value in own.values():
            if isinstance(value, dict) and len(value) <= _SMALL:
                self._remember(value, value, closed=True)
            elif hasattr(value, "__dict__") and not callable(value):
                self._remember(vars(value), vars(value), closed=False)

    def _remember(self, holder: MutableMapping[Any, Any], values: dict[Any, Any], closed: bool) -> None:
        """A ``closed`` holder also loses the keys that are added to it."""
        kept = {key: _copied(value) for key, value in values.items() if closed or _is_counter(value)}
        self._lists += [(value, len(value)) for value in values.values() if type(value) is list]
        self._tensors += [
            (it, it.clone()) for it in kept.values() if isinstance(it, Tensor) and _is_counter(it)
        ]
        self._saved.append((holder, kept, closed))

    def restore(self) -> bool:
        """Put everything back, and tell whether anything may have changed."""
        changed = False
        for items, length in self._lists:
            changed |= len(items) != length
            del items[length:]
        for holder, values, closed in self._saved:
            for key in holder.keys() - values.keys() if closed else ():
                del holder[key]
                changed = True
            for key, value in values.items():
                if not _same(holder.get(key), value):
                    holder[key], changed = value, True
        for tensor, saved in self._tensors:
            tensor.copy_(saved)
        return changed or bool(self._tensors)


def _is_counter(value: Any) -> bool:
    if isinstance(value, Tensor):
        return (
            value.numel() <= _SMALL
            and not value.requires_grad
            and value.layout == torch.strided
            and value.is_contiguous()
        )
    if isinstance(value, set | deque):
        return len(value) <= _SMALL
    return isinstance(value, int | float) and not isinstance(value, bool)


def _copied(value: Any) -> Any:
    return copy(value) if isinstance(value, set | deque) and _is_counter(value) else value


def _same(now: Any, before: Any) -> bool:
    if isinstance(before, set | deque):
        return (
            type(now) is type(before)
            and len(now) == len(before)
            and set(map(id, now)) == set(map(id, before))
        )
    return now is before
