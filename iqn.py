"""Train an Implicit Quantile Network (Dabney et al. 2018, arXiv 1806.06923) on a Gymnasium environment.

DQN predicts the mean return of an action. IQN predicts Z(x, a, τ): the return that action a, taken in state x,
falls short of with probability τ. We call τ a level. Training repeats this round:

    act       take the action whose Z is highest on average over τ, or now and then a random one
    remember  put the steps in a replay, and draw a sample from it
    target    y = r + γ Z(x′, a′, τ′), for the best next action a′ and N′ levels τ′
    learn     move Z(x, a, τ) at N levels, so that a share τ of the targets lies below it

Part I is the whole algorithm, and you can stop at its end. Part II runs it: environments, files and flags.
"""

import argparse
import atexit
import ctypes
import gc
import hashlib
import inspect
import itertools
import json
import math
import os
import platform
import random
import re
import signal
import sys
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any, BinaryIO, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from filelock import FileLock, Timeout
from gymnasium.wrappers.utils import RunningMeanStd
from numpy.random import Generator
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn
from tqdm import tqdm

State = dict[str, Any]

# ==== Part I: IQN =====================================================================================================


@dataclass
class Config:
    """Each field is also a flag."""

    episodes: int | None = None  # stop after this many episodes in total; alone, it lifts the step limit
    steps: int | None = 250_000  # stop after this many steps in total
    stop_at: float | None = None  # stop once the greedy policy averages this return over 100 episodes
    eval_episodes: int | None = None  # of the final evaluation; 0 skips it, none is 100 if time allows
    seed: int = 0  # seed of the weights, the exploration and the episodes
    env: str = "LunarLander-v3"  # a Gymnasium id, or module:Id-v0 for your own
    env_kwargs: dict = field(default_factory=dict)  # passed to gym.make, such as enable_wind=true gravity=-11
    algo: str = "iqn"  # iqn, or ddqn for the Double DQN baseline
    risk: str = "neutral"  # neutral, or a measure such as cvar:0.5, wang:-0.75, cpw:0.71, pow:-2
    device: str = "cpu"  # cpu, cuda or cuda:N; auto is the CPU

    hidden: int = 128  # units in each of the two hidden layers
    cosines: int = 64  # size of a level's cosine embedding
    levels: int = 16  # levels predicted in an update (N)
    target_levels: int = 16  # levels that make up a target (N')
    policy_levels: int = 32  # levels that the policy averages and exports (K)
    obs_scale: float = 0.45  # an observation's standard deviation inside the network
    obs_clip: float = 10.0  # standard deviations at which an observation is clipped
    return_scale: float = 7.0  # a typical return's size inside the network

    gamma: float = 0.996  # discount
    gamma_steps: int = 45_000  # steps over which the horizon grows to --gamma's; more while stuck
    n_step: int = 4  # real rewards in a target, before it bootstraps
    tail_n_step: int = 64  # the same in a round's one update of the lowest levels; 0 is none
    kappa: float = 0.18  # where the Huber loss turns linear, in the network's units
    kappa_steps: int = 0  # steps of a tenfold kappa, which then falls as 1 / steps to --kappa
    mean_weight: float = 0.15  # weight of the mean's squared error in the loss
    lr: float = 6e-3  # Adam's learning rate
    lr_steps: int = 50_000  # steps from the first reward until the rate falls as 1 / steps, to a fifth
    adam_beta1: float = 0.93  # Adam's memory of the gradient
    adam_beta2: float = 0.99  # Adam's memory of the squared gradient
    adam_eps: float = 3e-3  # Adam's epsilon
    target_rate: float = 0.06  # how far an update moves the target network to the online one
    average_rate: float = 0.001  # the same for the running average, which is the policy saved

    num_envs: int = 16  # environments, stepped in turn
    round_ticks: int = 8  # steps of each environment in a round
    round_updates: int = 8  # updates in a round
    batch_size: int = 128  # transitions in an update
    buffer_size: int = 200_000  # transitions kept for replay
    recency: float = 2.0  # replay draws ages as uniform ** recency: 1 is even, more favours the new
    warmup_steps: int = 500  # steps before the first update
    epsilon: float = 0.03  # the share of random actions
    epsilon_steps: int = 1000  # steps over which that share first falls from 1
    first_epsilon: float = 0.3  # the share of episodes that begin with a random action
    stuck_epsilon: float = 0.4  # the highest share of random actions in an environment that is stuck


DDQN_DEFAULTS = {"kappa": 4.0, "adam_eps": 2e-3}  # where the baseline's own tuning led elsewhere


class Network(nn.Module):
    """Z(x, a, τ) = f_a · (ψ(x) ⊙ φ(τ)). For ddqn φ is 1, which leaves Q(x, a)."""

    def __init__(self, spaces: "Spaces", config: Config) -> None:
        super().__init__()
        hidden = config.hidden
        self.trunk = nn.Sequential(  # ψ
            nn.Linear(spaces.obs_size, hidden),
            nn.ReLU(inplace=True),
            nn.Linear(hidden, hidden),
            nn.LayerNorm(hidden),
            nn.ReLU(inplace=True),
        )
        self.head = nn.Parameter(torch.zeros(spaces.actions, hidden))
        self.frequencies = nn.Buffer(math.pi * torch.arange(config.cosines), persistent=False)
        self.embedding = None
        if config.algo == "iqn":
            self.embedding = nn.Linear(config.cosines, hidden)
            nn.init.constant_(self.embedding.bias, 0.7)  # so that at first nearly every level sees every feature

    def f(self) -> Tensor:
        """[actions, hidden]. Training, acting and the export all read the head from here."""
        return self.head

    def phi(self, levels: Tensor) -> Tensor:
        """Equation 4: [levels] -> [levels, hidden], or [1, hidden] for ddqn."""
        if self.embedding is None:
            return torch.ones_like(self.head[:1])
        cosines = torch.outer(levels, self.frequencies).cos()
        return self.embedding(cosines).relu()

    def quantiles(self, features: Tensor, actions: Tensor, levels: Tensor) -> Tensor:
        """Z as [levels, batch]. The batch shares its levels, so one matrix product gives them all."""
        return self.phi(levels) @ (features * self.f().index_select(0, actions)).mT

    def q_weights(self, levels: Tensor) -> Tensor:
        """[actions, hidden], from features to each action's mean Z over `levels`: to average Z, average φ."""
        return self.f() * self.phi(levels).mean(0)


def quantile_huber_loss(predictions: Tensor, targets: Tensor, levels: Tensor, kappa: float) -> Tensor:
    """Equation 3 for each level, over every pair of predictions [N, batch] at levels [N] and targets [N′, batch].

    At level 0.9, falling short of a target costs nine times what overshooting it does, so the prediction comes
    to rest with 90% of the targets below it.
    """
    predictions, targets = torch.broadcast_tensors(predictions.unsqueeze(1), targets)  # [N, N′, batch]
    overshoots = (targets < predictions).float()
    weights = (levels.view(-1, 1, 1) - overshoots).abs()
    huber = F.smooth_l1_loss(predictions, targets, beta=kappa, reduction="none")  # Huber(δ) / κ
    return (weights * huber).mean((1, 2))


