"""The hooks that show a network's forward passes to its taps."""

import inspect
import logging
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pstl_lightning.errors import InputError
from pstl_lightning.networks.taps.checkpointing import OwedGradients, is_in_backward_pass
from pstl_lightning.networks.taps.layers import MOST_CALLS, Site, find_new_head, is_inside, plan_taps
from pstl_lightning.networks.taps.masks import WINDOWED, MaskArgument, Masks, find_mask_argument
from pstl_lightning.networks.taps.outputs import Adder
from pstl_lightning.networks.taps.pooling import sizes
from pstl_lightning.networks.taps.reading import Learnt, Reader, Reading
from pstl_lightning.networks.taps.weights import TapWeights, Use

log = logging.getLogger(__name__)


@dataclass
class _Pass:
    """What one thread has seen since the network was called, or since the head last ran."""

    masks: Masks
    reader: Reader | None
    adder: Adder | None
    is_whole: bool = False
    """Whether it began with a call of the network itself."""
    calls: dict[int, int] = field(default_factory=dict)


class Taps:
    """The taps of one network."""

    def __init__(self, network: nn.Module, head: str) -> None:
        self.network = network
        self._arguments = list(inspect.signature(network.forward).parameters)
        self._passes: dict[int, _Pass] = {}
        self._owed = OwedGradients()
        self._reading: Reading | None = None
        self._reads_per_position = False
        self._paused = False
        self._use = Use({})
        network.register_forward_pre_hook(self._begin, with_kwargs=True)
        self.attach(head)

    @property
    def head(self) -> Any:
        """The output layer."""
        if not self.follow_head():
            raise InputError(
                f"The head {self.head_name!r} of {type(self.network).__name__} was replaced after add_taps, "
                "by something with no linear layer. Call add_taps on the network that holds the new head."
            )
        return self.network.get_submodule(self.head_name)

    @property
    def head_site(self) -> Site:
        """Where the head's own inputs are read."""
        return Site(len(self.taps) - 1, 0)

    def is_final(self, site: Site) -> bool:
        """Tell whether a site reads the network's last features."""
        return self.taps[site.tap].final and site.call == self._learnt.last_calls.get(site.tap, 0)

    @contextmanager
    def reading(self, per_position: bool = False) -> Iterator[Reading]:
        """Read every layer, and yield what the next forward pass shows.

        A batch with as many samples as positions does not show which axis is which. Read another first.

        Args:
            per_position: Read the layers that have the head's positions at each of them, and pool nothing.
        """
        self._reading = Reading()
        self._reads_per_position = per_position
        self._passes.clear()
        try:
            yield self._reading
        finally:
            self._reading = None
            self._passes.clear()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Neither read nor add anything."""
        self._paused = True
        try:
            yield
        finally:
            self._paused = False
            self._passes.clear()

    def make_room(self, sites: Iterable[Site], per_position: bool) -> None:
        """Grow ``tap_weight`` in place to hold sites that were read. A new mode starts from zeros."""
        sites, learnt, weight = list(sites), self._learnt, self.weights.weight
        is_swapped = any(learnt.swapped.get((site, per_position)) for site in sites)
        is_irregular = any(site.call or site.tap in learnt.irregular for site in sites)
        if per_position or is_swapped or is_irregular or weight.ndim > 2:
            calls = max([learnt.most_calls, *(site.call + 1 for site in sites)])
            self.weights.grow(1 + is_swapped, calls, per_position, learnt.last_calls)
        self.refresh()

    def weight_at(self, weight: Tensor, site: Site) -> Tensor:
        """Return the (outputs, columns) view of a tensor like ``tap_weight`` that belongs to a site.

        Its leading columns multiply the site's features.
        """
        swapped = self._learnt.swapped.get((site, self.weights.is_per_position(weight)), False)
        return self.weights.columns(weight, site, swapped)

    def refresh(self) -> None:
        """Note which taps have weights. Compiled and exported code cannot look for itself."""
        self._use = use = self.weights.use()
        self._learnt.swapped |= {(site, use.per_position): swapped for site, swapped in use.sites.items()}

    def select_outputs(self, rows: Sequence[int | None]) -> None:
        """Follow the head, whose output ``i`` is now a copy of output ``rows[i]``, or new if that is None."""
        self.weights.select_outputs(rows)
        self.refresh()

    def attach(self, head: str) -> None:
        """Add to the layer of this name, with weights of zero."""
        if self._use.changes_outputs:
            log.warning(f"{type(self.network).__name__} has a new head, so its taps start again from zero.")
        self.head_name = head
        self.taps = plan_taps(self.network, head)
        layer: Any = self.network.get_submodule(head)
        self.weights = TapWeights(self.network, self.taps, int(layer.out_features))
        self._learnt = Learnt()
        self._passes.clear()
        self._remove_hooks()
        self._hook_masks()
        for index, tap in enumerate(self.taps):
            tapped = self.network.get_submodule(tap.layer)
            if tap.reads_output:
                tapped.register_forward_hook(partial(self._see_output, index))
            else:
                tapped.register_forward_pre_hook(partial(self._see_inputs, index), with_kwargs=True)
        layer.register_forward_hook(self._finish)
        self.refresh()

    def follow_head(self) -> bool:
        """Move to a layer that has replaced the head. Return whether there is a head.

        A head that was wrapped or quantised keeps its hooks, and so its taps.
        """
        try:
            if self._is_head(self.network.get_submodule(self.head_name)):
                return True
        except AttributeError:
            pass
        for name, layer in self.network.named_modules():
            if self._is_head(layer):
                self.head_name = name
                return True
        if (new := find_new_head(self.network, self.head_name)) is not None:
            self.attach(new)
        return new is not None

    def follow_outputs(self) -> None:
        """Start again if the head is new, or has been given another number of outputs."""
        if self.follow_head() and self.head.out_features != len(self.weights.weight):
            self.attach(self.head_name)

    def _is_head(self, layer: nn.Module) -> bool:
        return self._finish in layer._forward_hooks.values()

    def _remove_hooks(self) -> None:
        """Quantisation copies hooks to new layers, where their handles would not find them."""
        for layer in self.network.modules():
            for hooks in (layer._forward_pre_hooks, layer._forward_hooks):
                for key, hook in list(hooks.items()):
                    method = hook.func if isinstance(hook, partial) else hook
                    if getattr(method, "__self__", None) is self and method != self._begin:
                        del hooks[key]

    def _hook_masks(self) -> None:
        configs: dict[str, Any] = {}
        for name, layer in self.network.named_modules():
            if hasattr(getattr(layer, "config", None), "pad_token_id"):
                configs[name] = layer.config
            if isinstance(layer, nn.Embedding):
                around = [config for outer, config in configs.items() if is_inside(name, outer)]
                own = [it for it in around if getattr(it, "vocab_size", None) == layer.num_embeddings]
                layer.register_forward_pre_hook(partial(self._see_tokens, name, own[-1] if own else None))
            elif isinstance(layer, WINDOWED):
                layer.register_forward_hook(partial(self._see_windows, name))
            elif argument := find_mask_argument(name, layer):
                layer.register_forward_pre_hook(partial(self._see_mask, argument), with_kwargs=True)

    def _new_pass(self) -> _Pass:
        if not torch.compiler.is_compiling():
            self.refresh()
        state = self._passes[_thread()] = _Pass(Masks(), None, None)
        if self._reading and not self._paused:
            state.reader = Reader(self.taps, self._learnt, state.masks, self._reads_per_position)
        if self._use.changes_outputs and not self._paused:
            state.adder = Adder(self.taps, self.weights, self._use, state.masks)
        return state

    def _pass(self) -> _Pass | None:
        """Return this thread's pass, unless nothing wants it or a checkpoint is running layers again."""
        state = self._passes.get(_thread())
        if is_in_backward_pass() and not (state and state.is_whole):
            return None
        state = state or self._new_pass()
        return state if state.reader or state.adder else None

    def _begin(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            self.follow_outputs()
            if not is_in_backward_pass():
                self._owed.forget()
        state = self._new_pass()
        state.is_whole = True
        if state.reader or state.adder:
            names = [*self._arguments, *map(str, range(len(args)))]
            state.masks.note_inputs(dict(zip(names, args, strict=False)) | kwargs)

    def _see_mask(self, argument: MaskArgument, _: nn.Module, args: Any, kwargs: Any = None) -> None:
        if state := self._pass():
            is_positional = argument.position < len(args)
            given = args[argument.position] if is_positional else (kwargs or {}).get(argument.name)
            state.masks.note_argument(argument, given)

    def _see_tokens(self, name: str, config: Any, layer: Any, args: Any) -> None:
        if args and isinstance(args[0], Tensor) and (state := self._pass()):
            pad_token = None if config is None else config.pad_token_id
            state.masks.note_tokens(name, args[0], getattr(layer, "padding_idx", None), pad_token)

    def _see_windows(self, name: str, layer: nn.Module, args: Any, outputs: Any) -> None:
        if args and isinstance(outputs, Tensor) and (state := self._pass()):
            state.masks.note_windows(name, layer, args[0], outputs)

    def _see_inputs(self, index: int, _: nn.Module, args: Any, kwargs: Any = None) -> None:
        """Quantisation copies this hook without its wish for ``kwargs``."""
        named = kwargs or {}
        self._see(index, args[0] if args else named.get("input", named.get("query")))

    def _see_output(self, index: int, _: nn.Module, __: Any, output: Any) -> None:
        self._see(index, output)

    def _see(self, index: int, inputs: object) -> None:
        if not isinstance(inputs, Tensor):
            return
        if (state := self._pass()) is None:
            self._owed.pay(index, inputs)
            return
        tap, site = self.taps[index], Site(index, state.calls.get(index, 0))
        state.calls[index] = site.call + 1
        if self._reading and self._reading.head_calls:
            self._reading.late.append(tap.layer)
        if not inputs.is_nested and not (
            inputs.ndim > max(tap.axis, 0) and sizes(inputs)[tap.axis] == tap.channels
        ):
            return
        with _full_precision(inputs):
            if state.reader and site.call < MOST_CALLS:
                state.reader.see(site, inputs)
            if state.adder:
                state.adder.see(site, inputs)

    def _finish(self, _: nn.Module, __: Any, outputs: Tensor) -> Tensor | None:
        state = self._pass()
        self._passes.pop(_thread(), None)
        if state is None:
            if is_in_backward_pass() and self._use.changes_outputs and not self._paused:
                raise InputError(
                    f"A gradient checkpoint holds the head {self.head_name!r} without the whole network, so "
                    "the taps cannot be added again. Leave the head out of the checkpoint."
                )
            return None
        outputs = outputs.dequantize() if outputs.is_quantized else outputs
        if state.reader and self._reading:
            state.reader.finish(self._reading, outputs)
        if state.adder is None:
            return outputs
        self._check_calls(state)
        if outputs.requires_grad:
            for detached in state.adder.detached:
                self._owed.watch(detached)
        with _full_precision(outputs):
            return state.adder.finish(outputs)

    def _check_calls(self, state: _Pass) -> None:
        """Without a call of the network to count from, a stray call of a part would shift the others."""
        if state.is_whole or self._use.flat or (calls := self.weights.weight.shape[2]) == MOST_CALLS:
            return
        for site in self._use.sites:
            if state.calls.get(site.tap, 0) > calls:
                raise InputError(
                    f"{self.taps[site.tap].layer} ran more often before the head than it did in the search, "
                    "so the taps cannot tell its calls apart. Call the whole network, and not its parts."
                )


def _full_precision(tensor: Tensor) -> AbstractContextManager[object]:
    """Turn autocast off only where it is on, since an export with an empty such block cannot be loaded."""
    device = tensor.device.type
    is_on = not tensor.is_meta and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if is_on else nullcontext()


def _thread() -> int:
    return 0 if torch.compiler.is_compiling() else threading.get_ident()
