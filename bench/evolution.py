"""CMA-ES on a linear policy with a bias, from the `cma` package."""

from collections.abc import Callable

import cma
import gymnasium as gym
import numpy as np

from bench.jobs import Result
from bench.referee import ENV, Referee


def choose(weights: np.ndarray, obs: np.ndarray) -> np.ndarray:
    return (obs @ weights[:-1] + weights[-1]).argmax(-1)


def train(
    make_referee: Callable[[], Referee], seed: int, episodes: int = 3, population: int = 14, limit: int = 1000
) -> Result:
    """A generation's candidates all fly the same `episodes`, of at most `limit` steps. Their mean is the policy."""
    referee = make_referee()
    rng = np.random.default_rng(seed)
    env = gym.make(ENV, max_episode_steps=limit, disable_env_checker=True)
    shape = 9, 4  # eight observations and a bias, by four actions
    options = {"seed": seed + 1, "popsize": population, "verbose": -9}
    strategy = cma.CMAEvolutionStrategy(np.zeros(shape).ravel(), 1.0, options)
    steps = 0

    def fly(weights: np.ndarray, start: int) -> float:
        nonlocal steps
        obs, _ = env.reset(seed=start)
        total = 0.0
        while True:
            obs, reward, terminated, truncated, _ = env.step(int(choose(weights, obs)))
            steps += 1
            total += float(reward)
            if terminated or truncated:
                return total

    def act(obs: np.ndarray) -> np.ndarray:
        return choose(strategy.mean.reshape(shape), obs)

    while referee.check(act, steps):
        starts = rng.integers(2**30, 2**31, episodes).tolist()
        candidates = strategy.ask()
        costs = [-sum(fly(candidate.reshape(shape), start) for start in starts) for candidate in candidates]
        strategy.tell(candidates, costs)
    return referee.report(act, steps)
