"""``ImageClassifier`` in a plain Lightning project, and the hooks that the stages call."""

import pytest
import torch
from PIL import Image
from pytorch_lightning import seed_everything
from pytorch_lightning.callbacks import ModelCheckpoint
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, log_loss
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from pstl_lightning import Greedy, ParameterSearch
from pstl_lightning.datamodules import ArrayDataModule, HandwrittenDigitsDataModule
from pstl_lightning.errors import InputError
from pstl_lightning.modules import ImageClassifier
from pstl_lightning.modules.supervised.linear_probe import read_examples
from pstl_lightning.tasks.multiclass import task as multiclass
from tests.image_samples import array_data, quiet_trainer, save_arrays


def small(**options):
    return ImageClassifier(image_size=8, **options)


def same_weights(one, other):
    return all(map(torch.equal, one.state_dict().values(), other.state_dict().values()))


def everything(loader):
    return [torch.cat(column) for column in zip(*loader, strict=True)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A checkpoint that has learnt ant, bee and cat on the split of seed 0."""
    folder = tmp_path_factory.mktemp("trained")
    trainer = quiet_trainer(max_epochs=8)
    trainer.fit(small(), array_data(folder, augment=0))
    trainer.save_checkpoint(folder / "model.ckpt")
    return folder / "model.ckpt"


def load(checkpoint):
    return ImageClassifier.load_from_checkpoint(checkpoint, weights_only=True)


def test_a_trainer_changes_no_option_of_the_data_and_each_module_gets_its_own_size():
    data = HandwrittenDigitsDataModule(test_size=10)
    before = data.preprocessing
    for size in (8, 16):
        trainer = quiet_trainer()
        trainer.test(ImageClassifier(image_size=size), data, verbose=False)
        assert everything(trainer.test_dataloaders)[0].shape[-1] == size
    assert data.preprocessing is before


def test_scores_agree_with_scikit_learn():
    module, data = small(), HandwrittenDigitsDataModule(test_size=100, batch_size=7)
    (scores,) = quiet_trainer().test(module, data, verbose=False)
    images, labels = everything(data.test_dataloader())
    chances = module(images).detach().softmax(1)
    assert scores["test_accuracy"] == pytest.approx(accuracy_score(labels, chances.argmax(1)))
    assert scores["test_loss"] == pytest.approx(log_loss(labels, chances), rel=1e-5)
    brier = float((chances - F.one_hot(labels)).square().sum(1).mean())
    assert scores["test_score"] == pytest.approx(scores["test_accuracy"] - brier / 200)
    assert float(module.search_fitness([images, labels]).detach().mean()) == pytest.approx(
        scores["test_loss"]
    )


def test_plain_loaders_of_grey_images_need_no_setting():
    labels = torch.arange(30) % 3
    loader = DataLoader(
        TensorDataset(F.one_hot(labels, 12).view(30, 1, 12, 1).repeat(1, 1, 1, 9) / 1, labels), 10
    )
    module, trainer = small(), quiet_trainer(max_epochs=8)
    trainer.fit(module, loader)
    assert trainer.test(module, loader, verbose=False)[0]["test_accuracy"] == 1
    assert trainer.predict(module, loader)[0]["class"][:3] == ["0", "1", "2"]


def test_adapting_keeps_known_classes_by_name_and_adds_new_ones(trained, tmp_path):
    module, images = load(trained), everything(array_data(tmp_path).test_dataloader())[0]
    before = module(images)
    target = array_data(tmp_path, (9, 9, 9, 9), ("Cat", "dog", "ant", "bee"))
    module.adapt_to(target)
    after = module(images)
    torch.testing.assert_close(after[:, [2, 3, 0]], before)
    assert ((before.min(1).values < after[:, 1]) & (after[:, 1] < before.max(1).values)).all()
    module.adapt_to(target)
    assert torch.equal(module(images), after)


def test_testing_maps_labels_by_name_and_leaves_the_network_alone(trained, tmp_path):
    # The pictures of ants and bees keep their names; those of cats are called dogs, which it never saw.
    train = save_arrays(tmp_path / "train.npz", (9, 9, 9), ("dog", "bee", "ant"), seed=1)
    test = save_arrays(tmp_path / "test.npz", (3, 3, 2), ("ant", "bee", "dog"), seed=2)
    module = ImageClassifier()
    (scores,) = quiet_trainer().test(module, ArrayDataModule(train, test), trained, False, weights_only=True)
    assert scores["test_accuracy"] == 0.75
    assert module.classes == ["ant", "bee", "cat"] and same_weights(module, load(trained))


def test_a_checkpoint_is_predicted_on_its_own_split_under_any_seed(trained, tmp_path):
    held_out = array_data(tmp_path).indices.full_test
    seed_everything(5)
    (columns,) = quiet_trainer().predict(small(), array_data(tmp_path), ckpt_path=trained, weights_only=True)
    assert list(columns) == ["file", "class", "probability"]
    assert columns["file"] == [f"ant-bee-cat0.npz[{index}]" for index in held_out]
    assert columns["class"] == [("ant", "bee", "cat")[index // 20] for index in held_out]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_resumed_fit_ends_with_the_same_bits(tmp_path, workers):
    whole, resumed = small(), small()
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    quiet_trainer(max_epochs=3, enable_checkpointing=True, callbacks=saver).fit(whole, array_data(tmp_path))
    data = array_data(tmp_path, num_workers=workers)
    quiet_trainer(max_epochs=3).fit(resumed, data, ckpt_path=tmp_path / "epoch=1.ckpt", weights_only=True)
    assert same_weights(whole, resumed)


def test_a_search_runs_on_it_in_a_plain_trainer(tmp_path):
    module, data = small(), array_data(tmp_path, augment=0)
    quiet_trainer(max_epochs=5, callbacks=[ParameterSearch(Greedy(), seed=0)]).fit(module, data)
    batch = everything(data.train_dataloader())
    assert module.search_fitness(batch).mean() < small(classes=3).search_fitness(batch).mean()


def test_a_network_built_late_takes_the_modules_mode(tmp_path):
    waiting, validated = small().eval(), small()
    waiting.adapt_to(array_data(tmp_path))
    quiet_trainer().validate(validated, array_data(tmp_path), verbose=False)
    assert (waiting.network.training, validated.network.training) == (False, True)


def test_it_trains_in_bfloat16(tmp_path):
    trainer = quiet_trainer(max_epochs=5, precision="bf16-mixed", gradient_clip_val=1.0)
    trainer.fit(small(), array_data(tmp_path, augment=0))
    assert trainer.callback_metrics["val_accuracy"] == 1


def test_a_diverged_network_does_not_validate_well(trained, tmp_path):
    module = load(trained)
    module.network.head.bias.data.fill_(torch.nan)
    (scores,) = quiet_trainer().validate(module, array_data(tmp_path), verbose=False)
    assert (scores["val_loss"], scores["val_accuracy"]) == (torch.inf, 0)


@pytest.mark.parametrize("method", ["finetune", "scratch"])
def test_convolution_transfer_freezes_the_source_and_absent_connections_stay_absent(tmp_path, method):
    data = array_data(tmp_path)
    module = small(backbone="stochasticnet", transfer="convolutions")
    quiet_trainer().fit(module, data)
    source = {name: tensor.clone() for name, tensor in module.network.state_dict().items()}
    module.begin_stage("target", method)
    assert torch.equal(module.network.hidden.weight, source["hidden.weight"]) == (method == "scratch")
    quiet_trainer().fit(module, data)
    weights, _ = module.export_weights()
    for name, tensor in weights.items():
        fixed = name.endswith("_mask") or (name.startswith("conv") and method == "finetune")
        assert torch.equal(tensor, source[name]) == fixed, name
        if name.endswith("_mask"):
            assert torch.equal(weights[name.removesuffix("_mask")] != 0, tensor.bool())


def test_masks_follow_the_seed_and_travel_with_the_weights():
    def build(seed):
        seed_everything(seed)
        return small(backbone="stochasticnet", classes=2)

    one, other = build(1), build(2)
    assert same_weights(one, build(1))
    assert not torch.equal(one.network.conv2.weight_mask, other.network.conv2.weight_mask)
    other.import_weights(*one.export_weights())
    assert same_weights(one, other)


def test_the_probe_changes_only_the_head_and_matches_logistic_regression():
    module, untouched = small(classes=10), small(classes=10)
    data = HandwrittenDigitsDataModule(train_size=200, test_size=500, augment=0)
    module.adapt_to(data)
    with torch.inference_mode():
        module.fit_probe(data)
    pairs = zip(module.named_parameters(), untouched.parameters(), strict=True)
    assert [name for (name, new), old in pairs if not torch.equal(new, old)] == [
        "network.head.weight",
        "network.head.bias",
    ]
    train, test = (
        read_examples(module, module.network.head, loader, module.task)[::2]
        for loader in (data.train_dataloader(), data.test_dataloader())
    )
    best = max(LogisticRegression(C=c, max_iter=500).fit(*train).score(*test) for c in (10, 1000))
    assert (module.network.head(test[0]).argmax(1) == test[1]).float().mean() > best - 0.02 > 0.8


@pytest.mark.parametrize("tested_first", [False, True])
def test_the_confusion_matrix_counts_all_held_out_images(trained, tmp_path, monkeypatch, tested_first):
    module, data = load(trained), array_data(tmp_path, classes=("ant", "bee", r"$\oops{$"), test_size=3)
    data.preprocessing = module.preprocessing
    drawn, draw = [], multiclass.draw_confusion
    monkeypatch.setattr(multiclass, "draw_confusion", lambda *args: (drawn.append(args), draw(*args)))
    loader = data.full_test_dataloader() if tested_first else data.test_dataloader()
    quiet_trainer().test(module, loader, verbose=False)
    module.conclude(data, tmp_path)
    assert drawn[0][0].tolist() == [[4, 0, 0, 0], [0, 4, 0, 0], [0, 0, 0, 0], [0, 0, 4, 0]]
    assert Image.open(tmp_path / "confusion.png").format == "PNG"


def test_large_data_gets_fewer_epochs(tmp_path):
    def epochs(count):
        module = small()
        module.adapt_to(array_data(tmp_path, (count, count), ("a", "b"), split="enough"))
        return module.trainer_defaults("source", "pstl")["max_epochs"]

    assert epochs(5000) < 40 < epochs(200)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_rate": 0}, "positive"),
        ({"learning_rates": []}, "positive"),
        ({"pretrained": True}, "no published weights"),
        ({"image_size": 4}, "image_size"),
        ({"transfer": "some"}, "all or convolutions"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        ImageClassifier(**options)
