"""Train an Implicit Quantile Network (Dabney et al. 2018, arXiv 1806.06923) on a Gymnasium environment.

Where DQN predicts the mean return of an action, IQN predicts Z(x, a, τ): the return that action a, taken in
state x, falls short of with probability τ. The file reads top to bottom:

    settings, risk measures, network and policy, loss, replay, agent, environments, run folder, training
"""

import argparse
import copy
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
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, NoReturn

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from filelock import FileLock, Timeout
from torch import Tensor, nn
from torch.optim.adam import adam
from tqdm import tqdm

FORMAT = 1  # of checkpoint.pt
DEFAULT_RUN = Path("runs/default")
MAX_OBS, MAX_ACTIONS, MAX_GIGABYTES = 2000, 1000, 8
TIME_LIMIT = 1000  # steps, for an environment that has no limit of its own
TRAINING_SEEDS, EVALUATION_SEED = (2**30, 2**31), 2**29  # apart from each other, and from play.py's 0, 1, 2...
State = dict[str, Any]


class UserError(Exception):
    """A mistake that the user can fix, reported without a traceback."""


# ---- Settings ----------------------------------------------------------------------------------------------------


def setting(default: Any, help: str, low: float = -math.inf, high: float = math.inf, fixed: bool = False) -> Any:
    """A field of Config, and so a flag. A `fixed` one cannot change when a run is resumed."""
    return field(default_factory=lambda: copy.copy(default), metadata=dict(help=help, low=low, high=high, fixed=fixed))


@dataclass
class Config:
    episodes: int | None = setting(1000, "stop after this many episodes in total", 1)
    steps: int | None = setting(None, "stop after this many steps in total; alone, it lifts the episode limit", 1)
    stop_at: float | None = setting(None, "stop once the greedy policy averages this return over 100 episodes")
    seed: int = setting(0, "seed of the weights, the exploration and the episodes", 0, 2**32, fixed=True)
    env: str = setting("LunarLander-v3", "a Gymnasium id, or module:Id-v0 for your own", fixed=True)
    env_kwargs: State = setting({}, "passed to gym.make, such as enable_wind=true gravity=-11", fixed=True)
    algo: str = setting("iqn", "iqn, or ddqn for the Double DQN baseline", fixed=True)
    risk: str = setting("neutral", "neutral, or a measure such as cvar:0.5, wang:-0.75, cpw:0.71, pow:-2")
    device: str = setting("auto", "cpu, cuda or cuda:N; auto is the CPU")

    hidden: int = setting(128, "units in each of the two hidden layers", 2, 4096, fixed=True)
    cosines: int = setting(64, "size of a level's cosine embedding", 2, 1024, fixed=True)
    levels: int = setting(16, "levels predicted in an update (N)", 1, 256)
    target_levels: int = setting(8, "levels that make up a target (N')", 1, 256)
    policy_levels: int = setting(32, "levels that the policy averages and exports (K)", 2, 1024)
    obs_scale: float = setting(0.45, "an observation's standard deviation inside the network", 1e-3, 1e3, fixed=True)
    return_scale: float = setting(8.0, "a typical return's size inside the network", 1e-3, 1e3, fixed=True)

    gamma: float = setting(0.996, "discount", 0, 1, fixed=True)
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

    num_envs: int = setting(16, "environments, stepped in turn", 1, 1024, fixed=True)
    round_ticks: int = setting(8, "steps of each environment in a round", 1, 1024)
    round_updates: int = setting(8, "updates in a round", 1, 1024)
    batch_size: int = setting(128, "transitions in an update", 1, 65_536)
    buffer_size: int = setting(200_000, "transitions kept for replay", 1, 100_000_000, fixed=True)
    recency: float = setting(2.0, "replay draws ages as uniform ** recency: 1 is even, more favours the new", 1, 100)
    warmup_steps: int = setting(500, "steps before the first update", 0)
    epsilon: float = setting(0.03, "the share of random actions", 0, 1)
    epsilon_steps: int = setting(1000, "steps over which that share first falls from 1", 1)

    def __post_init__(self) -> None:
        for spec in fields(self):
            value, low, high = getattr(self, spec.name), spec.metadata["low"], spec.metadata["high"]
            whole = spec.type in (int, int | None)
            if (value is None and spec.type in (int, float)) or (whole and isinstance(value, float)):
                raise UserError(f"{flag(spec.name)} must be a {'whole ' * whole}number, not {value}.")
            if isinstance(value, int | float) and not low <= value <= high:
                raise UserError(f"{flag(spec.name)} must be between {low:,} and {high:,}, not {value}.")
        self.algo, self.device = self.algo.lower(), self.device.lower()
        self.risk = "".join(self.risk.lower().split())
        distort(self.risk, midpoints(1))  # refuses a bad spec
        if self.algo not in ("iqn", "ddqn"):
            raise UserError(f"--algo must be iqn or ddqn, not {self.algo!r}.")
        if self.algo == "ddqn" and self.risk != "neutral":
            raise UserError("--risk needs --algo iqn: ddqn learns only the mean return.")
        if self.buffer_size < self.num_envs * self.round_ticks:
            raise UserError(f"--buffer-size must hold a round, which is {self.num_envs * self.round_ticks} steps.")


