"""What the stages ask of a module and a DataModule, with the defaults for whatever they leave out."""

import difflib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any, TypeVar, cast

from pytorch_lightning import LightningDataModule, LightningModule
from torch import Tensor, nn

from pstl_lightning.errors import InputError
from pstl_lightning.readout import Targets
from pstl_lightning.search import DatasetMetric

Hook = TypeVar("Hook", bound=Callable[..., Any])


@dataclass(frozen=True)
class Exportable:
    """What ``export`` traces for ONNX and ``.pt2``.

    Example::

        Exportable(self.net, (torch.randn(2, 6),), ["logits"], {"classes": json.dumps(names)})

    Args:
        network: What the file computes.
        inputs: An example of its arguments, by position or by name. Each tensor's first axis is the batch.
        outputs: The names of the outputs, for ONNX.
        metadata: Text that is stored in the file.
    """

    network: nn.Module
    inputs: tuple[Any, ...] | dict[str, Any]
    outputs: Sequence[str] = ()
    metadata: dict[str, str] = field(default_factory=dict)


class TransferModule(LightningModule):
    """A LightningModule with the hooks that ``fit`` and ``compare`` call. Override those that you need.

    The stages are ``source``, ``probe``, ``search`` and ``target``. Each builds a fresh module, loads the
    earlier weights, and calls ``adapt_to`` and ``begin_stage``.

    Example::

        class Classifier(TransferModule):
            metric, mode = "accuracy", "max"

            def search_fitness(self, batch):
                return F.cross_entropy(self(batch[0]), batch[1], reduction="none")

    Raises:
        InputError: Where a subclass is defined, if it has what looks like a misspelt member.
    """

    metric: str | None = None
    """The name of the headline metric: ``test_step`` logs ``test_<metric>``. None picks a logged value."""
    mode: str | None = None
    """``max`` or ``min``: whether it should be high or low. None asks ``higher_is_better``, then its name."""
    monitor: str | None = None
    """The logged value that stops training early, and picks the epoch and rate. None picks a logged value."""
    monitor_mode: str | None = None
    """``max`` or ``min``. None is settled as for ``mode``."""
    default_method: str = "search"
    """What ``fit`` runs when it is given no method."""
    unsuited_methods: Sequence[str] = ()
    """The methods that make no sense for this module."""
    batch_kind: str | None = None
    """What its batches hold, such as ``images``. A DataModule that names another kind is refused."""
    scores_in_conclude: bool = False
    """Whether ``conclude`` returns ``test`` and ``test_full``, so that the ``test`` command calls it too."""
    pretrained: bool = False
    """Whether the module's own weights serve when the config has no source."""
    learning_rates: Sequence[float] | None = None
    """The target stage trains once with each as ``learning_rate``, and keeps what validates best.

    With None, and no ``trainer_defaults``, it tries multiples of the optimizer's own rates.
    """
    learning_rate: float
    search_parameters: str | list[str] | None = None
    """Name patterns of the parameters to search when the user gives none. None searches all."""
    baselines: Sequence[str] = ()
    """Names of further rows for ``compare``, which ``run_baseline`` runs."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _check_spelling(cls, TransferModule)  # type: ignore[arg-type]

    def adapt_to(self, datamodule: LightningDataModule) -> None:
        """Build the network for this data, or fit a trained one to it.

        The DataModule is set up by then. A second call must change nothing.
        """

    def attach_to(self, datamodule: LightningDataModule) -> None:
        """Get ready for ``validate`` or ``test``. Override it if adapting would change trained outputs."""
        self.adapt_to(datamodule)

    def begin_stage(self, stage: str, method: str) -> None:
        """Freeze layers or set a budget. ``method`` is the one that ends with this stage."""

    def trainer_defaults(self, stage: str, method: str) -> dict[str, Any]:
        """Return Trainer arguments, ``patience`` and ``keep_last``, for what the config leaves unset.

        With ``keep_last`` and no ``patience``, the last epoch is kept in place of the best, as suits a rate
        that falls to zero.
        """
        return {}

    def search_fitness(self, batch: Any) -> Tensor:
        """Return a value per sample, or one number; lower is better. Without it, the training loss serves.

        What it does to buffers, or appends to the module's lists, is undone.
        """
        raise NotImplementedError

    def search_targets(self, batch: Any) -> Targets | None:
        """Return what the head should give for a batch, as ``Classes``, ``Labels`` or ``Numbers``.

        A readout takes them if the fitness is their loss. Otherwise it finds targets by trying outputs.
        """

    def search_metric(self) -> DatasetMetric | None:
        """Return a metric of the whole data set for the search to follow, after the fitness."""

    def fit_probe(self, datamodule: LightningDataModule) -> None:
        """Fit only the output layer. Without it, the probe is a regression on that layer's inputs.

        The module is on its device, and the data is not.
        """

    def run_baseline(self, name: str, datamodule: LightningDataModule, folder: Path) -> dict[str, Any]:
        """Run one of ``baselines``, and return at least its ``test`` and ``test_full``."""
        raise InputError(f"The model lists the baseline {name}, but has no run_baseline. Define it.")

    def end_method(self, method: str, datamodule: LightningDataModule) -> bool:
        """Calibrate a method's final weights, say, and tell if they changed.

        Every rank calls it before the method is scored. Changed weights are saved as the method's model,
        and no stage starts from them.
        """
        return False

    def conclude(self, datamodule: LightningDataModule, folder: Path) -> dict[str, Any] | None:
        """Write a scored method's files to ``folder``, and return entries for ``results.json``.

        Rank 0 calls it. Numbers become columns of the table, and each PNG goes into the report and to W&B.
        """

    def import_weights(self, state_dict: dict[str, Tensor], metadata: dict[str, str]) -> None:
        """Take the tensors and metadata of a weights file that is not one of this module's checkpoints."""
        self.load_state_dict(state_dict, strict=self.strict_loading)

    def export_weights(self) -> tuple[dict[str, Tensor], dict[str, str]]:
        """Return the tensors and metadata for a safetensors file."""
        return self.state_dict(), {}

    def anonymise(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Return one of this module's checkpoints without the private data that W&B must not get."""
        return checkpoint

    def export_model(self) -> Exportable | None:
        """Return what ONNX and ``.pt2`` files hold. None means ``forward``, on ``example_input_array``."""


class TransferDataModule(LightningDataModule):
    """A LightningDataModule with the hooks that ``fit`` and ``compare`` call. It is set up once a seed.

    Example::

        class Cohort(TransferDataModule):
            def pair_with(self, source):
                source.barred = self.held_out_ids

    Raises:
        InputError: Where a subclass is defined, if it has what looks like a misspelt hook.
    """

    batch_kind: str | None = None
    """What its batches hold, such as ``images``. A module that names another kind is refused."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _check_spelling(cls, TransferDataModule)  # type: ignore[arg-type]

    def pair_with(self, source: LightningDataModule) -> None:
        """Agree with the source on what is held out. It is called on the target, before either is set up."""

    def read_for(self, model: type[LightningModule]) -> None:
        """Learn the class of the model, if that decides how the data is read. It is called before setup."""

    def full_test_dataloader(self) -> Any:
        """Return all held-out data, which is scored as ``test_full``. The default is the test set."""
        return self.test_dataloader()

    def fingerprint(self) -> str | None:
        """Return a text that changes when the data does, for a resume to check. None has samples read."""

    @property
    def _running_module(self) -> LightningModule | None:
        """The module that a Trainer is running on this data right now."""
        return (
            self.trainer.lightning_module if self.trainer and self.trainer.state.status == "running" else None
        )


def module_hooks(module: object) -> TransferModule:
    """Return the contract's members for any LightningModule: its own, or else the defaults.

    Call hooks on the result, and give Lightning the module itself: ``module_hooks(module).adapt_to(data)``.
    """
    return cast(TransferModule, _Adapter(module, TransferModule))


def data_hooks(data: object) -> TransferDataModule:
    """Return the same for any DataModule: ``data_hooks(data).full_test_dataloader()``."""
    return cast(TransferDataModule, _Adapter(data, TransferDataModule))


def overridden(hook: Hook) -> Hook | None:
    """Return ``hook`` unless it is the default: ``overridden(module_hooks(module).search_fitness)``."""
    return None if getattr(hook, "__module__", None) == __name__ else hook


class _Adapter:
    """It goes by names alone, so the object may come from either Lightning package."""

    def __init__(self, own: object, contract: type) -> None:
        _check_spelling(type(own), contract)  # type: ignore[arg-type]
        self._own, self._contract = own, contract

    def __getattr__(self, name: str) -> Any:
        member, default = getattr(self._own, name, None), vars(self._contract).get(name)
        if isinstance(default, FunctionType) and not callable(member):
            member = None
        # A plain module's metric is often a torchmetrics object, which names nothing.
        if member is not None and (isinstance(member, str) or name not in ("metric", "mode", "monitor")):
            return member
        return MethodType(default, self) if isinstance(default, FunctionType) else default


@cache
def _check_spelling(kind: type, contract: type) -> None:
    """A plain class may have a like name by chance, so it only gets a warning unless data could leak."""
    members = {name: it for name, it in vars(contract).items() if not name.startswith("_")}
    # Attributes of one word are left out: model is no misspelt mode.
    unset = [n for n, it in members.items() if ("_" in n or callable(it)) and getattr(kind, n, it) is it]
    for name in sorted({name for name in dir(kind) if name[0] != "_"} - {*dir(contract), "learning_rate"}):
        for meant in difflib.get_close_matches(name, unset, n=1, cutoff=0.85):
            message = f"{kind.__name__}.{name} looks like a misspelt {meant}. Rename it, or define both."
            if issubclass(kind, contract) or meant in ("pair_with", "anonymise"):
                raise InputError(message)
            logging.getLogger(__name__).warning(message)
