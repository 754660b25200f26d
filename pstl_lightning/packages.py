"""``pytorch_lightning`` and ``lightning.pytorch``: the same code, whose classes do not mix."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import pytorch_lightning
from pytorch_lightning.callbacks import Callback, Checkpoint

PACKAGES: list[Any] = [pytorch_lightning]
"""Those that are installed."""
if find_spec("lightning"):
    PACKAGES.append(import_module("lightning.pytorch"))
MISCONFIGURED: tuple[type[Exception], ...] = tuple(
    package.utilities.exceptions.MisconfigurationException for package in PACKAGES
)

if TYPE_CHECKING:
    EitherCallback = Callback
    EitherCheckpoint = Checkpoint
else:

    class EitherCallback(*(package.Callback for package in PACKAGES)):
        """A callback to both packages."""

    class EitherCheckpoint(*(package.callbacks.Checkpoint for package in PACKAGES)):
        """A checkpoint callback to both packages."""


def package_of(owner: object) -> Any:
    """Return the package of a module, a DataModule or a Trainer, or of such a class."""
    kind = owner if isinstance(owner, type) else type(owner)
    owners = (p for p in PACKAGES if issubclass(kind, p.LightningModule | p.LightningDataModule | p.Trainer))
    return next(owners, pytorch_lightning)


def defines(owner: object, hook: str) -> bool:
    """Tell whether a module or a DataModule has its own version of one of Lightning's hooks."""
    return bool(package_of(owner).utilities.model_helpers.is_overridden(hook, owner))
