"""A text backbone embeds as its own library would, one window at a time."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F
from transformers import AutoModel, AutoTokenizer

from pstl_lightning import InputError
from pstl_lightning.networks.backbones.texts.backbone import TextBackbone
from pstl_lightning.networks.backbones.texts.published import read_published
from pstl_lightning.networks.backbones.texts.tokens import TextTokenizer
from pstl_lightning.networks.taps import add_taps
from tests.text_samples import WINDOW, WORDS, tiny_backbone, tiny_sentence_model

TEXTS = ["a cat", "rome b c d oslo e", "Dog"]
LONG = [WORDS[at * at % 22] for at in range(50)]


def loaded(folder, pairs=False):
    published = read_published(str(folder))
    return published.network(3, pairs).eval(), TextTokenizer(published.backbone.tokenizer, 4096)


@torch.no_grad()
def outputs(network, tokenizer, texts):
    return network.read(*tokenizer.pad([tokenizer.encode(text) for text in texts]).values())


def embeddings(folder, texts, pairs=False):
    network, tokenizer = loaded(folder, pairs)
    network.head = torch.nn.Identity()
    return outputs(network, tokenizer, texts)


@torch.no_grad()
def plain_states(folder, texts):
    """Return each text's token embeddings, from transformers alone and with no padding."""
    model, tokenizer = (
        AutoModel.from_pretrained(folder, use_kernels=False),
        AutoTokenizer.from_pretrained(folder),
    )
    model = model.get_encoder() if model.config.is_encoder_decoder else model
    return [model(torch.tensor([tokenizer(text).input_ids])).last_hidden_state[0] for text in texts]


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "t5", "gpt2", "llama"])
def test_a_long_text_is_the_mean_of_its_windows_whatever_its_batch(tmp_path, kind):
    tiny_backbone(
        tmp_path, kind, **{"t5": {"d_ff": 16, "d_kv": 8}, "llama": {"num_key_value_heads": 2}}.get(kind, {})
    )
    end = " [SEP]" if kind in ("gpt2", "llama") else ""
    step = WINDOW - (1 if end else 2)
    windows = [" ".join(LONG[start : start + step]) for start in range(0, len(LONG), step)]
    states = plain_states(tmp_path, [text + end for text in [*TEXTS, "", *windows]])
    expected = torch.stack([own.mean(0) for own in (*states[:4], torch.cat(states[4:]))])
    torch.testing.assert_close(embeddings(tmp_path, [*TEXTS, "", " ".join(LONG)]), expected)


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_cls_token": True}, lambda states: states[0]),
        ({"pooling_mode": "lasttoken"}, lambda states: states[-1]),
        ({"pooling_mode": "mean", "include_prompt": False}, lambda states: states[3:].mean(0)),
        ({"pooling_mode": "weightedmean"}, lambda states: torch.arange(1.0, len(states) + 1) @ states),
        (
            {"pooling_mode_mean_sqrt_len_tokens": True, "pooling_mode_max_tokens": True},
            lambda states: torch.cat([states.amax(0), states.sum(0) / len(states) ** 0.5]),
        ),
    ],
)
def test_a_sentence_model_has_its_own_pooling_and_prefix(tmp_path, pooling, pool):
    tiny_sentence_model(tmp_path, pooling, prompt="query: ")
    expected = torch.stack([pool(own) for own in plain_states(tmp_path, [f"query: {it}" for it in TEXTS])])
    torch.testing.assert_close(F.normalize(embeddings(tmp_path, TEXTS)), F.normalize(expected))


def test_each_window_has_the_prefix_and_the_dense_layer(tmp_path):
    tiny_sentence_model(tmp_path, dense=True, prompt="query: ")
    dense = load_file(tmp_path / "2_Dense" / "model.safetensors")
    windows = [f"query: {' '.join(LONG[start : start + WINDOW - 4])}" for start in range(0, 50, WINDOW - 4)]
    states = plain_states(tmp_path, windows)
    means = torch.stack([own.mean(0) for own in states])
    each = F.normalize(F.linear(means, dense["linear.weight"], dense["linear.bias"]).tanh())
    expected = torch.tensor([[float(len(own)) for own in states]]) @ each
    torch.testing.assert_close(F.normalize(embeddings(tmp_path, [" ".join(LONG)])), F.normalize(expected))


