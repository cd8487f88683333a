"""Small environments with known answers, and ids for the environments in the docs' recipes."""

import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np


class Ruin(gym.Env):
    """One step. Action 0 pays a sure 0. Action 1 pays 1, but one time in 200 it pays -1000: a mean of -4."""

    WORTHS = 0, -4  # each action's mean return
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
    WORTHS = 6, 10 * 5 / 6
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


class Offer(gym.Env):
    """One step. One time in 250 it shows a price of 50 to 100, and otherwise 0. Action 1 pays the price less 75."""

    observation_space = gym.spaces.Box(0, 100, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.price = self.np_random.uniform(50, 100) if self.np_random.random() < 1 / 250 else 0.0
        return np.array([self.price], np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        return np.zeros(1, np.float32), action * (self.price - 75), True, False, {}


class Finite(gym.Env):
    """A task that never ends, played from its table `P`, as Gymnasium's toy tasks list it. It starts in state 0."""

    def __init__(self, looks: np.ndarray, outcomes: Callable, actions: int) -> None:
        self.looks = looks  # each state's observation
        self.observation_space = gym.spaces.Box(0, looks.max(), looks.shape[1:])
        self.action_space = gym.spaces.Discrete(actions)
        self.initial_state_distrib = np.eye(len(looks))[0]
        self.P = {state: {action: outcomes(state, action) for action in range(actions)} for state in range(len(looks))}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state = 0
        return self.looks[0].copy(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        luck = self.np_random.random()
        for outcome in self.P[self.state][action]:
            luck -= outcome[0]
            if luck < 0:
                break
        _, self.state, reward, _ = outcome
        return self.looks[self.state].copy(), reward, False, False, {}


class Shop(Finite):
    """An inventory that never ends. It shows the stock, and an action orders that many for tomorrow.

    A sale earns 5, an item costs 2, a delivery 3 and a night on the shelf 0.2. `bonus` is added to every reward.
    """

    SHELF = 24
    DEMAND = {0: 0.15, 1: 0.2, 3: 0.35, 5: 0.25, 12: 0.05}  # and its chance

    def __init__(self, bonus: float = 0) -> None:
        self.bonus = bonus
        super().__init__(np.arange(self.SHELF + 1, dtype=np.float32)[:, None], self.days, 9)

    def days(self, stock: int, order: int) -> list[tuple[float, int, float, bool]]:
        fixed = self.bonus - 2 * order - 3 * (order > 0) - 0.2 * stock
        sales = [(chance, min(stock, demand)) for demand, chance in self.DEMAND.items()]
        return [(chance, min(stock - sold + order, self.SHELF), fixed + 5 * sold, False) for chance, sold in sales]


class River(Finite):
    """After RiverSwim (Strehl and Littman 2008). Action 0 drifts down, where the end pays 0.005. Action 1 swims up
    against the current, where the end pays 1."""

    def __init__(self, length: int = 6) -> None:
        super().__init__(np.eye(length, dtype=np.float32), self.strokes, 2)

    def strokes(self, place: int, upstream: int) -> list[tuple[float, int, float, bool]]:
        top = len(self.looks) - 1
        if not upstream:
            return [(1, max(place - 1, 0), 0.005 * (place == 0), False)]
        places = (0.3, min(place + 1, top)), (0.6, place), (0.1, max(place - 1, 0))
        return [(chance, reached, float(place == reached == top), False) for chance, reached in places]


class Season(gym.Env):
    """An inventory over 26 weeks. It shows the stock, the order on its way and the week, and pays minus the costs.

    An item left over costs 1 a week, and a lost sale 9. Demand is about 4, and in 3% of the weeks 12 more.
    """

    observation_space = gym.spaces.Box(0, 40, (3,))
    action_space = gym.spaces.Discrete(11)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state = 10, 4, 0
        return np.array(self.state, np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        stock, arriving, week = self.state
        demand = int(self.np_random.poisson(4)) + (12 if self.np_random.random() < 0.03 else 0)
        sold = min(stock, demand)
        self.state = min(stock - sold + arriving, 40), action, week + 1
        return np.array(self.state, np.float32), sold - stock - 9.0 * (demand - sold), week == 25, False, {}


class Bets(gym.Env):
    """20 rounds, and it shows which this is. Action 0 pays a sure 1, and action 1 tosses a coin for 0 or 4."""

    ROUNDS = 20
    observation_space = gym.spaces.Box(0, ROUNDS, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.played = 0
        return np.zeros(1, np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.played += 1
        reward = 4.0 * (self.np_random.random() < 0.5) if action else 1.0
        return np.full(1, self.played, np.float32), reward, self.played == self.ROUNDS, False, {}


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


def faint_lake() -> gym.Env:
    return gym.wrappers.TransformReward(gym.make("FrozenLake-v1"), lambda reward: 1e-6 * float(reward))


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
gym.register("Offer-v0", "bench.tasks:Offer")
gym.register("Shop-v0", "bench.tasks:Shop", max_episode_steps=200)
gym.register("River-v0", "bench.tasks:River", max_episode_steps=200)
gym.register("Season-v0", "bench.tasks:Season")
gym.register("Bets-v0", "bench.tasks:Bets")
gym.register("FaintLake-v0", "bench.tasks:faint_lake")
gym.register(
    "Pond-v0",
    "gymnasium.envs.toy_text:FrozenLakeEnv",
    max_episode_steps=150,
    kwargs={"desc": ["SFFFFH", "FFHFFF", "FFFFHF", "HFFFFF", "FFHFFH", "FFFFFG"], "success_rate": 0.7},
)
gym.register("Wide-v0", "bench.tasks:Wide", max_episode_steps=100)
gym.register("Freak-v0", "bench.tasks:freak")
gym.register("Door-v0", "bench.tasks:from_recipe", kwargs={"file": "games.py", "name": "DoorKey-v0"})
gym.register("Breakout-v0", "bench.tasks:from_recipe", kwargs={"file": "games.py", "name": "MinAtar/Breakout-v1"})
