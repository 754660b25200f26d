import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from pstl_lightning.placement.cost.proxy import proxy_cost
from pstl_lightning.placement.environment import PlacementEnv
from pstl_lightning.placement.placer import CONTROLS, Placer
from tests.chip_samples import sample
from tests.placement.plain_cost import plainly_legal

TOP, LEFT = (128 - 7) // 2, (128 - 8) // 2


def play_at_random(env, seed):
    env.action_space.seed(seed)
    (seen, _), done = env.reset(), False
    while not done:
        seen, reward, done, _, info = env.step(env.action_space.sample(mask=seen["mask"]))
        assert seen in env.observation_space and (done or reward == 0)
    return reward, info


@pytest.mark.parametrize("soft_placer", ["electrostatic", "force_directed"])
def test_gymnasium_accepts_it_and_the_reward_is_minus_the_cost(design, soft_placer):
    env = PlacementEnv(Placer(design, soft_placer))
    check_env(env, skip_render_check=True)
    reward, info = play_at_random(env, 0)
    assert -reward == info["proxy"] == proxy_cost(design, env.outcome.position).proxy
    assert plainly_legal(design, env.outcome.position)


def test_the_mask_allows_exactly_the_cells_that_are_free(design):
    env, netlist = PlacementEnv(Placer(design)), design.netlist
    seen, _ = env.reset()
    standing = {netlist.names.index("ram0"): (41.5, 30.25)}
    for node in sorted(np.flatnonzero(netlist.hard & ~netlist.fixed), key=lambda node: -netlist.area[node]):
        free, half = {}, netlist.size[node] / 2
        for row, column in np.ndindex(7, 8):
            centre = np.array([10 * column + 5, 9 * row + 4.5])
            clear = all(
                (abs(centre - at) >= half + netlist.size[other] / 2).any() for other, at in standing.items()
            )
            if clear and (centre >= half).all() and (centre + half <= (80, 63)).all():
                free[(TOP + row) * 128 + LEFT + column] = centre
        assert np.flatnonzero(seen["mask"]).tolist() == list(free)
        assert seen["nodes"][seen["current"], 2:] == pytest.approx([*netlist.size[node] / 143, 1, 0, 0, 0])
        action = list(free)[len(free) // 2]
        standing[node], current = free[action], seen["current"]
        seen, *_ = env.step(action)
        assert seen["nodes"][current, [0, 1, 7]] == pytest.approx([*free[action] / 143, 1])


def test_a_dead_end_scores_below_every_finished_placement(load):
    # So few tracks that a finished placement costs far more than Circuit Training's penalty of 4.
    env = PlacementEnv(Placer(load(sample(hard=14, routes=(0.05, 0.05, 0.01, 0.01)))))
    episodes = [play_at_random(env, seed) for seed in range(20)]
    dead, finished = (
        [reward for reward, info in episodes if info["dead_end"] == end] for end in (True, False)
    )
    assert max(dead) < min(finished) <= max(finished) < -4
    env.reset()
    _, reward, done, _, info = env.step(0)
    assert done and info["dead_end"] and reward < min(finished)


def test_a_compiled_rollout_is_an_episode_of_the_environment(design):
    placer = Placer(design)
    env = PlacementEnv(placer)
    rolled = placer.rollout(env.guide, np.zeros((len(env.guide), len(CONTROLS))), seed=0).position
    env.reset()
    for node in placer.grid.order[1:]:
        column, row = (rolled[node] // design.canvas.pitch).astype(int)
        env.step((TOP + row) * 128 + LEFT + column)
    assert env.outcome.cost
    assert (env.outcome.position[design.netlist.hard] == rolled[design.netlist.hard]).all()


def test_ports_in_one_cell_are_one_node_on_the_edge(load):
    made = sample(hard=1, soft=0, ports=3, nets=0)
    for index, (x, y) in enumerate([(1, 20), (2, 21), (79, 62)]):
        made.nodes[f"p[{index}]"] |= {"x": x, "y": y}
    made.sinks = {"ram0/P0": ["p[0]", "p[1]", "p[2]"], "p[0]": ["p[1]"]}
    seen, _ = PlacementEnv(Placer(load(made))).reset()
    assert seen["nodes"][1:, :2] * 143 == pytest.approx(np.array([(0, 22.5), (80, 63)]))
    assert seen["edges"].tolist() == [[0, 1], [0, 2]]
    assert seen["edge_weight"] == pytest.approx([4 / 3, 2 / 3])