def test_a_sentence_model_embeds_a_pair_s_texts_apart(tmp_path):
    tiny_sentence_model(tmp_path, prompt="query: ")
    pairs = [(" ".join(LONG), "a cat"), ("", " ".join(LONG[::-1])), ("dog", "")]
    first, second = (embeddings(tmp_path, texts) for texts in zip(*pairs, strict=True))
    total, difference, *_ = embeddings(tmp_path, pairs, pairs=True).chunk(4, 1)
    torch.testing.assert_close((total, difference), (first + second, first - second))


def test_a_plain_encoder_reads_a_pair_together(tmp_path):
    tiny_backbone(tmp_path)
    tokens = AutoTokenizer.from_pretrained(tmp_path)(
        ["a cat"], ["dog"], return_token_type_ids=True, return_tensors="pt"
    )
    expected = AutoModel.from_pretrained(tmp_path, use_kernels=False)(**tokens).last_hidden_state.mean(1)
    assert tokens.token_type_ids.any()
    torch.testing.assert_close(embeddings(tmp_path, [("a cat", "dog")], pairs=True), expected)


@pytest.mark.parametrize("pairs", [False, True])
def test_taps_give_a_text_the_same_outputs_in_any_batch(tmp_path, pairs):
    network, tokenizer = loaded(tiny_sentence_model(tmp_path, dense=True), pairs)
    texts = [(text, "a") if pairs else text for text in ["cat", " ".join(LONG), "", " ".join(LONG[:23])]]
    bare = outputs(network, tokenizer, texts)
    add_taps(network).tap_weight.normal_(generator=torch.Generator().manual_seed(0))
    alone = torch.cat([outputs(network, tokenizer, [text]) for text in texts])
    assert not torch.allclose(alone, bare)
    torch.testing.assert_close(outputs(network, tokenizer, texts), alone, atol=1e-3, rtol=1e-4)


def test_reading_stops_at_so_many_tokens_or_characters_and_says_so(tmp_path):
    tokenizer = TextTokenizer(read_published(tiny_backbone(tmp_path)).backbone.tokenizer, 50)
    cases = [("a " * 47, 49, False), ("a " * 99, 50, True), (("a " * 9999, "b\n" * 9999), 50, True)]
    cases += [("é" + "\n" * 998 + "a", 4, False), ("é" + "\n" * 999 + "a", 3, True)]
    for text, length, is_cut in cases:
        encoded = tokenizer.encode(text)
        assert (len(encoded), tokenizer.is_cut(text, encoded)) == (length, is_cut)


@pytest.mark.parametrize("model_type", ["bert", "own"])
def test_a_model_s_own_code_is_never_run(tmp_path, model_type):
    tiny_backbone(tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = {"auto_map": dict.fromkeys(["AutoConfig", "AutoModel"], "own.Own"), "model_type": model_type}
    edit(tmp_path / "config.json", lambda config: config | code)
    edit(
        tmp_path / "tokenizer_config.json", lambda it: it | {"auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    )
    if model_type == "own":
        with pytest.raises(InputError, match="own code is never run"):
            loaded(tmp_path)
    else:
        loaded(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_saved_config_cannot_choose_the_attention_s_code(tmp_path):
    saved = json.loads(read_published(tiny_backbone(tmp_path)).backbone.to_json())
    saved["config"] |= dict.fromkeys(["attn_implementation", "_attn_implementation_internal"], "other")
    network = TextBackbone.from_json(json.dumps(saved)).build(2, pairs=False)
    assert network.encoder.config._attn_implementation == "sdpa"


def without_a_layer(folder):
    weights = load_file(folder / "model.safetensors")
    save_file(
        {name: it.clone() for name, it in weights.items() if "query" not in name},
        folder / "model.safetensors",
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (without_a_layer, "no weights for encoder.layer.0.attention.self.query"),
        (lambda folder: [*map(Path.unlink, folder.glob("tokenizer*"))], "tokenizer"),
        (lambda folder: (folder / "config.json").unlink(), "config.json"),
        (lambda folder: (folder / "model.safetensors").write_text("cut"), "cannot load"),
        (lambda folder: edit(folder / "modules.json", lambda it: [*it, {"type": "own.Layer"}]), "own.Layer"),
    ],
)
def test_a_model_that_would_be_wrong_is_refused(tmp_path, damage, message):
    damage(Path(tiny_sentence_model(tmp_path)))
    with pytest.raises(InputError, match=f"backbone: .*{message}"):
        loaded(tmp_path)
