"""Small environments with known answers, and ids for the environments in the docs' recipes."""

import re
from functools import cache
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np


class Ruin(gym.Env):
    """One step. Action 0 pays a sure 0. Action 1 pays 1, but one time in 200 it pays -1000: a mean of -4."""

    observation_space = gym.spaces.Discrete(1)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        return 0, action * (-1000.0 if self.np_random.random() < 1 / 200 else 1.0), True, False, {}


class Routes(gym.Env):
    """The first action picks a route of a dozen steps. Route 0 ends in a sure 6. Route 1 ends in 10, but each of its
    steps may end it with nothing, which happens one time in six overall."""

    LENGTH = 12
    HAZARD = 1 - (5 / 6) ** (1 / LENGTH)
    observation_space = gym.spaces.Discrete(2 * LENGTH + 1)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.walked = 0
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        if not self.walked:
            self.route = action
        self.walked += 1
        place = self.route * self.LENGTH + self.walked
        if self.route and self.np_random.random() < self.HAZARD:
            return place, 0.0, True, False, {}
        arrived = self.walked == self.LENGTH
        return place, arrived * (10.0 if self.route else 6.0), arrived, False, {}


class Wide(gym.Env):
    """Costs almost nothing to step. Each of 50 actions pays the one of 500 observations that has its index."""

    observation_space = gym.spaces.Box(0, 1, (500,))
    action_space = gym.spaces.Discrete(50)

    def observe(self) -> np.ndarray:
        self.obs = self.np_random.random(500, np.float32)
        return self.obs

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        reward = float(self.obs[action])
        return self.observe(), reward, False, False, {}


class Freak(gym.Wrapper):
    """One reward or one observed value of a million, once in a run, in the first environment to take 1,000 steps."""

    struck = False

    def __init__(self, env: str, what: str) -> None:
        super().__init__(gym.make(env))
        self.what = what
        self.steps = 0

    def step(self, action: int) -> tuple:
        obs, reward, *rest = self.env.step(action)
        self.steps += 1
        if self.steps == 1000 and not Freak.struck:
            Freak.struck = True
            if self.what == "reward":
                reward = 1e6
            else:
                obs[2] = 1e6
        return obs, reward, *rest


def freak(what: str, task: str = "LunarLander-v3") -> gym.Env:
    return Freak(task, what)


def recipes() -> dict[str, str]:
    """The Python files in docs/your-environment.md, by name."""
    page = (Path(__file__).parents[1] / "docs/your-environment.md").read_text(encoding="utf-8")
    return {name: code for code, name in re.findall(r"```python\n(# (\w+\.py).*?)```", page, re.DOTALL)}


@cache
def register_recipe(file: str) -> None:
    exec(recipes()[file], {})


def from_recipe(file: str, name: str) -> gym.Env:
    register_recipe(file)
    return gym.make(name)


gym.register("Ruin-v0", "bench.tasks:Ruin")
gym.register("Routes-v0", "bench.tasks:Routes")
gym.register("Wide-v0", "bench.tasks:Wide", max_episode_steps=100)
gym.register("Freak-v0", "bench.tasks:freak")
gym.register("Door-v0", "bench.tasks:from_recipe", kwargs={"file": "games.py", "name": "DoorKey-v0"})
gym.register("Breakout-v0", "bench.tasks:from_recipe", kwargs={"file": "games.py", "name": "MinAtar/Breakout-v1"})
gym.register("Invaders-v0", "bench.tasks:from_recipe", kwargs={"file": "games.py", "name": "MinAtar/SpaceInvaders-v1"})
gym.register("History-v0", "bench.tasks:from_recipe", kwargs={"file": "history.py", "name": "WindyHistory-v0"})
