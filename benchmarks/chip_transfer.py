"""Does what a placement policy learns carry over to another design? Needs the designs under PSTL_DATA.

    python benchmarks/chip_transfer.py budgets   # train on four designs, and adapt to the fifth
    python benchmarks/chip_transfer.py noise     # how much of a candidate's fitness is noise
    python benchmarks/chip_transfer.py pairs     # the thesis's Tables 5.1 and 5.2: each source, each target

Each result is added to results/chip_transfer.jsonl, and a second call goes on where the first stopped. Time
plays no part, so several calls with other --designs may run at once.
"""

import argparse
import json
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean

import numpy as np
import records
import torch
from chips import CONFIG, DESIGNS, labelled

from pstl_lightning import MacroPlacer, NetlistDataModule, cli
from pstl_lightning.placement.cost.proxy import proxy_cost
from pstl_lightning.placement.io import output
from pstl_lightning.placement.placers.annealing import polish
from pstl_lightning.placement.placers.electrostatic import Electrostatic

RESULTS = records.RESULTS / "chip_transfer.jsonl"
SHORT_POLISH, FITNESS_POLISH = 100, 10
METHODS = ["restarts", "zero_shot", "search", "finetune", "pstl"]
REMEDIES = {
    "search, settings only": ["--search_options.parameters=[policy.head.bias]"],
    "search, polished fitness": ["--model=chip_transfer.PolishedFitness"],
    "search, 4 episodes a candidate": ["--data.search_episodes=4", "--search.population=4"],
    "search, longer steps": ["--search.rate=0.06", "--search.layers=1"],
}
PAIR_METHODS = ["zero_shot", "finetune", "search", "pstl"]
PAIR_OPTIONS = ["--model.episodes=300", "--model.start_ups=8", "--model.polish=0"]
LITERAL_GREEDY = ["--search=Greedy", "--search.scale_output=false", "--strategies=[Greedy]"]


class PolishedFitness(MacroPlacer):
    """Judges a candidate by its episodes after a short polish."""

    def search_fitness(self, batch):
        design = self.budgets[int(batch["design"])].placer.design
        ends = (polish(design, own.outcome.position, FITNESS_POLISH, [own.seed]) for own in self._try(batch))
        return torch.tensor(fmean(proxy_cost(design, *end).proxy for end in ends))


def spare_repeated_work():
    """Every method begins from the same start-ups, and nobody sees the pictures. They took half the time."""
    start_up, made = Electrostatic.start_up, {}

    def remembered(placer, seed):
        if (key := (placer.design.fingerprint, seed)) not in made:
            made[key] = start_up(placer, seed)
        return made[key].copy()

    Electrostatic.start_up = remembered
    output.draw_placement = output.draw_curves = lambda *_: None


def source_weights(home, sources, seed, episodes):
    """Train a policy on the ``sources``, unless that is done, and return its checkpoint."""
    folder = home / f"{'-'.join(sources)}-{seed}"
    if not (folder / "results.json").exists():
        options = [f"--source.designs={json.dumps(sources)}", f"--model.source_episodes={episodes}"]
        options += ["--data.designs=sample_clustered", "--model.episodes=1", "--model.polish=0"]
        options += [f"--seed_everything={seed}", f"--output={folder}", f"--resume={folder.exists()}".lower()]
        cli.main(["fit", f"--config={CONFIG}", "--method=zero_shot", *options])
    return folder / f"seed{seed}/source/model.ckpt"


def compare(target, methods, seed, weights, options):
    """Return each method's cost before and after polish."""
    options = [*options, f"--data.designs={target}", f"--seed_everything={seed}", "--seeds=1"]
    options += [f"--methods={json.dumps(methods)}", *([f"--source_weights={weights()}"] if weights else [])]
    runs = records.runs(["compare", f"--config={CONFIG}", "--strategies=[Subspace]", *options])
    return {
        "costs": {run["method"]: [round(run[key], 4) for key in ("before_polish", "test")] for run in runs}
    }


def results(suite):
    table = records.newest(RESULTS, "suite", "target", "case", "episodes", "seed")
    table = table[table.suite == suite]
    table = table.assign(method=table.costs.map(list)).explode("method")
    costs = np.array([own[method] for own, method in zip(table.costs, table.method, strict=True)])
    return table.assign(before=costs[:, 0], after=costs[:, 1])


def others(target):
    return [design for design in DESIGNS if design != target]


