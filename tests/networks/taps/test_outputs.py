"""What the taps add: pooled or per position, on every call, and only from the real positions."""

import pytest
import torch
import transformers
from torch import nn

from pstl_lightning import InputError, add_taps
from pstl_lightning.networks.taps import Site, taps_of
from pstl_lightning.networks.taps.layers import MOST_CALLS
from tests.networks.taps.families import DEBERTA
from tests.tapped_networks import TEXT, bert, logits, mlp, move_taps, padded, read, texts, transformer

pytestmark = pytest.mark.filterwarnings("ignore")


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Linear(5, 8), nn.Linear(8, 3)

    def forward(self, first, second):
        return self.head(self.encoder(first) - self.encoder(second))


class TextPair(nn.Module):
    def __init__(self, shared):
        super().__init__()
        self.first = bert(auto=transformers.AutoModel)
        self.second = self.first if shared else bert(auto=transformers.AutoModel)
        self.head = nn.Linear(16, 3)

    def forward(self, input_ids, attention_mask, other):
        return self.head(self.first(input_ids, attention_mask)[1] - self.second(**other)[1])


def test_a_tap_adds_a_linear_function_of_each_channel_s_mean_and_deviation():
    network = nn.Sequential(nn.Conv2d(6, 2, 3), nn.Flatten(), nn.Linear(8, 3))
    maps = torch.randn(5, 6, 4, 4)
    plain = logits(network, maps)
    weights = add_taps(network).tap_weight.data[:, :12].normal_()
    network.tap_gain.data.fill_(0.5)
    bias = network.tap_bias.data.normal_()
    pooled = torch.cat([maps.mean((2, 3)), maps.std((2, 3), correction=0)], 1)
    expected = 1.5 * plain + pooled @ weights.T + bias
    torch.testing.assert_close(logits(network, maps), expected, atol=1e-3, rtol=1e-3)
    with pytest.raises(InputError, match="tap on 0 saw nothing"):
        network[2](torch.randn(5, 8))


def test_an_mlp_takes_further_axes_row_by_row():
    network, rows = add_taps(mlp()), torch.randn(12, 5)
    move_taps(network, rows)
    expected = logits(network, rows)
    assert_close(logits(network, rows.view(4, 3, 5)), expected.view(4, 3, 3))
    assert_close(logits(network, rows.view(2, 2, 3, 5)), expected.view(2, 2, 3, 3))
    assert_close(logits(network, rows[0]), expected[0])


def test_an_encoder_that_two_inputs_share_is_read_on_both_calls():
    network, (first, second) = add_taps(Pair()), torch.randn(2, 4, 5)
    taps, plain, parameter = taps_of(network), logits(network, first, second), network.tap_weight

    features = move_taps(network, first, second).features

    assert list(features) == [Site(0, 0), Site(0, 1), taps.head_site]
    assert features[Site(0, 0)].equal(first) and features[Site(0, 1)].equal(second)
    added = sum(it @ taps.weight_at(parameter, site)[:, : it.shape[1]].T for site, it in features.items())
    assert_close(logits(network, first, second), plain + added)
    assert network.tap_weight is parameter and len(list(network.parameters())) == 7


def test_flat_weights_read_the_last_call_and_still_do_when_they_have_grown():
    network, (first, second) = add_taps(Pair()), torch.randn(2, 4, 5)
    plain = logits(network, first, second)
    expected = plain + second @ network.tap_weight.data[:, :5].normal_().T
    assert_close(logits(network, first, second), expected)

    taps_of(network).make_room(read(network, first, second).features, per_position=False)

    assert network.tap_weight.ndim > 2
    assert_close(logits(network, first, second), expected)


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_weights_stay_flat_where_each_layer_runs_once_under_one_mask(name):
    network = add_taps(TEXT[name]())
    move_taps(network, **padded(texts(3, 6)))
    assert network.tap_weight.ndim == 2


def test_a_stray_call_of_a_shared_encoder_is_harmless_or_refused():
    network, (first, second) = add_taps(Pair()), torch.randn(2, 4, 5)
    move_taps(network, first, second)
    expected = logits(network, first, second)
    network.encoder(second)
    assert_close(logits(network, first, second), expected)
    assert_close(network.forward(first, second), expected)
    network.encoder(second)
    with pytest.raises(InputError, match="encoder ran more often"):
        network.forward(first, second)


def test_a_layer_is_read_on_no_more_calls_than_the_cap():
    network = add_taps(nn.Sequential(*[nn.Linear(2, 2)] * (MOST_CALLS + 5), nn.Linear(2, 3)))
    assert len(move_taps(network, torch.randn(4, 2)).features) == MOST_CALLS + 1
    assert logits(network, torch.randn(4, 2)).isfinite().all()


@pytest.mark.parametrize("shared", [True, False])
def test_each_text_of_a_pair_is_pooled_under_its_own_mask(shared):
    network, first, second = add_taps(TextPair(shared)), texts(3, 6, 4), texts(6, 2, 5)
    reading = move_taps(network, **padded(first), other=padded(second))
    assert len(reading.features) > 18
    alone = [
        logits(network, **padded([one]), other=padded([two])) for one, two in zip(first, second, strict=True)
    ]
    assert_close(logits(network, **padded(first), other=padded(second)), torch.cat(alone))


