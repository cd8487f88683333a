"""Train an Implicit Quantile Network (Dabney et al. 2018, arXiv 1806.06923) on a Gymnasium environment.

DQN predicts the mean return of an action. IQN predicts Z(x, a, τ): the return that action a, taken in state x,
falls short of with probability τ, the quantile fraction. Training repeats this round:

    act       take the action whose Z is highest on average over τ, or now and then a random one
    remember  put the steps in a replay, and draw a sample from it
    target    y = r + γ Z(x′, a′, τ′), for the best next action a′ and N′ fractions τ′
    learn     move Z(x, a, τ) at N fractions, so that a share τ of the targets lies below it

Part I is the whole algorithm, and you can stop at its end. Part II runs it: environments, files and flags.
"""

import argparse
import ctypes
import inspect
import json
import math
import os
import platform
import random
import re
import signal
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from numpy import inf, nan, ndarray
from numpy.random import Generator
from torch import Tensor, nn
from tqdm import tqdm

# ==== Part I: IQN =====================================================================================================


@dataclass
class Config:
    """Each field is also a flag, and its comment is the flag's help."""

    episodes: int | None = None  # stop after this many episodes in total; alone, it lifts the step limit
    steps: int | None = 250_000  # stop after this many steps in total
    stop_at: float | None = None  # stop once the greedy policy averages this return over 100 episodes
    eval_episodes: int | None = None  # of the final evaluation; 0 skips it, and none is 100 if time allows
    seed: int = 0  # of the weights, the exploring and the episodes
    env: str = "LunarLander-v3"  # a Gymnasium id, or module:Id-v0 for your own
    env_kwargs: dict = field(default_factory=dict)  # passed to gym.make, such as enable_wind=true gravity=-11
    algo: str = "iqn"  # iqn, or ddqn for the Double DQN baseline
    gamma: float = 0.996  # the discount; 1 suits short episodes that always end
    risk: str = "neutral"  # or entropic:T, with T in the rewards' units; or cvar:0.5, wang:-0.75, cpw:0.71, pow:-2
    device: str = "cpu"  # cpu, cuda or cuda:N

    hidden: int = 128  # units in each of the two hidden layers
    cosines: int = 64  # size of a fraction's cosine embedding
    levels: int = 16  # fractions predicted in an update (N)
    target_levels: int = 16  # fractions that make up a target (N')
    policy_levels: int = 32  # fractions that the policy averages and exports (K)

    gamma_steps: int = 50_000  # steps over which the discount is annealed to --gamma, if no episode times out
    n_step: int = 5  # real rewards in a target, before it bootstraps
    kappa: float = 0.05  # where the Huber loss turns linear, in the network's units
    mean_weight: float = 0.08  # weight of the mean's squared error in the loss
    lr: float = 6e-3  # Adam's learning rate at first
    lr_steps: int = 50_000  # steps until the learning rate begins to fall
    target_rate: float = 0.06  # how far an update moves the target network to the online one
    epsilon: float = 0.03  # the least chance of a random action, on the ladder's top rung

    num_envs: int = 16  # environments, stepped in turn
    round_ticks: int = 8  # steps of each environment in a round
    round_updates: int = 8  # updates in a round
    batch_size: int = 96  # transitions in an update
    buffer_size: int = 200_000  # transitions kept for replay
    recency: float = 2.5  # replay draws ages as uniform ** recency: 1 is even, and more favours the new
    warmup_steps: int = 500  # steps before the first update


ADAM_BETAS = 0.87, 0.99
ADAM_EPS = 0.001
LR_FLOOR = 0.25  # the learning rate ends at this share of its first value
FIRST_GAMMA = 0.95  # where the annealing starts
LADDER = 1, 0.75, 0.5, 0  # episodes take these shares of ε in turn, so every fourth is greedy
START_EPSILON = 0.4  # the least ε at the first step of an episode that explores
MAX_HOLD = 200  # times ε²: the most repeats of one random action
MEMORY = 7000  # greedy steps, over which time-outs are counted
LOST_EPSILON = 0.5  # ε while every greedy episode times out
PATIENCE = 400_000  # steps; the annealing waits for a lost policy, but less and less, and by then not at all
OBS_SCALE = 0.45  # an observation's standard deviation inside the network
RETURN_SCALE = 2.0  # and a centred return's mean size
RESCALE_RATE = 0.01  # how far a round moves the centre and the unit to the targets' mean and size
AVERAGING = 16  # the policy that ships averages the weights over about the last sixteenth of the run
OUTLIER = 10.0  # deviations of an observation, or ranges of a reward
MAX_REACH = 30  # deviations; a rare but real observation that lies farther out widens them


class Spaces(NamedTuple):
    obs_size: int
    actions: int
    first_action: int
    obs_type: str = "float32"  # in the replay


class Steps(NamedTuple):
    """Transitions, a row each. The environments take turns, so each one's next is `num_envs` rows on."""

    obs: ndarray
    action: ndarray
    reward: ndarray
    next_obs: ndarray
    terminated: ndarray
    ended: ndarray  # terminated, or only cut short
    non_greedy: ndarray


class Batch(NamedTuple):
    """Arrays as they come from the replay, and tensors once normalised."""

    obs: Any
    action: Any
    reward: Any  # up to n of them, discounted and summed
    next_obs: Any  # the one after those
    discount: Any  # on its value


class Network(nn.Module):
    """Z(x, a, τ) = f_a · (ψ(x) ⊙ φ(τ)). For ddqn φ is 1, which leaves Q(x, a)."""

    def __init__(self, spaces: Spaces, config: Config) -> None:
        super().__init__()
        hidden = config.hidden
        self.trunk = nn.Sequential(  # ψ
            nn.Linear(spaces.obs_size, hidden),
            nn.ReLU(),
            nn.Linear(hidden, hidden),
            nn.LayerNorm(hidden),
            nn.ReLU(),
        )
        self.head = nn.Parameter(torch.zeros(spaces.actions, hidden))
        self.frequencies = nn.Buffer(math.pi * torch.arange(config.cosines), persistent=False)
        self.embedding = None
        if config.algo == "iqn":
            self.embedding = nn.Linear(config.cosines, hidden)
            nn.init.constant_(self.embedding.bias, 0.7)  # so that at first nearly every τ sees every feature

    def f(self) -> Tensor:
        """[actions, hidden]. Training, acting and the export all read the head from here."""
        return self.head

    def phi(self, taus: Tensor) -> Tensor:
        """Equation 4: [taus] -> [taus, hidden], or [1, hidden] for ddqn."""
        if self.embedding is None:
            return torch.ones_like(self.head[:1])
        return self.embedding(taus.outer(self.frequencies).cos()).relu()

    def forward(self, features: Tensor, actions: Any, taus: Tensor) -> Tensor:
        """Z as [taus, batch]. The batch shares its fractions, so one matrix product gives them all."""
        return self.phi(taus) @ (features * self.f()[actions]).mT


