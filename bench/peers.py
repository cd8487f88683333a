"""Stable-Baselines3's DQN, trained under the referee."""

from collections.abc import Callable
from functools import partial

import gymnasium as gym
import numpy as np
import torch
import torch._dynamo  # the first optimiser would import it on the clock
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

import iqn
from bench.jobs import Result
from bench.referee import ENV, Referee


class Trunk(BaseFeaturesExtractor):
    """Our two hidden layers, as a Stable-Baselines3 option."""

    def __init__(self, space: gym.spaces.Box, hidden: int) -> None:
        super().__init__(space, hidden)
        self.layers = iqn.Network(iqn.Spaces(space.shape[0], 1, 0), iqn.Config(hidden=hidden)).trunk

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        return self.layers(obs)


def control(make_referee: Callable[[], Referee], seed: int) -> Result:
    """Stable-Baselines3's DQN, with each of our defaults that it has an option or a wrapper for.

    It has no ladder and cannot hold an action, so it has a plain ε.
    """
    referee = make_referee()
    ours = iqn.Config()
    budget = 250_000
    # It has no reward unit of its own. The lander's raw observations already have about our spread.
    tenth = partial(gym.wrappers.TransformReward, func=lambda reward: float(reward) / 10)
    model = DQN(
        "MlpPolicy", make_vec_env(ENV, ours.num_envs, seed, wrapper_class=tenth), seed=seed, device="cpu",
        learning_rate=lambda left: ours.lr * np.clip(ours.lr_steps / (1 + (1 - left) * budget), iqn.LR_FLOOR, 1),
        batch_size=ours.batch_size, buffer_size=ours.buffer_size, learning_starts=ours.warmup_steps, gamma=ours.gamma,
        n_steps=ours.n_step, train_freq=ours.round_ticks, gradient_steps=ours.round_updates,
        target_update_interval=ours.num_envs * ours.round_ticks, tau=1 - (1 - ours.target_rate) ** ours.round_updates,
        exploration_fraction=1000 / budget, exploration_final_eps=ours.epsilon,
        policy_kwargs=dict(
            net_arch=[], features_extractor_class=Trunk, features_extractor_kwargs=dict(hidden=ours.hidden),
            optimizer_kwargs=dict(betas=iqn.ADAM_BETAS, eps=iqn.ADAM_EPS, fused=True),
        ),
    )  # fmt: skip

    def act(obs: np.ndarray) -> np.ndarray:
        return model.predict(obs, deterministic=True)[0]

    model.learn(budget, callback=lambda *_: referee.check(act, model.num_timesteps))
    return referee.report(act, model.num_timesteps)
