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

    episodes: int | None = setting(1000, "stop after this many episodes in total", 1)
    steps: int | None = setting(None, "stop after this many steps in total; alone, it lifts the episode limit", 1)
    stop_at: float | None = setting(None, "stop once the greedy policy averages this return over 100 episodes")
    seed: int = setting(0, "seed of the weights, the exploration and the episodes", 0, 2**32)
    env: str = setting("LunarLander-v3", "a Gymnasium id, or module:Id-v0 for your own")
    env_kwargs: dict = setting({}, "passed to gym.make, such as enable_wind=true gravity=-11")
    algo: str = setting("iqn", "iqn, or ddqn for the Double DQN baseline")
    risk: str = setting("neutral", "neutral, or a measure such as cvar:0.5, wang:-0.75, cpw:0.71, pow:-2")
    device: str = setting("auto", "cpu, cuda or cuda:N; auto is the CPU")

    hidden: int = setting(128, "units in each of the two hidden layers", 2, 4096)
    cosines: int = setting(64, "size of a level's cosine embedding", 2, 1024)
    levels: int = setting(16, "levels predicted in an update (N)", 1, 256)
    target_levels: int = setting(8, "levels that make up a target (N')", 1, 256)
    policy_levels: int = setting(32, "levels that the policy averages and exports (K)", 2, 1024)
    obs_scale: float = setting(0.45, "an observation's standard deviation inside the network", 1e-3, 1e3)
    return_scale: float = setting(8.0, "a typical return's size inside the network", 1e-3, 1e3)

    gamma: float = setting(0.996, "discount", 0, 1)
    n_step: int = setting(4, "real rewards in a target, before it bootstraps", 1, 100)
    kappa: float = setting(0.27, "where the Huber loss turns linear, in the network's units", 0, 1e3)
    kappa_steps: int = setting(15_000, "steps of a tenfold kappa, which then falls as 1 / steps to --kappa", 0)
    lr: float = setting(6e-3, "Adam's learning rate", 1e-8, 1)
    lr_steps: int = setting(50_000, "steps after which the rate falls as 1 / steps, to a fifth of --lr", 1)
    adam_beta1: float = setting(0.93, "Adam's memory of the gradient", 0, 0.9999)
    adam_beta2: float = setting(0.99, "Adam's memory of the squared gradient", 0, 0.9999)
    adam_eps: float = setting(2.5e-3, "Adam's epsilon", 1e-12, 1)
    target_rate: float = setting(0.2, "how far an update moves the target network to the online one", 1e-6, 1)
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

    def __init__(self, **settings: Any) -> None:
        defaults = {spec.name: spec.metadata["default"] for spec in fields(self)}
        if settings.get("algo") == "ddqn":
            defaults |= DDQN_DEFAULTS
        vars(self).update(deepcopy(defaults | settings))


DDQN_DEFAULTS = {"kappa": 4.0, "kappa_steps": 0, "adam_eps": 3e-4}  # where the baseline's own tuning led elsewhere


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
    """Equation 3, over every pair of predictions [N, batch] at levels [N] and targets [N′, batch].

    At level 0.9, falling short of a target costs nine times what overshooting it does, so the prediction comes
    to rest with 90% of the targets below it.
    """
    predictions, targets = torch.broadcast_tensors(predictions.unsqueeze(1), targets)  # [N, N′, batch]
    overshoots = (targets < predictions).float()
    weights = (levels.view(-1, 1, 1) - overshoots).abs()
    huber = F.smooth_l1_loss(predictions, targets, beta=kappa, reduction="none")  # Huber(δ) / κ
    return (weights * huber).mean() * len(levels)  # the sum over N, the mean over the rest


@torch.no_grad()
def make_targets(agent: "Agent", batch: "Batch", levels: Tensor) -> Tensor:
    """r + γ Z(x′, a′, τ′) as [N′, batch], where a′ is the action that the risk measure prefers."""
    features = agent.target.trunk(batch.next_obs)  # ψ(x′)
    if agent.config.algo == "ddqn":  # the "double": one network chooses and the other values
        q = F.linear(agent.online.trunk(batch.next_obs), agent.online.q_weights(agent.risk_levels))
    else:
        q = F.linear(features, agent.target.q_weights(agent.risk_levels))
    future = agent.target.quantiles(features, q.argmax(1), levels)
    return batch.reward + batch.discount * future


