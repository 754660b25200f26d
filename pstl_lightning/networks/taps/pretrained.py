"""Give a Hugging Face model the taps that ``save_pretrained`` wrote and ``from_pretrained`` left out."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pstl_lightning.networks.taps.hooks import Taps
from pstl_lightning.networks.taps.weights import TAP_PARAMETERS

log = logging.getLogger(__name__)

_SHARD = re.compile(r"-\d{5}-of-\d{5}")

Saved = dict[str, Path]
"""One saved model: the file of each tensor."""


def load_pretrained_taps(taps: Taps) -> None:
    """Take the taps that were saved with the network's present weights, where it says that it came from.

    The model does not record its revision, variant or subfolder, so its weights tell which it was.
    """
    source = str(getattr(taps.network, "name_or_path", None) or "")
    if not source or any(tensor.is_meta for tensor in taps.network.parameters()):
        return
    models = [saved for folder in _folders(source) for saved in _saved_models(folder)]
    tapped = [saved for saved in models if saved.keys() >= set(TAP_PARAMETERS)]
    if not tapped:
        return
    own = next((saved for saved in models if _has_weights_of(taps, saved)), None)
    if own is not None and own not in tapped:
        return
    found = {name: _read(own or tapped[0], name) for name in TAP_PARAMETERS}
    if own is not None and taps.weights.can_hold(found["tap_weight"].shape):
        # Some models rename what their load_state_dict is given.
        for name, values in found.items():
            taps.weights.put(name, values.to(taps.weights.weight))
        taps.refresh()
    elif any(tensor.any() for tensor in found.values()):
        log.warning(
            f"The taps saved in {source} belong to another head or other weights than this "
            f"{type(taps.network).__name__} has, so its own start from zero."
        )


def _folders(source: str) -> list[Path]:
    """Return the folder, or the hub's cached revisions with the main one first, and then their subfolders."""
    if Path(source).is_dir():
        roots = [Path(source)]
    else:
        try:
            config = huggingface_hub.try_to_load_from_cache(source, "config.json")
        except ValueError:  # No name on the hub, but a folder that is gone.
            return []
        if not isinstance(config, str):
            return []
        main = Path(config).parent
        roots = [main, *sorted(set(main.parent.iterdir()) - {main})]
    return [*roots, *(folder for root in roots for folder in sorted(root.glob("*/")))]


def _saved_models(folder: Path) -> Iterator[Saved]:
    variants: dict[str, Saved] = {}
    for path in sorted(folder.glob("model*.safetensors"), key=lambda path: (len(path.suffixes), path)):
        try:
            with safe_open(path, "pt") as file:
                variants.setdefault(_SHARD.sub("", path.name), {}).update(dict.fromkeys(file.keys(), path))
        except (OSError, SafetensorError):  # Then the model did not come from this file.
            continue
    yield from variants.values()


def _has_weights_of(taps: Taps, saved: Saved) -> bool:
    """Tell whether all that has the same name is the same, and the head is there under any name."""
    own = {name: it for name, it in taps.network.named_parameters() if name not in TAP_PARAMETERS}
    if not all(_is_same(_read(saved, name), own[name]) for name in own.keys() & saved.keys()):
        return False
    head = taps.head.weight
    return isinstance(head, Tensor) and any(_is_same(_read(saved, name), head) for name in saved)


def _is_same(saved: Tensor, own: Tensor) -> bool:
    return saved.shape == own.shape and torch.equal(saved.to(own), own)


def _read(saved: Saved, name: str) -> Tensor:
    with safe_open(saved[name], "pt") as file:
        tensor: Tensor = file.get_tensor(name)
    return tensor
