"""The LightningModule of chip placement."""

import math
import time
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import torch
from pytorch_lightning import LightningDataModule
from torch import Tensor, distributed, nn

from pstl_lightning.contracts import TransferModule
from pstl_lightning.errors import InputError, require_at_least
from pstl_lightning.modules.learning_rates import check_rates
from pstl_lightning.modules.macro_placer.agents import Agent, Episode, GridAgent, MapAgent
from pstl_lightning.modules.macro_placer.episode_budget import EpisodeBudget, Polish, pack_log, unpack_log
from pstl_lightning.modules.macro_placer.ppo import ppo_losses
from pstl_lightning.networks.grid_policy import GridPolicy
from pstl_lightning.networks.map_policy import MapPolicy
from pstl_lightning.placement.cost.proxy import Cost
from pstl_lightning.placement.design import Floats
from pstl_lightning.placement.episode_log import EpisodeLog
from pstl_lightning.placement.io.output import summarise, write_placement
from pstl_lightning.placement.observations import FEATURES
from pstl_lightning.placement.placer import CONTROLS, Placer, SoftPlacer
from pstl_lightning.search.distributed import Ranks
from pstl_lightning.seeding import run_seed

DesignBatch = dict[str, Tensor]
# Further start-ups stand in for the time that the other methods spend on their network and their Trainer.
RESTARTS_FACTOR = 3
# Of the budget: the most that start-ups take, and the most that is spent when a search ends.
START_UP_SHARE, SEARCH_SHARE = 0.2, 0.7