def train_round(agent: "Agent", envs: "Envs", replay: "Replay", rng: Generator) -> None:
    """Act, remember, learn. Training is this function, over and over."""
    config = agent.config
    steps = envs.collect(agent.policy(agent.online), epsilon(config, agent.units.rewarded_steps), rng)
    replay.add(steps)
    agent.units.update(steps)
    if replay.added < config.warmup_steps:
        return

    # One sample and one target pass serve the whole round: PyTorch's cost is per call.
    sample = replay.sample(config.round_updates * config.batch_size, rng)
    batch = agent.units.normalise(sample)
    targets = make_targets(agent, batch, agent.draw_levels(config.target_levels, rng))

    kappa, lr = schedules(config, replay.added)
    for start in range(0, len(batch.obs), config.batch_size):
        rows = slice(start, start + config.batch_size)
        levels = agent.draw_levels(config.levels, rng)  # τ [N]
        features = agent.online.trunk(batch.obs[rows])  # ψ(x)
        predictions = agent.online.quantiles(features, batch.action[rows], levels)
        if config.algo == "iqn":
            loss = quantile_huber_loss(predictions, targets[:, rows], levels, kappa)
        else:
            loss = F.smooth_l1_loss(predictions, targets[:, rows], beta=kappa)
        agent.descend(loss, lr)
    agent.trail()


# ---- Schedules. None knows the budget, so a run can be extended ------------------------------------------------------


def fade(hold: int, steps: int, floor: float) -> float:
    """1 for `hold` steps, then falling as 1 / steps to `floor`."""
    return max(floor, hold / max(steps, hold))


def schedules(config: Config, steps: int) -> tuple[float, float]:
    """κ and the learning rate. A wide κ learns fast but pulls the quantiles together, so it narrows."""
    kappa = 10 * config.kappa * fade(config.kappa_steps, steps, floor=0.1)
    lr = config.lr * fade(config.lr_steps, steps, floor=0.2)
    return kappa, lr


def epsilon(config: Config, rewarded_steps: int) -> float:
    """The share of random actions. It falls only after the first reward: until then there is nothing to learn."""
    return max(config.epsilon, 1 - rewarded_steps / config.epsilon_steps)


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


# ---- The policy, the replay, the units and the agent -----------------------------------------------------------------


class Spaces(NamedTuple):
    obs_size: int
    actions: int
    first_action: int


class Steps(NamedTuple):
    """Transitions, a row each. The environments take turns, so each one's next is `num_envs` rows on."""

    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_obs: np.ndarray
    terminated: np.ndarray
    ended: np.ndarray  # terminated, or only cut short
    earned: np.ndarray  # the episode's rewards so far, fading by γ: as large as a return, and known without waiting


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
        self.q_weights = network.q_weights(risk_levels) * units.reward

    def features(self, obs: Tensor) -> Tensor:
        return self.network.trunk(self.units.standardise(obs))

    def forward(self, obs: Tensor) -> Tensor:
        """Each action's score, [batch, actions]."""
        return F.linear(self.features(obs), self.q_weights)

    @torch.inference_mode()
    def act(self, obs: Any) -> list[int]:
        """The best action for each observation, counted from 0."""
        return self.forward(self.units.tensor(np.array(obs))).argmax(1).tolist()