def total_loss(agent: "Agent", predictions: Tensor, targets: Tensor, levels: Tensor, kappa: float) -> Tensor:
    if agent.config.algo == "iqn":
        loss = quantile_huber_loss(predictions, targets, levels, kappa) @ agent.level_weights
    else:
        loss = F.smooth_l1_loss(predictions, targets, beta=kappa)
    # A quantile feels on which side a target lies, but not how far. The mean does, so a rare ruin counts.
    mean_error = F.mse_loss(predictions.mean(0), targets.mean(0))
    return loss + agent.config.mean_weight * len(predictions) * mean_error


@torch.no_grad()
def make_targets(agent: "Agent", batch: "Batch", levels: Tensor) -> Tensor:
    """r + γ Z(x′, a′, τ′) as [N′, batch]. One network picks a′ and another values it, or its luck would feed back."""
    scores = F.linear(agent.online.trunk(batch.next_obs), agent.online.q_weights(agent.risk_levels))
    future = agent.target.quantiles(agent.target.trunk(batch.next_obs), scores.argmax(1), levels)
    return batch.reward + batch.discount * future


def train_round(agent: "Agent", actor: "Actor", replay: "Replay", rng: Generator) -> list[float]:
    """Act, remember, learn. Training is this, over and over. Returns the last loss and mean prediction, for the log."""
    config = agent.config
    explorer = actor.explorer
    steps = actor.collect(Policy(agent.online, agent), rng)
    require_finite(steps.obs, steps.next_obs, steps.reward)
    replay.add(steps)
    explorer.count(steps)
    agent.normaliser.observe(steps)
    if replay.added < config.warmup_steps or not explorer.rewarded_steps:
        return [math.nan, math.nan]
    agent.experience += len(steps.obs) * (1 - 0.75 * explorer.stuck_share())
    gamma = discount(config, agent.experience)
    tail = config.algo == "iqn" and config.tail_n_step > 0 and gamma == config.gamma  # it gets the last update
    updates = max(1, config.round_updates - tail)

    # One sample and one target pass serve the whole round: PyTorch's cost is per call.
    sample = replay.sample(updates * config.batch_size, config.n_step, gamma, rng)
    batch = agent.normaliser.normalise(sample, config.n_step)
    targets = make_targets(agent, batch, agent.draw_levels(config.target_levels, rng))
    targets = agent.rescale(targets)

    kappa, lr = schedules(config, explorer.rewarded_steps)
    for start in range(0, len(batch.obs), config.batch_size):
        rows = slice(start, start + config.batch_size)
        levels = agent.draw_levels(config.levels, rng)  # τ [N]
        features = agent.online.trunk(batch.obs[rows])  # ψ(x)
        predictions = agent.online.quantiles(features, batch.action[rows], levels)
        loss = total_loss(agent, predictions, targets[:, rows], levels, kappa)
        agent.descend(loss, lr)
    if tail:
        agent.descend(tail_loss(agent, replay, kappa, rng), lr)
    agent.trail()
    return [loss.item(), predictions.mean().item() * agent.normaliser.reward]


def tail_loss(agent: "Agent", replay: "Replay", kappa: float, rng: Generator) -> Tensor:
    """The lowest levels against long runs of real rewards.

    A bootstrapped target treats each step's luck as fresh. Where hidden state makes bad luck last, as a gust does,
    that leaves the lower tail too thin.
    """
    config = agent.config
    sample = replay.sample(config.batch_size, config.tail_n_step, config.gamma, rng)
    batch = agent.normaliser.normalise(sample, config.tail_n_step)
    targets = make_targets(agent, batch, agent.draw_levels(config.target_levels, rng))
    levels = agent.draw_levels(config.levels, rng) / config.policy_levels  # the policy's lowest slice
    predictions = agent.online.quantiles(agent.online.trunk(batch.obs), batch.action, levels)
    return quantile_huber_loss(predictions, targets, levels, kappa).sum() * agent.level_weights[0]


# ---- Schedules. None knows the budget, so a run can be extended ------------------------------------------------------


def fade(hold: int, steps: int, floor: float) -> float:
    """1 for `hold` steps, then falling as 1 / steps to `floor`."""
    return max(floor, hold / max(steps, hold))


def schedules(config: Config, steps: int) -> tuple[float, float]:
    """κ and the learning rate. A wide κ pulls the quantiles together, so if it starts wide, it narrows."""
    kappa = 10 * config.kappa * fade(config.kappa_steps, steps, floor=0.1)
    lr = config.lr * fade(config.lr_steps, steps, floor=0.2)
    return kappa, lr


def discount(config: Config, experience: float) -> float:
    """γ. A wasted step costs only a share 1 − γ of the value, which noise can hide, so the horizon starts short."""
    if experience >= config.gamma_steps:
        return config.gamma
    growing = 1 - (1 - config.gamma) * config.gamma_steps / max(experience, 1)
    return min(config.gamma, max(growing, 0.95))


# ---- Risk measures. A policy averages Z over β(τ): lower levels make bad outcomes count for more ---------------------


def cvar(levels: Tensor, eta: float) -> Tensor:
    """Only the worst share η of the outcomes counts."""
    return eta * levels


def wang(levels: Tensor, eta: float) -> Tensor:
    """Shifts the levels by η standard deviations: averse below 0, optimistic above."""
    return torch.special.ndtr(torch.special.ndtri(levels) + eta)


def cpw(levels: Tensor, eta: float) -> Tensor:
    """Cumulative probability weighting; η = 0.71 models people."""
    return levels**eta / (levels**eta + (1 - levels) ** eta) ** (1 / eta)


def power(levels: Tensor, eta: float) -> Tensor:
    """Bends the levels along a power curve: averse below 0, optimistic above."""
    exponent = 1 / (1 + abs(eta))
    return levels**exponent if eta >= 0 else 1 - (1 - levels) ** exponent


RISKS = {"cvar": cvar, "wang": wang, "cpw": cpw, "pow": power}


def distort(risk: str, levels: Tensor) -> Tensor:
    """β(τ) for a spec such as "cvar:0.5"."""
    if risk == "neutral":
        return levels
    name, eta = risk.split(":")
    return RISKS[name](levels, float(eta))


def midpoints(count: int) -> Tensor:
    return (torch.arange(count) + 0.5) / count


# ---- The policy, exploring, the replay, the normaliser and the agent. SAVED names what a checkpoint holds -----------------


class Spaces(NamedTuple):
    obs_size: int
    actions: int
    first_action: int
    obs_type: str = "float32"  # in the replay


class Steps(NamedTuple):
    """Transitions, a row each. The environments take turns, so each one's next is `num_envs` rows on."""

    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_obs: np.ndarray
    terminated: np.ndarray
    ended: np.ndarray  # terminated, or only cut short
    strayed: np.ndarray  # the action was not the greedy one


