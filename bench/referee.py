"""One clock and one test of "solved" for every trainer."""

import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

ENV = "LunarLander-v3"
GOALS = {200: 1000, 280: 300}  # a mean return: the total shortfall at which a test of it is given up
CHECK_SEED = 1_000_000  # no trainer's episodes start from here or from FINAL_SEED
FINAL_SEED = 2_000_000
Act = Callable[[np.ndarray], Any]  # a batch of observations -> their greedy actions


class Referee:
    """Tests the greedy policy whenever training time has grown by a tenth, with its own work off the clock.

    The clock is the process's CPU time. On its one core that is wall time, less what other programs took.
    """

    def __init__(self, cap: float, first_goal_only: bool = False) -> None:
        self.cap = cap
        self.first_goal_only = first_goal_only
        self.envs = [gym.make(ENV, disable_env_checker=True) for _ in range(10)]
        self.curve: list[tuple[float, float]] = []  # seconds, mean return of 10 episodes
        self.reached: dict[int, dict[str, float]] = {}
        self.next_check = 0.5
        self.start = time.process_time()

    def seconds(self) -> float:
        return time.process_time() - self.start

    def fly(self, act: Act, seed: int) -> np.ndarray:
        """Ten episodes as [10, 2]: each one's return, and its last reward if it terminated (else 0)."""
        results = np.zeros((len(self.envs), 2))
        flying = {i: env.reset(seed=seed + i)[0] for i, env in enumerate(self.envs)}
        while flying:
            for i, action in zip(list(flying), act(np.stack(list(flying.values()))), strict=True):
                flying[i], reward, terminated, truncated, _ = self.envs[i].step(int(action))
                results[i, 0] += float(reward)
                if terminated or truncated:
                    results[i, 1] = float(reward) * terminated
                    del flying[i]
        return results

    def test(self, act: Act, seconds: float, steps: int) -> None:
        """A goal is reached by the first policy to average it over the same 100 episodes."""
        returns = list(self.fly(act, CHECK_SEED)[:, 0])
        self.curve.append((seconds, float(np.mean(returns))))
        for goal in sorted(GOALS.keys() - self.reached.keys()):
            while len(returns) < 100 and goal * len(returns) - sum(returns) < GOALS[goal]:
                returns.extend(self.fly(act, CHECK_SEED + len(returns))[:, 0])
            if np.mean(returns) >= goal:
                self.reached[goal] = {"seconds": seconds, "steps": steps}

    def check(self, act: Act, steps: int) -> bool:
        """Call often. Returns whether training should go on."""
        seconds = self.seconds()
        if seconds >= self.next_check:
            self.test(act, seconds, steps)
            self.next_check = 1.1 * seconds
            self.start = time.process_time() - seconds
        return seconds < self.cap and not (self.first_goal_only and self.reached)

    def report(self, act: Act, steps: int) -> dict[str, Any]:
        """Call when training has ended. The last policy flies 200 fresh episodes."""
        result = {"reached": self.reached, "seconds": self.seconds(), "steps": steps}
        if self.first_goal_only:
            return result
        returns, endings = np.concatenate([self.fly(act, FINAL_SEED + i) for i in range(0, 200, 10)]).T
        return result | {"mean": returns.mean(), "landed": (endings == 100).mean(), "curve": self.curve}