def test_relative_positions_are_not_taken_for_a_lone_text_of_their_length():
    network, samples = add_taps(transformer("deberta-v2", **DEBERTA)), texts(8, 5, 8)
    move_taps(network, **padded(samples))
    assert_close(logits(network, **padded(samples[:1])), logits(network, **padded(samples))[:1])


@pytest.mark.parametrize("per_position", [False, True])
def test_one_reading_of_a_few_texts_settles_which_axis_holds_the_tokens(per_position):
    auto = transformers.AutoModelForTokenClassification
    network, samples = add_taps(transformer("xlnet", auto, d_head=8, d_inner=32)), texts(4, 2, 3, 4)
    few = read(network, per_position=per_position, **padded(samples[:2])).features
    square = read(network, per_position=per_position, **padded(samples)).features
    assert_close({site: square[site][: len(values)] for site, values in few.items()}, few)


@pytest.mark.parametrize("additive", [False, True])
def test_a_mask_of_four_axes_pools_as_its_two_would(additive):
    network, batch = add_taps(TEXT["gpt2"]()), padded(texts(3, 7, 5))
    allowed = batch["attention_mask"].bool()[:, None, None] & torch.ones(7, 7).tril().bool()
    mask = torch.where(allowed, 0.0, torch.finfo().min) if additive else allowed
    found = read(network, batch["input_ids"], attention_mask=mask).features
    assert len(found) == 10
    assert_close(found, read(network, **batch).features)


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_the_padding_token_stands_in_for_a_mask(name):
    network, batch = add_taps(TEXT[name]()), padded(texts(3, 7, 5))
    found, masked = read(network, batch["input_ids"]).features, read(network, **batch).features
    assert found.keys() == masked.keys()
    assert_close(found[Site(0, 0)], masked[Site(0, 0)])


def test_positions_are_not_pooled_under_a_mask_of_unknown_meaning():
    class Signals(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Linear(5, 8), nn.Linear(8, 3)

        def forward(self, steps, mask):
            return self.head((self.body(steps) * mask[..., None]).sum(1))

    network, steps, mask = add_taps(Signals()), torch.randn(4, 9, 5), (torch.arange(9) < 6).expand(4, -1)
    move_taps(network, steps, mask)
    assert_close(logits(network, steps[:, :6], mask[:, :6]), logits(network, steps, mask))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("bert", {}),
        ("albert", {"embedding_size": 8}),
        ("longformer", {"attention_window": 4}),
        ("xlnet", {"d_head": 8, "d_inner": 32}),
    ],
)
def test_a_head_with_an_output_per_token_reads_each_tap_per_token(kind, options):
    def build():
        return add_taps(transformer(kind, transformers.AutoModelForTokenClassification, **options))

    network, samples = build(), texts(3, 7, 5)
    taps, batch = taps_of(network), padded(samples)
    plain = logits(network, **batch)

    features = move_taps(network, per_position=True, **batch).features

    assert len(features) >= 6 and {len(values) for values in features.values()} == {21}
    assert_close(nn.functional.linear(features[taps.head_site], *taps.head.parameters()), plain.flatten(0, 1))
    added = sum(values @ taps.weight_at(network.tap_weight, site).T for site, values in features.items())
    outputs = logits(network, **batch)
    assert_close(outputs, plain + added.view(3, 7, 3))
    twin = build()
    twin.load_state_dict(network.state_dict())
    assert_close(logits(twin, **padded(samples[:1] * 3)), outputs[:1, :3].expand(3, -1, -1))


def test_taps_per_token_are_exported_for_texts_of_any_length():
    network = add_taps(bert(auto=transformers.AutoModelForTokenClassification))
    batch, longer = padded(texts(3, 7, 5)), padded(texts(9, 2))
    move_taps(network, per_position=True, **batch)
    shapes = {name: [torch.export.Dim.AUTO] * 2 for name in batch}
    program = torch.export.export(network, (), batch, dynamic_shapes=shapes, strict=False)
    assert_close(program.module()(**longer).logits, logits(network, **longer))


def test_a_change_of_mode_starts_from_zeros():
    network, rows = add_taps(mlp()), torch.randn(4, 5)
    plain, sites = logits(network, rows), move_taps(network, rows).features
    taps_of(network).make_room(sites, per_position=True)
    assert_close(logits(network, rows), plain)


@pytest.mark.parametrize("head", ["topic", "tone"])
def test_a_second_head_keeps_its_own_outputs(head):
    class TwoHeads(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.topic, self.tone = nn.Linear(5, 8), nn.Linear(8, 3), nn.Linear(8, 2)

        def forward(self, rows):
            features = self.body(rows)
            return {"topic": self.topic(features), "tone": self.tone(features)}

    network, rows = TwoHeads(), torch.randn(4, 5)
    plain = logits(network, rows)
    reading = move_taps(add_taps(network, head), rows)
    assert list(reading.features) == [Site(0, 0), taps_of(network).head_site]
    assert reading.late == (["tone"] if head == "topic" else [])
    for _ in range(2):
        assert [name for name, it in logits(network, rows).items() if not it.equal(plain[name])] == [head]


def test_taps_count_under_autocast_and_in_compiled_code():
    network, batch = add_taps(bert()), padded(texts(3, 7, 5))
    move_taps(network, **batch)
    expected = logits(network, **batch)
    with torch.autocast("cpu"):
        torch.testing.assert_close(logits(network, **batch).float(), expected, atol=0.05, rtol=0.05)
    assert_close(logits(torch.compile(network, backend="eager", fullgraph=True), **batch), expected)