DDQN_DEFAULTS: State = {"kappa": 4.0, "kappa_steps": 0, "adam_eps": 3e-4}  # where its own tuning led elsewhere


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def number(text: str) -> float | None:
    """Reads 1000, 1e3, 0.5 or none."""
    if text.strip().lower() == "none":
        return None
    return int(float(text)) if float(text).is_integer() else float(text)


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
    parser = Parser(description="Train an Implicit Quantile Network.", allow_abbrev=False)
    parser.add_argument("--out", type=Path, default=DEFAULT_RUN, help="the run folder (default: %(default)s)")
    start = parser.add_mutually_exclusive_group()
    start.add_argument("--resume", action="store_true", help="continue the run in --out, with its stored settings")
    start.add_argument("--overwrite", action="store_true", help="replace the run in --out")
    for spec, default in zip(fields(Config), asdict(Config()).values(), strict=True):
        options: State = dict(type=number, metavar="N" if spec.type in (int, int | None) else "X")
        if spec.type is str:
            options = dict(type=str.strip)
        elif spec.type is State:
            options = dict(type=key_value, metavar="KEY=VALUE", nargs="+", action="extend")
        for_ddqn = f"; {DDQN_DEFAULTS[spec.name]} for ddqn" if spec.name in DDQN_DEFAULTS else ""
        help = f"{spec.metadata['help']} (default: {default}{for_ddqn})"
        parser.add_argument(flag(spec.name), default=argparse.SUPPRESS, help=help, **options)
    flags = vars(parser.parse_args(argv))
    return flags | ({"env_kwargs": dict(flags["env_kwargs"])} if "env_kwargs" in flags else {})


def configure(typed: State, stored: State | None = None) -> Config:
    """The typed settings, laid over a resumed run's stored ones or else over the algorithm's defaults."""
    if "episodes" in typed or "steps" in typed:  # a typed budget replaces the whole of the old one
        typed = {"episodes": None, "steps": None} | typed
    defaults = DDQN_DEFAULTS if typed.get("algo", "").lower() == "ddqn" else {}
    config = Config(**(stored or defaults) | typed)
    for spec in fields(config):
        if stored and spec.metadata["fixed"] and getattr(config, spec.name) != stored[spec.name]:
            raise UserError(f"{flag(spec.name)} is fixed at {stored[spec.name]} in this run. Drop it, or change --out.")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if config.device not in ("auto", "cpu", *gpus) and not (gpus and config.device == "cuda"):
        if "device" in typed:
            raise UserError(f"--device {config.device} is not available here. Use {' or '.join(['cpu', *gpus])}.")
        print(f"This machine has no {config.device}, so the run continues on the CPU.")
        config.device = "auto"
    return config


# ---- Risk measures: from levels to levels ------------------------------------------------------------------------
# A policy averages Z over β(τ) instead of τ. Moving the levels down makes bad outcomes count for more.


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


RISKS = {"cvar": (cvar, 1e-6, 1), "wang": (wang, -10, 10), "cpw": (cpw, 0.01, 10), "pow": (power, -100, 100)}


def distort(risk: str, levels: Tensor) -> Tensor:
    """β(τ) for a spec such as "cvar:0.5"."""
    if risk == "neutral":
        return levels
    name, _, text = risk.partition(":")
    try:
        (measure, low, high), eta = RISKS[name], float(text)
    except (KeyError, ValueError):
        raise UserError(f"--risk must be neutral, cvar:X, wang:X, cpw:X or pow:X, not {risk!r}.") from None
    if not low <= eta <= high:
        raise UserError(f"--risk {name} takes a number from {low} to {high}, not {text}.")
    return measure(levels, eta)


def midpoints(count: int) -> Tensor:
    return (torch.arange(count) + 0.5) / count


# ---- The network, and the policy on top of it --------------------------------------------------------------------


