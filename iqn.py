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
import json
import math
import os
import shlex
import signal
import subprocess
import sys
import time
import traceback
import warnings
import zipfile
from array import array
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from dataclasses import asdict, dataclass, field, fields
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, NoReturn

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


def setting(default: Any, help: str, low: float = -math.inf, high: float = math.inf) -> Any:
    return field(metadata=dict(default=default, help=help, low=low, high=high))


@dataclass(init=False)
class Config:
    """Each field is also a flag."""

    episodes: int | None = setting(None, "stop after this many episodes in total; alone, it lifts the step limit", 1)
    steps: int | None = setting(250_000, "stop after this many steps in total", 1)
    stop_at: float | None = setting(None, "stop once the greedy policy averages this return over 100 episodes")
    eval_episodes: int | None = setting(None, "of the final evaluation; 0 skips it, none is 100 if time allows", 0)
    seed: int = setting(0, "seed of the weights, the exploration and the episodes", 0, 2**32)
    env: str = setting("LunarLander-v3", "a Gymnasium id, or module:Id-v0 for your own")
    env_kwargs: dict = setting({}, "passed to gym.make, such as enable_wind=true gravity=-11")
    algo: str = setting("iqn", "iqn, or ddqn for the Double DQN baseline")
    risk: str = setting("neutral", "neutral, or a measure such as cvar:0.5, wang:-0.75, cpw:0.71, pow:-2")
    device: str = setting("auto", "cpu, cuda or cuda:N; auto is the CPU")

    hidden: int = setting(128, "units in each of the two hidden layers", 2, 4096)
    cosines: int = setting(64, "size of a level's cosine embedding", 2, 1024)
    levels: int = setting(16, "levels predicted in an update (N)", 1, 256)
    target_levels: int = setting(16, "levels that make up a target (N')", 1, 256)
    policy_levels: int = setting(32, "levels that the policy averages and exports (K)", 2, 1024)
    obs_scale: float = setting(0.45, "an observation's standard deviation inside the network", 1e-3, 1e3)
    obs_clip: float = setting(10.0, "standard deviations at which an observation is clipped", 1, 1e30)
    return_scale: float = setting(7.0, "a typical return's size inside the network", 1e-3, 1e3)

    gamma: float = setting(0.996, "discount", 0, 1)
    gamma_steps: int = setting(45_000, "steps over which the horizon grows to --gamma's; more while stuck", 0)
    n_step: int = setting(4, "real rewards in a target, before it bootstraps", 1, 100)
    tail_n_step: int = setting(64, "the same in a round's one update of the lowest levels; 0 is none", 0, 100)
    kappa: float = setting(0.18, "where the Huber loss turns linear, in the network's units", 0, 1e3)
    kappa_steps: int = setting(0, "steps of a tenfold kappa, which then falls as 1 / steps to --kappa", 0)
    mean_weight: float = setting(0.15, "weight of the mean's squared error in the loss", 0, 1e3)
    lr: float = setting(6e-3, "Adam's learning rate", 1e-8, 1)
    lr_steps: int = setting(50_000, "steps from the first reward until the rate falls as 1 / steps, to a fifth", 1)
    adam_beta1: float = setting(0.93, "Adam's memory of the gradient", 0, 0.9999)
    adam_beta2: float = setting(0.99, "Adam's memory of the squared gradient", 0, 0.9999)
    adam_eps: float = setting(3e-3, "Adam's epsilon", 1e-12, 1)
    target_rate: float = setting(0.06, "how far an update moves the target network to the online one", 1e-6, 1)
    average_rate: float = setting(0.001, "the same for the running average, which is the policy saved", 1e-6, 1)

    num_envs: int = setting(16, "environments, stepped in turn", 1, 1024)
    round_ticks: int = setting(8, "steps of each environment in a round", 1, 1024)
    round_updates: int = setting(8, "updates in a round", 1, 1024)
    batch_size: int = setting(128, "transitions in an update", 1, 65_536)
    buffer_size: int = setting(200_000, "transitions kept for replay", 1, 100_000_000)
    recency: float = setting(2.0, "replay draws ages as uniform ** recency: 1 is even, more favours the new", 1, 100)
    warmup_steps: int = setting(500, "steps before the first update", 0)
    epsilon: float = setting(0.03, "the share of random actions", 0, 1)
    epsilon_steps: int = setting(1000, "steps over which that share first falls from 1", 1)
    first_epsilon: float = setting(0.3, "the share of episodes that begin with a random action", 0, 1)
    stuck_epsilon: float = setting(0.4, "the highest share of random actions in an environment that is stuck", 0, 1)

    def __init__(self, **settings: Any) -> None:
        defaults = {spec.name: spec.metadata["default"] for spec in fields(self)}
        if settings.get("algo") == "ddqn":
            defaults |= DDQN_DEFAULTS
        vars(self).update(deepcopy(defaults | settings))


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