def quantile_huber_loss(predictions: Tensor, targets: Tensor, taus: Tensor, kappa: float) -> Tensor:
    """Equation 3, over every pair of predictions [N, batch] at taus [N] and targets [N′, batch], as a mean.

    At τ = 0.9, falling short of a target costs nine times what overshooting it does, so the prediction comes
    to rest with 90% of the targets below it.
    """
    predictions, targets = torch.broadcast_tensors(predictions.unsqueeze(1), targets)  # [N, N′, batch]
    overshoots = (targets < predictions).float()
    weights = abs(taus[:, None, None] - overshoots)
    huber = F.smooth_l1_loss(predictions, targets, beta=kappa, reduction="none")  # Huber(δ) / κ
    return (weights * huber).mean()


def total_loss(predictions: Tensor, targets: Tensor, taus: Tensor, config: Config) -> Tensor:
    """Summed over τ. For ddqn it is DQN's own loss, the squared error."""
    error = F.mse_loss(predictions.mean(0), targets.mean(0))
    if config.algo == "iqn":
        # A quantile feels on which side a target lies, but not how far. The mean does, so a rare ruin counts.
        error = quantile_huber_loss(predictions, targets, taus, config.kappa) + config.mean_weight * error
    return config.levels * error


@torch.no_grad()
def make_targets(agent: "Agent", batch: Batch, taus: Tensor) -> Tensor:
    """r + γ Z(x′, a′, τ′) as [N′, batch]. Double Q-learning: one network picks a′, and the other values it."""
    best = agent.scorer(agent.online)(agent.online.trunk(batch.next_obs)).argmax(1)
    return batch.reward + batch.discount * agent.target(agent.target.trunk(batch.next_obs), best, taus)


def learn(agent: "Agent", replay: "Replay") -> tuple[float, float]:
    """A round's updates, which share one sample, as PyTorch's cost is per call. Returns a loss and a mean to log."""
    config = agent.config
    normaliser = agent.normaliser
    sample = replay.sample(config, agent.gamma(), normaliser.reward_limits(), agent.rng)
    batch = normaliser.normalise(sample, agent.offset())
    targets = agent.rescale(make_targets(agent, batch, agent.draw_taus(config.target_levels)))

    for start in range(0, len(batch.obs), config.batch_size):
        rows = slice(start, start + config.batch_size)
        taus = agent.draw_taus(config.levels)
        predictions = agent.online(agent.online.trunk(batch.obs[rows]), batch.action[rows], taus)
        loss = total_loss(predictions, targets[:, rows], taus, config)
        agent.optimiser.zero_grad()
        loss.backward()
        agent.optimiser.step()
    agent.follow()
    return loss.item(), predictions.mean().item() * normaliser.unit + agent.offset()


def train_round(agent: "Agent", actor: "Actor", replay: "Replay") -> tuple[float, float]:
    """Act, remember, learn. Training is this, over and over."""
    config = agent.config
    steps = actor.collect(agent)
    require_finite(steps)
    replay.add(steps)
    agent.normaliser.observe(steps)
    if replay.added < config.warmup_steps or not agent.normaliser.payouts.any():  # equal rewards teach nothing
        return nan, nan

    # No schedule knows the budget, so a run can go on.
    agent.rounds += 1
    before = agent.offset()
    agent.experience += len(steps.obs) * max(1 - actor.timeouts, replay.added / PATIENCE)
    agent.average_offset += agent.offset() - before  # a longer horizon must not wait for the averaging
    youth = min(1, config.lr_steps / (agent.rounds * len(steps.obs)))
    agent.optimiser.param_groups[0]["lr"] = config.lr * max(youth, LR_FLOOR)
    return learn(agent, replay)


# ---- Acting. Here and below, SAVED names what a checkpoint holds -----------------------------------------------------


class Episode:
    """An episode so far. Its seed and its actions are enough to run it again."""

    SAVED = "seed actions obs total rung hold origin epsilons"

    def __init__(self, env: Any, seed: int, rung: float = 1) -> None:
        self.env = env
        self.seed = seed
        self.actions: list[int] = []
        self.total = 0.0
        self.ended = False
        self.rung = rung  # of the ladder
        self.hold = 0  # steps for which a random action is still to be repeated
        self.epsilons = 0.0  # summed over its steps, for the log
        self.obs = self.origin = env.reset(seed=seed)[0]  # the origin moves to wherever a random action begins

    def explore(self, greedy: int, epsilon: float, rng: Generator) -> int:
        """εz-greedy: a random action is held, mostly for a step or two, but now and then for long."""
        starting = epsilon and not self.actions  # exploring starts: an episode visits its start only once
        chance = max(epsilon, START_EPSILON) if starting else epsilon
        self.epsilons += chance
        if self.hold:
            self.hold -= 1
            return self.actions[-1]
        if rng.random() >= chance:
            return greedy
        self.origin = self.obs
        self.hold = min(rng.zipf(2) - 1, int(MAX_HOLD * epsilon**2))
        return int(rng.integers(self.env.action_space.n))

    def step(self, action: int) -> tuple:
        """Returns a row of Steps, but for `non_greedy`."""
        before = self.obs
        self.obs, reward, self.terminated, truncated, _ = self.env.step(action + int(self.env.action_space.start))
        reward = float(reward)
        self.ended = self.terminated or truncated
        self.actions.append(action)
        self.total += reward
        if self.hold and np.array_equal(self.origin, self.obs):  # it leads nowhere, and would only fill the replay
            self.hold = 0
        return before, action, reward, self.obs, self.terminated, self.ended


