"""PQN (Gallici et al. 2024, arXiv 2407.04811): Q(λ) on fresh steps with LayerNorm, and no replay or target network."""

from collections.abc import Callable

import gymnasium as gym
import numpy as np
import torch
import torch._dynamo  # the first optimiser would import it on the clock
import torch.nn.functional as F
from torch import nn

from bench.jobs import Result
from bench.referee import ENV, Referee

ENVS = 16
TICKS = 32  # steps of each environment between bouts of learning
EPOCHS = 4
MINIBATCHES = 4


def lambda_returns(
    rewards: np.ndarray, next_values: np.ndarray, discounts: np.ndarray, ended: np.ndarray, trace: float
) -> np.ndarray:
    """Each [ticks, envs]. A step's return mixes the next step's with the next state's value, inside an episode."""
    returns = np.zeros_like(rewards)
    following = next_values[-1]
    for tick in reversed(range(len(rewards))):
        share = trace * ~ended[tick]
        following = rewards[tick] + discounts[tick] * (share * following + (1 - share) * next_values[tick])
        returns[tick] = following
    return returns


def train(
    make_referee: Callable[[], Referee],
    seed: int,
    lr: float = 2e-3,
    gamma: float = 0.99,
    trace: float = 0.65,
    exploring: int = 100_000,
    budget: int = 500_000,
) -> Result:
    """ε falls from 1 to 0.05 over `exploring` steps, and the learning rate to 0 over `budget`."""
    referee = make_referee()
    torch.manual_seed(seed)
    torch.set_flush_denormal(True)
    rng = np.random.default_rng(seed)
    layers = [nn.Linear(8, 128), nn.LayerNorm(128), nn.ReLU(), nn.Linear(128, 128), nn.LayerNorm(128), nn.ReLU()]
    network = nn.Sequential(*layers, nn.Linear(128, 4))
    optimiser = torch.optim.Adam(network.parameters(), fused=True)  # the paper's RAdam has no fused form
    envs = [gym.make(ENV, disable_env_checker=True) for _ in range(ENVS)]
    current = [env.reset(seed=int(rng.integers(2**30, 2**31)))[0] for env in envs]

    @torch.inference_mode()
    def values(obs: np.ndarray) -> np.ndarray:
        return network(torch.from_numpy(obs)).numpy()

    def act(obs: np.ndarray) -> np.ndarray:
        return values(obs).argmax(1)

    def collect(epsilon: float) -> list[np.ndarray]:
        rows = []
        for _ in range(TICKS):
            actions = np.where(rng.random(ENVS) < epsilon, rng.integers(4, size=ENVS), act(np.array(current)))
            for i, action in enumerate(actions.tolist()):
                obs, reward, terminated, truncated, _ = envs[i].step(action)
                rows.append((current[i], action, reward, obs, terminated, terminated or truncated))
                current[i] = envs[i].reset()[0] if terminated or truncated else obs
        return [np.array(column) for column in zip(*rows, strict=True)]

    steps = 0
    while referee.check(act, steps) and steps < budget:
        obs, actions, rewards, next_obs, terminated, ended = collect(max(0.05, 1 - steps / exploring))
        columns = rewards, values(next_obs).max(1), gamma * ~terminated, ended
        rewards, next_values, discounts, ended = (column.reshape(TICKS, ENVS) for column in columns)
        targets = torch.from_numpy(lambda_returns(rewards, next_values, discounts, ended, trace)).float().view(-1, 1)
        states = torch.from_numpy(obs)
        taken = torch.from_numpy(actions).view(-1, 1)
        optimiser.param_groups[0]["lr"] = lr * (1 - steps / budget)
        for _ in range(EPOCHS):
            for rows in torch.randperm(len(obs)).chunk(MINIBATCHES):
                optimiser.zero_grad()
                F.mse_loss(network(states[rows]).gather(1, taken[rows]), targets[rows]).backward()
                nn.utils.clip_grad_norm_(network.parameters(), 10, foreach=True)
                optimiser.step()
        steps += len(obs)
    return referee.report(act, steps)