def train_round(agent: "Agent", explorer: "Explorer", envs: "Envs", replay: "Replay", rng: Generator) -> list[float]:
    """Act, remember, learn. Training is this, over and over. Returns the last loss and mean prediction, for the log."""
    config = agent.config
    steps = envs.collect(agent.policy(agent.online), explorer, rng)
    replay.add(steps)
    explorer.count(steps)
    agent.units.observe(steps)
    if replay.added < config.warmup_steps or not explorer.rewarded_steps:
        return [math.nan, math.nan]
    agent.experience += len(steps.obs) * (1 - 0.75 * explorer.stuck_share())
    gamma = discount(config, agent.experience)
    tail = config.algo == "iqn" and config.tail_n_step > 0 and gamma == config.gamma  # it gets the last update
    updates = max(1, config.round_updates - tail)

    # One sample and one target pass serve the whole round: PyTorch's cost is per call.
    sample = replay.sample(updates * config.batch_size, config.n_step, gamma, rng)
    batch = agent.units.normalise(sample, config.n_step)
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
    return [loss.item(), predictions.mean().item() * agent.units.reward]


def tail_loss(agent: "Agent", replay: "Replay", kappa: float, rng: Generator) -> Tensor:
    """The lowest levels against long runs of real rewards.

    A bootstrapped target treats each step's luck as fresh. Where hidden state makes bad luck last, as a gust does,
    that leaves the lower tail too thin.
    """
    config = agent.config
    sample = replay.sample(config.batch_size, config.tail_n_step, config.gamma, rng)
    batch = agent.units.normalise(sample, config.tail_n_step)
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


# ---- The policy, exploring, the replay, the units and the agent. SAVED names what a checkpoint holds -----------------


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
    def __init__(self, network: Network, units: "Units", risk_levels: Tensor) -> None:
        super().__init__()
        self.network = network
        self.units = units
        self.standardise = units.standardiser()
        self.q_weights = network.q_weights(risk_levels) * units.reward

    def features(self, obs: Tensor) -> Tensor:
        return self.network.trunk(self.standardise(obs))

    def forward(self, obs: Tensor) -> Tensor:
        """Each action's score, [batch, actions]."""
        return F.linear(self.features(obs), self.q_weights)

    @torch.inference_mode()
    def act(self, obs: Any) -> list[int]:
        """The best action for each observation, counted from 0."""
        return self.forward(self.units.tensor(np.array(obs))).argmax(1).tolist()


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


class Units(RunningMeanStd):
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
        return torch.as_tensor(values, dtype=torch.float32, device=self.config.device.replace("auto", "cpu"))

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
            batch.action.to(self.config.device.replace("auto", "cpu")),
            self.tensor(batch.reward.clamp(-limit, limit) / self.reward),
            standardise(self.tensor(batch.next_obs)),
            self.tensor(batch.discount),
        )


class Agent:
    """Three copies of the network. `online` learns and explores, `target` trails it and values the next state,
    and `average` trails it far more slowly, which makes it the steadiest: it is the policy that ships."""

    SAVED = "online target average units optimiser updates experience"

    def __init__(self, spaces: Spaces, config: Config) -> None:
        self.config = config
        self.units = Units(spaces.obs_size, config)
        self.risk_levels = self.units.tensor(distort(config.risk, midpoints(config.policy_levels)))
        slices = self.units.tensor(midpoints(config.levels))
        self.level_weights = (4 * slices * (1 - slices)).rsqrt()  # the tails' gradients are weak, so they weigh more
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)  # for the first weights; NumPy draws everything else
            self.online = Network(spaces, config).to(slices.device)
        self.target = deepcopy(self.online)
        self.average = deepcopy(self.online)
        self.optimiser = torch.optim.Adam(self.online.parameters(), fused=True)
        self.updates = 0
        self.experience = 0.0  # steps of learning, of which a stuck environment's count for a quarter

    def policy(self, network: Network) -> Policy:
        return Policy(network, self.units, self.risk_levels)

    def draw_levels(self, count: int, rng: Generator) -> Tensor:
        """One level from each of `count` equal slices of (0, 1), which is steadier than any `count` of them."""
        return self.units.tensor((np.arange(count) + rng.random(count)) / count)

    def rescale(self, targets: Tensor) -> Tensor:
        """Moves the reward unit towards the targets' size. The heads change with it, so that no prediction does."""
        size = targets.abs().mean().item() / self.config.return_scale or 1.0  # unsquared, or a rare ruin would set it
        rate = max(0.01, 1 / (1 + self.updates / self.config.round_updates))
        growth = math.sqrt(1 - rate + rate * size**2)
        self.units.reward *= growth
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

FORMAT = 2  # of checkpoint.pt
DEFAULT_RUN = "runs/default"
MAX_OBS = 2000
MAX_ACTIONS = 1000
MAX_GIGABYTES = 8
TIME_LIMIT = 10_000  # steps, for an environment that has no limit of its own
TRIAL_SEED = 2**29  # of the episodes that choose a policy; far from play.py's 0, 1, 2...
EVALUATION_SEED = 2**29 + 2**28
TRAINING_SEEDS = 2**30, 2**31
COLUMNS = "episode", "step", "return", "length", "epsilon", "seconds", "loss", "predicted"
LOG_ROW = np.dtype([(name, float) for name in COLUMNS])


class UserError(Exception):
    """A mistake that the user can fix, reported without a traceback."""


def say(text: str, write: Callable = tqdm.write) -> None:
    try:
        write(text)
    except OSError:  # the reader has gone, as after `| head`, which is no reason to lose the work
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


say_once = cache(say)


# ---- Environments ----------------------------------------------------------------------------------------------------


def blame(error: Exception, advice: str) -> NoReturn:
    """Raises `advice`, unless the error came from the user's own code, where the traceback helps."""
    frames = traceback.walk_tb((error.__cause__ or error).__traceback__)
    packages = {frame.f_globals["__name__"].split(".")[0] for frame, _ in frames}
    theirs = packages - {__name__, "gymnasium", "importlib", "functools", "numpy"}
    if theirs and not isinstance(error, gym.error.DependencyNotInstalled):
        raise error
    raise UserError(f"{advice}\nThe cause: {' '.join(str(error).split())}") from None