class Actor:
    """The environments, and the episode that each is in."""

    SAVED = "begun timeouts"

    def __init__(self, envs: list[gym.Env]) -> None:
        self.envs = envs
        self.episodes: list[Episode] = []
        self.begun = 0
        self.timeouts = 1.0  # the share of recent greedy steps whose episode ran out of time: how lost the policy is

    def begin(self, env: gym.Env, rng: Generator) -> Episode:
        self.begun += 1
        seed = int(rng.integers(2**30, 2**31))  # far from the seeds that evaluate
        return Episode(env, seed, LADDER[self.begun % len(LADDER)])

    def collect(self, agent: "Agent") -> Steps:
        """Steps every environment `round_ticks` times."""
        rng = agent.rng
        self.episodes = self.episodes or [self.begin(env, rng) for env in self.envs]
        self.finished = []  # episodes, each with the number of the round's steps until its end
        act = agent.policy(agent.online)
        top = max(LOST_EPSILON * self.timeouts**2, agent.config.epsilon)
        rows = []
        for _ in range(agent.config.round_ticks):
            for i, greedy in enumerate(act(self.episodes)):
                episode = self.episodes[i]
                action = episode.explore(greedy, top * episode.rung if agent.experience else 1, rng)
                rows.append((*episode.step(action), action != greedy))
                if episode.ended:
                    if not episode.rung:  # a random action may cause a time-out, and must not call for more of them
                        weight = min(1, len(episode.actions) / MEMORY)
                        self.timeouts += weight * ((not episode.terminated) - self.timeouts)
                    self.finished.append((len(rows), episode))
                    self.episodes[i] = self.begin(episode.env, rng)
        return Steps(*map(np.array, zip(*rows, strict=True)))


# ---- Risk. The paper's measures average Z over β(τ): lower fractions make bad outcomes count for more ----------------

DISTORTIONS: dict = {
    "cvar": lambda taus, eta: eta * taus,  # only the worst share η counts
    "wang": lambda taus, eta: torch.special.ndtr(torch.special.ndtri(taus) + eta),  # a shift of η deviations
    "cpw": lambda taus, eta: taus**eta / (taus**eta + (1 - taus) ** eta) ** (1 / eta),  # η = 0.71 models people
    "pow": lambda taus, eta: taus ** (1 / (1 + eta)) if eta >= 0 else 1 - (1 - taus) ** (1 / (1 - eta)),
}


def entropic(returns: Tensor, tolerance: float) -> Tensor:
    """−T log mean exp(−Z / T), over the last axis: the mean for a large T, and the worst case for a small one."""
    return -tolerance * ((returns / -tolerance).logsumexp(-1) - math.log(returns.shape[-1]))


# ---- The agent, its replay and its normaliser ------------------------------------------------------------------------


class Agent:
    """Three copies of the network. `online` learns and explores, `target` follows it and values the next state,
    and `average` follows it far more slowly, which makes it the steadiest: it is the policy that ships."""

    SAVED = "online target average normaliser optimiser rounds experience average_offset"

    def __init__(self, spaces: Spaces, config: Config) -> None:
        self.config = config
        self.rng = np.random.default_rng(config.seed)
        self.normaliser = Normaliser(spaces.obs_size, config.device)
        self.taus = self.normaliser.tensor((np.arange(config.policy_levels) + 0.5) / config.policy_levels)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(config.seed)  # for the first weights; NumPy draws everything else
            self.online = Network(spaces, config).to(config.device)
        self.target = deepcopy(self.online)
        self.average = deepcopy(self.online)
        self.optimiser = torch.optim.Adam(self.online.parameters(), betas=ADAM_BETAS, eps=ADAM_EPS, fused=True)
        # This check would wake a GPU, even in a CPU run.
        self.optimiser._accelerator_graph_capture_health_check = int  # type: ignore[method-assign, assignment]
        self.rounds = 0  # since learning began
        self.experience = 0.0  # their steps, as the annealing counts them
        self.average_offset = 0.0  # the one that goes with `average`

    def gamma(self) -> float:
        """Annealed. A wasted step costs only a share 1 − γ of the value, which the noise of early learning hides."""
        config = self.config
        growing = 1 - (1 - config.gamma) * config.gamma_steps / max(self.experience, 1)
        return min(config.gamma, max(growing, FIRST_GAMMA))

    def offset(self) -> float:
        """Reward centring: a return is what the centre would earn for ever, plus unit × the network's output."""
        return self.normaliser.centre / (1 - self.gamma() or 1)

    def draw_taus(self, count: int) -> Tensor:
        """Stratified: one from each of `count` equal slices of (0, 1), which is steadier than any `count` of them."""
        return self.normaliser.tensor((np.arange(count) + self.rng.random(count)) / count)

    def quantiles(self, network: Network, features: Tensor) -> Tensor:
        """Of every action, [batch, actions, K]."""
        return network(features.unsqueeze(1), ..., self.taus).mT

    @torch.no_grad()
    def scorer(self, network: Network) -> Callable:
        """From features to each action's score under the risk measure, [batch, actions], in the network's units."""
        name, _, eta = self.config.risk.partition(":")
        if name == "entropic":
            tolerance = min(float(eta) / self.normaliser.unit, 1000)  # past that it is neutral, and float32 fails
            return lambda features: entropic(self.quantiles(network, features), tolerance)
        taus = DISTORTIONS[name](self.taus, float(eta)) if eta else self.taus
        weights = network.f() * network.phi(taus).mean(0)  # to average Z over τ, average φ
        return lambda features: F.linear(features, weights)

    def policy(self, network: Network) -> Callable:
        """The greedy action in each episode, counted from 0, while the network stays as it is."""
        standardise = self.normaliser.standardiser()
        score = self.scorer(network)

        @torch.inference_mode()
        def act(episodes: list[Episode]) -> list[int]:
            obs = standardise(np.array([episode.obs for episode in episodes]))
            return score(network.trunk(obs)).argmax(1).tolist()

        return act

    @torch.no_grad()
    def predict(self, obs: Any) -> list[Tensor]:
        """What ships: the average network's scores and quantiles, in the environment's own units."""
        features = self.average.trunk(self.normaliser.standardiser()(obs))
        outputs = self.scorer(self.average)(features), self.quantiles(self.average, features)
        return [self.average_offset + self.normaliser.unit * output for output in outputs]

    def rescale(self, targets: Tensor) -> Tensor:
        """Moves the centre and the unit towards the targets' mean and size. As in PopArt, the heads follow the unit."""
        normaliser = self.normaliser
        rate = max(RESCALE_RATE, 1 / self.rounds)
        # Where episodes terminate, the 0 that follows the end is a better centre than the mean.
        shift = rate * (targets.mean().item() if normaliser.endless else -self.offset() / normaliser.unit)
        # The size is unsquared, or a rare ruin would set it. A first sample may hold no reward at all.
        size = abs(targets).mean().item() or normaliser.payouts.item(1) / normaliser.unit
        growth = 1 - rate + rate * size / RETURN_SCALE
        normaliser.centre += shift * normaliser.unit * (1 - self.gamma() or 1)
        normaliser.unit *= growth
        for network in self.online, self.target, self.average:
            network.head.data /= growth
        return (targets - shift) / growth

    @torch.no_grad()
    def follow(self) -> None:
        """Polyak averaging, by a round's worth."""
        fast = 1 - (1 - self.config.target_rate) ** self.config.round_updates
        slow = AVERAGING / (AVERAGING + self.rounds)
        self.average_offset += slow * (self.offset() - self.average_offset)
        for network, rate in (self.target, fast), (self.average, slow):
            for weight, online in zip(network.parameters(), self.online.parameters(), strict=True):
                weight.lerp_(online, rate)


