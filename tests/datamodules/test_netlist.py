import pytest
from pytorch_lightning import seed_everything

from pstl_lightning.datamodules.netlist import NetlistDataModule
from pstl_lightning.errors import InputError
from tests.chip_samples import sample, write_bookshelf


def ready(*args, **kwargs):
    data = NetlistDataModule(*args, **kwargs)
    data.setup("fit")
    return data


def test_designs_are_found_under_the_data_root_and_get_distinct_names(tmp_path, monkeypatch):
    monkeypatch.setenv("PSTL_DATA", str(tmp_path))
    sample(0).write(tmp_path / "chips/cpu")
    sample(1).write(tmp_path / "other/CPU")
    write_bookshelf(tmp_path / "flat")
    data = ready(["cpu", "other/CPU/netlist.pb.txt", "flat"], canvas={"columns": 20})
    assert [design.name for design in data.loaded] == ["cpu", "CPU_2", "tiny"]
    assert [design.canvas.columns for design in data.loaded] == [20] * 3
    assert [int(batch["design"]) for batch in data.train_dataloader()] == [0, 1, 2]


def test_episode_seeds_depend_on_the_run_and_the_epoch_and_are_never_shared(tmp_path):
    def seeds(seed, epoch):
        seed_everything(seed, verbose=False)
        data = ready(str(sample().write(tmp_path)))
        train = data.train_dataloader()
        train.sampler.set_epoch(epoch)
        held_out = [*data.val_dataloader(), *data.test_dataloader()]
        return [
            seed
            for batch in [*train, *held_out]
            for key in ("seeds", "trials")
            for seed in map(int, batch.get(key, ()))
        ]

    first = seeds(0, 0)
    assert first == seeds(0, 0) and len(set(first)) == 16 + 1 + 2 + 8
    assert set(first) & set(seeds(0, 1)) == set(first[-10:])
    assert not set(first) & set(seeds(1, 0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"designs": []}, "designs is empty"),
        ({"designs": "nowhere"}, "designs: nowhere does not exist"),
        ({"designs": [".", "."]}, "List it once"),
        ({"designs": [".", "."], "plc": "initial.plc"}, "plc serves one design"),
        ({"designs": ".", "batch_size": 1}, "batch_size is 1. Make it 2 or more"),
        ({"designs": ".", "canvas": {"cols": 3}}, "'cols' is no canvas setting"),
        ({"designs": ".", "canvas": {"width": 10}}, "cannot fit"),
    ],
)
def test_bad_options_are_refused_before_training(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(sample().write(tmp_path))
    with pytest.raises(InputError, match=message):
        ready(**options)
