import pytest
import torch
from scipy.stats import ttest_rel

from pstl_lightning.transfer import paired_test


@pytest.mark.parametrize("gain", [-0.5, 0.0, 0.2, 0.35, 0.5, 1.0])
def test_a_gain_counts_when_scipys_paired_test_finds_it(gain):
    searched, noise = torch.randn(2, 40, generator=torch.Generator().manual_seed(0))
    trained = searched + noise - noise.mean() - gain

    expected = ttest_rel(trained, searched, alternative="less").pvalue < 0.025
    assert paired_test.improves(trained, searched) == expected


@pytest.mark.parametrize(
    ("strategy", "beyond_noise", "kept"),
    [("Subspace", False, True), ("Subspace", True, False), ("Greedy", False, False)],
)
def test_a_gain_within_noise_replaces_only_greedys_weights(
    project, monkeypatch, strategy, beyond_noise, kept
):
    monkeypatch.setattr(paired_test, "improves", lambda *_: beyond_noise)
    args = ("--search", strategy, "--stages.search.max_epochs", 1, "--stages.source.max_epochs", 1)

    [run] = project.run("fit", "out", *args, "--search_options.parameters", "*.bias")

    assert (project.weights("out") == project.weights(f"out/{run['stages']['search']}")) == kept
    assert any("searched weights were kept" in note for note in run["notes"]) == kept
