"""Any number of ranks ends with the weights that one process finds."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics.classification import MulticlassF1Score

from pstl_lightning import DatasetMetric, Greedy, InputError, ParameterSearch, Subspace, add_taps
from tests.toys import QUIET, Classifier, differing, loader, weights_of

SEARCHES = {
    "greedy": lambda: ParameterSearch(Greedy()),
    "fewer candidates than ranks": lambda: ParameterSearch(Greedy(population=2)),
    "per sample": lambda: ParameterSearch(Subspace(steps=4)),
    "per candidate": lambda: ParameterSearch(
        Subspace(steps=2, population=4), fitness=lambda m, b: m.loss(b) ** 2
    ),
    "per tap": lambda: ParameterSearch(),
    "per tap, on a hinge": lambda: ParameterSearch(
        fitness=lambda m, b: F.multi_margin_loss(m(b[0]), b[1], p=2)
    ),
    "per tap, on F1": lambda: ParameterSearch(
        fitness=DatasetMetric(MulticlassF1Score(3), lambda m, b: (m(b[0]), b[1]))
    ),
}


def search_all(ranks):
    ends = {}
    for name, make in SEARCHES.items():
        module, search = Classifier(), make()
        if "tap" in name:
            add_taps(module.network)
        data = loader(50)  # 50 samples would be padded to 51 on three ranks
        if ranks > 1 and name == "greedy":
            sampler = DistributedSampler(
                data.dataset, ranks, int(os.environ.get("LOCAL_RANK", "0")), shuffle=False
            )
            data = DataLoader(data.dataset, 16, sampler=sampler)
        trainer = pl.Trainer(
            max_epochs=4, callbacks=[search], devices=ranks, strategy="ddp" if ranks > 1 else "auto", **QUIET
        )
        trainer.fit(module, data, loader(20, seed=1))
        ends[name] = weights_of(module), search.history
    return ends


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_agree_with_one_process(ranks, tmp_path):
    local = {
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    subprocess.run(
        [sys.executable, __file__, str(ranks), tmp_path], env=os.environ | local, check=True, timeout=400
    )
    alone, *spread = search_all(1), *(torch.load(tmp_path / f"{rank}.pt") for rank in range(ranks))
    for name, (weights, history) in alone.items():
        assert differing(weights_of(Classifier()), weights) or name.startswith("fewer")
        found, found_history = spread[0][name]
        assert not any(differing(found, other[name][0]) for other in spread)
        assert [entry["mutation"] for entry in found_history] == [entry["mutation"] for entry in history]
        assert found_history[-1]["fitness"] == pytest.approx(history[-1]["fitness"], rel=1e-5)
        torch.testing.assert_close(found, weights, rtol=0, atol=1e-4 if name.startswith("per") else 0)


def disagree(ranks):
    """Neither a loss that drifts on one rank nor collectives, nor data split by hand leave a rank waiting."""

    class Drifting(Classifier):
        def loss(self, batch):
            return super().loss(batch) * (1 + 1e-5 * self.current_epoch * self.global_rank)

    class Gathering(Classifier):
        def training_step(self, batch):
            return self.all_gather(self.loss(batch)).mean()

    def fit(validation, module=Drifting):
        search = ParameterSearch(Subspace(steps=1, population=4, rebuild=False))
        trainer = pl.Trainer(max_epochs=2, callbacks=[search], devices=ranks, strategy="ddp", **QUIET)
        trainer.fit(module(), loader(20), validation)

    fit(loader(20, seed=1))
    with pytest.raises(InputError, match="all_gather"):
        fit(None, Gathering)
    with pytest.raises(InputError, match="different validation data"):
        fit(loader(20, seed=torch.distributed.get_rank()))


if __name__ == "__main__":
    ends = search_all(int(sys.argv[1]))
    disagree(int(sys.argv[1]))
    torch.save(ends, Path(sys.argv[2]) / f"{torch.distributed.get_rank()}.pt")
    torch.distributed.barrier()
