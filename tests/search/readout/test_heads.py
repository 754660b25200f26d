"""Every ordinary head is fitted: several at once, after a shared encoder, and with an output per token."""

import pytest
import torch
import transformers
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from torch import nn
from torch.nn import functional as F

from pstl_lightning import InputError, Readout, Subspace, add_taps
from pstl_lightning.search import Problem
from tests.toys import run

pytestmark = pytest.mark.filterwarnings("ignore")


def drawn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def search(network, loss, batches, strategy=None):
    problem = Problem(network, lambda batch, _: loss(network, batch), lambda _: batches)
    found, _ = run(strategy or Subspace(), problem, 1)
    network.eval()
    return [*problem.notes, *found.findings().notes]


def in_batches(*tensors, size=50):
    return list(zip(*(tensor.split(size) for tensor in tensors), strict=True))


def accuracy(outputs, labels):
    return float((outputs.argmax(-1) == labels).float().mean())


def deep(width=16, depth=10):
    torch.manual_seed(0)
    body = nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.Tanh())))
    for layer in body[::2]:
        nn.init.orthogonal_(layer.weight)
        nn.init.zeros_(layer.bias)
    return body


class ThreeHeads(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.body = deep(depth=depth)
        self.size, self.topic, self.tone = nn.Linear(16, 1), nn.Linear(16, 3), nn.Linear(16, 2)

    def forward(self, inputs):
        features = self.body(inputs)
        return self.topic(features), self.tone(features), self.size(features)[:, 0]


def three_answers(count, seed):
    inputs = 0.2 * drawn(count, 16, seed=seed)
    return inputs, inputs[:, :3].argmax(1), (inputs[:, 5] > 0).long(), 40 * inputs[:, 7]


def three_losses(network, batch):
    topic, tone, size = network(batch[0])
    return (
        F.cross_entropy(topic, batch[1]) + 0.5 * F.cross_entropy(tone, batch[2]) + F.mse_loss(size, batch[3])
    )


def assert_all_three_are_fitted(network):
    inputs, topics, tones, sizes = three_answers(500, 1)
    topic, tone, size = network(inputs)
    assert accuracy(topic, topics) > 0.85 and accuracy(tone, tones) > 0.85
    assert F.mse_loss(size, sizes) < 0.1 * sizes.var()


@pytest.mark.parametrize(("depth", "tapped"), [(10, True), (10, False), (1, False)])
def test_several_heads_are_all_fitted(depth, tapped):
    network = add_taps(ThreeHeads(depth)) if tapped else ThreeHeads(depth)
    notes = search(network, three_losses, in_batches(*three_answers(300, 0)))
    assert_all_three_are_fitted(network)
    assert {note.partition(":")[0] for note in notes} == {"size", "topic", "tone"}


def test_heads_whose_tasks_take_turns_are_all_fitted():
    def one_loss(network, batch):
        inputs, wanted, name = batch
        outputs = network.get_submodule(name)(network.body(inputs))
        return F.mse_loss(outputs[:, 0], wanted) if name == "size" else F.cross_entropy(outputs, wanted)

    names = ("topic", "tone", "size")
    turns = enumerate(in_batches(*three_answers(900, 0)))
    network = add_taps(ThreeHeads(10))
    search(network, one_loss, [(batch[0], batch[1 + at % 3], names[at % 3]) for at, batch in turns])
    assert_all_three_are_fitted(network)


def test_a_frozen_second_head_is_named():
    network = add_taps(ThreeHeads(2))
    network.topic.requires_grad_(False)
    notes = search(network, three_losses, in_batches(*three_answers(100, 0)))
    assert any("topic is not fitted" in note for note in notes)


class Pair(nn.Module):
    """The head sees one feature of each input, so the signal is in the encoder's inputs alone."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder = nn.Sequential(nn.Linear(16, 1), nn.Tanh())
        self.head = nn.Linear(2, 2)

    def forward(self, first, second):
        return self.head(torch.cat([self.encoder(first), self.encoder(second)], 1))


@pytest.mark.parametrize("side", [0, 1])
def test_an_encoder_that_two_inputs_share_is_read_on_both_calls(side):
    inputs = drawn(2, 800, 16)
    labels, network = (inputs[side, :, 0] > 0).long(), add_taps(Pair())
    search(
        network,
        lambda network, batch: F.cross_entropy(network(*batch[:2]), batch[2]),
        in_batches(*inputs[:, :300], labels[:300]),
    )
    assert accuracy(network(*inputs[:, 300:]), labels[300:]) > 0.93


def tiny(kind, family):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.AutoConfig.for_model(family, vocab_size=30, num_labels=3, pad_token_id=0, **sizes)
    return kind.from_config(config).eval()


def sentences(count, seed):
    """A word's tag follows from the word, and padding has none."""
    random = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 10, (count, 1), generator=random)
    ids = torch.randint(1, 30, (count, 9), generator=random) * (torch.arange(9) < lengths)
    return ids, (ids % 7).clamp_max(2).where(ids > 0, -100)


