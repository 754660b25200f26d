"""Which logged value a comparison goes by, and whether it should be high or low."""

import json
from pathlib import Path

import pytest
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassHammingDistance

from pstl_lightning import InputError, compare
from pstl_lightning.transfer.directions import direction_by_name
from tests.transfer import plain

HIGH = "test_berry_acc test_gloss_accuracy test/cherry_F1 val_mIoU valTop5Acc top-1-accuracy R2Score"
LOW = "test_f1_loss iou_loss_epoch accuracy_error test_rmse MeanSquaredError val/vaccine_loss anxious_mae"
UNSETTLED = (
    "test_false_accept_rate test_berry test_gloss test_accidents layer2 neg_mse accuracy_drop test_1-acc "
    "error_detection_accuracy loss_iou cost_savings"
)


@pytest.mark.parametrize(("names", "mode"), [(HIGH, "max"), (LOW, "min"), (UNSETTLED, None)])
def test_only_whole_words_that_agree_settle_a_direction(names, mode):
    assert {name: direction_by_name(name) for name in names.split()} == dict.fromkeys(names.split(), mode)


def logging(*names):
    def test_step(self, batch):
        self.log_dict(dict.fromkeys(names, 0.5))

    return type("Mine", (plain.Net,), {"test_step": test_step})


@pytest.fixture
def headline(project):
    def find(module, **options):
        results = compare(module, plain.Blobs(), **{"methods": ["zero_shot"], "seeds": 1} | options)
        return results["metric"], results["mode"]

    return find


@pytest.mark.parametrize(
    ("names", "options", "found"),
    [
        (["test_loss", "test_berry_acc"], {}, ("berry_acc", "max")),
        (["test_acc", "test_loss"], {"mode": "min"}, ("loss", "min")),
        (["test_acc", "test_false_accept_rate"], {"mode": "min"}, ("false_accept_rate", "min")),
        (["test_acc", "test_loss"], {"metric": "acc", "mode": "min"}, ("acc", "min")),
    ],
)
def test_a_mode_goes_with_the_value_that_it_can_be_meant_for(headline, names, options, found):
    assert headline(logging(*names), **options) == found


def test_a_name_that_does_not_tell_asks_for_the_mode_before_anything_is_written(headline):
    with pytest.raises(InputError, match=r"test_false_accept_rate be high or low.*--mode"):
        headline(logging("test_false_accept_rate"))
    assert not Path("runs").exists()


@pytest.mark.parametrize("how", ["object", "forward", "compute", "collection"])
def test_a_metric_states_its_own_direction_whatever_it_is_called(headline, how):
    class Mine(plain.Net):
        def __init__(self):
            super().__init__()
            self.metrics = MetricCollection({"test_acc": MulticlassHammingDistance(3)})

        def test_step(self, batch):
            values, metric = self.metrics(self(batch[0]), batch[1]), self.metrics["test_acc"]
            if how == "collection":
                return self.log_dict(self.metrics)
            value = {"object": metric, "forward": values["test_acc"], "compute": metric.compute()}[how]
            self.log("test_acc", value)

    assert headline(Mine) == ("acc", "min")


def test_a_value_that_is_derived_from_a_metric_does_not_take_its_direction(headline):
    class Mine(plain.Net):
        def __init__(self):
            super().__init__()
            self.accuracy = MulticlassAccuracy(3)

        def test_step(self, batch):
            self.log("test_error", 1 - self.accuracy(self(batch[0]), batch[1]))

    assert headline(Mine) == ("error", "min")


def test_an_attribute_that_happens_to_be_called_mode_is_no_direction(headline):
    assert headline(type("Mine", (plain.Net,), {"metric": "acc", "mode": "multiclass"})) == ("acc", "max")


def test_a_modules_monitor_follows_its_metric_or_else_asks(project):
    class Mine(plain.Net):
        monitor = "val_quality"

        def __init__(self, logged=lambda metric: metric):
            super().__init__()
            self.accuracy, self.logged = MulticlassAccuracy(3), logged

        def validation_step(self, batch):
            self.accuracy.update(self(batch[0]), batch[1])
            self.log("val_quality", self.logged(self.accuracy))

    options = {"methods": ["scratch"], "seeds": 1, "rate_factors": [1], "trainer": {"max_epochs": 6}}
    [run] = compare(Mine, plain.Blobs(), output="out", **options)["runs"]

    scores = [
        point["val_quality"] for point in project.record("out/seed0/scratch/target")["curves"]["target"]
    ]
    assert run["validation"] == max(scores) > min(scores)
    with pytest.raises(InputError, match="monitor_mode"):
        compare(lambda: Mine(lambda metric: 0.5), plain.Blobs(), **options)


def test_a_resumed_run_keeps_its_metric_and_may_be_given_the_mode(headline):
    """An earlier release took this one for an accuracy."""
    module, options = logging("test_loss", "test_false_accept_rate"), {"output": "out", "resume": True}
    headline(module, **options)
    stored = json.loads(Path("out/results.json").read_text())
    Path("out/results.json").write_text(json.dumps(stored | {"metric": "false_accept_rate", "mode": "max"}))

    with pytest.raises(InputError, match="--mode"):
        headline(module, **options)
    assert headline(module, mode="min", **options) == ("false_accept_rate", "min")
