import lightning.pytorch
import pytest
import pytorch_lightning as pl
from torchmetrics.classification import BinaryAccuracy

from pstl_lightning import InputError, TransferDataModule, TransferModule
from pstl_lightning.contracts import data_hooks, module_hooks, overridden


@pytest.mark.parametrize("base", [TransferModule, pl.LightningModule, lightning.pytorch.LightningModule])
def test_a_module_keeps_its_own_members_and_gets_the_other_defaults(base):
    class Mine(base):
        monitor = "val_cost"

        def adapt_to(self, datamodule):
            self.met = datamodule

    module = Mine()
    hooks = module_hooks(module)
    hooks.attach_to("data")

    assert module.met == "data"
    assert (hooks.monitor, hooks.monitor_mode, hooks.trainer_defaults("target", "pstl")) == (
        "val_cost",
        None,
        {},
    )
    assert overridden(hooks.adapt_to) == module.adapt_to and overridden(hooks.search_fitness) is None


def test_a_plain_modules_own_names_are_not_taken_for_the_contracts(caplog):
    class Mine(pl.LightningModule):
        model = metrics = None

        def __init__(self):
            super().__init__()
            self.metric = BinaryAccuracy()

    assert module_hooks(Mine()).metric is None and not caplog.records


@pytest.mark.parametrize(
    ("base", "name", "meant"),
    [
        (TransferDataModule, "pair_wth", "pair_with"),
        (TransferModule, "adpat_to", "adapt_to"),
        (TransferModule, "search_parameter", "search_parameters"),
    ],
)
def test_a_misspelt_member_is_refused_where_the_class_is_defined(base, name, meant):
    with pytest.raises(InputError, match=f"Mine.{name} looks like a misspelt {meant}"):
        type("Mine", (base,), {name: print})


def test_a_plain_class_is_refused_if_data_could_leak_and_else_warned(caplog):
    with pytest.raises(InputError, match="misspelt pair_with"):
        data_hooks(type("Mine", (pl.LightningDataModule,), {"pair_wth": print})())
    with pytest.raises(InputError, match="misspelt anonymise"):
        module_hooks(type("Mine", (pl.LightningModule,), {"anonymize": print})())

    module_hooks(type("Mine", (pl.LightningModule,), {"expert_weights": print})())
    assert "misspelt export_weights" in caplog.text