class Flat(gym.Wrapper):
    """Flat observations, float rewards and an end to every episode, or else a message about the broken rule."""

    def __init__(self, env: gym.Env, limit: float) -> None:
        super().__init__(env)
        self.limit = limit
        self.space = env.observation_space
        try:
            self.size = gym.spaces.flatdim(self.space)
        except (ValueError, NotImplementedError):
            raise UserError("The observations hold text, or vary in size. Keep the rest with a wrapper.") from None

    def flatten(self, obs: Any) -> np.ndarray:
        try:
            return np.asarray(gym.spaces.flatten(self.space, obs)).reshape(self.size)
        except Exception as error:
            blame(error, "An observation has another shape than observation_space declares. Make them agree.")

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        self.steps = 0
        try:
            obs, info = self.env.reset(seed=seed)
            info = dict(info)
        except Exception as error:
            blame(error, "The environment's reset must take (seed=None, options=None), and return (obs, info).")
        return self.flatten(obs), info

    def step(self, action: int) -> tuple:
        self.steps += 1
        try:
            obs, reward, terminated, truncated, info = self.env.step(action)
            reward = float(reward)
        except Exception as error:
            blame(error, "step must return (obs, reward, terminated, truncated, info), with one number as the reward.")
        if self.steps >= self.limit and not (terminated or truncated):
            say_once(f"An episode was cut at {self.limit:,} steps. --env-kwargs max_episode_steps=N sets the limit.")
            truncated = True
        return self.flatten(obs), reward, bool(terminated), bool(truncated), info


def make_env(name: str, kwargs: dict[str, Any]) -> Flat:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            env = gym.make(name, **{"disable_env_checker": True} | kwargs)
    except Exception as error:
        blame(error, f'Cannot make {name}. Check --env and --env-kwargs; a class needs gym.register("Id-v0", Class).')
    for key, parameter in inspect.signature(type(env.unwrapped)).parameters.items():
        if isinstance(parameter.default, bool) and isinstance(kwargs.get(key), str):  # any text would count as true
            raise UserError(f"--env-kwargs {key} must be true or false, not {kwargs[key]!r}.")
    limited = kwargs.get("max_episode_steps") or env.spec and env.spec.max_episode_steps
    return Flat(env, math.inf if limited else TIME_LIMIT)


def measure_spaces(env: Flat, config: Config) -> Spaces:
    actions = env.action_space
    if not isinstance(actions, gym.spaces.Discrete):
        raise UserError(f"The actions must be Discrete, not {type(actions).__name__}. Number them with a wrapper.")
    if actions.n > MAX_ACTIONS or env.size > MAX_OBS:
        limits = f"at most {MAX_ACTIONS} actions and at most {MAX_OBS} observed values, so no images"
        raise UserError(f"This takes {limits}. {config.env} has {actions.n} and {env.size}.")
    kind = np.dtype(bool if isinstance(env.space, gym.spaces.Discrete) else env.space.dtype)
    if kind.itemsize > 1:
        kind = np.dtype(np.float32)
    draw = 6 * env.size + 4 * config.hidden + actions.n + 8 * config.n_step + 3 * config.target_levels  # floats
    batch = config.batch_size * (config.round_updates * draw + 8 * config.levels * config.target_levels)
    needed = (config.buffer_size * (env.size * kind.itemsize + 19) + 4 * batch) / 1e9
    if needed > MAX_GIGABYTES:
        raise UserError(f"This needs {needed:.0f} GB of {MAX_GIGABYTES} allowed. Lower --buffer-size or --batch-size.")
    return Spaces(int(env.size), int(actions.n), int(actions.start), kind.name)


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
        self.total += reward
        return before, action, reward, self.obs, self.terminated, self.ended

    def state_dict(self) -> State:
        return {"seed": self.seed, "actions": self.actions, "obs": self.obs.tolist(), "total": self.total}


def require_finite(what: str, *arrays: Any) -> None:
    if not all(np.isfinite(values).all() for values in arrays):
        raise UserError(f"The environment gave NaN or infinity in {what}. Fix it, then --resume.")


