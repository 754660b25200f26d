"""The private Lightning names that the loop uses exist on the objects that it uses them on."""

import ast
import inspect
from importlib import import_module

import pytest

from pstl_lightning import loop
from tests.toys import QUIET, classifier

PACKAGES = ["pytorch_lightning", "lightning.pytorch"]
OVERRIDDEN = ["run", "teardown", "update_lr_schedulers", "_should_check_val_fx"]


def private_uses():
    """Return each private name that the loop does not define, with the code of the object before its dot."""
    nodes = list(ast.walk(ast.parse(inspect.getsource(loop))))
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    return {
        (ast.unparse(node.value), node.attr)
        for node in nodes
        if isinstance(node, ast.Attribute)
        and node.attr.startswith("_")
        and not node.attr.endswith("__")
        and node.attr not in defined
    }


@pytest.mark.parametrize("name", PACKAGES)
def test_each_private_name_exists_on_its_owner(name):
    package = import_module(name)
    trainer = package.Trainer(**QUIET)
    trainer.strategy.connect(classifier(package.LightningModule)())
    # Lightning's own loop stands for self: on ours, a name that we assign would always exist.
    variables = {
        "self": trainer.fit_loop.epoch_loop,
        "trainer": trainer,
        "package": package,
        "given": package.utilities.CombinedLoader([]),
        "hooks": import_module(f"{name}.trainer.call"),
    }
    uses = private_uses()
    assert ("trainer.lightning_module", "_current_fx_name") in uses
    for owner, attribute in uses:
        for training in (True, False):
            assert hasattr(eval(owner, {**variables, "training": training}), attribute), (owner, attribute)


@pytest.mark.parametrize("name", PACKAGES)
@pytest.mark.parametrize("method", OVERRIDDEN)
def test_each_override_takes_the_arguments_of_lightnings_method(name, method):
    theirs = getattr(import_module(name).loops._TrainingEpochLoop, method)

    assert list(inspect.signature(vars(loop.SearchLoop)[method]).parameters) == list(
        inspect.signature(theirs).parameters
    )
