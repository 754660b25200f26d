"""Users' own modules with taps. Each reads its samples and its given weights from the current folder."""

import torch
from pytorch_lightning import LightningDataModule, LightningModule, Trainer
from safetensors.torch import load_file
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset, TensorDataset
from transformers import BertConfig, BertForSequenceClassification

from pstl_lightning import ParameterSearch, add_taps, compare
from tests.toys import QUIET

TRAIN, VALIDATION, TEST = range(120), range(120, 160), range(160, 260)


class Classifier(LightningModule):
    """Two classes. A subclass builds its ``untapped`` network, and can ``draw`` inputs for some labels."""

    def __init__(self):
        super().__init__()
        network = self.untapped()
        network.load_state_dict(load_file("given.safetensors"))
        self.network = add_taps(network)

    def forward(self, *inputs):
        return self.network(*inputs)

    def training_step(self, batch):
        return F.cross_entropy(self(*batch[:-1]), batch[-1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def test_step(self, batch):
        self.log("test_loss", self.training_step(batch))

    def predict_step(self, batch):
        return self(*batch[:-1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-4)


class Texts(Classifier):
    """A transformers model, on texts that are padded to one length."""

    @staticmethod
    def untapped():
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = BertConfig(vocab_size=16, max_position_embeddings=8, initializer_range=0.3, **sizes)
        return BertForSequenceClassification(config)

    @staticmethod
    def draw(labels):
        tokens = torch.randint(1, 10, (len(labels), 8)) + 6 * labels[:, None]
        real = torch.arange(8) < torch.randint(3, 9, (len(labels), 1))
        return tokens * real, real.long()

    def forward(self, tokens, mask):
        return self.network(input_ids=tokens, attention_mask=mask).logits


class Pictures(Classifier):
    """A vision transformer, whose head reads one token."""

    @staticmethod
    def untapped():
        return VisionTransformer(8, 4, num_classes=2, embed_dim=8, depth=2, num_heads=2, mlp_ratio=1)

    @staticmethod
    def draw(labels):
        return (torch.randn(len(labels), 3, 8, 8) + labels[:, None, None, None],)


class SharedEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 2), nn.ReLU())
        self.head = nn.Linear(4, 2)

    def forward(self, first, second):
        return self.head(torch.cat([self.encoder(first), self.encoder(second)], 1))


class Pairs(Classifier):
    """One encoder that is called on two inputs, each of which tells something of the label."""

    untapped = SharedEncoder

    @staticmethod
    def draw(labels):
        return [torch.randn(len(labels), 6) + shift * labels[:, None] for shift in (0.8, -0.8)]


MODULES = {"texts": Texts, "pictures": Pictures, "pairs": Pairs}


class Samples(LightningDataModule):
    def _loader(self, rows):
        samples = TensorDataset(*torch.load("samples.pt", weights_only=True))
        return DataLoader(Subset(samples, rows), batch_size=40)

    def train_dataloader(self):
        return self._loader(TRAIN)

    def val_dataloader(self):
        return self._loader(VALIDATION)

    def test_dataloader(self):
        return self._loader(TEST)

    def predict_dataloader(self):
        return self._loader(TEST)


def load(kind, checkpoint):
    return kind.load_from_checkpoint(checkpoint, weights_only=True)


def outputs_of(module):
    """Return the outputs on the test samples, from one call and no Trainer."""
    *inputs, _ = torch.load("samples.pt", weights_only=True)
    with torch.no_grad():
        return module.eval()(*(part[TEST.start :] for part in inputs))


def searching_trainer():
    return Trainer(max_epochs=25, callbacks=[ParameterSearch()], **QUIET)


def compare_in(folder, kind, resume=False):
    options = {"seeds": 1, "methods": ["search", "pstl"], "rate_factors": [1], "trainer": {"max_epochs": 3}}
    return compare(kind, Samples(), output=folder, resume=resume, **options)
