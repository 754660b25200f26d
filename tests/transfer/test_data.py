from pytorch_lightning import Trainer

from pstl_lightning.transfer.data import for_trainer
from tests.toys import QUIET
from tests.transfer import plain


class Counted(plain.Blobs):
    setups = 0

    def setup(self, stage):
        super().setup(stage)
        self.setups += 1

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.moved = True
        return batch

    def state_dict(self):
        return {"setups": self.setups}


def test_a_trainer_uses_the_hooks_and_state_of_data_that_it_does_not_set_up_again(tmp_path):
    data, trainer = Counted(), Trainer(max_epochs=1, **QUIET)
    data.setup("fit")
    before = dict(vars(data))
    trainer.fit(plain.Net(), datamodule=for_trainer(data, trainer))
    trainer.save_checkpoint(tmp_path / "model.ckpt")

    assert isinstance(trainer.datamodule, Counted) and trainer.datamodule.moved
    assert trainer.strategy.load_checkpoint(tmp_path / "model.ckpt", False)["Counted"] == {"setups": 1}
    assert vars(data) == before