class Network(nn.Module):
    """Z(x, a, τ) = f_a(ψ(x) ⊙ φ(τ)), where f_a is a row of `head`. For ddqn φ is 1, which leaves Q(x, a)."""

    def __init__(self, obs_size: int, actions: int, config: Config) -> None:
        super().__init__()
        hidden = config.hidden
        self.trunk = nn.Sequential(  # ψ
            nn.Linear(obs_size, hidden),
            nn.ReLU(inplace=True),
            nn.Linear(hidden, hidden),
            nn.LayerNorm(hidden),
            nn.ReLU(inplace=True),
        )
        self.head = nn.Parameter(torch.zeros(actions, hidden))  # f
        self.frequencies = nn.Buffer(math.pi * torch.arange(config.cosines), persistent=False)
        self.embedding = nn.Linear(config.cosines, hidden) if config.algo == "iqn" else None
        if self.embedding:
            nn.init.constant_(self.embedding.bias, 0.7)  # so that at first nearly every level sees every feature

    def embed(self, levels: Tensor) -> Tensor:
        """φ, equation 4: [levels] -> [levels, hidden], or [1, hidden] for ddqn."""
        if self.embedding is None:
            return torch.ones_like(self.head[:1])
        return self.embedding(torch.outer(levels, self.frequencies).cos()).relu()

    def quantiles(self, features: Tensor, actions: Tensor, levels: Tensor) -> Tensor:
        """[levels, batch]. The batch shares its levels and f is linear, so one matrix product gives them all."""
        return F.linear(self.embed(levels), features * self.head.index_select(0, actions))

    def q_weights(self, levels: Tensor) -> Tensor:
        """[actions, hidden], taking features to each action's mean Z over `levels`: to average Z, average φ."""
        return self.head * self.embed(levels).mean(0)