class Replay:
    """A ring of the latest transitions, with an array for each field of Steps."""

    SAVED = "added obs action reward next_obs terminated ended non_greedy"

    def __init__(self, spaces: Spaces, size: int) -> None:
        self.size = size
        self.added = 0
        self.obs, self.next_obs = np.zeros((2, size, spaces.obs_size), spaces.obs_type)
        self.action = np.zeros(size, int)
        self.reward = np.zeros(size)
        self.terminated, self.ended, self.non_greedy = np.zeros((3, size), bool)

    def add(self, steps: Steps) -> None:
        rows = (self.added + np.arange(len(steps.obs))) % self.size
        for name, column in steps._asdict().items():
            getattr(self, name)[rows] = column
        self.added += len(rows)

    def sample(self, config: Config, gamma: float, limits: tuple[float, float], rng: Generator) -> Batch:
        """n-step returns. Watkins's cut ends one before a non-greedy action, so they are the greedy policy's."""
        count = config.round_updates * config.batch_size
        ages = rng.random(count) ** config.recency * min(self.added, self.size)
        starts = self.added - 1 - ages.astype(int)
        ahead = np.arange(config.n_step)
        window = starts[:, None] + ahead * config.num_envs  # [count, n]
        following = window + config.num_envs
        window %= self.size
        stops = self.ended[window] | self.non_greedy[following % self.size] | (following >= self.added)
        stops[:, -1] = True
        last = stops.argmax(1)
        rewards = self.reward[window].clip(*limits) * gamma**ahead * (ahead <= last[:, None])
        first = window[:, 0]
        final = window[np.arange(count), last]
        discount = gamma ** (last + 1) * ~self.terminated[final]  # a time limit is no ending: bootstrap past it
        return Batch(self.obs[first], self.action[first], rewards.sum(1), self.next_obs[final], discount)


def top_two(pair: ndarray, newcomer: ndarray) -> ndarray:
    """The runner-up and the record."""
    return np.sort([*pair, newcomer], 0)[1:]


class Normaliser(gym.wrappers.utils.RunningMeanStd):
    """The network sees standardised observations and counts rewards in its own unit, so the environment's cancel.

    What only one round has ever shown may be an outlier, so ranges go by the runner-up among the rounds.
    """

    SAVED = "mean var count scale clip reach centre payouts unit endless"
    endless = True  # until an episode terminates

    def __init__(self, obs_size: int, device: str) -> None:
        super().__init__(epsilon=0, shape=obs_size)
        self.tensor = partial(torch.as_tensor, dtype=torch.float32, device=device)
        self.scale = OBS_SCALE
        self.clip = OUTLIER
        self.reach = np.zeros((2, obs_size))  # of the observations, from their mean
        self.centre = 0.0  # a typical reward
        self.payouts = np.zeros(2)  # the rewards' reach from it
        self.unit = 1.0

    def observe(self, steps: Steps) -> None:
        if not self.count:
            self.mean[:] = np.median(steps.obs, 0)
            self.centre = float(np.median(steps.reward))
        self.reach = top_two(self.reach, abs(steps.obs - self.mean).max(0))
        reach = self.reach[0]
        self.update(steps.obs.clip(self.mean - reach, self.mean + reach))
        self.var = np.maximum(self.var, (reach / MAX_REACH) ** 2)
        rewards = steps.reward
        if steps.terminated.any():
            self.endless = False
            rewards = np.append(rewards, 0)  # an ending pays 0 ever after
        self.payouts = top_two(self.payouts, abs(rewards - self.centre).max())

    def reward_limits(self) -> tuple[float, float]:
        reach = OUTLIER * self.payouts[0] or inf
        return self.centre - reach, self.centre + reach

    def standardiser(self) -> Callable:
        mean = self.tensor(self.mean)
        gain = self.tensor(self.scale / np.sqrt(np.where(self.var, self.var, inf)))
        limit = (gain * self.tensor(self.reach[0])).clamp(self.scale * self.clip)  # what is real is never clipped
        return lambda obs: (self.tensor(obs) - mean).mul_(gain).clamp_(-limit, limit)

    def normalise(self, batch: Batch, offset: float) -> Batch:
        standardise = self.standardiser()
        obs, action, reward, next_obs, discount = batch
        reward = (reward - (1 - discount) * offset) / self.unit
        return Batch(standardise(obs), action, self.tensor(reward), standardise(next_obs), self.tensor(discount))


# ==== Part II: running it =============================================================================================

