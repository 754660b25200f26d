"""The taps in a state dict."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from pstl_lightning.networks.taps.hooks import Taps
from pstl_lightning.networks.taps.weights import TAP_PARAMETERS


def is_tap(name: str) -> bool:
    """Tell whether :func:`add_taps` added the parameter of this name."""
    return name.rpartition(".")[2] in TAP_PARAMETERS


def without_idle_taps(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a state dict without its taps if none has moved, so that the bare architecture loads it."""
    idle = not any(tensor.any() for name, tensor in weights.items() if is_tap(name))
    return {name: tensor for name, tensor in weights.items() if not (idle and is_tap(name))}


class StateDictHooks:
    """Let a network load taps of any layout, or all the weights of the bare network, which zero the taps."""

    def __init__(self, taps: Taps) -> None:
        self._taps = taps
        self._prefix = ""

    def register(self) -> None:
        """Hook the taps' network."""
        network = self._taps.network
        network.register_state_dict_pre_hook(self._before_saving)
        network.register_load_state_dict_pre_hook(self._before_loading)
        network.register_load_state_dict_post_hook(self._after_loading)

    def _before_saving(self, *_: object) -> None:
        self._taps.follow_head()

    def _before_loading(self, _: nn.Module, given: Mapping[str, Any], prefix: str, *__: object) -> None:
        self._taps.follow_outputs()
        self._prefix = prefix
        weights, saved = self._taps.weights, given.get(f"{prefix}tap_weight")
        if (
            isinstance(saved, Tensor)
            and saved.shape != weights.weight.shape
            and weights.can_hold(saved.shape)
        ):
            weights.put("tap_weight", weights.weight.new_zeros(saved.shape))

    def _after_loading(self, _: nn.Module, incompatible: Any) -> None:
        own = {self._prefix + name for name in TAP_PARAMETERS}
        missing: list[str] = incompatible.missing_keys
        if {name for name in missing if name.startswith(self._prefix)} == own:
            missing[:] = [name for name in missing if name not in own]
            self._taps.weights.clear(len(self._taps.weights.weight))
        self._taps.refresh()