def tag_loss(how):
    def loss(network, batch):
        ids, tags = (part[:, : int(batch[0].count_nonzero(1).max())] for part in batch)
        outputs = network(input_ids=ids, attention_mask=ids > 0, labels=tags.contiguous())
        if how == "library":
            return outputs.loss
        if how == "transposed":
            return F.cross_entropy(outputs.logits.transpose(1, 2), tags, reduction="sum")
        return F.cross_entropy(outputs.logits[tags >= 0], tags[tags >= 0])

    return loss


@pytest.mark.parametrize("how", ["library", "transposed", "masked"])
@pytest.mark.parametrize("tapped", [True, False])
def test_a_head_with_an_output_per_token_is_as_good_as_a_probe(tapped, how):
    network = tiny(transformers.AutoModelForTokenClassification, "bert")
    (ids, tags), (new, truth) = sentences(120, 0), sentences(300, 1)
    with torch.no_grad():
        known, unseen = (network.bert(own, own > 0).last_hidden_state[own > 0] for own in (ids, new))
    probe = LogisticRegression(max_iter=500).fit(known, tags[ids > 0]).predict_proba(unseen)
    search(add_taps(network) if tapped else network, tag_loss(how), in_batches(ids, tags, size=8))
    found = F.cross_entropy(network(input_ids=new, attention_mask=new > 0).logits[new > 0], truth[new > 0])
    # Without taps it is a probe itself, with a penalty of its own choice.
    assert found < (0.5 if tapped else 1.03) * log_loss(truth[new > 0], probe)


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_a_saved_model_is_the_searched_one_with_taps_and_a_sound_one_without(family, tmp_path):
    def texts(count, seed):
        labels = torch.arange(count) % 3
        ids = sentences(count, seed)[0]
        return (ids % 9 + 1 + 9 * labels[:, None]) * (ids > 0), labels

    def answers(network, ids):
        return network(input_ids=ids, attention_mask=ids > 0).logits

    kind, (new, truth) = transformers.AutoModelForSequenceClassification, texts(300, 1)
    network = add_taps(tiny(kind, family))
    search(
        network,
        lambda own, batch: F.cross_entropy(answers(own, batch[0]), batch[1]),
        in_batches(*texts(200, 0)),
    )
    network.save_pretrained(tmp_path)
    bare = kind.from_pretrained(tmp_path, use_kernels=False)
    assert accuracy(answers(network, new), truth) > accuracy(answers(bare, new), truth) > 0.65
    torch.testing.assert_close(answers(add_taps(bare), new), answers(network, new))