class MacroPlacer(TransferModule):
    """Learn to place a chip's macros by PPO, with one policy for all designs.

    An epoch plays one batch of episodes on each design and learns from it.

    Example::

        Trainer(max_epochs=20).fit(MacroPlacer(), NetlistDataModule("ibm01"))

    Args:
        policy: ``maps`` runs a graph network once an episode and learns in seconds. ``thesis`` is Circuit
            Training's network, which runs once per macro and needs far more episodes.
        soft_placer: What places the soft macros once the hard ones stand. The thesis used force_directed.
        episodes: The episodes that every method gets on each target design. What the search and PPO leave
            over is spent sampling the final policy.
        source_episodes: The episodes of PPO on each source design.
        start_ups: How many analytical placements the ``maps`` policy screens, an episode each, for the one
            that its episodes start from. They take at most a fifth of the episodes.
        polish: How many moves per macro are tried on the best placement. Time grows in proportion; 0 writes
            the placement as the policy left it. Default: as many as take a minute or two.
        learning_rate: Adam's step size. The default is 0.005 for ``maps`` and 0.0004 for ``thesis``.
        polishes: How many polishes run, of which the best is kept. Threads and ranks share them.
    """

    metric, mode = "proxy", "min"
    monitor, monitor_mode = "val_proxy", "min"
    baselines = ("restarts",)
    default_method, unsuited_methods = "finetune", ("linear_probe", "lp_ft")
    batch_kind, scores_in_conclude = "chip designs", True

    def __init__(
        self,
        policy: Literal["maps", "thesis"] = "maps",
        soft_placer: SoftPlacer = "electrostatic",
        episodes: int = 900,
        source_episodes: int = 450,
        start_ups: int = 48,
        polish: int | None = None,
        learning_rate: float | None = None,
        polishes: int = 2,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        if policy not in ("maps", "thesis"):
            raise InputError(f"policy is {policy!r}. Choose maps or thesis.")
        require_at_least(
            1, episodes=episodes, source_episodes=source_episodes, start_ups=start_ups, polishes=polishes
        )
        require_at_least(0, polish=polish)
        self.automatic_optimization = False
        maps = policy == "maps"
        self.policy: nn.Module = MapPolicy(FEATURES, len(CONTROLS)) if maps else GridPolicy()
        self.learning_rate = check_rates(None, learning_rate, [5e-3 if maps else 4e-4])[1]
        self.search_parameters = [name for name, _ in self.named_parameters() if ".value." not in name]
        self.soft_placer, self.polish, self.polishes = soft_placer, polish, polishes
        self.episodes, self.source_episodes = episodes, source_episodes
        self.budgets: list[EpisodeBudget] = []
        self._agent: type[Agent] = MapAgent if maps else GridAgent
        self._start_ups = start_ups if maps else 0
        self._data: Any = None
        self._seconds = 0.0
        self._stage: str | None = None
        self._logs: dict[str, EpisodeLog] = {}
        # Per design. Not a list, since the search takes back what candidates append to a module's lists.
        self._unentered: dict[int, list[Episode]] | None = None

    def adapt_to(self, datamodule: LightningDataModule | None) -> None:
        """Take the designs. The network is the same for all of them."""
        if not hasattr(datamodule, "loaded"):
            raise InputError("MacroPlacer places chips. Give it a NetlistDataModule.")
        self._data = datamodule
        self._open_budgets()

    def _open_budgets(self, factor: int = 1) -> None:
        self.budgets = []
        start_ups = min(self._start_ups, math.ceil(START_UP_SHARE * self._allowance()))
        # The source's own placement is thrown away, so its start-up need not be a good one.
        start_ups = min(factor * start_ups, 4 if self._stage == "source" else self.episodes)
        for design in self._data.loaded if self._data else ():
            placer = Placer(design, self.soft_placer)
            log = self._logs.setdefault(design.fingerprint, EpisodeLog())
            # Nothing polishes the source's placement.
            polish = Polish(0 if self._stage == "source" else self.polish, self.polishes)
            self.budgets.append(EpisodeBudget(placer, self._agent, log, start_ups, polish, run_seed()))

    def _allowance(self) -> int:
        return self.source_episodes if self._stage == "source" else self.episodes

    def setup(self, stage: str) -> None:
        data = self.trainer.datamodule or self._data  # type: ignore[attr-defined]
        if not self.budgets or getattr(data, "loaded", None) is not self._data.loaded:
            self.adapt_to(data)

    @property
    def _ranks(self) -> Ranks:
        return Ranks(self.trainer.global_rank, self.trainer.world_size)

    def on_fit_start(self) -> None:
        """A resumed fit has its logs by now, and screens nothing again."""
        for budget in self.budgets:
            budget.screen(self._ranks)

    on_validation_start = on_fit_start

    def begin_stage(self, stage: str, method: str) -> None:
        """Start the count of episodes afresh, unless this stage carries on from a search."""
        self._stage = stage
        if (stage, method) != ("target", "pstl"):
            self._logs = {}
        self._open_budgets()

    def trainer_defaults(self, stage: str, method: str) -> dict[str, Any]:
        """Train for as many epochs as the budget of episodes has room for."""
        if stage == "search":
            return {}
        left = self._allowance() - self._spent()
        epochs = max(left // (self._data.batch_size + self._data.val_episodes), 1)
        return {"max_epochs": epochs, "patience": None, "log_every_n_steps": 1}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.learning_rate, eps=1e-5)

    def training_step(self, batch: DesignBatch) -> None:
        """Ranks share the playing, and then all learn from all episodes."""
        index, seeds = int(batch["design"]), batch["seeds"].tolist()
        agent, ranks = self.budgets[index].agent, self._ranks
        played = agent.play(self.policy, seeds[ranks.share(len(seeds))], explore=True)
        episodes = ranks.joined(played)
        self._note(index, played)
        optimizer: Any = self.optimizers()
        for loss in ppo_losses(partial(agent.rate, self.policy), episodes):
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()
        self._log_costs("train", episodes)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        nn.utils.clip_grad_norm_(self.parameters(), 1.0)

    def search_fitness(self, batch: DesignBatch) -> Tensor:
        """Return the mean proxy cost of the batch's ``trials``: the same seeds for every candidate."""
        return torch.tensor(fmean(episode.outcome.score for episode in self._try(batch)), device=self.device)

    def validation_step(self, batch: DesignBatch) -> None:
        self._log_costs("val", self._try(batch))

    def test_step(self, batch: DesignBatch) -> None:
        """Log the mean over episodes. The score is instead its best placement, polished."""
        self._log_costs("test", self._try(batch))

    def predict_step(self, batch: DesignBatch) -> dict[str, list[Any]]:
        """Return the best placement, polished, as a row per node."""
        budget = self.budgets[int(batch["design"])]
        design = budget.placer.design
        x, y = self._best_placement(budget, Ranks())[design.owner].T.tolist()
        return {"design": [design.name] * len(x), "node": list(design.original.names), "x": x, "y": y}

    def _try(self, batch: DesignBatch) -> list[Episode]:
        index = int(batch["design"])
        episodes = self.budgets[index].agent.play(self.policy, batch["trials"].tolist(), explore=False)
        self._note(index, episodes)
        return episodes

    def _log_costs(self, prefix: str, episodes: list[Episode]) -> None:
        costs = [episode.outcome.cost for episode in episodes if episode.outcome.cost]
        values = {"proxy": fmean(episode.outcome.score for episode in episodes)}
        values |= {name: fmean(getattr(cost, name) for cost in costs) for name in Cost._fields[:3] if costs}
        for name, value in values.items():
            self.log(f"{prefix}_{name}", value, on_step=False, on_epoch=True, batch_size=len(episodes))

    def _note(self, index: int, episodes: list[Episode]) -> None:
        if self._unentered is not None:
            self._unentered.setdefault(index, []).extend(episode._replace(steps=[]) for episode in episodes)

    def on_train_batch_start(self, batch: DesignBatch, batch_idx: int) -> None:
        """Count from here: a search that starts or resumes first probes the network, outside any epoch."""
        self._unentered = self._unentered or {}

    def on_train_epoch_end(self) -> None:
        played, self._unentered, before = self._unentered or {}, None, self._spent()
        for index, budget in enumerate(self.budgets):
            budget.enter(self._ranks.joined(played.get(index, [])))
        self.log("best_proxy", fmean(budget.log.least for budget in self.budgets))
        self.log("episodes", fmean(budget.spent() for budget in self.budgets))
        if self._stage == "search" and 2 * self._spent() - before > SEARCH_SHARE * self.episodes:
            self.trainer.should_stop = True

    def _spent(self) -> int:
        return max(budget.spent() for budget in self.budgets)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        logs = {key: pack_log(log) for key, log in self._logs.items()}
        checkpoint["placement"] = {"stage": self._stage, "ledgers": logs}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Take over the episode logs, except that a source's episodes never count for a target."""
        saved = checkpoint.get("placement")
        if saved and (saved["stage"] != "source" or self._stage == "source"):
            self._logs = {key: unpack_log(state) for key, state in saved["ledgers"].items()}
            self._open_budgets()

    def end_method(self, method: str, datamodule: LightningDataModule) -> bool:
        """Spend what is left of the episodes and polish. The checkpoint then holds the placements."""
        self.adapt_to(datamodule)
        joined = distributed.is_available() and distributed.is_initialized()
        ranks = Ranks(distributed.get_rank(), distributed.get_world_size()) if joined else Ranks()
        for budget in self.budgets:
            self._best_placement(budget, ranks)
        return True

    def conclude(self, datamodule: LightningDataModule, folder: Path) -> dict[str, Any]:
        """Write each design's best placement."""
        self.adapt_to(datamodule)
        return self._write(folder)

    def run_baseline(self, name: str, datamodule: LightningDataModule, folder: Path) -> dict[str, Any]:
        """``restarts``: sample the untrained policy for as many episodes, from more start-ups."""
        self._data = datamodule
        self._open_budgets(RESTARTS_FACTOR)
        return self._write(folder)

    def _best_placement(self, budget: EpisodeBudget, ranks: Ranks) -> Floats:
        started = time.perf_counter()
        budget.sample(self.policy, self.episodes, ranks)
        position = budget.polished(ranks)
        self._seconds += time.perf_counter() - started
        return position

    def _write(self, folder: Path) -> dict[str, Any]:
        designs = {}
        for budget in self.budgets:
            design, position = budget.placer.design, self._best_placement(budget, Ranks())
            designs[design.name] = write_placement(folder, design, position, budget.log)
        return {**summarise(designs, self.episodes, self._data.rebuilt), "seconds": self._seconds}
