"""What makes the baselines fair to a module that has no hooks: a new start, a head and a grid of rates."""

from collections.abc import Callable, Iterator, Mapping

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from pstl_lightning.callbacks.best_weights import is_better
from pstl_lightning.errors import InputError

_STEP, _MOST_STEPS = 4.0, 3
"""The grid multiplies the module's rates by powers of ``_STEP``."""


def loaded_weights(one: nn.Module, other: nn.Module) -> list[str]:
    """Return the parameters that two modules, built under different seeds, cannot have drawn at random."""
    others = dict(other.named_parameters())
    return [
        name
        for name, values in one.named_parameters()
        if _varies(values) and name in others and values.equal(others[name])
    ]


def _varies(values: Tensor) -> bool:
    return not is_lazy(values) and values.numel() > 1 and bool((values != values.flatten()[0]).any())


def draw_anew(module: nn.Module, loaded: list[str]) -> None:
    """Have each layer draw its weights again.

    Raises:
        InputError: If any of the ``loaded`` parameters would stay, or could not learn.
    """
    before = {name: module.get_parameter(name).detach().clone() for name in loaded}
    # A parent may draw its children's weights in its own way, so it comes after them.
    for layer in reversed(list(module.modules())):
        if type(layer).__module__.startswith("torch.ao."):
            raise InputError("its quantised layers cannot be drawn anew")
        if reset := getattr(layer, "reset_parameters", None) or getattr(layer, "_reset_parameters", None):
            reset()
    for name, values in before.items():
        if not module.get_parameter(name).requires_grad:
            raise InputError(f"{name} is loaded and frozen")
        if module.get_parameter(name).equal(values):
            raise InputError(f"{name} is loaded, and its layer has no reset_parameters")


def possible_heads(module: nn.Module) -> list[str]:
    """Return the parameters of the layers that can end a network. The last of them to run is its head."""
    return [
        name
        for path, layer in module.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d)
        for name, _ in layer.named_parameters(path, recurse=False)
    ]


def reads_one_token(module: nn.Module) -> bool:
    """Tell whether the module holds one of Hugging Face's heads, which read a single token."""
    return any(type(layer).__name__.endswith("ForSequenceClassification") for layer in module.modules())


def best_of(scores: Mapping[float, float | None], mode: str) -> float:
    """Return the first key with the best score."""
    best = next(iter(scores))
    for key, score in scores.items():
        if is_better(score, scores[best], mode):
            best = key
    return best


def widening_grid(favoured: Callable[[], float]) -> Iterator[float]:
    """Yield factors around 1, and further ones for as long as the outermost is the ``favoured`` one."""
    yield from (1.0, 1 / _STEP, _STEP)
    for step in (1 / _STEP, _STEP):
        for power in range(1, _MOST_STEPS):
            if favoured() == step**power:
                yield step ** (power + 1)


def is_outermost(factor: float) -> bool:
    """Tell whether the widening grid has nothing beyond ``factor``."""
    return factor in (_STEP**_MOST_STEPS, _STEP**-_MOST_STEPS)
