"""Taps in state dicts, copies, and the folders of Hugging Face and timm."""

import copy
import pickle

import huggingface_hub
import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForImageClassification, AutoModelForSequenceClassification

from pstl_lightning import add_taps
from pstl_lightning.networks.taps import TAP_PARAMETERS, is_tap
from tests.tapped_networks import bert, logits, mlp, move_taps, padded, texts

pytestmark = pytest.mark.filterwarnings("ignore")
BATCH = padded(texts(3, 7, 5))


@pytest.fixture
def searched():
    network = add_taps(bert())
    move_taps(network, **BATCH)
    return network


def loaded(source, **options):
    return AutoModelForSequenceClassification.from_pretrained(source, use_kernels=False, **options)


def test_copies_keep_taps_of_their_own(searched):
    expected = logits(searched, **BATCH)
    twins = copy.deepcopy(searched), pickle.loads(pickle.dumps(searched))
    searched.tap_weight.data.zero_()
    for twin in twins:
        assert_close(logits(twin, **BATCH), expected)


@pytest.mark.parametrize("per_position", [False, True])
def test_the_weights_of_the_bare_network_load_strictly_and_zero_the_taps(per_position):
    bare, outer, rows = nn.Sequential(mlp()), nn.Sequential(add_taps(mlp())), torch.randn(4, 5)
    assert set(outer.state_dict()) - set(bare.state_dict()) == {f"0.{name}" for name in TAP_PARAMETERS}
    move_taps(outer[0], rows, per_position=per_position)
    outer.load_state_dict(bare.state_dict())
    assert_close(logits(outer, rows), logits(bare, rows))


def test_a_partial_load_leaves_the_taps_alone_and_reports_them_missing(searched):
    expected = logits(searched, **BATCH)
    weights = {name: it for name, it in searched.state_dict().items() if not is_tap(name)}
    del weights["classifier.bias"]
    result = searched.load_state_dict(weights, strict=False)
    assert set(result.missing_keys) == {"classifier.bias", *TAP_PARAMETERS}
    assert_close(logits(searched, **BATCH), expected)


def test_loading_resizes_the_same_parameter_and_refuses_the_taps_of_other_layers():
    network, twin, rows = add_taps(mlp()), add_taps(mlp()), torch.randn(4, 5)
    flat, parameter = copy.deepcopy(twin.state_dict()), twin.tap_weight
    move_taps(network, rows, per_position=True)
    twin.load_state_dict(network.state_dict())
    assert_close(logits(twin, rows), logits(network, rows))
    twin.load_state_dict(flat)
    assert twin.tap_weight is parameter and parameter.ndim == 2
    with pytest.raises(RuntimeError, match="size mismatch for tap_weight"):
        twin.load_state_dict(flat | {"tap_weight": torch.ones(3, 21)})


def test_a_network_on_the_meta_device_takes_either_kind_of_weights():
    network, rows = add_taps(mlp()), torch.randn(4, 5)
    move_taps(network, rows, per_position=True)
    for source in (network, mlp()):
        with torch.device("meta"):
            twin = add_taps(mlp())
        twin.load_state_dict(source.state_dict(), assign=True)
        assert_close(logits(twin, rows), logits(source, rows))


@pytest.mark.parametrize(
    ("folder", "saving", "loading"),
    [
        ("", {"max_shard_size": "8KB"}, {}),
        ("best", {}, {"subfolder": "best"}),
        ("", {"variant": "best"}, {"variant": "best"}),
    ],
)
def test_from_pretrained_and_add_taps_give_the_saved_model(searched, tmp_path, folder, saving, loading):
    if loading:
        other = add_taps(bert())
        move_taps(other, **BATCH)
        other.save_pretrained(tmp_path)
    searched.save_pretrained(tmp_path / folder, **saving)
    assert_close(logits(add_taps(loaded(tmp_path, **loading)), **BATCH), logits(searched, **BATCH))


def test_a_model_in_the_hub_s_cache_gets_its_taps(searched, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--me--searched", "a" * 40
    searched.save_pretrained(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    network = add_taps(loaded("me/searched", local_files_only=True))
    assert_close(logits(network, **BATCH), logits(searched, **BATCH))


def test_a_model_that_is_loaded_in_half_precision_gets_its_taps(searched, tmp_path):
    searched.save_pretrained(tmp_path)
    assert add_taps(loaded(tmp_path, dtype=torch.bfloat16)).tap_weight.equal(searched.tap_weight.bfloat16())


@pytest.mark.parametrize("change", ["fresh weights", "other classes", "new head", "trained further"])
def test_taps_that_were_saved_with_other_weights_are_left_out_with_a_warning(
    searched, tmp_path, change, caplog
):
    searched.save_pretrained(tmp_path)
    if change == "fresh weights":
        network = AutoModelForSequenceClassification.from_config(AutoConfig.from_pretrained(tmp_path))
    elif change == "other classes":
        network = loaded(tmp_path, num_labels=5, ignore_mismatched_sizes=True)
    else:
        network = loaded(tmp_path)
        (network.classifier if change == "new head" else network.bert.pooler.dense).reset_parameters()
    assert not add_taps(network).tap_weight.any()
    assert "belong to another head or other weights" in caplog.text


def test_a_timm_model_inside_transformers_gets_its_taps(tmp_path):
    config = AutoConfig.for_model("timm_wrapper", architecture="test_resnet", num_labels=3)
    network, images = add_taps(AutoModelForImageClassification.from_config(config)), torch.randn(2, 3, 32, 32)
    move_taps(network, images)
    network.save_pretrained(tmp_path)
    twin = add_taps(AutoModelForImageClassification.from_pretrained(tmp_path, use_kernels=False))
    assert_close(logits(twin, images), logits(network, images))


def test_timm_s_folder_loads_into_a_tapped_network_and_into_no_other(tmp_path):
    network, images = add_taps(timm.create_model("test_resnet", num_classes=3)), torch.randn(2, 3, 32, 32)
    move_taps(network, images)
    timm.models._hub.save_for_hf(network, tmp_path, safe_serialization=True)
    with pytest.raises(RuntimeError, match="tap_weight"):
        timm.create_model(f"local-dir:{tmp_path}", pretrained=True)
    twin = add_taps(timm.create_model(f"local-dir:{tmp_path}"))
    timm.models.load_checkpoint(twin, str(tmp_path / "model.safetensors"))
    assert_close(logits(twin, images), logits(network, images))
