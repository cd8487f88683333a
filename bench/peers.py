"""The other libraries, each trained under the referee. Settings named ZOO are from rl_zoo3 2.9.2, LunarLander-v3."""

from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import torch._dynamo  # the first optimiser would import it on the clock
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

import iqn
from bench.jobs import Result
from bench.referee import ENV, Referee

ZOO_DQN: dict[str, Any] = dict(
    learning_rate=6.3e-4, batch_size=128, buffer_size=50_000, learning_starts=0, gamma=0.99,
    target_update_interval=250, train_freq=4, gradient_steps=-1, exploration_fraction=0.12,
    exploration_final_eps=0.1, policy_kwargs=dict(net_arch=[256, 256]),
)  # fmt: skip
ZOO_PPO: dict[str, Any] = dict(n_steps=1024, batch_size=64, gae_lambda=0.98, gamma=0.999, n_epochs=4, ent_coef=0.01)
ZOO_QRDQN: dict[str, Any] = dict(
    learning_rate=lambda remaining: 1.5e-3 * remaining, batch_size=128, buffer_size=100_000, learning_starts=10_000,
    gamma=0.995, target_update_interval=1, train_freq=256, gradient_steps=-1, exploration_fraction=0.24,
    exploration_final_eps=0.18, policy_kwargs=dict(net_arch=[256, 256], n_quantiles=170),
)  # fmt: skip


def stable_baselines(algorithm: Any, settings: dict[str, Any], seed: int, steps: int, **env_options: Any) -> Result:
    referee = Referee()
    model = algorithm("MlpPolicy", make_vec_env(ENV, seed=seed, **env_options), seed=seed, device="cpu", **settings)

    def act(obs: np.ndarray) -> np.ndarray:
        return model.predict(obs, deterministic=True)[0]

    def go_on(*_: Any) -> bool:
        return referee.check(act, model.num_timesteps)

    model.learn(steps, callback=go_on)
    referee.score_final(act, model.num_timesteps)
    while go_on():
        model.learn(steps, callback=go_on, reset_num_timesteps=False)
    return referee.report()


def sb3_dqn(seed: int) -> Result:
    return stable_baselines(DQN, ZOO_DQN, seed, 100_000)


def sb3_ppo(seed: int) -> Result:
    return stable_baselines(PPO, ZOO_PPO, seed, 1_000_000, n_envs=16)


def sbx_dqn(seed: int) -> Result:
    import sbx

    return stable_baselines(sbx.DQN, ZOO_DQN, seed, 100_000)


def sb3_qrdqn(seed: int) -> Result:
    from sb3_contrib import QRDQN

    return stable_baselines(QRDQN, ZOO_QRDQN, seed, 100_000)


def tianshou_iqn(seed: int) -> Result:
    """Tianshou's package has no LunarLander settings, so it gets the Zoo's for DQN and its own IQN defaults."""
    from tianshou.algorithm.modelfree.iqn import IQN, IQNPolicy
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.data import Batch, Collector, VectorReplayBuffer
    from tianshou.env import DummyVectorEnv
    from tianshou.utils.net.common import Net
    from tianshou.utils.net.discrete import ImplicitQuantileNetwork
    from tianshou.utils.torch_utils import policy_within_training_step, torch_train_mode

    referee, zoo, budget = Referee(), ZOO_DQN, 100_000
    torch.manual_seed(seed)
    np.random.seed(seed)
    envs = DummyVectorEnv([lambda: gym.make(ENV)])
    envs.seed(seed)
    trunk = Net(state_shape=8, hidden_sizes=zoo["policy_kwargs"]["net_arch"])
    model = ImplicitQuantileNetwork(preprocess_net=trunk, action_shape=4)
    policy = IQNPolicy(model=model, action_space=envs.action_space[0])
    optimiser = AdamOptimizerFactory(lr=zoo["learning_rate"])
    iqn = IQN(policy=policy, optim=optimiser, gamma=zoo["gamma"], target_update_freq=zoo["target_update_interval"])
    collector: Any = Collector(iqn, envs, VectorReplayBuffer(zoo["buffer_size"], 1), exploration_noise=True)
    collector.reset()

    def act(obs: np.ndarray) -> np.ndarray:
        with torch.no_grad(), torch_train_mode(policy, False):
            return policy(Batch(obs=obs, info=Batch())).act

    steps = 0
    while referee.check(act, steps):
        explored = min(1.0, steps / (zoo["exploration_fraction"] * budget))
        policy.set_eps_training(1 - explored * (1 - zoo["exploration_final_eps"]))
        with policy_within_training_step(policy):
            with torch_train_mode(policy, False):
                steps += collector.collect(n_step=zoo["train_freq"]).n_collected_steps
            for _ in range(zoo["train_freq"]):
                iqn.update(collector.buffer, zoo["batch_size"])
        if steps == budget:
            referee.score_final(act, steps)
    if not referee.final:
        referee.score_final(act, steps)
    return referee.report()


class Trunk(BaseFeaturesExtractor):
    """Our two hidden layers, as a Stable-Baselines3 option."""

    def __init__(self, space: gym.spaces.Box, hidden: int) -> None:
        super().__init__(space, hidden)
        self.layers = iqn.Network(iqn.Spaces(space.shape[0], 1, 0), iqn.Config(hidden=hidden)).trunk

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        return self.layers(obs)


def control(seed: int) -> Result:
    """Stable-Baselines3's DQN with each of our defaults that it has an option or a wrapper for.

    It has none for the quantile loss, the draw that favours new transitions or the running average of the weights.
    """
    ours, budget = iqn.Config(), 250_000  # about what our 1000 episodes come to
    round_steps = ours.num_envs * ours.round_ticks
    settings = dict(
        learning_rate=lambda remaining: ours.lr * iqn.fade(ours.lr_steps, 1 + round((1 - remaining) * budget), 0.2),
        batch_size=ours.batch_size, buffer_size=ours.buffer_size, learning_starts=ours.warmup_steps, gamma=ours.gamma,
        n_steps=ours.n_step, train_freq=ours.round_ticks, gradient_steps=ours.round_updates,
        target_update_interval=round_steps, tau=1 - (1 - ours.target_rate) ** ours.round_updates,
        exploration_fraction=ours.epsilon_steps / budget, exploration_final_eps=ours.epsilon,
        policy_kwargs=dict(
            net_arch=[], features_extractor_class=Trunk, features_extractor_kwargs=dict(hidden=ours.hidden),
            optimizer_kwargs=dict(betas=(ours.adam_beta1, ours.adam_beta2), eps=ours.adam_eps, fused=True),
        ),
    )  # fmt: skip
    # Our reward unit comes to about 10 on the lander, whose raw observations already have about our spread.
    tenth = partial(gym.wrappers.TransformReward, func=lambda reward: float(reward) / 10)
    return stable_baselines(DQN, settings, seed, budget, n_envs=ours.num_envs, wrapper_class=tenth)
