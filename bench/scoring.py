"""Train on one task, and score the policy: exactly where the task's rules allow, and else on fresh episodes."""

import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
import torch

import export_onnx
import iqn
from bench.exact import HANDS, Decide, Table, blackjack_score
from bench.jobs import Result

FRESH_SEED = 20_000  # of the episodes flown, far from training's
AT_ONCE = 20  # episodes


def fly(decide: Decide, config: iqn.Config, gamma: float, count: int) -> Result:
    envs = [gym.make(config.env, disable_env_checker=True, **config.env_kwargs) for _ in range(AT_ONCE)]
    space = envs[0].observation_space
    returns, endings, below = [], [], []
    for first in range(FRESH_SEED, FRESH_SEED + count, AT_ONCE):
        flying = {i: env.reset(seed=first + i)[0] for i, env in enumerate(envs)}
        records: list[list] = [[] for _ in envs]  # each step's reward and lowest quantile
        while flying:
            actions, _, quantiles = decide(np.array([gym.spaces.flatten(space, obs) for obs in flying.values()]))
            for i, action, predicted in zip(list(flying), actions.tolist(), quantiles, strict=True):
                flying[i], reward, terminated, truncated, _ = envs[i].step(action)
                records[i].append((float(reward), predicted[action, 0]))
                if terminated or truncated:
                    del flying[i]
                    returns.append(sum(reward for reward, _ in records[i]))
                    endings.append(float(reward) * terminated)
                    following = 0.0
                    for reward, lowest in reversed(records[i] if terminated else []):
                        following = reward + gamma * following
                        below.append(following < lowest)
    returns.sort()
    result = {"score": np.mean(returns)}
    result |= {f"worst_{percent}": np.mean(returns[: count * percent // 100]) for percent in (5, 25)}
    if type(envs[0].unwrapped).__name__ == "LunarLander":
        result["landed"] = endings.count(100) / count
        result["crashed"] = endings.count(-100) / count
        result["below_lowest"] = np.mean(below)
    return result


def score(decide: Decide, config: iqn.Config, gamma: float, episodes: int, forecast: bool) -> Result:
    env = gym.make(config.env, **config.env_kwargs)
    if config.env == "Blackjack-v1":
        actions, _, _ = decide(np.array([gym.spaces.flatten(env.observation_space, hand) for hand in HANDS]))
        return {"score": blackjack_score(dict(zip(HANDS, actions, strict=True)))}
    if worths := getattr(env.unwrapped, "WORTHS", None):  # only the first action is a choice
        actions, q, _ = decide(np.array([gym.spaces.flatten(env.observation_space, 0)]))
        return {"score": worths[actions[0]], "q": q[0].tolist()}
    if config.env.endswith("Offer-v0"):  # for each price that is shown
        prices = np.arange(50.05, 100, 0.1)
        return {"score": np.mean(decide(prices[:, None])[0] * (prices - 75))}
    if not hasattr(env.unwrapped, "P"):
        return fly(decide, config, gamma, episodes)
    table = Table(env)
    return {"score": table.score(decide(table.looks)[0])} | (table.forecast(decide, gamma) if forecast else {})


def measure(settings: dict[str, Any], seed: int, episodes: int = 200, forecast: bool = False) -> Result:
    """A setting that begins with a capital replaces that name in iqn.py, for as long as this process lasts."""
    flags = dict(settings)
    for name in settings:
        if name[0].isupper():
            mock.patch(f"iqn.{name}", flags.pop(name)).start()
    with tempfile.TemporaryDirectory() as out:
        iqn.train(out, seed=seed, eval_episodes=0, **flags)
        state = iqn.load_checkpoint(Path(out, "checkpoint.pt"))
    graph = export_onnx.rebuild(state, iqn.Spaces(*state["spaces"]))

    def decide(obs: np.ndarray) -> list[np.ndarray]:
        return [output.numpy() for output in graph(torch.from_numpy(obs))]

    cost = {"seconds": state["seconds"], "steps": state["step"]}
    return cost | score(decide, graph.agent.config, graph.agent.gamma(), episodes, forecast)