class Policy(nn.Module):
    """A network as it stands now, in the environment's own units. It acts, is evaluated and is exported."""

    @torch.no_grad()
    def __init__(self, network: Network, agent: "Agent") -> None:
        super().__init__()
        self.trunk, self.first_action = network.trunk, agent.first_action
        self.obs_mean, self.obs_gain, unit = agent.units()
        self.q_weights = network.q_weights(agent.risk_levels) * unit
        self.head, self.embedded = network.head * unit, network.embed(agent.grid)

    def features(self, obs: Tensor) -> Tensor:
        return self.trunk((obs - self.obs_mean) * self.obs_gain)

    @torch.inference_mode()
    def act(self, obs: list[np.ndarray]) -> list[int]:
        """The best action for each observation, counted from 0."""
        batch = torch.from_numpy(np.array(obs, np.float32)).to(self.head.device)
        return F.linear(self.features(batch), self.q_weights).argmax(1).tolist()

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What policy.onnx computes: action [batch], q [batch, actions] and quantiles [batch, actions, K]."""
        features = self.features(obs)
        q = F.linear(features, self.q_weights)
        quantiles = F.linear(features.unsqueeze(1) * self.head, self.embedded)
        return q.argmax(1) + self.first_action, q, quantiles.topk(len(self.embedded), largest=False).values  # sorted


# ---- The loss ----------------------------------------------------------------------------------------------------


def quantile_huber_loss(predictions: Tensor, targets: Tensor, levels: Tensor, kappa: float) -> Tensor:
    """Equation 3, over every pair of predictions [N, batch] at levels [N] and targets [N', batch].

    At level 0.9, falling short of a target costs nine times what overshooting it does, so the prediction comes
    to rest with 90% of the targets below it.
    """
    predictions, targets = torch.broadcast_tensors(predictions.unsqueeze(1), targets)  # [N, N', batch]
    weights = (levels.view(-1, 1, 1) - (targets < predictions).float()).abs()  # |τ - 1[δ < 0]|
    huber = F.smooth_l1_loss(predictions, targets, beta=kappa, reduction="none")  # Huber(δ) / κ
    return (weights * huber).mean() * len(levels)  # the sum over N, the mean over the rest


# ---- Replay, and the units of what it holds ----------------------------------------------------------------------


class Steps(NamedTuple):
    """Transitions, a row each. An episode has `ended` if it `terminated` or was only cut short."""

    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_obs: np.ndarray
    terminated: np.ndarray
    ended: np.ndarray


class Replay:
    """A ring of the latest transitions. Environments take turns, so each one's next is `num_envs` rows on."""

    def __init__(self, obs_size: int, config: Config) -> None:
        self.config, self.size, self.added = config, config.buffer_size, 0
        obs = np.dtype((np.float32, (obs_size,)))
        self.rows = Steps(*(np.zeros(self.size, kind) for kind in (obs, np.int64, np.float64, obs, bool, bool)))

    def add(self, steps: Steps) -> None:
        where = (self.added + np.arange(len(steps.obs))) % self.size
        for column, values in zip(self.rows, steps, strict=True):
            column[where] = values
        self.added += len(where)

    def sample(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        ages = rng.random(count) ** self.config.recency * min(self.added, self.size)
        return self.n_step(self.added - 1 - ages.astype(np.int64))

    def n_step(self, starts: np.ndarray) -> tuple[np.ndarray, ...]:
        """Obs, action, up to n discounted rewards summed, the obs after them, and the discount on its value."""
        rows, gamma, stride, ahead = self.rows, self.config.gamma, self.config.num_envs, np.arange(self.config.n_step)
        window = starts[:, None] + ahead * stride  # [count, n]
        newest = window + stride >= self.added
        window %= self.size
        last = (rows.ended[window] | newest | (ahead == ahead[-1])).argmax(1)  # where each window stops
        rewards = (rows.reward[window] * gamma**ahead * (ahead <= last[:, None])).sum(1)
        first, final = window[:, 0], (starts + last * stride) % self.size
        discounts = gamma ** (last + 1) * ~rows.terminated[final]  # a time limit is no ending: bootstrap past it
        return rows.obs[first], rows.action[first], rewards, rows.next_obs[final], discounts

    def cut_episodes(self) -> None:
        self.rows.ended[(self.added - 1 - np.arange(self.config.num_envs)) % self.size] = True

    def state_dict(self) -> State:
        return {"added": self.added, "rows": [torch.from_numpy(column[: self.added]) for column in self.rows]}

    def load_state_dict(self, state: State) -> None:
        self.added = state["added"]
        for column, values in zip(self.rows, state["rows"], strict=True):
            column[: self.added] = values.numpy()


class Moments:
    """The mean and variance of every row so far, merged a batch at a time."""

    def __init__(self, size: int) -> None:
        self.count, self.mean, self.variance = 0, np.zeros(size), np.zeros(size)

    def add(self, rows: np.ndarray) -> None:
        if len(rows):
            self.count += len(rows)
            rows = rows.astype(np.float64)
            share, shift = len(rows) / self.count, rows.mean(0) - self.mean
            self.mean = self.mean + share * shift
            self.variance = (1 - share) * (self.variance + share * shift**2) + share * rows.var(0)

    def state_dict(self) -> State:
        return {"count": self.count, "mean": self.mean.tolist(), "variance": self.variance.tolist()}

    def load_state_dict(self, state: State) -> None:
        self.count, self.mean, self.variance = state["count"], np.array(state["mean"]), np.array(state["variance"])


# ---- The agent ---------------------------------------------------------------------------------------------------


class Adam:
    """torch.optim's Adam, called as a function. Its class would import PyTorch's compiler, and slow every step."""

    def __init__(self, network: Network, config: Config) -> None:
        self.weights: list[Tensor] = list(network.parameters())
        self.state = [
            {"exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight), "step": weight.new_zeros(())}
            for weight in self.weights
        ]
        self.options: State = dict(beta1=config.adam_beta1, beta2=config.adam_beta2, eps=config.adam_eps, fused=True)

    def descend(self, loss: Tensor, lr: float) -> None:
        gradients = list(torch.autograd.grad(loss, self.weights))
        means, squares, steps = ([state[name] for state in self.state] for name in ("exp_avg", "exp_avg_sq", "step"))
        with torch.no_grad():
            adam(self.weights, gradients, means, squares, [], steps, lr=lr, weight_decay=0, amsgrad=False,
                 maximize=False, **self.options)  # fmt: skip

    def state_dict(self) -> dict[int, State]:
        return dict(enumerate(self.state))

    def load_state_dict(self, state: dict[int, State]) -> None:
        for i, saved in state.items():
            for name, tensor in saved.items():
                self.state[i][name].copy_(tensor)


class Agent:
    """Three copies of the network. `online` learns and explores, `target` trails it and values the next state,
    and `average` trails it far more slowly, which makes it the steadiest pilot: it is the policy that ships."""

    def __init__(self, obs_size: int, actions: int, first_action: int, config: Config) -> None:
        self.config, self.first_action, self.updates = config, first_action, 0
        self.device = torch.device("cpu" if config.device == "auto" else config.device)
        torch.manual_seed(config.seed)  # for the first weights; NumPy draws everything else
        self.online = Network(obs_size, actions, config).to(self.device)
        self.target, self.average = copy.deepcopy(self.online), copy.deepcopy(self.online)
        self.adam = Adam(self.online, config)
        self.grid = midpoints(config.policy_levels).to(self.device)
        self.risk_levels = distort(config.risk, self.grid)
        self.obs_moments, self.return_moments = Moments(obs_size), Moments(1)

    def tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device, torch.float32)

    def units(self) -> tuple[Tensor, Tensor, float]:
        """The network sees (obs - mean) * gain and counts rewards in `unit`s, so the environment's units cancel."""
        obs, returns = self.obs_moments, self.return_moments
        gain = self.config.obs_scale / np.where(obs.variance > 0, np.sqrt(obs.variance), np.inf)
        typical_return = math.sqrt(returns.mean[0] ** 2 + returns.variance[0]) or 1.0
        return self.tensor(obs.mean), self.tensor(gain), typical_return / self.config.return_scale

    def policy(self) -> Policy:
        return Policy(self.average, self)

    def draw_levels(self, draws: int, count: int, rng: np.random.Generator) -> Tensor:
        """[draws, count]: one level from each of `count` equal slices of (0, 1), which is steadier than any `count`."""
        return self.tensor((np.arange(count) + rng.random((draws, count))) / count)

    @torch.no_grad()
    def targets(self, rewards: Tensor, next_obs: Tensor, discounts: Tensor, levels: Tensor) -> Tensor:
        """[N', batch]: r + γ Z(x', a', τ'), where a' is the action that the risk measure prefers."""
        features = self.target.trunk(next_obs)
        if self.config.algo == "ddqn":  # the "double": one network chooses and the other values
            q = F.linear(self.online.trunk(next_obs), self.online.q_weights(self.risk_levels))
        else:
            q = F.linear(features, self.target.q_weights(self.risk_levels))
        return rewards + discounts * self.target.quantiles(features, q.argmax(1), levels)

    def learn(self, replay: Replay, rng: np.random.Generator) -> None:
        """A round of updates. They share one sample and one target pass, since PyTorch's cost here is per call."""
        config, count, (mean, gain, unit) = self.config, self.config.round_updates, self.units()
        obs, actions, rewards, next_obs, discounts = replay.sample(count * config.batch_size, rng)
        inputs, next_inputs = ((self.tensor(values) - mean) * gain for values in (obs, next_obs))
        target_levels = self.draw_levels(1, config.target_levels, rng)[0]
        targets = self.targets(self.tensor(rewards / unit), next_inputs, self.tensor(discounts), target_levels)

        # A wide κ learns fast but pulls the quantiles together, so it narrows as training goes on.
        kappa = 10 * config.kappa * fade(config.kappa_steps, replay.added, floor=0.1)
        lr = config.lr * fade(config.lr_steps, replay.added)
        batches = inputs.chunk(count), torch.from_numpy(actions).to(self.device).chunk(count), targets.chunk(count, 1)
        for x, action, target, levels in zip(*batches, self.draw_levels(count, config.levels, rng), strict=True):
            predictions = self.online.quantiles(self.online.trunk(x), action, levels)
            if config.algo == "ddqn":
                loss = F.smooth_l1_loss(predictions, target, beta=kappa)
            else:
                loss = quantile_huber_loss(predictions, target, levels, kappa)
            self.adam.descend(loss, lr)
        self.updates += count

        with torch.no_grad():
            weights = self.adam.weights
            if not (loss + sum(weight.sum() for weight in weights)).isfinite():
                raise UserError("The loss became NaN or infinite. Any checkpoint is unharmed; try a lower --lr.")
            average_rate = max(config.average_rate, 8 / (8 + self.updates))  # quick at first, to forget the start
            for network, rate in (self.target, config.target_rate), (self.average, average_rate):
                for trailing, weight in zip(network.parameters(), weights, strict=True):
                    trailing.lerp_(weight, 1 - (1 - rate) ** count)

    def parts(self) -> State:
        names = "online", "target", "average", "adam", "obs_moments", "return_moments"
        return {name: getattr(self, name) for name in names}

    def state_dict(self) -> State:
        return {name: part.state_dict() for name, part in self.parts().items()} | {"updates": self.updates}

    def load_state_dict(self, state: State) -> None:
        for name, part in self.parts().items():
            part.load_state_dict(state[name])
        self.updates = state["updates"]


def fade(hold: int, steps: int, floor: float = 0.2) -> float:
    """1 for `hold` steps, then falling as 1 / steps to `floor`. It knows no budget, so a run can be extended."""
    return max(floor, hold / max(steps, hold, 1))


# ---- Environments ------------------------------------------------------------------------------------------------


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


def measure_spaces(env: gym.Env, config: Config) -> tuple[int, int, int]:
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
    return int(size), int(actions.n), int(actions.start)


class Flight:
    """An environment and its episode so far. The seed and the actions are enough to fly that episode again."""

    def __init__(self, config: Config) -> None:
        self.env, self.gamma = make_env(config.env, config.env_kwargs), config.gamma
        self.spaces, space = measure_spaces(self.env, config), self.env.observation_space
        self.flatten: Callable[[Any], Any] = partial(gym.spaces.flatten.dispatch(type(space)), space)

    def reset(self, seed: int) -> None:
        self.seed, self.total, self.discounted = seed, 0.0, 0.0
        self.actions: list[int] = []
        self.obs: np.ndarray = self.flatten(self.env.reset(seed=seed)[0])

    def step(self, action: int) -> tuple[float, bool, bool]:
        """The reward, whether the episode terminated, and whether it ended for any reason."""
        obs, payout, terminated, truncated, _ = self.env.step(action + self.spaces[2])
        self.obs, reward = self.flatten(obs), float(payout)
        self.actions.append(action)
        self.total += reward
        self.discounted = self.gamma * self.discounted + reward  # as large as a return, and known without waiting
        return reward, terminated, terminated or truncated

    def state_dict(self) -> State:
        return {"seed": self.seed, "actions": self.actions, "obs": self.obs.tolist(), "total": self.total}

    def restore(self, state: State) -> bool:
        """Flies a saved episode again, and returns whether that led to the same place."""
        self.reset(state["seed"])
        return not any(self.step(action)[2] for action in state["actions"]) and self.state_dict() == state


def require_finite(what: str, values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise UserError(f"The environment gave NaN or infinity in {what}. Fix it, then --resume the last checkpoint.")


def evaluate(policy: Policy, config: Config, stopped: Callable[[], int]) -> np.ndarray | None:
    """The greedy returns of the 100 evaluation episodes, or None if `stopped()` came true first."""
    if stopped():
        return None
    flights, returns = [Flight(config) for _ in range(min(config.num_envs, 100))], []
    flying, seeds = list(flights), iter(range(EVALUATION_SEED, EVALUATION_SEED + 100))
    for flight in flights:
        flight.reset(next(seeds))
    while flying and not stopped():
        for flight, action in zip(list(flying), policy.act([flight.obs for flight in flying]), strict=True):
            if flight.step(action)[2]:
                returns.append(flight.total)
                if seed := next(seeds, None):
                    flight.reset(seed)
                else:
                    flying.remove(flight)
    for flight in flights:
        flight.env.close()
    require_finite("a reward", np.array(returns))
    return None if flying else np.array(returns)


class Trainer:
    """All that a run is: the agent, its replay, the flights in progress, one random stream and the episode log."""

    COLUMNS = "episode", "step", "return", "length", "epsilon", "seconds"

    def __init__(self, config: Config) -> None:
        torch.set_num_threads(1)  # at this size more threads only wait for each other
        torch.set_flush_denormal(True)  # Adam's moments for an idle unit decay into denormals, slow on many CPUs
        self.config, self.rng = config, np.random.default_rng(config.seed)
        self.flights = [Flight(config) for _ in range(config.num_envs)]
        self.spaces = self.flights[0].spaces
        self.agent, self.replay = Agent(*self.spaces, config), Replay(self.spaces[0], config)
        self.log = array("d")  # COLUMNS, row after row
        self.first_reward_step, self.started = 0, time.monotonic()
        self.tested_step, self.tested_mean = 0, -math.inf  # the latest try at --stop-at
        for flight in self.flights:
            self.new_episode(flight)

    def new_episode(self, flight: Flight) -> None:
        flight.reset(int(self.rng.integers(*TRAINING_SEEDS)))

    @property
    def steps(self) -> int:
        return self.replay.added

    @property
    def episodes(self) -> int:
        return len(self.log) // len(self.COLUMNS)

    def rows(self, last: int = 0) -> np.ndarray:
        """The log as [episodes, COLUMNS], whole or only its `last` rows."""
        return np.array(self.log[-last * len(self.COLUMNS) :]).reshape(-1, len(self.COLUMNS))

    def epsilon(self) -> float:
        opening = 1 - (self.steps - self.first_reward_step) / self.config.epsilon_steps
        return max(opening, self.config.epsilon)

    def collect(self) -> None:
        """Steps every environment `round_ticks` times, ε-greedily, into the replay."""
        agent, epsilon, shape = self.agent, self.epsilon(), (self.config.round_ticks, len(self.flights))
        random_actions = np.where(self.rng.random(shape) < epsilon, self.rng.integers(self.spaces[1], size=shape), -1)
        policy, rows, returns = Policy(agent.online, agent), [], []
        for tick in random_actions.tolist():
            greedy_actions = policy.act([flight.obs for flight in self.flights])
            for flight, greedy, random in zip(self.flights, greedy_actions, tick, strict=True):
                obs, action = flight.obs, greedy if random < 0 else random
                reward, terminated, ended = flight.step(action)
                rows.append((obs, action, reward, flight.obs, terminated, ended))
                if reward:  # where rewards are rare, the empty steps would understate their size
                    returns.append(flight.discounted)
                if ended:
                    step, seconds = self.steps + len(rows), time.monotonic() - self.started
                    self.log.extend((self.episodes + 1, step, flight.total, len(flight.actions), epsilon, seconds))
                    self.new_episode(flight)
        columns = zip(zip(*rows, strict=True), self.replay.rows, strict=True)
        steps = Steps(*(np.array(values, column.dtype) for values, column in columns))
        require_finite("an observation", np.concatenate([steps.obs, steps.next_obs]))
        require_finite("a reward", steps.reward)
        self.replay.add(steps)
        agent.obs_moments.add(steps.obs)
        agent.return_moments.add(np.array(returns).reshape(-1, 1))
        if not agent.return_moments.count:  # nothing to learn from yet, so keep acting at random
            self.first_reward_step = self.steps

    def round(self) -> None:
        self.collect()
        if self.steps >= self.config.warmup_steps:
            self.agent.learn(self.replay, self.rng)
        if sys.platform == "linux" and self.steps % 10_000 < self.config.num_envs * self.config.round_ticks:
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
        if self.steps > 1.1 * self.tested_step and (self.rows(last=20)[:, 2] >= goal).any():
            returns = evaluate(self.agent.policy(), self.config, stopped)
            if returns is not None:
                self.tested_step, self.tested_mean = self.steps, float(returns.mean())
        return self.tested_step == self.steps and self.tested_mean >= goal

    def state_dict(self) -> State:
        return {
            "format": FORMAT, "config": asdict(self.config), "spaces": self.spaces,
            "agent": self.agent.state_dict(), "replay": self.replay.state_dict(),
            "flights": [flight.state_dict() for flight in self.flights], "rng": self.rng.bit_generator.state,
            "log": torch.from_numpy(self.rows()), "seconds": time.monotonic() - self.started,
            "first_reward_step": self.first_reward_step, "tested": (self.tested_step, self.tested_mean),
        }  # fmt: skip

    def load_state_dict(self, state: State) -> None:
        if state["spaces"] != self.spaces:
            raise UserError(f"{self.config.env} has other observations or actions than it had in this run.")
        self.agent.load_state_dict(state["agent"])
        self.replay.load_state_dict(state["replay"])
        self.rng.bit_generator.state, self.log = state["rng"], array("d", state["log"].numpy().tobytes())
        self.first_reward_step, (self.tested_step, self.tested_mean) = state["first_reward_step"], state["tested"]
        if not all(flight.restore(saved) for flight, saved in zip(self.flights, state["flights"], strict=True)):
            print("This environment does not replay exactly from a seed, so the run continues with fresh episodes.")
            self.replay.cut_episodes()
            for flight in self.flights:
                self.new_episode(flight)
        self.started = time.monotonic() - state["seconds"]

    def close(self) -> None:
        for flight in self.flights:
            flight.env.close()


# ---- The run folder ----------------------------------------------------------------------------------------------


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
            Config(**state["config"])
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

    def save(self, trainer: Trainer) -> None:
        began, settings = time.monotonic(), asdict(trainer.config)
        if self.saved != (trainer.steps, settings):  # an unchanged run keeps its bytes, and so its export stays current
            with replacing(self.checkpoint) as file:
                torch.save(trainer.state_dict(), file)
        if self.overwrite and not self.saved:
            for name in self.FILES[1:]:
                (self.path / name).unlink(missing_ok=True)
        self.saved = trainer.steps, settings
        versions = {"python": sys.version.split()[0]} | {lib.__name__: lib.__version__ for lib in (torch, gym, np)}
        with replacing(self.path / "config.json") as file:
            file.write(json.dumps(settings | {"versions": versions}, indent=2, ensure_ascii=False).encode() + b"\n")
        with replacing(self.path / "episodes.csv") as file:  # written whole from the log, so no row can repeat
            np.savetxt(file, trainer.rows(), "%d,%d,%.10g,%d,%.4g,%.3f", header=",".join(trainer.COLUMNS), comments="")
        self.next_save = time.monotonic() + max(10, 20 * (time.monotonic() - began))  # at most 5% of the time

    def save_if_due(self, trainer: Trainer) -> None:
        try:
            if time.monotonic() >= self.next_save:
                self.save(trainer)
        except UserError as error:
            if not (self.saved and isinstance(error.__cause__, PermissionError)):
                raise
            tqdm.write(f"{error} Training goes on.")  # Windows refuses while another program has the file open
            self.next_save = time.monotonic() + 10

    def draw_curve(self, trainer: Trainer) -> None:
        from matplotlib.figure import Figure  # slow to import, and needed only here

        steps, returns = trainer.rows()[:, 1:3].T
        totals, ends = np.cumulative_sum(returns, include_initial=True), np.arange(1, len(returns) + 1)
        starts, some = np.maximum(ends - 50, 0), slice(None, None, 1 + len(returns) // 20_000)
        figure = Figure(figsize=(8, 4.5), layout="constrained")
        axes = figure.subplots(subplot_kw={"xlabel": "environment steps", "ylabel": "return while exploring"})
        axes.plot(steps[some], returns[some], ".", markersize=3, alpha=0.35, label="episode")
        axes.plot(steps[some], ((totals[ends] - totals[starts]) / (ends - starts))[some], label="mean of the last 50")
        axes.set_title(f"{trainer.config.algo.upper()} on {trainer.config.env}", parse_math=False)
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

    before = {n: signal.signal(n, catch) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield lambda: caught
    finally:
        for n, handler in before.items():
            signal.signal(n, handler)


class Progress:
    """A bar in a terminal; elsewhere, a plain line every ten seconds."""

    def __init__(self, trainer: Trainer) -> None:
        self.bar = tqdm(total=1, bar_format="{percentage:3.0f}%|{bar}| {desc}", disable=None, leave=False)
        self.trainer, self.first_share = trainer, trainer.progress()
        self.began = self.reported = time.monotonic()

    def report(self) -> None:
        trainer, now = self.trainer, time.monotonic()
        if now - self.reported < (10 if self.bar.disable else 0.25):
            return
        share, recent = min(1, trainer.progress()), trainer.rows(last=50)[:, 2]
        text = f"episode {trainer.episodes:,}, step {trainer.steps:,}, epsilon {trainer.epsilon():.3f}"
        if len(recent):
            text += f", return {recent.mean():.4g}"
        if share > self.first_share:
            text += f", {tqdm.format_interval((now - self.began) * (1 - share) / (share - self.first_share))} left"
        self.reported, self.bar.n = now, share
        self.bar.set_description_str(text)
        if self.bar.disable:
            print(text)

    def close(self) -> None:
        self.bar.close()


def command(script: str, *arguments: object) -> str:
    """What to type next, quoted for the shell, and spelled as this command was: a script, or installed."""
    folder, installed = Path(sys.argv[0]).parent, {"iqn": "iqn-train", "export_onnx": "iqn-export", "play": "iqn-play"}
    words = ["python", folder / f"{script}.py"] if sys.argv[0].endswith(".py") else [installed[script]]
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join([str(word) for word in (*words, *arguments)])


def open_run(folder: RunFolder, settings: State, resume: bool) -> Trainer:
    if resume and folder.checkpoint.exists():
        state, _ = load_checkpoint(folder.checkpoint)
        trainer = Trainer(configure(settings, state["config"]))
        trainer.load_state_dict(state)
        folder.saved = trainer.steps, state["config"]
        print(f"Resuming {folder.path} at episode {trainer.episodes:,}, step {trainer.steps:,}.")
        return trainer
    if resume:
        print(f"No checkpoint in {folder.path}, so the run starts from scratch.")
    elif folder.occupied() and not folder.overwrite:
        raise UserError(f"{folder.path} already holds a run. Add --resume or --overwrite, or change --out.")
    return Trainer(configure(settings))


def train(out: Path = DEFAULT_RUN, resume: bool = False, overwrite: bool = False, **settings: Any) -> int:
    """Trains into the folder `out`, and returns the exit status. `settings` are fields of Config."""
    if not resume:
        Flight(configure(settings)).env.close()  # a mistake here should not leave a folder behind
    folder = RunFolder(out, overwrite)
    with folder.locked(), caught_signals() as stopped, closing(open_run(folder, settings, resume)) as trainer:
        config, limit = trainer.config, trainer.flights[0].env.spec.max_episode_steps  # type: ignore[union-attr]
        print(f"Training {config.algo} on {config.env} ({trainer.agent.device}), at most {limit} steps an episode.")
        with closing(Progress(trainer)) as progress:
            # A signal waits for a run's first round, so that no checkpoint holds an untried environment.
            while not ((passed := trainer.passed(stopped)) or trainer.progress() >= 1 or (stopped() and trainer.steps)):
                trainer.round()
                progress.report()
                folder.save_if_due(trainer)
        if passed:
            print(f"The policy meets --stop-at {config.stop_at}. To train on, use --resume --stop-at none.")
        folder.save(trainer)
        folder.draw_curve(trainer)
        print(f"Wrote {', '.join(folder.FILES[:4])} in {out}: {trainer.episodes:,} episodes, {trainer.steps:,} steps.")
        returns = evaluate(trainer.agent.policy(), config, stopped)
    if returns is None:
        print("Stopped. To continue:", command("iqn", "--resume", "--out", out))
        return 128 + stopped()
    print(f"The saved policy, greedy over 100 episodes: mean return {returns.mean():.5g}, std {returns.std():.3g}.")
    print("Next:", command("export_onnx", out))
    return 0


def run_command(work: Callable[[], int | None]) -> NoReturn:
    """Runs `work` as a program, in which a user's mistake costs a line or two and not a traceback."""
    sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)  # type: ignore[union-attr]
    try:
        sys.exit(work())
    except UserError as error:
        sys.exit(f"error: {error}")
    finally:
        gc.freeze()  # or Python spends half a second collecting PyTorch's objects on the way out


def main() -> NoReturn:
    run_command(lambda: train(**parse_flags()))


if __name__ == "__main__":
    main()