FORMAT = 5  # of checkpoint.pt
OLD = "For format 1, which release 0.1.0 wrote, run docs/formats/upgrade.py on the folder."
DEFAULT_RUN = "runs/default"
FILES = "checkpoint.pt config.json episodes.csv curve.png evaluation.json policy.onnx policy-*.onnx"
COLUMNS = "episode,step,return,length,epsilon,seconds,loss,predicted"
TIME_LIMIT = 10_000  # steps, for an environment that has no limit of its own
TRIAL_SEED = 2**29  # of --stop-at's episodes; far from play.py's 0, 1, 2...
EVALUATION_SEED = 10**9
BAR = "{percentage:3.0f}%|{bar}| {remaining} left{desc}"
SUMMARY = "The policy, greedy over {} episodes: mean {mean:.5g}, std {std:.3g}, worst 5% {worst_5_percent:.5g}."

State = dict[str, Any]


class UserError(Exception):
    """A mistake that the user can fix, reported without a traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_finite(arrays: Any) -> None:
    for values in arrays:
        require(np.isfinite(values).all(), "The environment gave NaN or infinity. Fix it, and add --resume.")


def say(text: str) -> None:
    try:
        tqdm.write(text)
    except OSError:  # the reader has gone, as after `| head`, which is no reason to lose the work
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


# ---- Environments ----------------------------------------------------------------------------------------------------


def make_env(name: str, kwargs: State) -> Any:
    """With flat observations and a time limit. Gymnasium's checker names any rule that the environment breaks."""
    if "" not in sys.path:
        sys.path.append("")  # the working folder
    try:
        env: Any = gym.make(name, **kwargs)
    except (gym.error.Error, ImportError, TypeError, ValueError, AssertionError) as error:
        raise UserError(f"Cannot make {name}: {error}\nCheck --env, --env-kwargs and any gym.register.") from error
    for key, parameter in inspect.signature(type(env.unwrapped)).parameters.items():
        mistyped = isinstance(parameter.default, bool) and isinstance(kwargs.get(key), str)  # any text counts as true
        require(not mistyped, f"--env-kwargs {key} must be true or false.")
    if not (kwargs.get("max_episode_steps") or env.spec.max_episode_steps):
        env = gym.wrappers.TimeLimit(env, TIME_LIMIT)
    with suppress(NotImplementedError):
        if env.observation_space.is_np_flattenable:
            return gym.wrappers.FlattenObservation(env)
    raise UserError("The observations hold free text, or vary in size. Keep the rest with a wrapper.")


def measure_spaces(env: Any, config: Config, transitions: int) -> Spaces:
    """Refuses an environment, or a replay of so many `transitions`, that is past our limits."""
    actions = env.action_space
    require(isinstance(actions, gym.spaces.Discrete), f"Actions must be Discrete. Number {actions} with a wrapper.")
    size = env.observation_space.shape[0]
    count = int(actions.n)
    require(size <= 2000 and count <= 1000, "Too large: the limits are 2000 observed values and 1000 actions.")
    kind = np.dtype(bool if isinstance(env.env.observation_space, gym.spaces.Discrete) else env.observation_space.dtype)
    stored = 2 * size * min(kind.itemsize, 4) + 19  # bytes
    drawn = 32 * (size + count + config.hidden + config.n_step + config.levels * config.target_levels)  # at most
    need = transitions * stored + config.round_updates * config.batch_size * drawn
    require(need <= 8e9, f"This needs {need / 1e9:.0f} GB, of 8 allowed. Lower --buffer-size or --batch-size.")
    return Spaces(size, count, int(actions.start), kind.name if kind.itemsize == 1 else "float32")


# ---- The run ---------------------------------------------------------------------------------------------------------


def pack(part: Any, rows: int | None = None) -> Any:
    """As tensors and plain values, which torch.load can read without running any code."""
    if hasattr(part, "SAVED"):
        return {name: pack(getattr(part, name), rows) for name in part.SAVED.split()}
    if isinstance(part, ndarray):
        return torch.from_numpy(part[:rows])
    return part.state_dict() if hasattr(part, "state_dict") else part


def unpack(part: Any, state: Any) -> Any:
    """Undoes `pack`, in place where it can. What an older format lacks keeps its first value."""
    if hasattr(part, "SAVED"):
        for name in part.SAVED.split():
            if name in state:
                setattr(part, name, unpack(getattr(part, name), state[name]))
    elif isinstance(part, ndarray):
        part[: len(state)] = state
    elif hasattr(part, "load_state_dict"):
        part.load_state_dict(state)
    else:
        return state
    return part