def budgets(given):
    for seed, episodes, target in product(given.seeds, given.episodes, given.designs):
        weights = partial(source_weights, given.output, others(target), seed, 450)
        shared = [f"--model.episodes={episodes}", f"--model.polish={SHORT_POLISH}", "--model.polishes=1"]
        for case, options in ({"": []} | (REMEDIES if episodes == 200 else {})).items():
            measure = partial(
                compare, target, ["search"] if case else METHODS, seed, weights, options + shared
            )
            key = {"suite": "budgets", "target": target, "case": case, "episodes": episodes, "seed": seed}
            records.record(RESULTS, key, measure)
    table = results("budgets")
    table["method"] = table.case.where(table.case != "", table.method)
    pairing = ["episodes", "target", "seed"]
    table = table.merge(table[table.method == "restarts"], on=pairing, suffixes=("", "_restarts"))
    for when in ("before", "after"):
        table["gap"] = table[when] / table[f"{when}_restarts"] - 1
        rows = [["Episodes", "Method", *map(labelled, DESIGNS), "Mean over seeds"]]
        for (episodes, method), runs in table[table.method != "restarts"].groupby(["episodes", "method"]):
            each = 100 * runs.groupby("target").gap.mean().reindex(DESIGNS)
            mean = records.spread(runs.groupby("seed").gap.mean(), "+")
            rows.append([str(episodes), method, *(f"{gap:+.1f}" for gap in each), mean])
        records.show(f"Percent above restarts, {when} a polish of {SHORT_POLISH} moves a macro", rows)


def noise(given):
    """Play the same mutations of a source's last layer on two seeds."""
    rows = [["Design", "Mutation", "Change of the mean, %", "Spread, %", "Correlation between the seeds"]]
    for target in given.designs:
        weights = source_weights(given.output, others(target), given.seeds[0], 450)
        module, data = MacroPlacer.load_from_checkpoint(weights, start_ups=4), NetlistDataModule(target)
        data.setup("fit")
        module.cpu().adapt_to(data)
        head, random = module.policy.head.weight, torch.Generator().manual_seed(0)
        start, play = (
            head.detach().clone(),
            partial(module.budgets[0].agent.play, module.policy, explore=False),
        )
        given_cost = fmean(own.outcome.score for own in play(range(8)))
        for size in (0.01, 0.04, 0.16):
            costs = []
            for _ in range(24):
                head.data = start + size * torch.randn(start.shape, generator=random)
                costs.append([100 * (own.outcome.score / given_cost - 1) for own in play([0, 1])])
            figures = np.mean(costs), np.std(costs), np.corrcoef(np.transpose(costs))[0, 1]
            rows.append([labelled(target), str(size), *(f"{figure:.2f}" for figure in figures)])
    records.show("Candidates with normal noise of this size on the last layer", rows)


def pairs(given):
    """As in the thesis there is no polish, and a run per pair of designs."""
    for target, source in product(given.designs, DESIGNS):
        weights = partial(source_weights, given.output, [source], 0, 300) if source != target else None
        methods = PAIR_METHODS if weights else ["scratch"]
        key = {"suite": "pairs", "target": target, "case": source, "episodes": 300, "seed": 0}
        records.record(
            RESULTS, key, partial(compare, target, methods, 0, weights, PAIR_OPTIONS + LITERAL_GREEDY)
        )
    for title, summary in (("Table 5.1: mean", "mean"), ("Table 5.2: standard deviation", "std")):
        table = results("pairs").pivot_table("before", "target", "method", summary, dropna=False)
        table = table[["scratch", *PAIR_METHODS]].map("{:.3f}".format, na_action="ignore").fillna("")
        rows = [[labelled(target), *row] for target, row in table.iterrows()]
        records.show(f"{title} of the proxy cost over sources", [["Target", *table], *rows])


if __name__ == "__main__":
    suites = {suite.__name__: suite for suite in (budgets, noise, pairs)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suite", choices=suites)
    parser.add_argument("--designs", nargs="*", default=DESIGNS, help="the targets; none only prints")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="for budgets")
    parser.add_argument("--episodes", type=int, nargs="+", default=[50, 200, 900], help="for budgets")
    parser.add_argument("--output", type=Path, default=Path("runs/chip_sources"))
    arguments = parser.parse_args()
    arguments.output = records.run_folder(arguments.output)
    spare_repeated_work()
    suites[arguments.suite](arguments)