class Replay:
    """A ring of the latest transitions."""

    def __init__(self, obs_size: int, config: Config) -> None:
        self.config = config
        self.size = config.buffer_size
        self.added = 0
        obs = np.dtype((np.float32, (obs_size,)))
        self.rows = Steps(*(np.zeros(self.size, kind) for kind in (obs, np.int64, float, obs, bool, bool, float)))

    def add(self, steps: Steps) -> None:
        where = (self.added + np.arange(len(steps.obs))) % self.size
        for column, values in zip(self.rows, steps, strict=True):
            column[where] = values
        self.added += len(where)

    def sample(self, count: int, rng: Generator) -> Batch:
        ages = rng.random(count) ** self.config.recency * min(self.added, self.size)
        return self.n_step(self.added - 1 - ages.astype(int))

    def n_step(self, starts: np.ndarray) -> Batch:
        rows = self.rows
        gamma = self.config.gamma
        stride = self.config.num_envs
        ahead = np.arange(self.config.n_step)
        window = starts[:, None] + ahead * stride  # [count, n]
        newest = window + stride >= self.added
        window %= self.size
        last = (rows.ended[window] | newest | (ahead == ahead[-1])).argmax(1)  # where each window stops
        rewards = rows.reward[window] * gamma**ahead * (ahead <= last[:, None])
        first = window[:, 0]
        final = (starts + last * stride) % self.size
        discount = gamma ** (last + 1) * ~rows.terminated[final]  # a time limit is no ending: bootstrap past it
        columns = rows.obs[first], rows.action[first], rewards.sum(1), rows.next_obs[final], discount
        return Batch(*map(torch.from_numpy, columns))

    def cut_episodes(self) -> None:
        self.rows.ended[(self.added - 1 - np.arange(self.config.num_envs)) % self.size] = True

    def state_dict(self) -> State:
        return {"added": self.added, "rows": [torch.from_numpy(column[: self.added]) for column in self.rows[:-1]]}

    def load_state_dict(self, state: State) -> None:
        self.added = state["added"]
        for column, values in zip(self.rows[:-1], state["rows"], strict=True):
            column[: self.added] = values.numpy()


class Units:
    """The network sees standardised observations and counts rewards in its own unit, so the environment's cancel."""

    def __init__(self, obs_size: int, config: Config) -> None:
        self.config = config
        self.obs = RunningMeanStd(epsilon=0, shape=obs_size)
        self.returns = RunningMeanStd(epsilon=0)
        self.rewarded_steps = 0  # since the first reward
        self.refresh()

    def tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.float32, device=self.config.device.replace("auto", "cpu"))

    def update(self, steps: Steps) -> None:
        self.obs.update(steps.obs.astype(float))
        if steps.reward.any():  # where rewards are rare, the empty steps would understate their size
            self.returns.update(steps.earned[steps.reward != 0])
        if self.returns.count:
            self.rewarded_steps += len(steps.obs)
        self.refresh()

    def refresh(self) -> None:
        deviation = np.where(self.obs.var > 0, np.sqrt(self.obs.var), np.inf)
        self.mean = self.tensor(self.obs.mean)
        self.gain = self.tensor(self.config.obs_scale / deviation)
        typical_return = math.sqrt(self.returns.mean**2 + self.returns.var) or 1.0
        self.reward = typical_return / self.config.return_scale

    def standardise(self, obs: Tensor) -> Tensor:
        return (obs - self.mean) * self.gain

    def normalise(self, batch: Batch) -> Batch:
        return Batch(
            self.standardise(self.tensor(batch.obs)),
            batch.action.to(self.mean.device),
            self.tensor(batch.reward / self.reward),
            self.standardise(self.tensor(batch.next_obs)),
            self.tensor(batch.discount),
        )

    def state_dict(self) -> State:
        return {
            name: {"count": part.count, "mean": np.ravel(part.mean).tolist(), "variance": np.ravel(part.var).tolist()}
            for name, part in (("obs_moments", self.obs), ("return_moments", self.returns))
        }

    def load_state_dict(self, state: State) -> None:
        for name, part in ("obs_moments", self.obs), ("return_moments", self.returns):
            part.count = state[name]["count"]
            part.mean = np.reshape(state[name]["mean"], part.mean.shape)
            part.var = np.reshape(state[name]["variance"], part.var.shape)
        self.refresh()


