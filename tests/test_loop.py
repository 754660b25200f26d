"""The private Lightning names that the loop uses still exist, in both packages."""

import ast
import inspect
from importlib import import_module

import pytest

from pstl_lightning import loop
from tests.toys import QUIET, classifier


def private_attributes():
    tree = ast.parse(inspect.getsource(loop))
    defined = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    return sorted(name for name in used - defined if name.startswith("_") and not name.endswith("__"))


@pytest.mark.parametrize("name", ["pytorch_lightning", "lightning.pytorch"])
def test_each_private_name_exists(name):
    package = import_module(name)
    trainer = package.Trainer(**QUIET)
    epoch_loop = trainer.fit_loop.epoch_loop
    owners = [
        trainer,
        trainer.fit_loop,
        epoch_loop,
        classifier(package.LightningModule)(),
        package.loops,
        package.utilities.CombinedLoader([]),
        import_module(f"{name}.trainer.call"),
    ]
    assert len(private_attributes()) > 10
    for attribute in [
        *private_attributes(),
        "_should_check_val_fx",
        "update_lr_schedulers",
        "on_advance_end",
    ]:
        assert any(attribute in dir(owner) for owner in owners), attribute