class Run:
    """All that a run is: the agent, its replay, the environments and the log."""

    SAVED = "agent actor replay seconds best stretch tested_step"

    def __init__(self, config: Config, envs: list[gym.Env], spaces: Spaces) -> None:
        self.config = config
        self.spaces = spaces
        self.agent = Agent(spaces, config)
        self.actor = Actor(envs)
        self.replay = Replay(spaces, config.buffer_size)
        self.log: list = []  # a row of COLUMNS for each episode
        self.seconds = 0.0
        self.best: State = {}  # a snapshot from the end of the best stretch of training
        self.stretch: list[float] = []  # the present one's greedy returns
        self.tested_step = 0  # of the latest failed try at --stop-at

    def table(self, start: int = 0) -> ndarray:
        return np.rec.fromarrays(np.reshape(self.log[start:], (-1, 8)).T, names=COLUMNS)

    def finite(self) -> bool:
        return all(weight.sum().isfinite() for weight in self.agent.online.parameters())

    def snapshot(self) -> State:
        """The agent, and a few of its outputs, by which an exporter can tell that it has rebuilt this very network."""
        steps = self.replay.added
        obs = torch.tensor(self.replay.obs[: steps : 1 + steps // 8])
        return dict(agent=pack(self.agent), config=vars(self.config), step=steps, probe=[obs, *self.agent.predict(obs)])

    def evaluate(self, seed: int, count: int, seconds: float, steps: float) -> list[float]:
        """Greedy returns. It gives up after `seconds`, or on an episode of `steps`."""
        act = self.agent.policy(self.agent.average)
        deadline = time.monotonic() + seconds
        returns: list[float] = []
        for i in range(count):
            episode = Episode(self.actor.envs[0], seed + i)
            while not episode.ended:
                if time.monotonic() > deadline or len(episode.actions) > steps:
                    return returns
                episode.step(*act([episode]))
            returns.append(episode.total)
        return returns

    def passed(self) -> bool:
        """Whether the policy meets --stop-at. Tried if a recent episode met it and the steps have grown by a tenth."""
        goal = self.config.stop_at
        steps = self.replay.added
        if goal is None or steps <= 1.1 * self.tested_step or all(self.table(-20)["return"] < goal):
            return False
        returns = self.evaluate(TRIAL_SEED, 100, inf, steps + TIME_LIMIT)
        self.restore_episodes(list(map(pack, self.actor.episodes)))
        if len(returns) == 100 and np.mean(returns) >= goal:
            say("The policy meets --stop-at. To train on, use --resume --stop-at none.")
            return True
        self.tested_step = steps
        return False

    def drop_episodes(self) -> None:
        self.actor.episodes = []
        newest = self.replay.added - 1 - np.arange(self.config.num_envs)
        self.replay.ended[newest % self.replay.size] = True

    def restore_episodes(self, saved: list[State]) -> None:
        """Runs them again, from their seeds and actions."""
        self.actor.episodes = []
        for env, state in zip(self.actor.envs, saved, strict=False):
            episode = Episode(env, state["seed"])
            for action in state["actions"]:
                if not episode.ended:
                    episode.step(action)
            if episode.ended or episode.total != state["total"] or not np.array_equal(episode.obs, state["obs"]):
                say("This environment does not replay exactly from a seed, so the run goes on with fresh episodes.")
                return self.drop_episodes()
            self.actor.episodes.append(unpack(episode, state))

    def save(self, out: Path) -> None:
        rest = dict(
            format=FORMAT,
            spaces=tuple(self.spaces),
            replay=pack(self.replay, self.replay.added),  # the rows in use
            rng=self.agent.rng.bit_generator.state,
            envs=list(map(pack, self.actor.episodes)),
            log=pack(np.array(self.log)),
        )
        with replacing(out / "checkpoint.pt") as file:
            torch.save(pack(self) | self.snapshot() | rest, file)
            (out / "evaluation.json").unlink(missing_ok=True)  # it describes the policy before this one
        write_json(out / "config.json", vars(self.config))
        with forgiven(), replacing(out / "episodes.csv") as file:  # whole from the log, so that no row can repeat
            np.savetxt(file, self.table(), "%d,%d,%.10g,%d,%.4g,%.3f,%.4g,%.5g", header=COLUMNS, comments="")

    def load(self, state: State) -> None:
        require(state["spaces"][:3] == self.spaces[:3], "The environment's observations or actions have changed.")
        unpack(self, state)
        self.agent.rng.bit_generator.state = state["rng"]
        self.log = state["log"].tolist()
        self.restore_episodes(state["envs"])


# ---- Files -----------------------------------------------------------------------------------------------------------


@contextmanager
def replacing(path: Path) -> Iterator:
    """A file that takes the name `path` only once it is whole and on the disk."""
    scratch = path.with_name(f".{path.name}.tmp")
    try:
        with scratch.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as a RuntimeError
        with suppress(OSError):
            scratch.unlink()
        raise UserError(f"Cannot write {path}: {error}. Is the disk full, or the file open or read-only?") from None


@contextmanager
def forgiven() -> Iterator:
    """For a file that the run can do without. Windows cannot replace one that Excel has open."""
    try:
        yield
    except UserError as error:
        say(f"warning: {error}")


def write_json(path: Path, values: State) -> None:
    with forgiven(), replacing(path) as file:
        file.write(json.dumps(values, indent=2).encode())


def migrate(state: State) -> None:
    """Formats 2 to 4 as today's, with the same policies and transitions."""
    config = state["config"]
    replay = state["replay"]
    replay["non_greedy"] = replay["strayed"]
    if "last_obs" in replay:  # the ring was longer, and took a next observation from the environment's next row
        stride, size, added = config["num_envs"], config["buffer_size"], replay["added"]
        replay["next_obs"] = replay["obs"].roll(-stride, 0)
        for step, obs in replay["last_obs"].items():
            replay["next_obs"][step % (size + stride)] = torch.tensor(np.frombuffer(obs, np.float32))
        rows = torch.arange(added)[-size:].roll(added) % (size + stride)
        for name in Steps._fields:
            replay[name] = replay[name][rows]
    if keeper := state.get("keeper"):
        state["best"] = keeper["agent"] and keeper | {"config": config}
    for snapshot in filter(None, [state, state["best"]]):
        agent, stored = snapshot["agent"], snapshot["config"]
        if keeper:  # format 2 had other names
            agent["normaliser"] = agent["units"] | {"unit": agent["units"]["reward"]}
            agent["rounds"] = agent["updates"] // config["round_updates"]
        agent["normaliser"] |= dict(scale=stored["obs_scale"], clip=stored["obs_clip"])
    state["actor"] = {"timeouts": 0}  # or a trained policy would start out as if lost


def load_checkpoint(path: Path) -> State:
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load misses a flipped bit, even one that marks a tensor a folder
            if archive.testzip() or any(entry.external_attr & 0x10 for entry in archive.infolist()):
                raise ValueError
        state = torch.load(path, map_location="cpu", weights_only=True)
        version = state["format"]
        if 1 < version < FORMAT:
            migrate(state)
    except Exception:  # damage shows as any of a dozen types
        raise UserError(f"{path} is missing, damaged or not ours. Restore a copy, or use --overwrite. {OLD}") from None
    require(1 < version <= FORMAT, f"{path} has format {version}. Upgrade iqn.py if that is over {FORMAT}. {OLD}")
    return state


def draw_curve(log: ndarray, path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import, and needed only here

    greedy = log[log["epsilon"] == 0]
    size = 1 + len(greedy) // 50
    groups = greedy[len(greedy) % size :].reshape(-1, size)
    figure = Figure()
    axes = figure.add_subplot(xlabel="steps", ylabel="return", title="The greedy episodes' mean, over all episodes")
    axes.plot(log["step"], log["return"], ".", color="0.85")
    axes.plot(groups["step"].mean(1), groups["return"].mean(1), ".-")
    with forgiven(), replacing(path) as file:
        figure.savefig(file)


# ---- Training --------------------------------------------------------------------------------------------------------


@contextmanager
def held_signals() -> Iterator[list]:
    """Holds back Ctrl-C, SIGTERM and SIGHUP until the block ends. Yields a list of those that have come, and when."""
    caught: list = []

    def catch(number: int, _: object) -> None:
        caught.append((number, time.monotonic()))
        if caught[-1][1] > caught[0][1] + 10:  # asked again, and long after: the environment must have hung
            raise KeyboardInterrupt

    with ExitStack() as stack:
        with suppress(ValueError, AttributeError):  # no signal arrives off the main thread, and Windows has no SIGHUP
            for name in "SIGINT", "SIGTERM", "SIGHUP":
                number = getattr(signal, name)
                if name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    stack.callback(signal.signal, number, signal.signal(number, catch))
        yield caught
    if caught:
        raise KeyboardInterrupt(caught[0][0])


def open_run(out: Path, resume: bool, overwrite: bool, settings: State, stack: ExitStack) -> Run:
    """A new run or the stored one. Until `stack` closes, its folder is locked, its environments open, torch tuned."""
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    stack.callback(torch.set_flush_denormal, sys.float_info.min / 2 == 0)  # torch has no getter for this
    stack.enter_context(torch.inference_mode(False))  # gradients, even under a caller's no_grad
    torch.set_num_threads(1)  # at this size more threads only wait for each other
    torch.set_flush_denormal(True)  # Adam's moments for an idle unit decay into denormals, slow on many CPUs
    files = [file for pattern in FILES.split() for file in out.glob(pattern)]
    state = load_checkpoint(out / "checkpoint.pt") if resume and files else {}
    require(not resume or not overwrite, "--resume is not allowed with --overwrite.")
    require(resume or overwrite or not files, f"{out} holds a run. Add --resume or --overwrite, or change --out.")
    require(state or settings or not resume, f"{out} has no checkpoint yet. Repeat the command that began the run.")
    config = configure(settings, state.get("config", {}))
    envs = [stack.enter_context(make_env(config.env, config.env_kwargs)) for _ in range(config.num_envs)]
    spaces = measure_spaces(envs[0], config, 0 if state else config.buffer_size)
    try:
        stack.enter_context(filelock.FileLock(out / ".lock", timeout=0))
    except OSError as error:
        raise UserError(f"Another trainer has this folder, or it cannot be written ({error}). Change --out.") from None
    run = Run(config, envs, spaces)
    if state:
        run.load(state)
    elif files:
        aside = Path(tempfile.mkdtemp(prefix=time.strftime("before-overwrite-%Y%m%d-%H%M%S-"), dir=out))
        for file in files:
            file.rename(aside / file.name)
        say(f"The old run is now in {aside}.")
    return run


class Result(NamedTuple):
    log: ndarray  # episodes.csv, with the same names
    evaluation: State  # evaluation.json


def train(out: str | Path = DEFAULT_RUN, resume: bool = False, overwrite: bool = False, **settings: Any) -> Result:
    """Trains into the folder `out`, until the budget, --stop-at or a signal. `settings` are fields of Config."""
    out = Path(out)
    with ExitStack() as stack:
        run = open_run(out, resume, overwrite, settings, stack)
        config, replay, log = run.config, run.replay, run.log
        on_disk = 0 if settings else replay.added  # an unchanged run keeps its bytes, so its export stays current
        next_save = 0.0
        with held_signals() as caught, tqdm(total=1, bar_format=BAR, leave=False, disable=None) as bar:
            say(f"Training on {config.env}, from step {replay.added:,}.")
            try:
                while not (caught or run.passed()):
                    before = replay.added
                    progress = max(len(log) / (config.episodes or inf), before / (config.steps or inf))
                    if progress >= 1:
                        break
                    bar.update(progress - bar.n)

                    began = time.monotonic()
                    learned = train_round(run.agent, run.actor, replay)
                    require(run.finite(), "The loss became NaN or infinite. Any checkpoint is unharmed; lower --lr.")
                    run.seconds += time.monotonic() - began

                    for step, episode in run.actor.finished:
                        length = len(episode.actions)
                        epsilon = episode.epsilons / length
                        log.append((len(log) + 1, before + step, episode.total, length, epsilon, run.seconds, *learned))
                        if not epsilon:
                            run.stretch.append(episode.total)
                    if replay.added // 10_000 > before // 10_000:
                        if len(run.stretch) >= 20:
                            if not run.best or np.mean(run.stretch) >= np.mean(run.best["returns"]):
                                run.best = deepcopy(run.snapshot()) | {"returns": run.stretch}
                            bar.desc = f", return {np.mean(run.stretch):.4g}"
                            run.stretch = []
                        if "glibc" in platform.libc_ver():
                            ctypes.CDLL(None).malloc_trim(0)  # Box2D's small leaks strand gigabytes of freed tensors
                    if began >= next_save:
                        with forgiven():
                            run.save(out)
                        next_save = began + max(10, 20 * (time.monotonic() - began))  # at most 5% of the time
            except BaseException:
                run.drop_episodes()  # they are part of the way through a round
                raise
            finally:
                if replay.added > on_disk and run.finite():
                    run.save(out)
                    say(f"Saved {replay.added:,} steps in {out}. --resume continues the run.")
                    draw_curve(run.table(), out / "curve.png")
        return Result(run.table(), conclude(run, out))


def conclude(run: Run, out: Path) -> State:
    """Evaluates the policy, and says what the user should know of the run."""
    if not run.agent.experience:
        say("warning: no update was made, so the policy is untrained. It needs more steps, or rewards that differ.")
    if TIME_LIMIT in run.table()["length"]:
        say("Episodes were cut at the default time limit. --env-kwargs max_episode_steps=N sets another.")
    count = run.config.eval_episodes
    seconds = inf if count else max(run.seconds, 10)
    returns = run.evaluate(EVALUATION_SEED, 100 if count is None else count, seconds, inf)
    if not returns:
        say("The policy was not evaluated. --resume --eval-episodes N waits for N episodes.")
        return {}
    require_finite(returns)
    mean = np.mean(returns)
    std = np.std(returns)
    worst = np.mean(sorted(returns)[: math.ceil(len(returns) / 20)])
    evaluation = dict(step=run.replay.added, mean=mean, std=std, worst_5_percent=worst, returns=returns)
    say(SUMMARY.format(len(returns), **evaluation))
    if run.best and np.mean(run.best["returns"]) - mean > np.std(run.best["returns"]) + std:
        say("That is well below its best stretch. export_onnx.py --best takes that policy.")
    write_json(out / "evaluation.json", evaluation)
    return evaluation


# ---- Settings and flags ----------------------------------------------------------------------------------------------

FIXED = "seed env env_kwargs algo hidden cosines gamma num_envs buffer_size"  # once a run has begun
RANGES = {  # of the settings, and of the risk measures' numbers
    "episodes steps lr_steps buffer_size batch_size": (1, 1e15),
    "eval_episodes seed gamma_steps warmup_steps kappa mean_weight": (0, 2**32),
    "hidden cosines levels target_levels policy_levels n_step recency num_envs round_ticks round_updates": (1, 4096),
    "gamma epsilon": (0, 1),
    "lr target_rate cvar": (1e-8, 1),
    "entropic": (1e-20, 1e20),
    "wang pow": (-100, 100),
    "cpw": (0.28, 10),  # below that it is not monotone
}


def check_range(name: str, value: Any) -> None:
    for names, (low, high) in RANGES.items():
        require(name not in names.split() or low <= value <= high, f"{name} must be from {low} to {high}, not {value}.")


def clean(name: str, value: Any) -> Any:
    """A setting in its range, and in the plain types that a checkpoint holds."""
    kind: Any = Config.__annotations__.get(name)
    require(kind, f"There is no setting {name}. See --help.")
    with suppress(TypeError, ValueError):
        if kind is dict:
            value = dict(value)  # the flag gives pairs
        plain = json.loads(json.dumps(value, default=np.generic.item))
        if isinstance(plain, int | float):
            check_range(name, plain)
            plain = int(plain) if issubclass(int, kind) and plain % 1 == 0 else float(plain)
        if plain == value and isinstance(plain, kind):
            return "".join(plain.lower().split()) if name in ("algo", "risk", "device") else plain
    raise UserError(f"{name} must be plain data of type {inspect.formatannotation(kind)}, not {value!r}.")


def configure(typed: State, stored: State) -> Config:
    """The typed settings, checked, and laid over a run's stored ones or else over the defaults."""
    typed = {name: clean(name, value) for name, value in typed.items()}
    for name in typed.keys() & FIXED.split() & stored.keys():
        require(
            typed[name] == stored[name], f"{name} is fixed at {stored[name]} in this run. Drop it, or change --out."
        )
    if "episodes" in typed or "steps" in typed:  # a typed budget replaces the whole of the old one
        typed = {"episodes": None, "steps": None} | typed
    known = {name: stored[name] for name in stored if name in Config.__annotations__}
    config = Config(**known | typed)
    require(config.algo in ("iqn", "ddqn"), "--algo must be iqn or ddqn.")
    if typed.get("risk", "neutral") != "neutral":
        require(config.algo == "iqn", "--risk needs --algo iqn: ddqn learns only the mean return.")
        name, _, eta = config.risk.partition(":")
        known_risk = name in ("entropic", *DISTORTIONS) and isinstance(literal(eta), int | float)
        require(known_risk, "--risk must be neutral, entropic:T, cvar:X, wang:X, cpw:X or pow:X.")
        check_range(name, float(eta))
    config.device = config.device.replace("auto", "cpu")
    try:
        if config.device != "cpu":
            torch.ones(1).cuda(config.device)
    except Exception:  # a missing GPU, an old driver and an old card each fail in their own way
        require("device" not in typed, "That --device is not available. Use cpu, or check the driver.")
        say("This machine has no usable cuda, so the run continues on the CPU.")
        config.device = "cpu"
    return config


def literal(text: str) -> Any:
    """A number, true, false, none, JSON or else plain text."""
    for read in int, float, json.loads:
        with suppress(ValueError):
            return read(text)
    require(not text.startswith(("[", "(", "{")), f'Write {text} as JSON, such as [1, "a"].')
    return {"true": True, "false": False, "none": None}.get(text.lower(), text)


def key_value(text: str) -> tuple:
    key, _, value = map(str.strip, text.partition("="))
    require(key and value, f"{text!r} is no KEY=VALUE, such as enable_wind=true.")
    return key, literal(value)


def parse_flags(argv: list[str] | None = None) -> State:
    """The flags, with only those settings that were typed: the rest come from defaults or from a checkpoint."""
    parser = argparse.ArgumentParser(usage="%(prog)s [flags]", allow_abbrev=False, argument_default=argparse.SUPPRESS)
    add = parser.add_argument
    add("--out", help=f"the run folder (default: {DEFAULT_RUN})")
    add("--resume", action="store_true", help="continue the run in --out, with its stored settings")
    add("--overwrite", action="store_true", help="set the run in --out aside, and start anew")
    comments = dict(re.findall(r"(?m)^    (\w+): .*  # (.*)", Path(__file__).read_text("utf-8")))
    for name, default in vars(Config()).items():
        options: State = dict(type=str.strip if isinstance(default, str) else literal)
        if name == "env_kwargs":
            options = dict(type=key_value, nargs="+", action="extend")
        add("--" + name.replace("_", "-"), help=f"{comments.get(name, '')} (default: {default})", **options)
    return vars(parser.parse_args(argv))


@contextmanager
def as_program() -> Iterator:
    """In a program, a user's mistake costs a line or two and not a traceback."""
    with suppress(AttributeError):  # a notebook's output has no such settings
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)  # type: ignore[union-attr]
    try:
        yield
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt as stop:
        sys.exit(128 + max(stop.args, default=signal.SIGINT))


@as_program()
def main() -> None:
    flags = parse_flags()
    random.seed(str(flags.get("seed", 0)))  # for an environment that draws from these, and not from its np_random
    np.random.seed(random.getrandbits(32))
    train(**flags)


if __name__ == "__main__":
    main()
