"""Proximal policy optimisation, with Circuit Training's settings."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pstl_lightning.modules.macro_placer.agents import Episode, Rating

CLIP, ENTROPY_BONUS, VALUE_WEIGHT = 0.2, 0.01, 0.5
PASSES, MINIBATCH = 4, 128


def ppo_losses(rate: Callable[[Sequence[Any]], Rating], episodes: Sequence[Episode]) -> Iterator[Tensor]:
    """Yield the loss of each minibatch. The caller steps its optimizer before asking for the next.

    The only reward comes last and is not discounted, so it is the return of every step of its episode.
    """
    steps = [step for episode in episodes for step in episode.steps]
    with torch.no_grad():
        parts = [rate(steps[start : start + MINIBATCH]) for start in range(0, len(steps), MINIBATCH)]
    before = Rating(*(torch.cat(column).float() for column in zip(*parts, strict=True)))
    returns = before.value.new_tensor([-episode.outcome.score for episode in episodes for _ in episode.steps])
    advantage = returns - before.value
    advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-6)
    random = np.random.default_rng(episodes[0].seed)
    for _ in range(PASSES):
        for picks in np.array_split(random.permutation(len(steps)), len(parts)):
            now, index = rate([steps[pick] for pick in picks]), picks.tolist()
            ratio, gain = (now.log_prob - before.log_prob[index]).clamp(max=10).exp(), advantage[index, None]
            surrogate = torch.minimum(ratio * gain, ratio.clamp(1 - CLIP, 1 + CLIP) * gain).mean()
            error = (now.value - returns[index]).square().mean()
            yield VALUE_WEIGHT * error - surrogate - ENTROPY_BONUS * now.entropy.mean()
