"""Train on one task, and score the last policy: exactly where the task's rules allow, and else on fresh episodes."""

import time
from typing import Any

import gymnasium as gym
import numpy as np
import torch

import export_onnx
import iqn
from bench.exact import HANDS, Decide, Table, blackjack_score
from bench.jobs import Result

FRESH_SEED = 20_000  # of the episodes flown, far from training's
AT_ONCE = 20  # episodes


def fly(decide: Decide, config: Any, gamma: float, count: int) -> Result:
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
    result = {"score": np.mean(returns)}
    if type(envs[0].unwrapped).__name__ == "LunarLander":
        result["landed"] = endings.count(100) / count
        result["crashed"] = endings.count(-100) / count
        result["below_lowest"] = np.mean(below)
    return result


def score(decide: Decide, config: Any, gamma: float, episodes: int) -> Result:
    env = gym.make(config.env, **config.env_kwargs)
    if config.env == "Blackjack-v1":
        actions, _, _ = decide(np.array([gym.spaces.flatten(env.observation_space, hand) for hand in HANDS]))
        return {"score": blackjack_score(dict(zip(HANDS, actions, strict=True))), "best": blackjack_score()}
    if config.env.endswith(("Ruin-v0", "Routes-v0")):
        actions, q, quantiles = decide(np.array([gym.spaces.flatten(env.observation_space, 0)]))
        return {"score": int(actions[0]), "q": q[0].tolist(), "quantiles": quantiles[0].tolist()}
    if not hasattr(env.unwrapped, "P"):
        return fly(decide, config, gamma, episodes)
    table = Table(env, env.spec and env.spec.max_episode_steps or 1000)
    result = {"score": table.score(table.decisions(decide)[0]), "best": table.score()}
    if (table.chance.max(2) < 1).any():  # else there is no spread to forecast
        result |= table.forecast(decide, gamma)
    return result


def measure(settings: dict[str, Any], seed: int, episodes: int) -> Result:
    """The policy is the last one, never a kept one, so that no collapse is hidden."""
    run = iqn.Run(iqn.configure({"steps": 250_000 * ("episodes" not in settings) or None, "seed": seed} | settings))
    with iqn.tuned_torch():
        began = time.process_time()
        while run.progress() < 1:
            run.round()
        result = {"seconds": time.process_time() - began, "steps": run.steps}
        graph = export_onnx.Graph(run.policy(), run.envs.spaces, run.config.policy_levels)
        highest = []

        @torch.inference_mode()
        def decide(obs: np.ndarray) -> list[np.ndarray]:
            outputs = [output.numpy() for output in graph(torch.from_numpy(obs).float())]
            highest.append(float(outputs[1].max()))
            return outputs

        result |= score(decide, run.config, iqn.discount(run.config, run.agent.experience), episodes)
    return result | {"highest_q": max(highest)}