class Batch(NamedTuple):
    obs: Tensor
    action: Tensor
    reward: Tensor  # up to n of them, discounted and summed
    next_obs: Tensor  # the one after those
    discount: Tensor  # on its value


class Policy(nn.Module):
    """A network as it stands now, in the environment's own units. It acts, is evaluated and is exported."""

    @torch.no_grad()
    def __init__(self, network: Network, agent: "Agent") -> None:
        super().__init__()
        self.network = network
        self.normaliser = agent.normaliser
        self.standardise = agent.normaliser.standardiser()
        self.taus = agent.normaliser.tensor(midpoints(agent.config.policy_levels))
        self.q_weights = network.q_weights(agent.risk_levels) * agent.normaliser.reward

    def forward(self, obs: Tensor) -> Tensor:
        """Each action's score, [batch, actions]."""
        return F.linear(self.network.trunk(self.standardise(obs)), self.q_weights)

    def quantiles(self, obs: Tensor) -> Tensor:
        """[batch, actions, K]."""
        features = self.network.trunk(self.standardise(obs)).unsqueeze(1)  # so that it meets every action
        actions = torch.arange(len(self.q_weights), device=obs.device)
        return self.network.quantiles(features, actions, self.taus).mT * self.normaliser.reward

    @torch.inference_mode()
    def act(self, episodes: list["Episode"]) -> list[int]:
        """The best action in each, counted from 0."""
        return self.forward(self.normaliser.tensor(np.array([episode.obs for episode in episodes]))).argmax(1).tolist()


class Explorer:
    """ε-greedy. An environment that is stuck takes more random actions, and holds each for a while."""

    SAVED = "rewarded_steps best_ending boldness held hold"

    def __init__(self, spaces: Spaces, config: Config) -> None:
        self.config = config
        self.actions = spaces.actions
        self.rewarded_steps = 0  # since the first reward
        self.best_ending = -math.inf  # the best return of an episode that terminated
        self.boldness = [0.0] * config.num_envs  # each one's own ε, while it is stuck
        self.held = [0] * config.num_envs  # a random action
        self.hold = [0] * config.num_envs  # and its steps to go

    def count(self, steps: Steps) -> None:
        if self.rewarded_steps or steps.reward.any():
            self.rewarded_steps += len(steps.reward)
        if len(np.unique(steps.reward)) > 1 + len(steps.reward) / 2:  # rewards that keep changing show the way
            self.boldness = [0.0] * self.config.num_envs
        elif self.best_ending == -math.inf and self.rewarded_steps > 2 * self.config.epsilon_steps:
            # No episode has terminated yet, and the first time limit may be far off.
            self.boldness = [share or self.config.stuck_epsilon / 2 for share in self.boldness]

    def stuck_share(self) -> float:
        return 1 - self.boldness.count(0) / len(self.boldness)

    def epsilon(self) -> float:
        """It falls only after the first reward: until then there is nothing to learn."""
        return max(self.config.epsilon, 1 - self.rewarded_steps / self.config.epsilon_steps)

    def choose(self, i: int, greedy: int, rng: Generator) -> int:
        if not self.hold[i]:
            if rng.random() >= max(self.epsilon(), self.boldness[i]):
                return greedy
            self.held[i] = int(rng.integers(self.actions))
            self.hold[i] = min(rng.zipf(2), 20) if self.boldness[i] else 1  # mostly brief, now and then long
        self.hold[i] -= 1
        return self.held[i]

    def review(self, i: int, total: float, terminated: bool, rng: Generator) -> None:
        """Stuck is running out of time, with no more return than an episode has terminated with (if any has)."""
        if terminated:
            self.best_ending = max(self.best_ending, total)
        if not terminated and not -math.inf < self.best_ending < total:
            self.boldness[i] = self.config.stuck_epsilon * 0.1 ** rng.random()
        elif self.boldness[i] > self.config.stuck_epsilon / 10:
            self.boldness[i] *= 0.9  # it lingers, since only some of the starts may lead to the trouble
        else:
            self.boldness[i] = 0.0
        # A start is seen once an episode, so at the usual ε its other actions would hardly be known.
        self.held[i] = int(rng.integers(self.actions))
        self.hold[i] = int(rng.random() < self.config.first_epsilon)


class Episode:
    """An episode so far. Its seed and its actions are enough to run it again."""

    def __init__(self, env: Any, seed: int) -> None:
        self.env = env
        self.first_action = int(env.action_space.start)
        self.seed = seed
        self.actions: list[int] = []
        self.total = 0.0
        self.terminated = self.ended = False
        self.obs, _ = env.reset(seed=seed)

    def step(self, action: int) -> tuple:
        """Returns a row of Steps, but for `strayed`."""
        before = self.obs
        self.obs, reward, self.terminated, truncated, _ = self.env.step(action + self.first_action)
        self.ended = self.terminated or truncated
        self.actions.append(action)
        reward = float(reward)
        self.total += reward
        return before, action, reward, self.obs, self.terminated, self.ended

    def state_dict(self) -> State:
        return {"seed": self.seed, "actions": self.actions, "obs": self.obs.tolist(), "total": self.total}


class Actor:
    """The environments, and the episode that each is in."""

    def __init__(self, envs: list, explorer: Explorer, config: Config) -> None:
        self.config = config
        self.envs = envs
        self.explorer = explorer
        self.episodes: list[Episode] = []
        self.finished: list[tuple[int, Episode]] = []  # in the latest round, each after how many of its steps

    def collect(self, policy: Policy, rng: Generator) -> Steps:
        """Steps every environment `round_ticks` times."""

        def begin(env: gym.Env) -> Episode:
            return Episode(env, int(rng.integers(2**30, 2**31)))  # far from the seeds that evaluate

        self.episodes = self.episodes or list(map(begin, self.envs))
        self.finished = []
        rows = []
        for _ in range(self.config.round_ticks):
            greedy = policy.act(self.episodes)
            for i, episode in enumerate(self.episodes):
                action = self.explorer.choose(i, greedy[i], rng)
                rows.append((*episode.step(action), action != greedy[i]))
                if episode.ended:
                    self.explorer.review(i, episode.total, episode.terminated, rng)
                    self.finished.append((len(rows), episode))
                    self.episodes[i] = begin(episode.env)
        return Steps(*map(np.array, zip(*rows, strict=True)))