class Envs:
    """The environments, and the episode that each is in."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.envs = [make_env(config.env, config.env_kwargs) for _ in range(config.num_envs)]
        self.spaces = measure_spaces(self.envs[0], config)
        self.episodes: list[Episode] = []
        self.finished: list[tuple[int, Episode]] = []  # in the latest round, each after how many of its steps

    def collect(self, policy: Policy, explorer: Explorer, rng: Generator) -> Steps:
        """Steps every environment `round_ticks` times."""

        def begin(env: gym.Env) -> Episode:
            return Episode(env, int(rng.integers(*TRAINING_SEEDS)))

        self.episodes = self.episodes or list(map(begin, self.envs))
        self.finished = []
        rows = []
        for _ in range(self.config.round_ticks):
            greedy = policy.act([episode.obs for episode in self.episodes])
            for i, episode in enumerate(self.episodes):
                action = explorer.choose(i, greedy[i], rng)
                rows.append((*episode.step(action), action != greedy[i]))
                if episode.ended:
                    explorer.review(i, episode.total, episode.terminated, rng)
                    self.finished.append((len(rows), episode))
                    self.episodes[i] = begin(episode.env)
        steps = Steps(*map(np.array, zip(*rows, strict=True)))
        steps = steps._replace(obs=steps.obs.astype(self.spaces.obs_type))
        require_finite("an observation", steps.obs, steps.next_obs)
        require_finite("a reward", steps.reward)
        return steps

    def evaluate(self, policy: Policy, first_seed: int, count: int, seconds: float, caught: list[int]) -> list[float]:
        """Greedy returns. Once out of time, only those before the first unfinished one: the rest are the short ones."""
        deadline = time.monotonic() + seconds
        seeds = iter(range(first_seed, first_seed + count))
        running = [Episode(env, seed) for env, seed in zip(self.envs, seeds, strict=False)]
        totals: dict[int, float] = {}
        with Progress(0) as progress:
            while running and time.monotonic() < deadline and not caught:
                actions = policy.act([episode.obs for episode in running])
                for episode, action in zip(running[:], actions, strict=True):
                    episode.step(action)
                    if episode.ended:
                        totals[episode.seed - first_seed] = episode.total
                        running.remove(episode)
                        if seed := next(seeds, None):
                            running.append(Episode(episode.env, seed))
                progress.show(len(totals) / count, "evaluating")
        returns = [totals[i] for i in takewhile(totals.__contains__, range(count))]
        require_finite("a reward", returns)
        return returns

    def restore(self, saved: list[State]) -> bool:
        """Runs the saved episodes again, and returns whether that led to the same places."""
        self.episodes = [Episode(env, state["seed"]) for env, state in zip(self.envs, saved, strict=False)]
        for episode, state in zip(self.episodes, saved, strict=True):
            for action in state["actions"]:
                if not episode.ended:
                    episode.step(action)
            if episode.ended or episode.state_dict() != state:
                return False
        return True

    def state_dict(self) -> list[State]:
        return [episode.state_dict() for episode in self.episodes]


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


class Keeper:
    """A copy of the agent from the end of its best stretch of training, in case it gets worse."""

    SAVED = "agent step returns better start due"
    EPISODES = 30  # a stretch has at least this many
    STEPS = 5000

    def __init__(self, risk: str, start: int = 0) -> None:
        self.risk = risk
        self.agent: State = {}
        self.step = 0
        self.returns: list[float] = []  # of that stretch
        self.better = False  # clearly, than the latest policy
        self.start = start  # the episode after which the present stretch began
        self.due = self.STEPS

    def score(self, returns: list[float]) -> float:
        """Their mean, under the risk measure."""
        ranks = distort(self.risk, midpoints(len(returns))).numpy() * len(returns)
        return np.sort(returns).take(ranks.astype(int), mode="clip").mean()

    def judge(self, kept: list[float], latest: list[float]) -> None:
        if min(len(kept), len(latest)) >= 10:  # fewer say too little
            self.better = bool(self.score(kept) - self.score(latest) > 3 * np.std(kept) / math.sqrt(len(kept)))

    def review(self, run: "Run") -> None:
        if run.steps < self.due or run.episodes < self.start + self.EPISODES:
            return
        returns = run.rows(self.start)["return"].tolist()
        if not self.agent or self.score(returns) >= self.score(self.returns):
            self.agent = deepcopy(pack(run.agent))
            self.step = run.steps
            self.returns = returns
        self.judge(self.returns, returns)
        self.start = run.episodes
        self.due = run.steps + self.STEPS


class Run:
    """All that a run is: the agent, its replay, the environments, one random stream and the log."""

    SAVED = "agent explorer replay keeper envs seconds tested_step tested_mean"

    def __init__(self, config: Config) -> None:
        self.config = config
        self.rng = np.random.default_rng(config.seed)
        self.envs = Envs(config)
        self.agent = Agent(self.envs.spaces, config)
        self.explorer = Explorer(self.envs.spaces, config)
        self.replay = Replay(self.envs.spaces, config)
        self.keeper = Keeper(config.risk)
        self.log: Any = array("d")  # LOG_ROW after LOG_ROW
        self.seconds = 0.0
        self.tested_step = 0  # the latest try at --stop-at
        self.tested_mean = -math.inf

    @property
    def steps(self) -> int:
        return self.replay.added

    @property
    def episodes(self) -> int:
        return len(self.log) // len(COLUMNS)

    def rows(self, start: int = 0) -> np.ndarray:
        return np.array(self.log[start * len(COLUMNS) :]).view(LOG_ROW)

    def policy(self, kept: bool = False) -> Policy:
        agent = unpack(deepcopy(self.agent), self.keeper.agent) if kept else self.agent
        return agent.policy(agent.average)

    def finite(self) -> bool:
        return bool(nn.utils.parameters_to_vector(self.agent.online.parameters()).sum().isfinite())

    def round(self) -> None:
        began = time.monotonic()
        before = self.steps
        epsilon = self.explorer.epsilon()
        self.keeper.review(self)
        learned = train_round(self.agent, self.explorer, self.envs, self.replay, self.rng)
        if not self.finite():
            raise UserError("The loss became NaN or infinite. Any checkpoint is unharmed; try a lower --lr.")
        self.seconds += time.monotonic() - began
        for step, episode in self.envs.finished:
            row = self.episodes + 1, before + step, episode.total, len(episode.actions)
            self.log.extend([*row, epsilon, self.seconds, *learned])
        if sys.platform == "linux" and self.steps // 10_000 > before // 10_000:
            # An environment's small leaks (Box2D has some) strand freed tensors in glibc's heap, by the gigabyte.
            ctypes.CDLL(None).malloc_trim(0)

    def progress(self) -> float:
        """The share of the budget that is spent."""
        return max(self.episodes / (self.config.episodes or math.inf), self.steps / (self.config.steps or math.inf))

    def passed(self, caught: list[int]) -> bool:
        """Whether the policy meets --stop-at. Tried if a recent episode met it and the steps have grown by a tenth."""
        goal = self.config.stop_at
        if goal is None:
            return False
        if self.steps > 1.1 * self.tested_step and (self.rows(-20)["return"] >= goal).any():
            returns = self.envs.evaluate(self.policy(), TRIAL_SEED, 100, math.inf, caught)
            self.restore_episodes(self.envs.state_dict())
            if not caught:
                self.tested_step = self.steps
                self.tested_mean = float(np.mean(returns))
        return self.tested_step == self.steps and self.tested_mean >= goal

    def duel(self, caught: list[int]) -> None:
        """Training returns only hint at which policy is better, so at the end both fly the same episodes."""
        trial = TRIAL_SEED, max(20, self.episodes // 40), self.seconds / 4, caught
        self.keeper.judge(*[self.envs.evaluate(self.policy(kept), *trial) for kept in (True, False)])

    def drop_episodes(self) -> None:
        self.envs.episodes = []
        self.replay.cut_episodes()

    def restore_episodes(self, saved: list[State]) -> None:
        if not self.envs.restore(saved):
            say_once("This environment does not replay exactly from a seed, so the run continues with fresh episodes.")
            self.drop_episodes()

    def state_dict(self) -> State:
        return pack(self) | {
            "format": FORMAT,
            "config": asdict(self.config),
            "spaces": tuple(self.envs.spaces),
            "rng": self.rng.bit_generator.state,
            "log": pack(np.array(self.log).reshape(-1, len(COLUMNS))),
        }

    def load_state_dict(self, state: State) -> None:
        if state["spaces"][:3] != self.envs.spaces[:3]:
            raise UserError(f"{self.config.env} has other observations or actions than it had in this run.")
        unpack(self, state | {"envs": self.envs})
        self.rng.bit_generator.state = state["rng"]
        self.log = array("d", state["log"].numpy().tobytes())
        self.restore_episodes(state["envs"])
        if self.config.risk != state["config"]["risk"]:  # the kept policy had another aim
            self.keeper = Keeper(self.config.risk, self.episodes)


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
        cause = error if isinstance(error, OSError) else error.__context__ or error
        raise UserError(f"Cannot write {path}: {cause}. Is the disk full, or the file open or read-only?") from None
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


def migrate(old: State) -> State:
    """Format 1 as format 2, with the same policy."""
    config = configure({"device": "cpu"}, old["config"] | {"obs_clip": 1e30, "gamma_steps": 0})
    spaces = Spaces(*old["spaces"])
    added = old["replay"]["added"]
    rows = np.arange(added)[-config.buffer_size :] % config.buffer_size
    columns = [column.numpy()[rows] for column in old["replay"]["rows"]]
    steps = Steps._make([*columns, np.zeros(len(rows), bool)])
    replay = Replay(spaces, config)
    replay.added = added - len(rows)
    replay.add(steps)

    agent = Agent(spaces, config)
    obs = old["agent"]["obs_moments"]
    returns = old["agent"]["return_moments"]
    agent.units.mean[:] = obs["mean"]
    agent.units.var[:] = obs["variance"]
    agent.units.count = obs["count"]
    agent.units.payouts[:] = np.abs(steps.reward).max()
    agent.units.reward = (math.sqrt(returns["mean"][0] ** 2 + returns["variance"][0]) or 1) / config.return_scale
    optimiser = agent.optimiser.state_dict() | {"state": old["agent"]["adam"]}
    return old | {
        "config": asdict(config) | {"device": old["config"]["device"]},
        "agent": old["agent"] | {"units": pack(agent.units), "optimiser": optimiser, "experience": added},
        "explorer": pack(Explorer(spaces, config)) | {"rewarded_steps": added - old["first_reward_step"]},
        "replay": pack(replay),
        "keeper": pack(Keeper(config.risk, len(old["log"]) * 3 // 4)),
        "envs": old["flights"],
        "log": F.pad(old["log"], (0, 2), value=math.nan),
        "tested_step": old["tested"][0],
        "tested_mean": old["tested"][1],
    }


def load_checkpoint(path: Path) -> tuple[State, str]:
    """A checkpoint's contents, and the SHA-256 of the very bytes that they came from."""
    # Format 1 may hold NumPy scalars among its settings.
    scalars: list = [np.float64().__reduce__()[0], np.dtype, *(type(np.dtype(code)) for code in "dfilU?")]
    try:
        with path.open("rb") as file, torch.serialization.safe_globals(scalars):
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            archive = zipfile.ZipFile(file)  # torch.load misses a flipped bit, even one that marks a tensor a folder
            if archive.testzip() or any(entry.external_attr & 0x10 for entry in archive.infolist()):
                raise ValueError
            file.seek(0)
            state = torch.load(file, map_location="cpu", weights_only=True)
        if state["format"] <= FORMAT:
            configure({"device": "cpu"}, state["config"])
            return migrate(state) if state["format"] == 1 else state, digest
    except PermissionError:
        raise UserError(f"Cannot read {path}. Check its permissions.") from None
    except Exception:  # damage shows as any of a dozen types
        raise UserError(f"{path} is damaged, or is no checkpoint of ours. Restore a copy, or train anew.") from None
    raise UserError(f"{path} has format {state['format']}, and this release reads up to {FORMAT}. Upgrade to open it.")


