"""One clock and one test of "solved" for every trainer."""

import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

ENV = "LunarLander-v3"
SOLVED = 200
CAP_SECONDS = 600
CHECK_SEED, FINAL_SEED = 1_000_000, 2_000_000  # no trainer's episodes start from these
Act = Callable[[np.ndarray], np.ndarray]  # a batch of observations -> their greedy actions


class Referee:
    """Tests the greedy policy whenever training time has grown by 5%, with its own work off the clock.

    The clock is the process's CPU time. On its one core that is wall time, less what other programs took.
    """

    def __init__(self, **env_kwargs: Any) -> None:
        self.envs = [gym.make(ENV, **env_kwargs) for _ in range(100)]
        self.curve: list[tuple[float, float]] = []  # seconds, mean return of 10 episodes
        self.solved_seconds: float | None = None
        self.solved_steps: int | None = None
        self.final: dict[str, float] = {}
        self.next_check = 0.5
        self.start = time.process_time()

    def seconds(self) -> float:
        return time.process_time() - self.start

    def fly(self, act: Act, seed: int, episodes: int) -> np.ndarray:
        """[episodes, 2]: each episode's return, and its last reward if it terminated (else 0)."""
        if episodes > len(self.envs):
            first = self.fly(act, seed, len(self.envs))
            return np.concatenate([first, self.fly(act, seed + len(first), episodes - len(first))])
        results = np.zeros((episodes, 2))
        flying = {i: self.envs[i].reset(seed=seed + i)[0] for i in range(episodes)}
        while flying:
            for i, action in zip(list(flying), act(np.stack(list(flying.values()))), strict=True):
                flying[i], reward, terminated, truncated, _ = self.envs[i].step(int(action))
                results[i, 0] += float(reward)
                if terminated or truncated:
                    results[i, 1] = float(reward) * terminated
                    del flying[i]
        return results

    def test(self, act: Act) -> tuple[float, bool]:
        """The mean return of 10 episodes, and whether this is the first policy to average SOLVED over 100."""
        mean = self.fly(act, CHECK_SEED, 10)[:, 0].mean()
        if self.solved_seconds is not None or mean < SOLVED / 2:  # too far off to fly the other 90
            return mean, False
        return mean, 0.1 * mean + 0.9 * self.fly(act, CHECK_SEED + 10, 90)[:, 0].mean() >= SOLVED

    def check(self, act: Act, steps: int) -> bool:
        """Call often. Returns whether training should go on."""
        seconds = self.seconds()
        if seconds >= self.next_check:
            mean, solved = self.test(act)
            self.curve.append((seconds, mean))
            if solved:
                self.solved_seconds, self.solved_steps = seconds, steps
            self.next_check = seconds * (1.05 if self.solved_seconds is None else 1.2)
            self.start = time.process_time() - seconds
        return seconds < CAP_SECONDS and not (self.final and self.solved_seconds)

    def score_final(self, act: Act, steps: int) -> None:
        """Call at the end of the trainer's budget. One that has not solved yet may then train on, up to the cap."""
        seconds = self.seconds()
        returns, endings = self.fly(act, FINAL_SEED, 500).T
        self.final = {"seconds": seconds, "steps": steps, "mean": returns.mean(), "landed": (endings == 100).mean()}
        self.start = time.process_time() - seconds

    def report(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("curve", "solved_seconds", "solved_steps", "final")}
