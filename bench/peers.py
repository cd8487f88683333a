"""Two libraries' DQNs, each trained under the referee."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import torch._dynamo  # the first optimiser would import it on the clock
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from tianshou.algorithm.modelfree import dqn
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Batch, Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.utils.net.common import Net
from tianshou.utils.torch_utils import policy_within_training_step, torch_train_mode

import iqn
from bench.jobs import Result
from bench.referee import ENV, Referee


def tianshou(make_referee: Callable[[], Referee], seed: int) -> Result:
    """Dueling Double DQN, after Tianshou's own example for the lander."""
    torch.manual_seed(seed)
    np.random.seed(seed)
    envs = DummyVectorEnv([lambda: gym.make(ENV)] * 16)
    envs.seed(16 * seed)
    branch = {"hidden_sizes": [128, 128]}
    model = Net(state_shape=8, action_shape=4, hidden_sizes=[128, 128], dueling_param=(branch, branch))
    policy = dqn.DiscreteQLearningPolicy(model=model, action_space=envs.action_space[0])
    optimiser = AdamOptimizerFactory(lr=0.013)
    learner = dqn.DQN(policy=policy, optim=optimiser, gamma=0.99, n_step_return_horizon=4, target_update_freq=500)
    collector: Any = Collector(learner, envs, VectorReplayBuffer(100_000, 16), exploration_noise=True)
    collector.reset()

    def act(obs: np.ndarray) -> np.ndarray:
        with torch.no_grad(), torch_train_mode(policy, False):
            return policy(Batch(obs=obs, info=Batch())).act

    referee = make_referee()  # only now, so that Numba's compiling is off the clock
    steps = 0
    while referee.check(act, steps):
        policy.set_eps_training(max(0.73 * (1 - 5e-6) ** steps, 0.01))
        with policy_within_training_step(policy):
            with torch_train_mode(policy, False):
                steps += collector.collect(n_step=16).n_collected_steps
            if steps >= 2048:
                learner.update(collector.buffer, 128)
    return referee.report(act, steps)


class Trunk(BaseFeaturesExtractor):
    """Our two hidden layers, as a Stable-Baselines3 option."""

    def __init__(self, space: gym.spaces.Box, hidden: int) -> None:
        super().__init__(space, hidden)
        self.layers = iqn.Network(iqn.Spaces(space.shape[0], 1, 0), iqn.Config(hidden=hidden)).trunk

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        return self.layers(obs)


def control(make_referee: Callable[[], Referee], seed: int) -> Result:
    """Stable-Baselines3's DQN, with each of our defaults that it has an option or a wrapper for."""
    referee = make_referee()
    ours = iqn.Config()
    budget = 250_000
    # Our reward unit comes to about 10 on the lander, whose raw observations already have about our spread.
    tenth = partial(gym.wrappers.TransformReward, func=lambda reward: float(reward) / 10)
    model = DQN(
        "MlpPolicy", make_vec_env(ENV, ours.num_envs, seed, wrapper_class=tenth), seed=seed, device="cpu",
        learning_rate=lambda remaining: iqn.schedules(ours, 1 + round((1 - remaining) * budget))[1],
        batch_size=ours.batch_size, buffer_size=ours.buffer_size, learning_starts=ours.warmup_steps, gamma=ours.gamma,
        n_steps=ours.n_step, train_freq=ours.round_ticks, gradient_steps=ours.round_updates,
        target_update_interval=ours.num_envs * ours.round_ticks, tau=1 - (1 - ours.target_rate) ** ours.round_updates,
        exploration_fraction=ours.epsilon_steps / budget, exploration_final_eps=ours.epsilon,
        policy_kwargs=dict(
            net_arch=[], features_extractor_class=Trunk, features_extractor_kwargs=dict(hidden=ours.hidden),
            optimizer_kwargs=dict(betas=(ours.adam_beta1, ours.adam_beta2), eps=ours.adam_eps, fused=True),
        ),
    )  # fmt: skip

    def act(obs: np.ndarray) -> np.ndarray:
        return model.predict(obs, deterministic=True)[0]

    model.learn(budget, callback=lambda *_: referee.check(act, model.num_timesteps))
    return referee.report(act, model.num_timesteps)