class Replay:
    """A ring of the latest transitions. A row's next observation is that of its environment's next row."""

    SAVED = "added obs action reward terminated ended strayed last_obs"

    def __init__(self, spaces: Spaces, config: Config) -> None:
        self.config = config
        self.stride = config.num_envs
        self.size = config.buffer_size + self.stride  # with room for the newest rows' next observations
        self.added = 0
        self.obs = np.zeros((self.size, spaces.obs_size), spaces.obs_type)
        self.action = np.zeros(self.size, np.int64)
        self.reward = np.zeros(self.size)
        self.terminated, self.ended, self.strayed = np.zeros((3, self.size), bool)
        self.last_obs: dict[int, bytes] = {}  # by step, the next observation where an episode was cut short

    def add(self, steps: Steps) -> None:
        numbers = self.added + np.arange(len(steps.obs))
        self.obs[(numbers + self.stride) % self.size] = steps.next_obs
        for name in "obs", "action", "reward", "terminated", "ended", "strayed":
            getattr(self, name)[numbers % self.size] = getattr(steps, name)
        for overwritten in (numbers - self.size).tolist():
            self.last_obs.pop(overwritten, None)
        for i in np.flatnonzero(steps.ended & ~steps.terminated).tolist():
            self.last_obs[self.added + i] = steps.next_obs[i].astype(np.float32).tobytes()
        self.added += len(numbers)

    def cut_episodes(self) -> None:
        for step in range(self.added)[-self.stride :]:
            self.ended[step % self.size] = True
            self.last_obs.setdefault(step, self.obs[(step + self.stride) % self.size].astype(np.float32).tobytes())

    def sample(self, count: int, n: int, gamma: float, rng: Generator) -> Batch:
        ages = rng.random(count) ** self.config.recency * min(self.added, self.config.buffer_size)
        return self.n_step(self.added - 1 - ages.astype(int), n, gamma)

    def n_step(self, starts: np.ndarray, n: int, gamma: float) -> Batch:
        """A window stops before a step that strayed, so that the returns are those of the greedy policy."""
        ahead = np.arange(n)
        window = starts[:, None] + ahead * self.stride  # [count, n]
        following = window + self.stride
        window %= self.size
        stops = self.ended[window] | self.strayed[following % self.size] | (following >= self.added)
        stops[:, -1] = True
        last = stops.argmax(1)
        rewards = self.reward[window] * gamma**ahead * (ahead <= last[:, None])
        final = starts + last * self.stride
        goes_on = ~self.terminated[final % self.size]  # a time limit is no ending: bootstrap past it
        next_obs = self.obs[(final + self.stride) % self.size]
        for i in np.flatnonzero(goes_on & self.ended[final % self.size]):
            next_obs[i] = np.frombuffer(self.last_obs[final[i]], np.float32)
        first = window[:, 0]
        columns = self.obs[first], self.action[first], rewards.sum(1), next_obs, gamma ** (last + 1) * goes_on
        return Batch(*map(torch.from_numpy, columns))


def top_two(pair: np.ndarray, newcomer: np.ndarray) -> np.ndarray:
    """The runner-up and the record."""
    return np.stack([newcomer.clip(*pair), np.maximum(newcomer, pair[1])])


class Normaliser(RunningMeanStd):
    """The network sees standardised observations and counts rewards in its own unit, so the environment's cancel.

    What only one round has ever shown may be a freak, so ranges go by the runner-up among the rounds.
    """

    SAVED = "mean var count reward highs lows payouts"

    def __init__(self, obs_size: int, config: Config) -> None:
        super().__init__(epsilon=0, shape=obs_size)
        self.config = config
        self.reward = 1.0
        self.highs = np.full((2, obs_size), -np.inf)
        self.lows = self.highs.copy()  # negated
        self.payouts = np.zeros(2)

    def tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.float32, device=self.config.device)

    def observe(self, steps: Steps) -> None:
        obs = steps.obs.astype(float)
        self.highs = top_two(self.highs, obs.max(0))
        self.lows = top_two(self.lows, -obs.min(0))
        self.payouts = top_two(self.payouts, np.abs(steps.reward).max())
        if np.isfinite(self.highs).all():
            self.update(obs.clip(-self.lows[0], self.highs[0]))

    def standardiser(self) -> Callable[[Tensor], Tensor]:
        deviation = np.where(self.var > 0, np.sqrt(self.var), np.inf)
        mean = self.tensor(self.mean)
        gain = self.tensor(self.config.obs_scale / deviation)
        limit = self.config.obs_scale * self.config.obs_clip
        return lambda obs: (obs - mean).mul_(gain).clamp_(-limit, limit)

    def normalise(self, batch: Batch, n: int) -> Batch:
        standardise = self.standardiser()
        limit = self.payouts[0] * max(10, n) or math.inf  # on a sum of n rewards
        return Batch(
            standardise(self.tensor(batch.obs)),
            batch.action.to(self.config.device),
            self.tensor(batch.reward.clamp(-limit, limit) / self.reward),
            standardise(self.tensor(batch.next_obs)),
            self.tensor(batch.discount),
        )


class Agent:
    """Three copies of the network. `online` learns and explores, `target` trails it and values the next state,
    and `average` trails it far more slowly, which makes it the steadiest: it is the policy that ships."""

    SAVED = "online target average normaliser optimiser updates experience"

    def __init__(self, spaces: Spaces, config: Config) -> None:
        self.config = config
        self.normaliser = Normaliser(spaces.obs_size, config)
        self.risk_levels = self.normaliser.tensor(distort(config.risk, midpoints(config.policy_levels)))
        slices = self.normaliser.tensor(midpoints(config.levels))
        self.level_weights = (4 * slices * (1 - slices)).rsqrt()  # the tails' gradients are weak, so they weigh more
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)  # for the first weights; NumPy draws everything else
            self.online = Network(spaces, config).to(slices.device)
        self.target = deepcopy(self.online)
        self.average = deepcopy(self.online)
        self.optimiser = torch.optim.Adam(self.online.parameters(), fused=True)
        self.updates = 0
        self.experience = 0.0  # steps of learning, of which a stuck environment's count for a quarter

    def policy(self) -> Policy:
        return Policy(self.average, self)

    def draw_levels(self, count: int, rng: Generator) -> Tensor:
        """One level from each of `count` equal slices of (0, 1), which is steadier than any `count` of them."""
        return self.normaliser.tensor((np.arange(count) + rng.random(count)) / count)

    def rescale(self, targets: Tensor) -> Tensor:
        """Moves the reward unit towards the targets' size. The heads change with it, so that no prediction does."""
        size = targets.abs().mean().item() / self.config.return_scale or 1.0  # unsquared, or a rare ruin would set it
        rate = max(0.01, 1 / (1 + self.updates / self.config.round_updates))
        growth = math.sqrt(1 - rate + rate * size**2)
        self.normaliser.reward *= growth
        for network in self.online, self.target, self.average:
            network.head.data /= growth
        return targets / growth

    def descend(self, loss: Tensor, lr: float) -> None:
        config = self.config
        self.optimiser.param_groups[0].update(lr=lr, betas=(config.adam_beta1, config.adam_beta2), eps=config.adam_eps)
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        self.updates += 1

    def trail(self) -> None:
        """Moves the target and the average towards the online network, by a round's worth."""
        config = self.config
        average_rate = max(config.average_rate, 8 / (8 + self.updates))  # quick at first, to forget the start
        for network, rate in (self.target, config.target_rate), (self.average, average_rate):
            follow = get_ema_multi_avg_fn(decay=(1 - rate) ** config.round_updates)
            follow(list(network.parameters()), list(self.online.parameters()), None)