class Agent:
    """Three copies of the network. `online` learns and explores, `target` trails it and values the next state,
    and `average` trails it far more slowly, which makes it the steadiest: it is the policy that ships."""

    def __init__(self, spaces: Spaces, config: Config) -> None:
        self.config = config
        self.units = Units(spaces.obs_size, config)
        self.risk_levels = self.units.tensor(distort(config.risk, midpoints(config.policy_levels)))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)  # for the first weights; NumPy draws everything else
            self.online = Network(spaces, config).to(self.risk_levels.device)
        self.target = deepcopy(self.online)
        self.average = deepcopy(self.online)
        betas = config.adam_beta1, config.adam_beta2
        self.optimiser = torch.optim.Adam(self.online.parameters(), betas=betas, eps=config.adam_eps, fused=True)
        self.updates = 0

    def policy(self, network: Network) -> Policy:
        return Policy(network, self.units, self.risk_levels)

    def draw_levels(self, count: int, rng: Generator) -> Tensor:
        """One level from each of `count` equal slices of (0, 1), which is steadier than any `count` of them."""
        return self.units.tensor((np.arange(count) + rng.random(count)) / count)

    def descend(self, loss: Tensor, lr: float) -> None:
        self.optimiser.param_groups[0]["lr"] = lr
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

    def state_dict(self) -> State:
        networks = {name: getattr(self, name).state_dict() for name in ("online", "target", "average")}
        return (
            networks | self.units.state_dict() | {"adam": self.optimiser.state_dict()["state"], "updates": self.updates}
        )

    def load_state_dict(self, state: State) -> None:
        for name in "online", "target", "average":
            getattr(self, name).load_state_dict(state[name])
        self.units.load_state_dict(state)
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": state["adam"]})  # keeps our settings
        self.updates = state["updates"]


# ==== Part II: running it =============================================================================================

FORMAT = 1  # of checkpoint.pt
DEFAULT_RUN = "runs/default"
MAX_OBS = 2000
MAX_ACTIONS = 1000
MAX_GIGABYTES = 8
TIME_LIMIT = 1000  # steps, for an environment that has no limit of its own
EVALUATION_SEED = 2**29  # far from play.py's 0, 1, 2...
TRAINING_SEEDS = 2**30, 2**31
LOG_ROW = np.dtype([(name, float) for name in ("episode", "step", "return", "length", "epsilon", "seconds")])


class UserError(Exception):
    """A mistake that the user can fix, reported without a traceback."""


# ---- Environments ----------------------------------------------------------------------------------------------------


def make_env(name: str, kwargs: dict[str, Any]) -> gym.Env:
    """An environment that has a time limit, or a UserError that says why not."""
    module = name.rpartition(":")[0]
    if module and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            env = gym.make(name, **{"disable_env_checker": True} | kwargs)
    except Exception as error:
        frames = traceback.walk_tb((error.__cause__ or error).__traceback__)
        packages = {frame.f_globals["__name__"].split(".")[0] for frame, _ in frames}
        if module and packages - {__name__, "gymnasium", "importlib"} and not isinstance(error, gym.error.Error):
            raise  # from the user's own code, where the traceback helps
        raise UserError(f"Cannot make {name}: {error}\nCheck --env and --env-kwargs.") from None
    for key, parameter in inspect.signature(type(env.unwrapped)).parameters.items():
        if isinstance(parameter.default, bool) and isinstance(kwargs.get(key), str):  # any text would count as true
            raise UserError(f"--env-kwargs {key} must be true or false, not {kwargs[key]!r}.")
    return env if env.spec and env.spec.max_episode_steps else gym.wrappers.TimeLimit(env, TIME_LIMIT)


def measure_spaces(env: gym.Env, config: Config) -> Spaces:
    """The flattened observation's size, the number of actions and the first action, if within our limits."""
    obs, actions = env.observation_space, env.action_space
    if not isinstance(actions, gym.spaces.Discrete) or actions.n > MAX_ACTIONS:
        kind = actions if isinstance(actions, gym.spaces.Discrete) else type(actions).__name__
        raise UserError(f"The actions must be Discrete, not continuous, and at most {MAX_ACTIONS}. These are {kind}.")
    size = gym.spaces.flatdim(obs) if obs.is_np_flattenable else "a varying number"
    if isinstance(size, str) or size > MAX_OBS:
        raise UserError(f"Observations must flatten to at most {MAX_OBS} values, so no images. These have {size}.")
    draw = 6 * size + 4 * config.hidden + actions.n + 8 * config.n_step + 3 * config.target_levels  # floats, roughly
    batch = config.batch_size * (config.round_updates * draw + 8 * config.levels * config.target_levels)
    if (needed := 4e-9 * (config.buffer_size * (2 * size + 5) + batch)) > MAX_GIGABYTES:
        raise UserError(f"This needs {needed:.0f} GB of {MAX_GIGABYTES} allowed. Lower --buffer-size or --batch-size.")
    return Spaces(int(size), int(actions.n), int(actions.start))