class RunFolder:
    FILES = (
        "config.json",
        "episodes.csv",
        "curve.png",
        "evaluation.json",
        "policy.onnx",
        "policy-*.onnx",
        "checkpoint.pt",
    )

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoint = path / "checkpoint.pt"
        self.lock = FileLock(path / ".lock", timeout=0)
        self.saved: tuple = ()  # what tells the checkpoint's run from another
        self.next_save = 0.0  # an early first one records the flags

    def files(self) -> list[Path]:
        return [file for pattern in self.FILES for file in self.path.glob(pattern)]

    def claim(self) -> Any:
        try:
            return self.lock.acquire()
        except Timeout:
            raise UserError(f"Another trainer is using {self.path}. Stop it, or change --out.") from None
        except OSError as error:
            raise UserError(f"Cannot write in {self.path}: {error.strerror}. Change --out.") from None

    def move_aside(self) -> None:
        aside = RunFolder(self.path / "before-overwrite")
        try:
            aside.path.mkdir(exist_ok=True)
            for file in aside.files():
                file.unlink()
            for file in self.files():
                file.rename(aside.path / file.name)
        except OSError as error:
            raise UserError(f"Cannot move the old run aside: {error}. Close its files, or change --out.") from None
        say(f"The old run is now in {aside.path}.")

    def write_json(self, name: str, values: State) -> None:
        with forgiven(), replacing(self.path / name) as file:
            file.write(json.dumps(values, indent=2, ensure_ascii=False).encode() + b"\n")

    def save(self, run: Run) -> None:
        settings = asdict(run.config)
        mark = run.steps, settings, run.keeper.better
        if mark != self.saved:  # an unchanged run keeps its bytes, and so its export stays current
            with replacing(self.checkpoint) as file:
                torch.save(run.state_dict(), file)
        self.saved = mark
        versions = {lib.__name__: lib.__version__ for lib in (torch, gym, np)}
        self.write_json("config.json", settings | {"versions": {"python": sys.version.split()[0]} | versions})
        with forgiven(), replacing(self.path / "episodes.csv") as file:  # whole from the log, so no row can repeat
            np.savetxt(file, run.rows(), "%d,%d,%.10g,%d,%.4g,%.3f,%.4g,%.5g", header=",".join(COLUMNS), comments="")

    def save_if_due(self, run: Run) -> None:
        began = time.monotonic()
        if began >= self.next_save:
            with forgiven():
                self.save(run)
            self.next_save = began + max(10, 20 * (time.monotonic() - began))  # at most 5% of the time

    def draw_curve(self, run: Run) -> None:
        from matplotlib.figure import Figure  # slow to import, and needed only here

        log = run.rows()
        totals = log["return"].cumsum()
        totals[50:] -= totals[:-50]
        means = totals / log["episode"].clip(max=50)
        some = slice(None, None, 1 + len(log) // 20_000)
        figure = Figure(figsize=(8, 4.5), layout="constrained")
        axes = figure.subplots(subplot_kw={"xlabel": "environment steps", "ylabel": "return while exploring"})
        axes.plot(log["step"][some], log["return"][some], ".", markersize=3, alpha=0.35, label="episode")
        axes.plot(log["step"][some], means[some], label="mean of the last 50")
        axes.set_title(f"{run.config.algo.upper()} on {run.config.env}", parse_math=False)
        axes.legend(loc="lower right")
        with forgiven(), replacing(self.path / "curve.png") as file:
            figure.savefig(file, format="png")


# ---- Training --------------------------------------------------------------------------------------------------------


@contextmanager
def caught_signals() -> Iterator[list[int]]:
    """Holds back Ctrl-C, SIGTERM and SIGHUP, so that the run stops between rounds. Yields a list of those that came."""
    caught: list[int] = []
    deadline = math.inf

    def catch(n: int, _: object) -> None:
        nonlocal deadline
        if time.monotonic() > deadline:  # asked again, and long after: the environment must have hung
            raise KeyboardInterrupt
        caught.append(n)
        deadline = min(deadline, time.monotonic() + 10)

    with ExitStack() as stack:
        with suppress(ValueError, AttributeError):  # no signal arrives off the main thread, and Windows has no SIGHUP
            for name in "SIGINT", "SIGTERM", "SIGHUP":
                n = getattr(signal, name)
                if name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN:  # as under nohup
                    stack.callback(signal.signal, n, signal.signal(n, catch))
        yield caught


@contextmanager
def tuned_torch() -> Iterator[None]:
    threads = torch.get_num_threads()
    flushing = sys.float_info.min / 2 == 0  # torch has no getter for this
    torch.set_num_threads(1)  # at this size more threads only wait for each other
    torch.set_flush_denormal(True)  # Adam's moments for an idle unit decay into denormals, slow on many CPUs
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.set_flush_denormal(flushing)


class Progress(tqdm):
    """A bar in a terminal; elsewhere, a plain line every five seconds."""

    def __init__(self, share: float) -> None:
        pause = 0.25 if sys.stderr.isatty() else 5
        form = "{percentage:3.0f}%|{bar}| {desc}, {remaining} left"
        super().__init__(
            total=1, initial=share, bar_format=form, mininterval=pause, miniters=0, delay=pause, leave=False
        )

    def show(self, share: float, text: str) -> None:
        self.desc = text
        self.update(min(share, 1) - self.n)

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        if sys.stderr.isatty():
            return super().display(msg, pos)
        if msg is None:
            say(str(self), print)


def command(script: str, *arguments: object) -> str:
    """What to type next, quoted for the shell, and spelled as this command was: a script, or installed."""
    installed = {"iqn": "iqn-train", "export_onnx": "iqn-export", "play": "iqn-play"}
    this = Path(sys.argv[0])
    words = ["python", this.with_stem(script)] if this.suffix == ".py" else [installed[script]]
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join([str(word) for word in (*words, *arguments)])


def open_run(folder: RunFolder, settings: State, resume: bool, overwrite: bool) -> Run:
    if resume and overwrite:
        raise UserError("--resume is not allowed with --overwrite.")
    if resume and folder.checkpoint.exists():
        state, _ = load_checkpoint(folder.checkpoint)
        run = Run(configure(settings, state["config"]))
        run.load_state_dict(state)
        folder.saved = run.steps, state["config"], state["keeper"]["better"]
        say(f"Resuming {folder.path} at episode {run.episodes:,}, step {run.steps:,}.")
        return run
    if folder.files() and not overwrite:
        problem = "has a run's files, but no checkpoint. Use" if resume else "already holds a run. Add --resume or"
        raise UserError(f"{folder.path} {problem} --overwrite, or change --out.")
    if resume:
        say(f"No checkpoint in {folder.path}, so the run starts from scratch.")
    return Run(configure(settings))


def run_rounds(run: Run, folder: RunFolder, caught: list[int]) -> None:
    """Trains until the budget, --stop-at or a signal, and saves whatever ends it."""
    try:
        with Progress(run.progress()) as progress:
            # A signal waits for a run's first round, so that no checkpoint holds an untried environment.
            while not (run.passed(caught) or run.progress() >= 1 or (caught and run.steps)):
                run.round()
                recent = f", return {run.rows(-50)['return'].mean():.4g}" if run.log else ""
                progress.show(run.progress(), f"episode {run.episodes:,}, step {run.steps:,}{recent}")
                folder.save_if_due(run)
    except BaseException:
        run.drop_episodes()  # they are part of the way through a round
        raise
    finally:
        if run.steps and run.finite():
            folder.save(run)
            say(f"Saved {run.episodes:,} episodes and {run.steps:,} steps in {folder.path}.")


def conclude(run: Run, folder: RunFolder, caught: list[int]) -> State:
    """Chooses between the kept policy and the latest, and evaluates the choice on other episodes."""
    count = run.config.eval_episodes
    if run.passed(caught):
        run.keeper.better = False
        say(f"The policy meets --stop-at {run.config.stop_at}. To train on, use --resume --stop-at none.")
    elif run.keeper.agent and count != 0:
        run.duel(caught)
    kept = run.keeper.better
    if kept != folder.saved[-1]:
        folder.save(run)
    if kept:
        say(f"Training ended clearly worse than it was at step {run.keeper.step:,}, so that policy is the saved one.")
    if count == 0:
        return {}
    seconds = math.inf if count else max(run.seconds, 3)
    returns = run.envs.evaluate(run.policy(kept), EVALUATION_SEED, count or 100, seconds, caught)
    if caught:
        return {}
    if not returns:
        say("No evaluation episode ended in the time that training took. --resume --eval-episodes N waits for N.")
        return {}
    mean = float(np.mean(returns))
    std = float(np.std(returns))
    say(f"The saved policy, greedy over {len(returns)} episodes: mean return {mean:.5g}, std {std:.3g}.")
    evaluation = {"step": run.keeper.step if kept else run.steps, "mean": mean, "std": std, "returns": returns}
    folder.write_json("evaluation.json", evaluation)
    return evaluation


class Result(NamedTuple):
    log: np.ndarray  # episodes.csv, with the same names
    evaluation: State  # evaluation.json


def train(out: str | Path = DEFAULT_RUN, resume: bool = False, overwrite: bool = False, **settings: Any) -> Result:
    """Trains into the folder `out`. `settings` are fields of Config."""
    say_once.cache_clear()
    folder = RunFolder(Path(out))
    with tuned_torch(), caught_signals() as caught, ExitStack() as stack:
        if folder.files():
            stack.enter_context(folder.claim())
        run = open_run(folder, settings, resume, overwrite)
        for env in run.envs.envs:
            stack.callback(env.close)
        stack.enter_context(folder.claim())  # a new folder is made only now, so that a mistake leaves none behind
        if overwrite and folder.files():
            folder.move_aside()
        say(f"Training {run.config.algo} on {run.config.env}.")
        run_rounds(run, folder, caught)
        folder.draw_curve(run)
        evaluation = conclude(run, folder, caught)
    if caught:
        raise KeyboardInterrupt(caught[0])
    return Result(run.rows(), evaluation)


# ---- Settings and flags ----------------------------------------------------------------------------------------------

FIXED = "seed env env_kwargs algo hidden cosines obs_scale return_scale gamma num_envs buffer_size"  # once a run began
RISK_RANGES = {"cvar": (1e-6, 1), "wang": (-10, 10), "cpw": (0.01, 10), "pow": (-100, 100)}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def clean(name: str, value: Any) -> Any:
    """A setting in its range, and in the plain types that a checkpoint holds."""
    spec = Config.__dataclass_fields__.get(name)
    if not spec:
        raise UserError(f"There is no setting {name!r}. See --help.")
    kind: Any = spec.type
    about = spec.metadata
    with suppress(TypeError, ValueError):
        plain = json.loads(json.dumps(value, default=np.generic.item))
        if isinstance(plain, float) and plain.is_integer():
            plain = int(plain)
        if isinstance(plain, int | float):
            if not about["low"] <= plain <= about["high"]:
                raise UserError(f"{flag(name)} must be between {about['low']:,} and {about['high']:,}, not {value}.")
            plain = plain if issubclass(int, kind) else float(plain)
        if plain == value and isinstance(plain, kind):
            return "".join(plain.lower().split()) if name in ("algo", "risk", "device") else plain
    expected = "a dict of numbers, text and lists" if kind is dict else getattr(kind, "__name__", kind)
    raise UserError(f"{flag(name)} ({about['help']}) must be {expected}, not {value!r}.")


def usable(device: str) -> bool:
    with suppress(Exception):  # a missing GPU, an old driver and an old card each fail in their own way
        return device == "auto" or bool(torch.ones(1, device=device).sum())
    return False


def configure(typed: State, stored: State | None = None) -> Config:
    """The typed settings, laid over a resumed run's stored ones or else over the defaults, and checked."""
    if "episodes" in typed or "steps" in typed:  # a typed budget replaces the whole of the old one
        typed = {"episodes": None, "steps": None} | typed
    config = Config(**{name: clean(name, value) for name, value in ((stored or {}) | typed).items()})
    for name in FIXED.split():
        if stored and getattr(config, name) != stored[name]:
            raise UserError(f"{flag(name)} is fixed at {stored[name]} in this run. Drop it, or change --out.")
    if config.algo not in ("iqn", "ddqn"):
        raise UserError(f"--algo must be iqn or ddqn, not {config.algo!r}.")
    if config.risk != "neutral":
        check_risk(config)
    if config.buffer_size < config.num_envs * config.round_ticks:
        raise UserError("--buffer-size must hold a round, which is --num-envs times --round-ticks.")
    if not usable(config.device):
        if "device" in typed:
            raise UserError(f"--device {config.device} is not available here. Use cpu, or check the GPU's driver.")
        say(f"This machine has no usable {config.device}, so the run continues on the CPU.")
        config.device = "auto"
    return config


def check_risk(config: Config) -> None:
    name, _, eta = config.risk.partition(":")
    try:
        low, high = RISK_RANGES[name]
        if not low <= float(eta) <= high:
            raise UserError(f"--risk {name} takes a number from {low} to {high}, not {eta}.")
    except (KeyError, ValueError):
        raise UserError(f"--risk must be neutral, cvar:X, wang:X, cpw:X or pow:X, not {config.risk!r}.") from None
    if config.algo == "ddqn":
        raise UserError("--risk needs --algo iqn: ddqn learns only the mean return.")


def number(text: str) -> float | None:
    return None if text.strip().lower() == "none" else float(text)


def key_value(text: str) -> tuple[str, Any]:
    """Reads KEY=VALUE, where the value is a number, true, false, none, JSON or else plain text."""
    key, _, value = (part.strip() for part in text.partition("="))
    if not key or not value or value.lower() == "nan":
        raise argparse.ArgumentTypeError(f"{text!r} is no valid KEY=VALUE, such as enable_wind=true")
    for read in (int, float, json.loads):
        try:
            return key, read(value)
        except ValueError:
            continue
    if value[0] in "[({":
        raise argparse.ArgumentTypeError(f'write the value of {key} as JSON, such as [1, "a"]')
    return key, {"true": True, "false": False, "none": None}.get(value.lower(), value)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def parse_flags(argv: list[str] | None = None) -> State:
    """The flags, with only those settings that were typed: the rest come from defaults or from a checkpoint."""
    parser = Parser(description="Train an Implicit Quantile Network.", usage="%(prog)s [flags]", allow_abbrev=False)
    parser.add_argument("--out", default=DEFAULT_RUN, help="the run folder (default: %(default)s)")
    parser.add_argument("--resume", action="store_true", help="continue the run in --out, with its stored settings")
    parser.add_argument("--overwrite", action="store_true", help="replace the run in --out")
    add: Callable = parser.add_argument
    for spec in fields(Config):
        if spec.name == "hidden":
            add = parser.add_argument_group("tuning").add_argument
        options: State = dict(type=str.strip) if spec.type is str else dict(type=number, metavar="X")
        if spec.type is dict:
            options = dict(type=key_value, metavar="KEY=VALUE", nargs="+", action="extend")
        for_ddqn = f"; {DDQN_DEFAULTS[spec.name]} for ddqn" if spec.name in DDQN_DEFAULTS else ""
        help = f"{spec.metadata['help']} (default: {spec.metadata['default']}{for_ddqn})"
        add(flag(spec.name), default=argparse.SUPPRESS, help=help, **options)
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
    try:
        train(**flags)
    except KeyboardInterrupt as stop:
        say("Stopped. To continue: " + command("iqn", "--resume", "--out", flags["out"]))
        sys.exit(128 + max(stop.args, default=signal.SIGINT))
    say("Next: " + command("export_onnx", flags["out"]))


if __name__ == "__main__":
    main()