def test_a_second_search_builds_on_the_first():
    network = add_taps(nn.Sequential(deep(depth=1), nn.Linear(16, 4), nn.Tanh(), nn.Linear(4, 1)))
    weights = drawn(16, 1, seed=5)

    def loss(network, batch):
        return F.mse_loss(network(batch[0]), batch[1])

    inputs, few, new = drawn(200, 16), drawn(12, 16, seed=1), drawn(500, 16, seed=2)
    search(network, loss, in_batches(inputs, inputs @ weights))
    search(network, loss, in_batches(few, 3 * few @ weights + 1))
    assert loss(network, (new, 3 * new @ weights + 1)) < 0.05


def test_readout_refuses_what_subspace_takes_steps_on():
    def contrastive(network, batch):
        outputs = network(batch[0])
        return F.cross_entropy(outputs @ outputs.T, torch.arange(len(outputs)))

    batches = in_batches(drawn(100, 16))
    with pytest.raises(InputError, match=r"not a sum over samples. Use Subspace"):
        search(add_taps(deep(depth=2)[:-1]), contrastive, batches, Readout())
    assert "The taps stay as they are" in search(add_taps(deep(depth=2)[:-1]), contrastive, batches)[0]
    with pytest.raises(InputError, match="no ordinary linear layer"):
        search(
            nn.Conv1d(100, 2, 3),
            lambda network, batch: network(batch[0]).sum(),
            [(drawn(4, 100, 3),)],
            Readout(),
        )


def test_a_batch_with_as_many_texts_as_tokens_does_not_hide_which_axis_is_which():
    torch.manual_seed(0)
    config = transformers.XLNetConfig(
        vocab_size=30, d_model=16, n_layer=2, n_head=2, d_inner=32, num_labels=3
    )
    network = add_taps(transformers.XLNetForSequenceClassification(config))
    labels = torch.arange(160) % 3
    ids = torch.randint(1, 10, (160, 8)) + 9 * labels[:, None]
    ids[:, -1] = 29

    def answers(ids):
        return network(input_ids=ids, attention_mask=torch.ones_like(ids)).logits

    search(
        network,
        lambda _, batch: F.cross_entropy(answers(batch[0]), batch[1]),
        in_batches(ids, labels, size=8),
    )
    assert accuracy(answers(ids), labels) > 0.95
    torch.testing.assert_close(answers(ids[:1]), answers(ids[:8])[:1], atol=0.02, rtol=0)


@pytest.mark.parametrize("order", [("mean", "variance"), ("variance", "mean")])
def test_heads_that_one_loss_ties_together_are_fitted_in_turn(order):
    torch.manual_seed(0)
    heads = nn.ModuleDict({name: nn.Linear(16, 1) for name in order})

    def loss(heads, batch):
        outputs = {name: head(batch[0]) for name, head in heads.items()}
        return ((outputs["mean"] - batch[1]) ** 2 / outputs["variance"].exp() + outputs["variance"]).mean()

    inputs = drawn(2400, 16)
    values = 5 * inputs[:, :1] + (0.5 * inputs[:, 1:2]).exp() * drawn(2400, 1, seed=1)
    search(heads, loss, in_batches(inputs[:400], values[:400], size=200))
    assert loss(heads, (inputs[400:], values[400:])) < 1.25  # The true mean and variance give 1.


def test_a_loss_with_a_matrix_of_its_own_does_not_count_as_a_later_layer():
    class Proxies(nn.Module):
        def __init__(self):
            super().__init__()
            self.centres = nn.Parameter(torch.eye(3))

        def forward(self, outputs, labels):
            return F.cross_entropy(outputs @ self.centres, labels)

    module = nn.ModuleDict(
        {"net": add_taps(nn.Sequential(deep(depth=1), nn.Linear(16, 3))), "loss": Proxies()}
    )
    inputs, topics = three_answers(600, 0)[:2]
    search(
        module,
        lambda own, batch: own["loss"](own["net"](batch[0]), batch[1]),
        in_batches(inputs[:300], topics[:300]),
    )
    assert accuracy(module["net"](inputs[300:]), topics[300:]) > 0.85