class Episode:
    """An episode so far. Its seed and its actions are enough to run it again."""

    def __init__(self, envs: "Envs", env: gym.Env, seed: int) -> None:
        self.envs = envs
        self.env = env
        self.seed = seed
        self.actions: list[int] = []
        self.total = self.earned = 0.0
        self.ended = False
        self.obs = self.flatten(env.reset(seed=seed)[0])

    def flatten(self, obs: Any) -> Any:
        return gym.spaces.flatten(self.envs.obs_space, obs)

    def step(self, action: int) -> tuple:
        """Returns a row of Steps."""
        before = self.obs
        obs, payout, terminated, truncated, _ = self.env.step(action + self.envs.spaces.first_action)
        reward = float(payout)
        self.obs = self.flatten(obs)
        self.ended = terminated or truncated
        self.actions.append(action)
        self.total += reward
        self.earned = self.envs.config.gamma * self.earned + reward
        return before, action, reward, self.obs, terminated, self.ended, self.earned

    def state_dict(self) -> State:
        return {"seed": self.seed, "actions": self.actions, "obs": self.obs.tolist(), "total": self.total}


def require_finite(what: str, values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise UserError(f"The environment gave NaN or infinity in {what}. Fix it, then --resume the last checkpoint.")


class Envs:
    """The environments, and the episode that each is in."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.envs = [make_env(config.env, config.env_kwargs) for _ in range(config.num_envs)]
        self.spaces = measure_spaces(self.envs[0], config)
        self.obs_space = self.envs[0].observation_space
        self.episodes: list[Episode] = []
        self.finished: list[tuple[int, Episode]] = []  # in the latest round, each after how many of its steps

    def begin(self, env: gym.Env, rng: Generator) -> Episode:
        return Episode(self, env, int(rng.integers(*TRAINING_SEEDS)))

    def collect(self, policy: Policy, epsilon: float, rng: Generator) -> Steps:
        """Steps every environment `round_ticks` times, ε-greedily."""
        self.episodes = self.episodes or [self.begin(env, rng) for env in self.envs]
        self.finished = []
        shape = self.config.round_ticks, len(self.envs)
        explores = (rng.random(shape) < epsilon).tolist()
        random_actions = rng.integers(self.spaces.actions, size=shape).tolist()
        rows = []
        for tick in range(self.config.round_ticks):
            greedy = policy.act([episode.obs for episode in self.episodes])
            for i, episode in enumerate(self.episodes):
                rows.append(episode.step(random_actions[tick][i] if explores[tick][i] else greedy[i]))
                if episode.ended:
                    self.finished.append((len(rows), episode))
                    self.episodes[i] = self.begin(episode.env, rng)
        steps = Steps(*map(np.array, zip(*rows, strict=True)))
        steps = steps._replace(obs=steps.obs.astype(np.float32))
        require_finite("an observation", np.concatenate([steps.obs, steps.next_obs]))
        require_finite("a reward", steps.reward)
        return steps

    def evaluate(self, policy: Policy, stopped: Callable[[], int]) -> np.ndarray | None:
        """The greedy returns of the 100 evaluation episodes, or None if `stopped()` came true first."""
        seeds = iter(range(EVALUATION_SEED, EVALUATION_SEED + 100))
        episodes = [Episode(self, env, seed) for env, seed in zip(self.envs, seeds, strict=False)]
        while running := [episode for episode in episodes if not episode.ended]:
            if stopped():
                return None
            for episode, action in zip(running, policy.act([episode.obs for episode in running]), strict=True):
                episode.step(action)
                if episode.ended and (seed := next(seeds, None)):
                    episodes.append(Episode(self, episode.env, seed))
        returns = np.array([episode.total for episode in episodes])
        require_finite("a reward", returns)
        return returns

    def state_dict(self) -> list[State]:
        return [episode.state_dict() for episode in self.episodes]

    def restore(self, saved: list[State]) -> bool:
        """Runs the saved episodes again, and returns whether that led to the same places."""
        self.episodes = [Episode(self, env, state["seed"]) for env, state in zip(self.envs, saved, strict=False)]
        for episode, state in zip(self.episodes, saved, strict=True):
            for action in state["actions"]:
                if not episode.ended:
                    episode.step(action)
            if episode.ended or episode.state_dict() != state:
                self.episodes = []
                return False
        return True

    def close(self) -> None:
        for env in self.envs:
            env.close()


# ---- The run and its folder ------------------------------------------------------------------------------------------


class Run:
    """All that a run is: the agent, its replay, the environments, one random stream and the log."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.rng = np.random.default_rng(config.seed)
        self.envs = Envs(config)
        self.agent = Agent(self.envs.spaces, config)
        self.replay = Replay(self.envs.spaces.obs_size, config)
        self.log = array("d")  # LOG_ROW after LOG_ROW
        self.started = time.monotonic()
        self.tested_step = 0  # the latest try at --stop-at
        self.tested_mean = -math.inf

    @property
    def steps(self) -> int:
        return self.replay.added

    @property
    def episodes(self) -> int:
        return len(self.log) * self.log.itemsize // LOG_ROW.itemsize

    def rows(self, start: int = 0) -> np.ndarray:
        return np.array(self.log[start * LOG_ROW.itemsize // self.log.itemsize :]).view(LOG_ROW)

    def seconds(self) -> float:
        return time.monotonic() - self.started

    def policy(self) -> Policy:
        return self.agent.policy(self.agent.average)

    def round(self) -> None:
        before = self.steps
        explored = epsilon(self.config, self.agent.units.rewarded_steps)
        train_round(self.agent, self.envs, self.replay, self.rng)
        if not sum(weight.sum() for weight in self.agent.online.parameters()).isfinite():  # type: ignore[union-attr]
            raise UserError("The loss became NaN or infinite. Any checkpoint is unharmed; try a lower --lr.")
        for step, episode in self.envs.finished:
            row = self.episodes + 1, before + step, episode.total, len(episode.actions), explored, self.seconds()
            self.log.extend(row)
        if sys.platform == "linux" and self.steps // 10_000 > before // 10_000:
            # An environment's small leaks (Box2D has some) strand freed tensors in glibc's heap, by the gigabyte.
            ctypes.CDLL(None).malloc_trim(0)

    def progress(self) -> float:
        """The share of the budget that is spent."""
        return max(self.episodes / (self.config.episodes or math.inf), self.steps / (self.config.steps or math.inf))

    def passed(self, stopped: Callable[[], int]) -> bool:
        """Whether the policy meets --stop-at. Tried if a recent episode met it and the steps have grown by a tenth."""
        goal = self.config.stop_at
        if goal is None:
            return False
        if self.steps > 1.1 * self.tested_step and (self.rows(-20)["return"] >= goal).any():
            returns = self.envs.evaluate(self.policy(), stopped)
            self.restore_episodes(self.envs.state_dict())
            if returns is not None:
                self.tested_step = self.steps
                self.tested_mean = float(returns.mean())
        return self.tested_step == self.steps and self.tested_mean >= goal

    def restore_episodes(self, saved: list[State]) -> None:
        if not self.envs.restore(saved):
            print("This environment does not replay exactly from a seed, so the run continues with fresh episodes.")
            self.replay.cut_episodes()

    def state_dict(self) -> State:
        return {
            "format": FORMAT,
            "config": asdict(self.config),
            "spaces": tuple(self.envs.spaces),
            "agent": self.agent.state_dict(),
            "replay": self.replay.state_dict(),
            "flights": self.envs.state_dict(),
            "rng": self.rng.bit_generator.state,
            "log": torch.from_numpy(np.array(self.log)).view(-1, 6),
            "seconds": self.seconds(),
            "first_reward_step": self.steps - self.agent.units.rewarded_steps,
            "tested": (self.tested_step, self.tested_mean),
        }

    def load_state_dict(self, state: State) -> None:
        if state["spaces"] != self.envs.spaces:
            raise UserError(f"{self.config.env} has other observations or actions than it had in this run.")
        self.agent.load_state_dict(state["agent"])
        self.replay.load_state_dict(state["replay"])
        self.agent.units.rewarded_steps = self.steps - state["first_reward_step"]
        self.rng.bit_generator.state = state["rng"]
        self.log = array("d", state["log"].numpy().tobytes())
        self.tested_step, self.tested_mean = state["tested"]
        self.restore_episodes(state["flights"])
        self.started = time.monotonic() - state["seconds"]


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
        raise UserError(f"Cannot write {path}: {cause}. Check the disk's space and the permissions.") from cause
    finally:
        with suppress(OSError):
            scratch.unlink()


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
        version = int(state["format"])
        if version == FORMAT:
            configure({"device": "cpu"}, state["config"])
    except PermissionError:
        raise UserError(f"Cannot read {path}. Check its permissions.") from None
    except Exception:  # damage shows as any of a dozen types
        raise UserError(f"{path} is damaged, or is no checkpoint of ours. Restore a copy, or train anew.") from None
    if version != FORMAT:
        raise UserError(f"{path} has format {version}, and this release reads format {FORMAT}. Upgrade to open it.")
    return state, digest


class RunFolder:
    FILES = "checkpoint.pt", "config.json", "episodes.csv", "curve.png", "policy.onnx"

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path, self.checkpoint = path, path / "checkpoint.pt"
        self.overwrite = overwrite  # the old run stays whole until the new one has a checkpoint
        self.saved: tuple[int, State] | None = None  # the steps and settings in the checkpoint
        self.next_save = time.monotonic() + (10 if self.occupied() else 0)  # an early first one records the flags

    def occupied(self) -> bool:
        return any(os.path.exists(self.path / name) for name in self.FILES)

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise UserError(f"Another trainer is using {self.path}. Stop it, or change --out.") from None
        except OSError as error:
            raise UserError(f"Cannot write in {self.path}: {error.strerror}. Change --out.") from None
        with lock:
            yield

    def save(self, run: Run) -> None:
        began, settings = time.monotonic(), asdict(run.config)
        if self.saved != (run.steps, settings):  # an unchanged run keeps its bytes, and so its export stays current
            with replacing(self.checkpoint) as file:
                torch.save(run.state_dict(), file)
        if self.overwrite and not self.saved:
            for name in self.FILES[1:]:
                (self.path / name).unlink(missing_ok=True)
        self.saved = run.steps, settings
        versions = {"python": sys.version.split()[0]} | {lib.__name__: lib.__version__ for lib in (torch, gym, np)}
        with replacing(self.path / "config.json") as file:
            file.write(json.dumps(settings | {"versions": versions}, indent=2, ensure_ascii=False).encode() + b"\n")
        with replacing(self.path / "episodes.csv") as file:  # written whole from the log, so no row can repeat
            np.savetxt(file, run.rows(), "%d,%d,%.10g,%d,%.4g,%.3f", header=",".join(LOG_ROW.names), comments="")
        self.next_save = time.monotonic() + max(10, 20 * (time.monotonic() - began))  # at most 5% of the time

    def save_if_due(self, run: Run) -> None:
        try:
            if time.monotonic() >= self.next_save:
                self.save(run)
        except UserError as error:
            if not (self.saved and isinstance(error.__cause__, PermissionError)):
                raise
            tqdm.write(f"{error} Training goes on.")  # Windows refuses while another program has the file open
            self.next_save = time.monotonic() + 10

    def draw_curve(self, run: Run) -> None:
        from matplotlib.figure import Figure  # slow to import, and needed only here

        steps, returns = run.rows()["step"], run.rows()["return"]
        totals, ends = np.cumulative_sum(returns, include_initial=True), np.arange(1, len(returns) + 1)
        starts, some = np.maximum(ends - 50, 0), slice(None, None, 1 + len(returns) // 20_000)
        figure = Figure(figsize=(8, 4.5), layout="constrained")
        axes = figure.subplots(subplot_kw={"xlabel": "environment steps", "ylabel": "return while exploring"})
        axes.plot(steps[some], returns[some], ".", markersize=3, alpha=0.35, label="episode")
        axes.plot(steps[some], ((totals[ends] - totals[starts]) / (ends - starts))[some], label="mean of the last 50")
        axes.set_title(f"{run.config.algo.upper()} on {run.config.env}", parse_math=False)
        axes.legend(loc="lower right")
        axes.grid(alpha=0.3)
        with replacing(self.path / "curve.png") as file:
            figure.savefig(file, format="png")


# ---- Training ----------------------------------------------------------------------------------------------------


@contextmanager
def caught_signals() -> Iterator[Callable[[], int]]:
    """Holds back Ctrl-C and SIGTERM, so that the run stops between rounds. Yields a function: which came, or 0."""
    caught, deadline = 0, math.inf

    def catch(n: int, _: object) -> None:
        nonlocal caught, deadline
        if time.monotonic() > deadline:  # asked again, and long after: the environment must have hung
            raise KeyboardInterrupt
        caught, deadline = n, min(deadline, time.monotonic() + 10)

    with ExitStack() as stack:
        with suppress(ValueError):  # off the main thread, where no signal arrives
            for n in signal.SIGINT, signal.SIGTERM:
                stack.callback(signal.signal, n, signal.signal(n, catch))
        yield lambda: caught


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
        super().__init__(total=1, initial=share, bar_format=form, mininterval=pause, delay=pause, leave=False)

    def show(self, share: float, text: str) -> None:
        self.desc = text
        self.update(min(share, 1) - self.n)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if sys.stderr.isatty():
            super().display(msg, pos)
        elif msg is None:
            print(self)


def command(script: str, *arguments: object) -> str:
    """What to type next, quoted for the shell, and spelled as this command was: a script, or installed."""
    folder, installed = Path(sys.argv[0]).parent, {"iqn": "iqn-train", "export_onnx": "iqn-export", "play": "iqn-play"}
    words = ["python", folder / f"{script}.py"] if sys.argv[0].endswith(".py") else [installed[script]]
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join([str(word) for word in (*words, *arguments)])


def open_run(folder: RunFolder, settings: State, resume: bool) -> Run:
    if resume and folder.checkpoint.exists():
        state, _ = load_checkpoint(folder.checkpoint)
        run = Run(configure(settings, state["config"]))
        run.load_state_dict(state)
        folder.saved = run.steps, state["config"]
        print(f"Resuming {folder.path} at episode {run.episodes:,}, step {run.steps:,}.")
        return run
    if resume:
        print(f"No checkpoint in {folder.path}, so the run starts from scratch.")
    elif folder.occupied() and not folder.overwrite:
        raise UserError(f"{folder.path} already holds a run. Add --resume or --overwrite, or change --out.")
    return Run(configure(settings))


class Result(NamedTuple):
    log: np.ndarray  # episodes.csv, with the same names
    evaluation: State


class Stopped(KeyboardInterrupt):
    """Raised once the run is saved, with the number of the signal that ended it."""


def train(out: str | Path = DEFAULT_RUN, resume: bool = False, overwrite: bool = False, **settings: Any) -> Result:
    """Trains into the folder `out`. `settings` are fields of Config."""
    if resume and overwrite:
        raise UserError("--resume is not allowed with --overwrite.")
    if not resume:
        Envs(configure(settings)).close()  # a mistake here should not leave a folder behind
    folder = RunFolder(Path(out), overwrite)
    with folder.locked(), tuned_torch(), caught_signals() as stopped, ExitStack() as stack:
        run = open_run(folder, settings, resume)
        stack.callback(run.envs.close)
        config = run.config
        limit = run.envs.envs[0].spec.max_episode_steps  # type: ignore[union-attr]
        print(f"Training {config.algo} on {config.env}, at most {limit} steps an episode.")
        with Progress(run.progress()) as progress:
            # A signal waits for a run's first round, so that no checkpoint holds an untried environment.
            while not ((passed := run.passed(stopped)) or run.progress() >= 1 or (stopped() and run.steps)):
                run.round()
                progress.show(run.progress(), f"episode {run.episodes:,}, step {run.steps:,}")
                folder.save_if_due(run)
        if passed:
            print(f"The policy meets --stop-at {config.stop_at}. To train on, use --resume --stop-at none.")
        folder.save(run)
        folder.draw_curve(run)
        print(f"Wrote {', '.join(folder.FILES[:4])} in {out}: {run.episodes:,} episodes, {run.steps:,} steps.")
        returns = run.envs.evaluate(run.policy(), stopped)
    if returns is None:
        raise Stopped(stopped())
    print(f"The saved policy, greedy over 100 episodes: mean return {returns.mean():.5g}, std {returns.std():.3g}.")
    return Result(run.rows(), {"mean": returns.mean(), "std": returns.std(), "returns": returns.tolist()})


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
        print(f"This machine has no usable {config.device}, so the run continues on the CPU.")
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
    except Stopped as stop:
        print("Stopped. To continue:", command("iqn", "--resume", "--out", flags["out"]))
        sys.exit(128 + stop.args[0])
    print("Next:", command("export_onnx", flags["out"]))


if __name__ == "__main__":
    main()
