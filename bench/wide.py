"""An environment that costs almost nothing to step, with 500 observations and 50 actions."""

from typing import Any

import gymnasium as gym
import numpy as np


class Wide(gym.Env):
    """Each action pays the observation of the same index."""

    observation_space, action_space = gym.spaces.Box(0, 1, (500,)), gym.spaces.Discrete(50)

    def observe(self) -> np.ndarray:
        self.obs = self.np_random.random(500, np.float32)
        return self.obs

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        reward = float(self.obs[action])
        return self.observe(), reward, False, False, {}


gym.register("Wide-v0", "bench.wide:Wide", max_episode_steps=100)