# ==== Part II: running it =============================================================================================

FORMAT = 3  # of checkpoint.pt
DEFAULT_RUN = "runs/default"
FILES = "checkpoint.pt", "config.json", "episodes.csv", "curve.png", "evaluation.json", "policy.onnx", "policy-*.onnx"
COLUMNS = "episode,step,return,length,epsilon,seconds,loss,predicted"
MAX_OBS = 2000
MAX_ACTIONS = 1000
MAX_GIGABYTES = 8
TIME_LIMIT = 10_000  # steps, for an environment that has no limit of its own
TRIAL_SEED = 2**29  # of --stop-at's episodes; far from play.py's 0, 1, 2...
EVALUATION_SEED = 2**29 + 2**28


class UserError(Exception):
    """A mistake that the user can fix, reported without a traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_finite(*arrays: Any) -> None:
    for values in arrays:
        require(np.isfinite(values).all(), "The environment gave NaN or infinity. Fix it, then --resume.")


def say(text: str) -> None:
    try:
        tqdm.write(text)
    except OSError:  # the reader has gone, as after `| head`, which is no reason to lose the work
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


say_once = cache(say)


# ---- Environments ----------------------------------------------------------------------------------------------------


def make_env(name: str, kwargs: dict[str, Any]) -> Any:
    """With flat observations and a time limit. Gymnasium's checker names any rule that the environment breaks."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        env: Any = gym.make(name, **kwargs)
    except (gym.error.Error, ModuleNotFoundError, TypeError, AssertionError) as error:
        raise UserError(f"Cannot make {name}: {error}\nCheck --env, --env-kwargs and any gym.register.") from error
    for key, parameter in inspect.signature(type(env.unwrapped)).parameters.items():
        mistyped = isinstance(parameter.default, bool) and isinstance(kwargs.get(key), str)  # any text counts as true
        require(not mistyped, f"--env-kwargs {key} must be true or false.")
    if not (kwargs.get("max_episode_steps") or env.spec and env.spec.max_episode_steps):
        env = gym.wrappers.TimeLimit(env, TIME_LIMIT)
    with suppress(NotImplementedError):
        if env.observation_space.is_np_flattenable:
            return gym.wrappers.FlattenObservation(env)
    raise UserError("The observations hold free text, or vary in size. Keep the rest with a wrapper.")


def measure_spaces(env: Any) -> Spaces:
    actions = env.action_space
    require(isinstance(actions, gym.spaces.Discrete), f"Actions must be Discrete. Number {actions} with a wrapper.")
    size = env.observation_space.shape[0]
    require(size <= MAX_OBS, f"This takes at most {MAX_OBS} observed values, so no images, and not {size}.")
    require(int(actions.n) <= MAX_ACTIONS, f"This takes at most {MAX_ACTIONS} actions, and not {actions.n}.")
    one_hot = isinstance(env.env.observation_space, gym.spaces.Discrete)
    kind = np.dtype(bool if one_hot else env.observation_space.dtype)
    return Spaces(int(size), int(actions.n), int(actions.start), kind.name if kind.itemsize == 1 else "float32")


def check_memory(spaces: Spaces, config: Config, transitions: int) -> None:
    """At worst a time limit cuts every step, and each has its last observation stored beside it."""
    transition = spaces.obs_size * (np.dtype(spaces.obs_type).itemsize + 4) + 150  # bytes
    draw = 6 * spaces.obs_size + 4 * config.hidden + spaces.actions + 8 * config.n_step + 3 * config.target_levels
    batch = config.batch_size * (config.round_updates * draw + 8 * config.levels * config.target_levels)  # floats
    need = (transitions * transition + 4 * batch) / 1e9
    require(need <= MAX_GIGABYTES, f"This needs {need:.0f} GB of {MAX_GIGABYTES}. Lower --buffer-size or --batch-size.")


def evaluate(envs: list, policy: Policy, seeds: range, seconds: float, steps: float) -> list[float]:
    """Greedy returns, from a group of episodes at a time. It gives up after `seconds`, or an episode of `steps`."""
    deadline = time.monotonic() + seconds
    returns: list[float] = []
    while len(returns) < len(seeds):
        group = list(map(Episode, envs, seeds[len(returns) :]))
        while running := [episode for episode in group if not episode.ended]:
            if time.monotonic() > deadline or len(running[0].actions) > steps:
                return returns
            for episode, action in zip(running, policy.act(running), strict=True):
                episode.step(action)
        returns += [episode.total for episode in group]
        require_finite(returns)
    return returns


# ---- The run ---------------------------------------------------------------------------------------------------------


def pack(part: Any, rows: int | None = None) -> Any:
    """As tensors and plain values, which torch.load can read without running any code."""
    if isinstance(part, Replay):
        rows = part.added + part.stride
    if hasattr(part, "SAVED"):
        return {name: pack(getattr(part, name), rows) for name in part.SAVED.split()}
    if isinstance(part, np.ndarray):
        return torch.from_numpy(part[:rows])
    return part.state_dict() if hasattr(part, "state_dict") else part


def unpack(part: Any, state: Any) -> Any:
    """Undoes `pack`, in place where it can."""
    if hasattr(part, "SAVED"):
        for name in part.SAVED.split():
            setattr(part, name, unpack(getattr(part, name), state[name]))
    elif isinstance(part, np.ndarray):
        part[: len(state)] = state.numpy()
    elif hasattr(part, "load_state_dict"):
        part.load_state_dict(state)
    else:
        return state
    return part


class Run:
    """All that a run is: the agent, its replay, the environments, one random stream and the log."""

    SAVED = "agent explorer replay seconds best stretch stretch_end tested_step tested_mean"

    def __init__(self, config: Config, envs: list) -> None:
        self.config = config
        self.spaces = measure_spaces(envs[0])
        self.rng = np.random.default_rng(config.seed)
        self.agent = Agent(self.spaces, config)
        self.explorer = Explorer(self.spaces, config)
        self.actor = Actor(envs, self.explorer, config)
        self.replay = Replay(self.spaces, config)
        self.log: list[list[float]] = []  # a row of COLUMNS for each episode
        self.seconds = 0.0
        self.best: State = {}  # a snapshot from the end of the best stretch of training
        self.stretch: list[float] = []  # the present one's returns
        self.stretch_end = 0  # the step that ended the one before
        self.tested_step = 0  # the latest try at --stop-at
        self.tested_mean = -math.inf
        self.saved: tuple = ()  # the steps and settings of the checkpoint on disk

    @property
    def steps(self) -> int:
        return self.replay.added

    def progress(self) -> float:
        """The share of the budget that is spent."""
        return max(len(self.log) / (self.config.episodes or math.inf), self.steps / (self.config.steps or math.inf))

    def table(self, start: int = 0) -> np.ndarray:
        return np.array(self.log[start:]).ravel().view([(name, float) for name in COLUMNS.split(",")])

    def finite(self) -> bool:
        return bool(nn.utils.parameters_to_vector(self.agent.online.parameters()).sum().isfinite())

    def record(self, before: int, learned: list[float]) -> None:
        """Logs the episodes of the round that began at step `before`, and keeps the best stretch's snapshot."""
        for step, episode in self.actor.finished:
            row = len(self.log) + 1, before + step, episode.total, len(episode.actions)
            self.log.append([*row, self.explorer.epsilon(), self.seconds, *learned])
            self.stretch.append(episode.total)
        if len(self.stretch) >= 30 and self.steps >= self.stretch_end + 5000:
            if not self.best or self.score(self.stretch) >= self.score(self.best["returns"]):
                self.best = deepcopy(self.snapshot()) | {"returns": self.stretch}
            self.stretch = []
            self.stretch_end = self.steps

    def score(self, returns: list[float]) -> float:
        """Under the run's risk measure."""
        taus = distort(self.config.risk, midpoints(len(returns)))
        return float(np.quantile(returns, taus.numpy(), method="inverted_cdf").mean())

    @torch.no_grad()
    def snapshot(self) -> State:
        """The agent, and a few of its outputs, by which an exporter can tell that it has rebuilt this very network."""
        obs = self.agent.normaliser.tensor(self.replay.obs[: self.steps : 1 + self.steps // 8])
        policy = self.agent.policy()
        return {"agent": pack(self.agent), "step": self.steps, "probe": (obs, policy(obs), policy.quantiles(obs))}

    def passed(self) -> bool:
        """Whether the policy meets --stop-at. Tried if a recent episode met it and the steps have grown by a tenth."""
        goal = self.config.stop_at
        if goal is None:
            return False
        if self.steps > 1.1 * self.tested_step and (self.table(-20)["return"] >= goal).any():
            seeds = range(TRIAL_SEED, TRIAL_SEED + 100)
            returns = evaluate(self.actor.envs, self.agent.policy(), seeds, math.inf, max(self.steps, TIME_LIMIT))
            self.restore_episodes([episode.state_dict() for episode in self.actor.episodes])
            self.tested_step = self.steps
            self.tested_mean = fmean(returns) if len(returns) == len(seeds) else -math.inf
        return self.tested_step == self.steps and self.tested_mean >= goal

    def drop_episodes(self) -> None:
        self.actor.episodes = []
        self.replay.cut_episodes()

    def restore_episodes(self, saved: list[State]) -> None:
        """Runs them again, from their seeds and actions."""
        self.actor.episodes = []
        for env, state in zip(self.actor.envs, saved, strict=False):
            episode = Episode(env, state["seed"])
            for action in state["actions"]:
                if not episode.ended:
                    episode.step(action)
            if episode.ended or episode.state_dict() != state:
                say_once(
                    "This environment does not replay exactly from a seed, so the run goes on with fresh episodes."
                )
                return self.drop_episodes()
            self.actor.episodes.append(episode)

    def state_dict(self) -> State:
        rest = {
            "format": FORMAT,
            "config": asdict(self.config),
            "spaces": tuple(self.spaces),
            "rng": self.rng.bit_generator.state,
            "envs": [episode.state_dict() for episode in self.actor.episodes],
            "log": pack(np.array(self.log)),
        }
        return pack(self) | self.snapshot() | rest

    def load_state_dict(self, state: State) -> None:
        require(state["spaces"][:3] == self.spaces[:3], "The environment's observations or actions have changed.")
        unpack(self, state)
        self.rng.bit_generator.state = state["rng"]
        self.log = state["log"].tolist()
        self.restore_episodes(state["envs"])
        self.saved = self.steps, configure({}, state["config"])


# ---- Files -----------------------------------------------------------------------------------------------------------


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only once it is whole and on the disk."""
    scratch = path.with_name(f".{path.name}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with scratch.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError
        raise UserError(f"Cannot write {path}: {error}. Is the disk full, or the file open or read-only?") from None
    finally:
        with suppress(OSError):
            scratch.unlink()


@contextmanager
def forgiven() -> Iterator[None]:
    """For a file that the run can do without. Windows cannot replace one that Excel has open."""
    try:
        yield
    except UserError as error:
        say_once(f"warning: {error}")


def write_json(path: Path, values: State) -> None:
    with forgiven(), replacing(path) as file:
        file.write(json.dumps(values, indent=2, ensure_ascii=False).encode() + b"\n")


def save(run: Run, out: Path) -> None:
    if run.saved != (run.steps, run.config):  # an unchanged run keeps its bytes, and so its export stays current
        with replacing(out / "checkpoint.pt") as file:
            torch.save(run.state_dict(), file)
            with suppress(OSError):
                (out / "evaluation.json").unlink()  # it describes the policy before this one
        run.saved = run.steps, run.config
    versions = {lib.__name__: lib.__version__ for lib in (torch, gym, np)} | {"python": platform.python_version()}
    write_json(out / "config.json", asdict(run.config) | {"versions": versions})
    with forgiven(), replacing(out / "episodes.csv") as file:  # whole from the log, so that no row can repeat
        np.savetxt(file, run.table(), "%d,%d,%.10g,%d,%.4g,%.3f,%.4g,%.5g", header=COLUMNS, comments="")


def migrate(state: State) -> None:
    """Format 2 as format 3."""
    keeper = state.pop("keeper")
    state |= {"best": keeper if keeper["agent"] else {}, "stretch": [], "stretch_end": 0}
    for agent in filter(None, [state["agent"], keeper["agent"]]):
        agent["normaliser"] = agent["units"]


def load_checkpoint(path: Path) -> tuple[State, str]:
    """A checkpoint's contents, and the SHA-256 of the very bytes that they came from."""
    try:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            archive = zipfile.ZipFile(file)  # torch.load misses a flipped bit, even one that marks a tensor a folder
            if archive.testzip() or any(entry.external_attr & 0x10 for entry in archive.infolist()):
                raise ValueError
            file.seek(0)
            state = torch.load(file, map_location="cpu", weights_only=True)
        version = state["format"]
        if version == 2:
            migrate(state)
    except PermissionError:
        raise UserError(f"Cannot read {path}. Check its permissions.") from None
    except Exception:  # damage shows as any of a dozen types
        advice = "Restore a copy, or if release 0.1.0 wrote it, run docs/formats/upgrade.py on it"
        raise UserError(f"{path} is damaged, or is no checkpoint of ours. {advice}.") from None
    require(version > 1, f"{path} has format 1. First run: python docs/formats/upgrade.py {path.parent}")
    require(version <= FORMAT, f"{path} has format {version}, and this release reads up to {FORMAT}. Upgrade.")
    return state, digest


def run_files(out: Path) -> list[Path]:
    return [file for pattern in FILES for file in out.glob(pattern)]


def lock(out: Path) -> Any:
    try:
        return FileLock(out / ".lock").acquire(timeout=0)
    except Timeout:
        raise UserError(f"Another trainer is using {out}. Stop it, or change --out.") from None
    except OSError as error:
        raise UserError(f"Cannot write in {out}: {error.strerror}. Change --out.") from None


def move_aside(out: Path) -> None:
    aside = out / "before-overwrite"
    for number in itertools.count(2):
        if not aside.exists():
            break
        aside = out / f"before-overwrite-{number}"
    aside.mkdir()
    for file in run_files(out):
        file.rename(aside / file.name)
    say(f"The old run is now in {aside}.")


def draw_curve(run: Run, path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import, and needed only here

    log = run.table()
    totals = log["return"].cumsum()
    totals[50:] -= totals[:-50]
    means = totals / log["episode"].clip(max=50)
    some = slice(None, None, 1 + len(log) // 20_000)
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "environment steps", "ylabel": "return while exploring"})
    axes.plot(log["step"][some], log["return"][some], ".", log["step"][some], means[some], markersize=3)
    axes.set_title(f"{run.config.algo.upper()} on {run.config.env}", parse_math=False)
    with forgiven(), replacing(path) as file:
        figure.savefig(file, format="png")


# ---- Training --------------------------------------------------------------------------------------------------------


@contextmanager
def held_signals() -> Iterator[list[int]]:
    """Holds back Ctrl-C, SIGTERM and SIGHUP until the block ends. Yields a list of those that have come."""
    caught: list[int] = []
    deadline = math.inf

    def catch(number: int, _: object) -> None:
        nonlocal deadline
        if time.monotonic() > deadline:  # asked again, and long after: the environment must have hung
            raise KeyboardInterrupt
        caught.append(number)
        deadline = min(deadline, time.monotonic() + 10)

    with ExitStack() as stack:
        with suppress(ValueError, AttributeError):  # no signal arrives off the main thread, and Windows has no SIGHUP
            for name in "SIGINT", "SIGTERM", "SIGHUP":
                number = getattr(signal, name)
                if name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    stack.callback(signal.signal, number, signal.signal(number, catch))
        yield caught
    if caught:
        raise KeyboardInterrupt(caught[0])


def tune_torch(stack: ExitStack) -> None:
    """Until `stack` closes."""
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    stack.callback(torch.set_flush_denormal, sys.float_info.min / 2 == 0)  # torch has no getter for this
    stack.enter_context(torch.inference_mode(False))  # gradients, even under a caller's no_grad
    torch.set_num_threads(1)  # at this size more threads only wait for each other
    torch.set_flush_denormal(True)  # Adam's moments for an idle unit decay into denormals, slow on many CPUs


def open_run(out: Path, resume: bool, overwrite: bool, settings: State, stack: ExitStack) -> Run:
    """A new run or the stored one, with its folder locked and its environments open until `stack` closes."""
    require(not (resume and overwrite), "--resume is not allowed with --overwrite.")
    stack.enter_context(lock(out))
    flags = out / ".flags.json"  # of a run that has no checkpoint yet
    state: State = {}
    stored = None
    if resume and (out / "checkpoint.pt").exists():
        state, _ = load_checkpoint(out / "checkpoint.pt")
        stored = state["config"]
    elif resume:
        require(not run_files(out), f"{out} has a run's files, but no checkpoint. Use --overwrite, or change --out.")
        say(f"No checkpoint in {out}, so the run starts from scratch.")
        stored = json.loads(flags.read_bytes()) if flags.exists() else None
    else:
        require(overwrite or not run_files(out), f"{out} holds a run. Add --resume or --overwrite, or change --out.")
    config = configure(settings, stored)
    for name in FIXED.split() if state else ():
        fixed = state["config"][name]
        require(getattr(config, name) == fixed, f"{flag(name)} is fixed at {fixed} here. Drop it, or change --out.")
    envs = [stack.enter_context(make_env(config.env, config.env_kwargs)) for _ in range(config.num_envs)]
    check_memory(measure_spaces(envs[0]), config, 0 if state else config.buffer_size)  # a stored replay has fitted
    run = Run(config, envs)
    if state:
        run.load_state_dict(state)
    elif run_files(out):
        move_aside(out)
    write_json(flags, asdict(config))
    return run


def conclude(run: Run, out: Path) -> State:
    """Evaluates the policy, and says what the user should know of the run."""
    if not run.agent.updates:
        say("warning: the run ended before its first update, so the policy is untrained. Give it more steps.")
    if TIME_LIMIT in run.table()["length"]:
        say(f"Episodes were cut at {TIME_LIMIT:,} steps. --env-kwargs max_episode_steps=N sets the limit.")
    count = run.config.eval_episodes
    seeds = range(EVALUATION_SEED, EVALUATION_SEED + (100 if count is None else count))
    returns = evaluate(run.actor.envs, run.agent.policy(), seeds, math.inf if count else max(run.seconds, 3), math.inf)
    if not returns:
        say("No evaluation episode ended. --resume --eval-episodes N waits for N.")
        return {}
    mean = fmean(returns)
    std = float(np.std(returns))
    say(f"The policy, greedy over {len(returns)} episodes: mean return {mean:.5g}, std {std:.3g}.")
    best = run.best.get("returns")
    if best and run.score(best) - run.score(returns) > np.std(best) + std:
        say(f"That is well below the {fmean(best):.5g} of step {run.best['step']:,}, which export --best takes.")
    evaluation = {"step": run.steps, "mean": mean, "std": std, "returns": returns}
    write_json(out / "evaluation.json", evaluation)
    return evaluation


class Result(NamedTuple):
    log: np.ndarray  # episodes.csv, with the same names
    evaluation: State  # evaluation.json


def train(out: str | Path = DEFAULT_RUN, resume: bool = False, overwrite: bool = False, **settings: Any) -> Result:
    """Trains into the folder `out`, until the budget, --stop-at or a signal. `settings` are fields of Config."""
    say_once.cache_clear()
    out = Path(out)
    with ExitStack() as stack:
        tune_torch(stack)
        run = open_run(out, resume, overwrite, settings, stack)
        next_save = 0.0
        with held_signals() as caught, tqdm(total=1, bar_format=BAR, leave=False, disable=None) as bar:
            say(f"Training {run.config.algo} on {run.config.env}, from step {run.steps:,}.")
            try:
                while not (caught or run.passed() or run.progress() >= 1):
                    began = time.monotonic()
                    before = run.steps
                    learned = train_round(run.agent, run.actor, run.replay, run.rng)
                    require(run.finite(), "The loss became NaN or infinite. Any checkpoint is unharmed; lower --lr.")
                    run.seconds += time.monotonic() - began
                    run.record(before, learned)
                    if bar.update(min(run.progress(), 1) - bar.n) and run.log:
                        bar.desc = f"step {run.steps:,}, return {run.table(-50)['return'].mean():.4g}"
                    if began >= next_save:
                        with forgiven():
                            save(run, out)
                        next_save = began + max(10, 20 * (time.monotonic() - began))  # at most 5% of the time
                    if run.steps // 10_000 > before // 10_000 and platform.libc_ver()[0] == "glibc":
                        # An environment's small leaks (Box2D has some) strand freed tensors, by the gigabyte.
                        ctypes.CDLL(None).malloc_trim(0)
            except BaseException:
                run.drop_episodes()  # they are part of the way through a round
                raise
            finally:
                if run.steps and run.finite():
                    save(run, out)
                    say(f"Saved {len(run.log):,} episodes and {run.steps:,} steps in {out}.")
                    draw_curve(run, out / "curve.png")
        if run.passed():
            say("The policy meets --stop-at. To train on, use --resume --stop-at none.")
        return Result(run.table(), conclude(run, out))


# ---- Settings and flags ----------------------------------------------------------------------------------------------

BAR = "{percentage:3.0f}%|{bar}| {desc}, {remaining} left"
DEVICES = r"cpu|cuda(:\d+)?"
FIXED = "seed env env_kwargs algo hidden cosines obs_scale return_scale gamma num_envs buffer_size"  # once a run began
RANGES = {
    "episodes steps lr_steps epsilon_steps buffer_size": (1, 10**15),
    "eval_episodes seed gamma_steps warmup_steps kappa_steps": (0, 2**32),
    "hidden cosines policy_levels": (2, 4096),
    "levels target_levels n_step recency num_envs round_ticks round_updates": (1, 1024),
    "batch_size": (1, 65_536),
    "kappa mean_weight tail_n_step obs_scale return_scale": (0, 1000),
    "gamma lr target_rate average_rate epsilon first_epsilon stuck_epsilon adam_beta1 adam_beta2 adam_eps": (0, 1),
}
RISK_RANGES = {"cvar": (1e-6, 1), "wang": (-10, 10), "cpw": (0.28, 10), "pow": (-100, 100)}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def clean(name: str, value: Any) -> Any:
    """A setting in its range, and in the plain types that a checkpoint holds."""
    require(name in Config.__annotations__, f"There is no setting {name!r}. See --help.")
    kind = Config.__annotations__[name]
    with suppress(TypeError):
        plain = json.loads(json.dumps(value, default=np.generic.item))
        if isinstance(plain, int | float):
            for names, (low, high) in RANGES.items():
                require(name not in names.split() or low <= plain <= high, f"{flag(name)} takes {low} to {high:,}.")
            plain = int(plain) if issubclass(int, kind) and plain % 1 == 0 else float(plain)
        if plain == value and isinstance(plain, kind):
            return "".join(plain.lower().split()) if name in ("algo", "risk", "device") else plain
    raise UserError(f"{flag(name)} must be a plain {getattr(kind, '__name__', kind)}, not {value!r}.")


def usable(device: str) -> bool:
    with suppress(Exception):  # a missing GPU, an old driver and an old card each fail in their own way
        return bool(re.fullmatch(DEVICES, device) and torch.ones(1, device=device).sum())
    return False


def configure(typed: State, stored: State | None = None) -> Config:
    """The typed settings, checked, and laid over a run's stored ones or else over the defaults."""
    typed = {name: clean(name, value) for name, value in typed.items()}
    if "episodes" in typed or "steps" in typed:  # a typed budget replaces the whole of the old one
        typed = {"episodes": None, "steps": None} | typed
    settings = {name: value for name, value in (stored or {}).items() if name in Config.__annotations__} | typed
    config = Config(**(DDQN_DEFAULTS if settings.get("algo") == "ddqn" else {}) | settings)
    require(config.algo in ("iqn", "ddqn"), f"--algo must be iqn or ddqn, not {config.algo!r}.")
    if "risk" in typed and config.risk != "neutral":
        require(config.algo == "iqn", "--risk needs --algo iqn: ddqn learns only the mean return.")
        name, _, text = config.risk.partition(":")
        require(name in RISK_RANGES, f"--risk must be neutral, or NAME:NUMBER with a name from {list(RISK_RANGES)}.")
        low, high = RISK_RANGES[name]
        eta = literal(text)
        require(isinstance(eta, int | float) and low <= eta <= high, f"--risk {name} takes {low:g} to {high:g}.")
    require(config.buffer_size >= config.num_envs * config.round_ticks, "--buffer-size must hold a round's steps.")
    config.device = config.device.replace("auto", "cpu")
    if not usable(config.device):
        require("device" not in typed, f"--device {config.device} is not available. Use cpu, or check the driver.")
        say_once(f"This machine has no usable {config.device}, so the CPU stands in.")
        config.device = "cpu"
    return config


def literal(text: str) -> Any:
    """A number, true, false, none, JSON or else plain text."""
    text = text.strip()
    for read in int, float, json.loads:
        with suppress(ValueError):
            return read(text)
    require(not text.startswith(("[", "(", "{")), f'Write {text} as JSON, such as [1, "a"].')
    return {"true": True, "false": False, "none": None}.get(text.lower(), text)


def key_value(text: str) -> tuple[str, Any]:
    key, _, value = map(str.strip, text.partition("="))
    require(key and value and value.lower() != "nan", f"{text!r} is no valid KEY=VALUE, such as enable_wind=true.")
    return key, literal(value)


def parse_flags(argv: list[str] | None = None) -> State:
    """The flags, with only those settings that were typed: the rest come from defaults or from a checkpoint."""
    parser = argparse.ArgumentParser(usage="%(prog)s [flags]", allow_abbrev=False, argument_default=argparse.SUPPRESS)
    parser.add_argument("--out", help=f"the run folder (default: {DEFAULT_RUN})")
    parser.add_argument("--resume", action="store_true", help="continue the run in --out, with its stored settings")
    parser.add_argument("--overwrite", action="store_true", help="set the run in --out aside, and start anew")
    for name, kind, comment in re.findall(r"(\w+): (\w+).*# (.*)", inspect.getsource(Config)):
        options: State = {"type": str.strip if kind == "str" else literal, "metavar": "X"}
        if kind == "dict":
            options = {"type": key_value, "metavar": "KEY=VALUE", "nargs": "+", "action": "extend"}
        help = f"{comment} (default: {getattr(Config(), name)})"
        parser.add_argument(flag(name), help=help.replace("%", "%%"), **options)
    flags = vars(parser.parse_args(argv))
    if "env_kwargs" in flags:
        flags["env_kwargs"] = dict(flags["env_kwargs"])
    return flags


@contextmanager
def as_program() -> Iterator[None]:
    """In a program, a user's mistake costs a line or two and not a traceback."""
    with suppress(AttributeError):  # a notebook's output has no such settings
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)  # type: ignore[union-attr]
    atexit.register(gc.freeze)  # or Python spends half a second collecting PyTorch's objects on the way out
    try:
        yield
    except UserError as error:
        sys.exit(f"error: {error}")


@as_program()
def main() -> None:
    flags = parse_flags()
    seed = clean("seed", flags.get("seed", Config.seed))
    random.seed(seed)  # for an environment that draws from these, and not from its own np_random
    np.random.seed(seed % 2**32)
    try:
        train(**flags)
    except KeyboardInterrupt as stop:
        say("Stopped. --resume, with the same --out, continues the run.")
        sys.exit(128 + max(stop.args, default=signal.SIGINT))


if __name__ == "__main__":
    main()
