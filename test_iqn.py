"""Every expected value here is worked by hand or known from the environment, never copied from a run."""

import csv
import inspect
import io
import itertools
import json
import math
import os
import random
import runpy
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, redirect_stdout
from operator import attrgetter
from pathlib import Path
from unittest.mock import Mock

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import gymnasium as gym
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from PIL import Image, ImageSequence

import export_onnx
import iqn
import play
from bench import ablate, exact, scoring, tasks
from bench.second_device import SecondDevice

ROOT = Path(__file__).parent
SHIPPED = ROOT / "docs" / "policy.onnx"
HEADLESS = {name: value for name, value in os.environ.items() if "DISPLAY" not in name} | {"SDL_VIDEODRIVER": "dummy"}


# ---- Environments with known answers -----------------------------------------------------------------------------


class Bandit(gym.Env):
    """One step. `game` names what each action pays."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)
    metadata = {"render_modes": ["rgb_array"]}  # promised, though the constructor takes no render_mode

    def __init__(self, game="gamble", unit=1.0):
        self.game, self.unit = game, unit

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        rng = self.np_random
        reward = {
            "gamble": lambda: rng.choice([-2.0, 6.0]) if action else 1.0,  # a mean of 2 against a sure 1
            "skewed": rng.exponential,
            "endless": lambda: 1.0,
            "silent": lambda: 0.0,
            "unseeded": lambda: random.random() + np.random.rand(),
            "faulty": lambda: math.nan if rng.random() < 0.002 else 1.0,
            "broken": lambda: 1 / 0,
        }[self.game]()
        obs = np.full(1, math.inf if self.unit == 0 else 1, np.float32)
        return obs, reward * self.unit, self.game not in ("endless", "unseeded"), False, {}


class Cue(gym.Env):
    """Shows a cue of -1, 0 or 1, in one of several kinds of observation, and pays for the action equal to it."""

    action_space = spaces.Discrete(3, start=-1)
    KINDS = {
        "float64": (spaces.Box(-np.inf, np.inf, (2, 1), np.float64), lambda cue: np.array([[5e3 + 1e3 * cue], [7.0]])),
        "tiny": (spaces.Box(-1, 1, (1,)), lambda cue: np.array([1e-6 * cue], np.float32)),
        "discrete": (spaces.Discrete(3, start=4), lambda cue: cue + 5),
        "tuple": (spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)]), lambda cue: (1, cue + 1)),
        "dict": (
            spaces.Dict(a=spaces.MultiBinary(2), b=spaces.Box(-1, 1, (1,))),
            lambda cue: {"a": np.ones(2, np.int8), "b": np.array([cue], np.float32)},
        ),
        "text": (spaces.Text(1, charset="abc"), lambda cue: "abc"[cue + 1]),
        "image": (spaces.Box(0, 255, (84, 84, 3), np.uint8), None),
        "sequence": (spaces.Sequence(spaces.Discrete(2)), None),
    }

    def __init__(self, kind):
        self.observation_space, self.show = self.KINDS[kind]

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(-1, 2))
        return self.show(self.cue), {}

    def step(self, action):
        assert type(action) is int and action in (-1, 0, 1)
        return self.show(self.cue), float(action == self.cue), True, False, {}


class Quirky(gym.Env):
    """Shows a coin and pays 1 for naming it, for `length` steps. `quirk` is something that people's environments do."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)
    metadata = {"render_modes": ["rgb_array"]}
    open, steps = 0, 0  # over all instances

    def __init__(self, quirk="", length=5, render_mode=None):
        assert not (quirk == "single" and Quirky.open), "the rig is in use"
        Quirky.open += quirk == "single"
        self.quirk, self.length, self.render_mode = quirk, length, render_mode
        if quirk == "multi":
            self.action_space = spaces.MultiDiscrete([2, 3], start=[0, 1])
        if quirk == "binary":
            self.action_space = spaces.MultiBinary(2)
        if quirk == "bytes":
            self.action_space = spaces.Discrete(2, dtype=np.uint8)
        if quirk == "fractions":
            self.observation_space = spaces.Box(-1, 1, (2,), int)
        if quirk == "text":
            self.observation_space = spaces.Dict(mission=spaces.Space())
        if quirk == "no seed":
            self.reset = lambda: None

    def show(self):
        self.coin = int(self.np_random.integers(2))
        still = {"still": 1e-7 * self.np_random.normal(), "moved": 0.01}.get(self.quirk, 0)
        return np.array([self.coin, still], np.float32)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show() if self.quirk == "no info" else (self.show(), {})

    def step(self, action):
        self.time += 1
        Quirky.steps += 1
        reward, obs, done = float(action == self.coin), self.show(), self.time == self.length
        rare = self.quirk if Quirky.steps == 700 else ""
        if rare == "raises":
            raise OSError("the cable fell out")
        return {
            "four values": (obs, reward, done, {}),
            "array reward": (obs, np.array([reward, 0]), done, False, {}),
            "numpy flags": (obs, reward, np.bool(done), np.False_, {}),
            "until wrong": (obs, reward, not reward, False, {}),
            "short": (obs[:1], reward, done, False, {}),
            "late shape": (obs[: 1 if self.time == 4 else 2], reward, done, False, {}),
        }.get(self.quirk) or (
            obs + 1e6 * (rare == "freak obs"),
            reward + 1e6 * (rare == "freak reward"),
            done,
            False,
            {},
        )

    def render(self):
        return {"single": "a coin", "floats": np.full((10, 10, 3), 0.8)}.get(self.quirk)

    def close(self):
        Quirky.open -= self.quirk == "single"


@pytest.fixture(autouse=True)
def no_quirky_steps_yet():
    Quirky.steps = 0


def wrapped_lander():
    return gym.wrappers.RecordEpisodeStatistics(gym.make("LunarLander-v3"))


QUIRKY = "test_iqn:Quirky-v0"
gym.register("Quirky-v0", Quirky)
gym.register("Wrapped-v0", wrapped_lander)
gym.register("Bandit-v0", Bandit)
gym.register("Cue-v0", Cue)
BANDIT, CUE, SHOP = "test_iqn:Bandit-v0", "test_iqn:Cue-v0", "bench.tasks:Shop-v0"


def train(out, *flags):
    return iqn.train(**iqn.parse_flags(["--out", str(out), *map(str, flags)]))


def fly(source, *flags):
    (summary,) = play.play(play.parse_flags([str(source), *map(str, flags)]))
    return summary


def script(name, *flags, **options):
    command = [sys.executable, ROOT / name, *map(str, flags)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=900, **options)


def trained(steps, **settings):
    """The graph that would be exported."""
    with tempfile.TemporaryDirectory() as out:
        iqn.train(out, **{"env": BANDIT, "steps": steps, "eval_episodes": 0} | settings)
        state = checkpoint(Path(out))
    return export_onnx.rebuild(state, iqn.Spaces(*state["spaces"]))


def learned(steps, **settings):
    """(action, q, quantiles) at the start of an episode, after training."""
    graph = trained(steps, **settings)
    obs, _ = iqn.make_env(graph.agent.config.env, graph.agent.config.env_kwargs).reset(seed=0)
    return [output[0].numpy() for output in graph(torch.tensor(obs[None]))]


def checkpoint(run):
    return torch.load(run / "checkpoint.pt", weights_only=True)


def log(run):
    with (run / "episodes.csv").open() as file:
        return [row | {"seconds": None} for row in csv.DictReader(file)]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*.*")}


def assert_same_run(one, other):
    a, b = checkpoint(one), checkpoint(other)
    torch.testing.assert_close(a["agent"]["optimiser"]["state"], b["agent"]["optimiser"]["state"], rtol=0, atol=0)
    for part in "online", "target", "average", "normaliser", "average_offset":
        torch.testing.assert_close(a["agent"][part], b["agent"][part], rtol=0, atol=0)
    assert log(one) == log(other) != []


@pytest.fixture(scope="session")
def short_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("short") / "my café run"
    train(out, "--env", "CartPole-v1", "--steps", 1500)
    export_onnx.export(out)
    return out


@pytest.fixture
def run(short_run, tmp_path):
    return shutil.copytree(short_run, tmp_path / "my café run")


@pytest.fixture(scope="session")
def lander(tmp_path_factory):
    """The README's commands, from an empty folder."""
    folder = tmp_path_factory.mktemp("lander")
    for name, *flags in ("iqn.py", "--episodes", 1000), ("export_onnx.py",):
        result = script(name, *flags, cwd=folder)
        assert (result.returncode, result.stderr) == (0, "")
    return folder / "runs" / "default"


# ---- The algorithm -----------------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("levels", "kappa", "expected"),
    [([0.2, 0.7], 0, 2.0), ([0.2, 0.7], 1, 1.583333), ([0.0, 0.4], 0, 2.2), ([0.0, 0.4], 1, 1.766667)],
)
def test_loss_by_hand(levels, kappa, expected):
    predictions, targets = torch.tensor([[-1.0], [3.0]]), torch.tensor([[-3.0], [4.0], [2.0]])
    assert iqn.quantile_huber_loss(predictions, targets, torch.tensor(levels), kappa) == pytest.approx(expected / 2)


@pytest.mark.parametrize("kappa", [0, 0.3, 2])
def test_loss_against_a_plain_loop(kappa):
    torch.manual_seed(0)
    predictions, targets, levels, total = torch.randn(3, 7), torch.randn(5, 7), torch.rand(3), 0
    for row, i, j in itertools.product(range(7), range(3), range(5)):
        delta = float(targets[j, row] - predictions[i, row])
        huber = delta**2 / 2 / kappa if abs(delta) < kappa else abs(delta) - kappa / 2
        total += abs(float(levels[i]) - (delta < 0)) * huber
    assert iqn.quantile_huber_loss(predictions, targets, levels, kappa) == pytest.approx(total / 105, rel=1e-5)


def test_the_total_loss_adds_the_means_error():
    """The two fractions' own losses are 14/15 and 16/15, and the means are both 1 until the shift."""
    config, taus = iqn.Config(levels=2, mean_weight=0.5, kappa=0), torch.tensor([0.2, 0.7])
    predictions, targets = torch.tensor([[-1.0], [3.0]]), torch.tensor([[-3.0], [4.0], [2.0]])
    assert iqn.total_loss(predictions, targets, taus, config) == pytest.approx(2)
    shifted = iqn.total_loss(torch.zeros(2, 1), torch.full((1, 1), 3.0), taus, config)
    assert shifted == pytest.approx(3 * 0.9 + 0.5 * 2 * 9)


def test_ddqn_weighs_both_sides_alike():
    config, taus = iqn.Config(algo="ddqn", levels=2), torch.tensor([0.2, 0.7])
    for target in -3.0, 3.0:
        assert iqn.total_loss(torch.zeros(1, 1), torch.full((1, 1), target), taus, config) == 2 * 3**2


def test_network_is_the_papers_formula():
    network = iqn.Network(iqn.Spaces(3, 2, 0), iqn.Config(hidden=5, cosines=4))
    torch.nn.init.normal_(network.head)
    features, actions, levels = torch.randn(3, 5), torch.tensor([1, 0, 1]), torch.tensor([0.1, 0.8])
    quantiles = network(features, actions, levels)
    for k, row in itertools.product(range(2), range(3)):
        phi = network.embedding(torch.tensor([math.cos(math.pi * i * levels[k]) for i in range(4)])).relu()
        torch.testing.assert_close(quantiles[k, row], network.head[actions[row]] @ (features[row] * phi))


@pytest.mark.parametrize(
    ("risk", "levels", "expected"),
    [
        ("cvar:0.25", [0.2, 1], [0.05, 0.25]),
        ("wang:-1", [0.5, 0.841345], [0.158655, 0.5]),  # the normal table at -1, 0 and 1
        ("wang:2", [0.158655], [0.841345]),
        ("cpw:0.5", [0.36, 0.64], [0.6 / 1.96, 0.8 / 1.96]),
        ("pow:1", [0.25], [0.5]),
        ("pow:-2", [0.875], [0.5]),
    ],
)
def test_risk_measures_by_hand(risk, levels, expected):
    name, eta = risk.split(":")
    assert iqn.DISTORTIONS[name](torch.tensor(levels), float(eta)).tolist() == pytest.approx(expected, abs=1e-5)


def test_every_allowed_distortion_keeps_the_order_of_the_fractions():
    taus = torch.linspace(0.001, 0.999, 500, dtype=torch.float64)
    for names, ends in iqn.RANGES.items():
        for name, eta in itertools.product(iqn.DISTORTIONS.keys() & names.split(), ends):
            assert (iqn.DISTORTIONS[name](taus, eta).diff() >= 0).all(), (name, eta)


@pytest.mark.parametrize(("tolerance", "expected"), [(1e-3, 0), (4 / math.log(3), 4 * math.log(1.5, 3)), (500, 2)])
def test_the_entropic_measure_by_hand(tolerance, expected):
    """A coin for 0 or 4. In the middle case the mean of exp(-Z / T) is (1 + 1/3) / 2."""
    assert iqn.entropic(torch.tensor([0.0, 4.0]), tolerance) == pytest.approx(expected, abs=0.005)


def test_n_step_returns_across_termination_truncation_and_the_wrap():
    """Two environments, ten steps each, in a ring of 13. The first pays 1, 2, 3...; the second always pays 100."""
    config = iqn.Config(num_envs=2, n_step=3, recency=1)
    replay = iqn.Replay(iqn.Spaces(1, 10, 0), 13)
    for t in range(10):
        obs, ends = np.array([[t], [-t]]), np.array([t == 8, t == 5])
        terminated = ends & [False, True]
        next_obs = np.where(ends[:, None], obs + 0.5, obs + [[1], [-1]])
        non_greedy = np.array([False, t == 9])
        replay.add(iqn.Steps(obs, np.array([t, t]), np.array([t + 1, 100]), next_obs, terminated, ends, non_greedy))
    expected = {  # start: obs, rewards, next obs, discount
        8: (4, 5 + 3 + 1.75, 7, 0.125),
        12: (6, 7 + 4 + 2.25, 8.5, 0.125),  # over the wrap, and truncated, so it bootstraps from the last observation
        14: (7, 8 + 4.5, 8.5, 0.25),
        18: (9, 10, 10, 0.5),  # the newest
        9: (-4, 150, -4.5, 0),  # terminated
        11: (-5, 100, -4.5, 0),
        13: (-6, 175, -9, 0.125),
        15: (-7, 150, -9, 0.25),  # cut before the non-greedy step
        19: (-9, 100, -10, 0.5),  # which itself counts
    }
    obs, _, rewards, next_obs, discounts = replay.sample(config, 0.5, (0, 100), np.random.default_rng(0))
    drawn = set(zip(obs[:, 0], rewards, next_obs[:, 0], discounts, strict=True))
    assert len(drawn) == 13 and drawn >= set(expected.values())
    assert set(obs[:, 0]) == {-3, *range(4, 10), *range(-9, -3)}  # the 13 that are left
    assert replay.sample(config, 0.5, (0, 20), np.random.default_rng(0)).reward.max() == 35  # clipped one by one


def two_action_agent(**settings):
    """Its target network values action 0 at 1 for sure, and action 1 at 8τ - 2: a mean of 2, but often below 0."""
    agent = iqn.Agent(iqn.Spaces(1, 2, 0), iqn.Config(hidden=2, **settings))
    for network in agent.online, agent.target:
        network.trunk = torch.nn.Identity()
        network.phi = lambda levels: torch.stack([torch.ones_like(levels), levels], 1)
        network.head.data = torch.tensor([[1.0, 0.0], [-2.0, 8.0]])
    return agent


NEXT = iqn.Batch(None, None, torch.tensor([10.0]), torch.ones(1, 2), torch.tensor([0.5]))


@pytest.mark.parametrize(
    ("risk", "expected"),
    [("neutral", [10, 12]), ("cvar:0.5", [10.5, 10.5]), ("entropic:1", [10.5, 10.5]), ("entropic:1e15", [10, 12])],
)
def test_the_risk_measure_picks_the_targets_action(risk, expected):
    targets = iqn.make_targets(two_action_agent(risk=risk), NEXT, torch.tensor([0.25, 0.75]))
    assert targets[:, 0].tolist() == expected


def test_one_network_chooses_and_the_other_values():
    agent = two_action_agent()
    agent.online.head.data[0, 0] = 50
    assert iqn.make_targets(agent, NEXT, torch.tensor([0.5])).item() == 10.5


def test_the_learning_rate_falls_as_one_over_the_steps_to_a_quarter(tmp_path):
    settings = dict(env=BANDIT, warmup_steps=0, lr=0.01, lr_steps=128, round_updates=3)
    for steps, lr, updates in (128, 0.01, 3), (256, 0.005, 6), (2560, 0.0025, 60):
        iqn.train(tmp_path, resume=True, steps=steps, **settings)
        optimiser = checkpoint(tmp_path)["agent"]["optimiser"]
        assert optimiser["param_groups"][0]["lr"] == pytest.approx(lr) and optimiser["state"][0]["step"] == updates


def test_the_discount_is_annealed_and_the_export_names_it(tmp_path):
    agent = two_action_agent(gamma=0.99, gamma_steps=1000)
    for agent.experience, expected in (10, iqn.FIRST_GAMMA), (500, 0.98), (5000, 0.99):
        assert agent.gamma() == pytest.approx(expected)
    assert (two_action_agent(gamma=0.5).gamma(), two_action_agent(gamma=1).gamma()) == (0.5, 1)
    iqn.train(tmp_path, env=BANDIT, steps=7000, gamma=0.999, gamma_steps=10_000)
    horizon = checkpoint(tmp_path)["agent"]["experience"] / 10
    assert 20 < horizon < 700 and play.Policy(export_onnx.export(tmp_path)).gamma == pytest.approx(1 - 1 / horizon)


@pytest.mark.parametrize(("length", "epsilon", "counted"), [(0, 0.5, 3), (5, 0.03, 5)])
def test_time_outs_raise_epsilon_and_slow_the_annealing(length, epsilon, counted, tmp_path, monkeypatch):
    """The same five steps, which end on the time limit or by themselves. If lost, rounds 4 to 8 count 0.4 to 0.8."""
    monkeypatch.setattr(iqn, "MEMORY", 5)
    monkeypatch.setattr(iqn, "START_EPSILON", 0)
    monkeypatch.setattr(iqn, "PATIENCE", 1280)
    rows = iqn.train(tmp_path, env=QUIRKY, env_kwargs={"length": length, "max_episode_steps": 5}, steps=1024).log
    assert rows["epsilon"][-32:].max() == pytest.approx(epsilon)
    assert checkpoint(tmp_path)["agent"]["experience"] == pytest.approx(128 * counted)


def test_an_exploring_episode_often_starts_at_random_and_a_greedy_one_never():
    episode, rng = iqn.Episode(iqn.make_env("bench.tasks:Wide-v0", {}), 0), np.random.default_rng(0)
    for episode.actions, epsilon, expected in ([], 0.01, 0.4), ([], 0, 0), ([3], 0.01, 0.01):
        chosen = np.array([episode.explore(-1, epsilon, rng) for _ in range(4000)])
        assert (chosen != -1).mean() == pytest.approx(expected, rel=0.3)


def test_a_random_action_is_held_for_a_zipf_number_of_steps():
    """Zipf's law with a power of 2 gives one step with chance 6 / π², and two with a quarter of that."""
    episode, rng = iqn.Episode(iqn.make_env("bench.tasks:Wide-v0", {}), 0), np.random.default_rng(0)
    for _ in range(30_000):
        episode.actions.append(episode.explore(-1, 1, rng))
    runs = np.array([len(list(run)) for _, run in itertools.groupby(episode.actions)])
    assert [(runs == 1).mean(), (runs == 2).mean()] == pytest.approx([0.608, 0.152], abs=0.025)
    episode.hold = 0
    assert {episode.explore(-1, 0, rng) for _ in range(100)} == {-1}


@pytest.mark.parametrize(
    ("path", "steps"),
    [([1, 1], 1), ([1, 2, 3, 1], 3), ([1, 2, 2], 10)],
    ids=["a wall", "a circle", "a pause on the way"],
)
def test_a_held_action_is_let_go_once_it_is_back_where_it_began(path, steps):
    """One step leads from state 0 to the path. There an action is drawn, to be held for ten steps."""
    moves = dict(itertools.pairwise([0, *path]))
    env = tasks.Finite(np.eye(4, dtype=np.float32), lambda state, _: [(1, moves.get(state), 0, False)], 1)
    episode = iqn.Episode(env, 0)
    episode.step(0)
    draws = Mock(random=lambda: 0, zipf=lambda _: 10, integers=lambda _: 0)
    episode.step(episode.explore(-1, 1, draws))
    while episode.explore(-1, 0, draws) == 0:
        episode.step(0)
    assert len(episode.actions) == 1 + steps


@pytest.mark.parametrize("num_envs", [1, 16])
def test_the_logs_epsilon_is_each_episodes_own_and_some_are_wholly_greedy(num_envs, tmp_path):
    """The coin is soon learned, so a greedy episode earns all 5. Every episode times out, which keeps ε up."""
    settings = dict(env=QUIRKY, env_kwargs={"length": 0, "max_episode_steps": 5}, gamma=0.5)
    rows = iqn.train(tmp_path, steps=8000, num_envs=num_envs, round_ticks=128 // num_envs, **settings).log
    assert set(rows["epsilon"][:90]) == {1}  # before the first update
    late = rows[-800:]
    assert set(late["epsilon"].round(6)) == {0, 0.28, 0.38, 0.5}  # a start of 0.4, and four steps of ¼ or ⅜
    greedy = late["epsilon"] == 0
    assert greedy.mean() == pytest.approx(0.25, abs=0.01) and set(late["return"][greedy]) == {5}
    assert late["return"][late["epsilon"] > 0.45].mean() < 4.2


def test_the_curve_follows_the_greedy_episodes(tmp_path, monkeypatch):
    from matplotlib.figure import Figure

    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    iqn.train(tmp_path, env=QUIRKY, env_kwargs={"length": 0, "max_episode_steps": 5}, gamma=0.5, steps=8000)
    every, greedy = figures[0].axes[0].lines
    assert set(greedy.get_ydata()[-20:]) == {5} and every.get_ydata()[-500:].mean() < 4.9


def test_a_new_unit_changes_no_prediction():
    agent, obs = trained(1000).agent, torch.ones(1, 1)
    before, unit = agent.predict(obs), agent.normaliser.unit
    targets = agent.rescale(torch.tensor([[500.0, -500.0]]))
    assert agent.normaliser.unit > 2 * unit and targets[0, 0] * agent.normaliser.unit == pytest.approx(500 * unit)
    torch.testing.assert_close(agent.predict(obs), before)


@pytest.mark.parametrize(("recency", "share"), [(1, 0.25), (2, 0.5)])
def test_replay_favours_the_newest_quarter(recency, share):
    replay = iqn.Replay(iqn.Spaces(1, 2, 0), 1000)
    obs, zeros = np.arange(400)[:, None], np.zeros(400, bool)
    replay.add(iqn.Steps(obs, zeros, zeros, obs, ~zeros, ~zeros, zeros))
    drawn = replay.sample(iqn.Config(recency=recency, batch_size=2500), 1, (0, 0), np.random.default_rng(0)).obs
    assert (drawn >= 300).mean() == pytest.approx(share, abs=0.01)


def test_a_replay_smaller_than_a_round_keeps_the_newest_steps():
    replay, obs, zeros = iqn.Replay(iqn.Spaces(1, 2, 0), 3), np.arange(8)[:, None], np.zeros(8, bool)
    replay.add(iqn.Steps(obs, zeros, zeros, obs, ~zeros, ~zeros, zeros))
    assert set(replay.sample(iqn.Config(), 1, (0, 0), np.random.default_rng(0)).obs[:, 0]) == {5, 6, 7}


def test_each_slice_holds_one_random_fraction():
    agent = two_action_agent()
    slices = torch.stack([8 * agent.draw_taus(8) for _ in range(500)])
    assert (slices.floor() == torch.arange(8)).all()
    assert slices.frac().std() == pytest.approx(12**-0.5, abs=0.01)


def test_a_skewed_distribution_is_recovered_with_its_tails():
    action, _, quantiles = learned(40_000, env_kwargs={"game": "skewed"})
    truth = -np.log(1 - (np.arange(32) + 0.5) / 32)
    np.testing.assert_allclose(quantiles[action, :-1], truth[:-1], rtol=0.1, atol=0.08)


@pytest.mark.parametrize("algo", ["iqn", "ddqn"])
def test_a_time_limit_is_no_ending(algo):
    """Each step pays 1 on average, for ever."""
    random.seed(0)
    np.random.seed(0)
    action, q, _ = learned(20_000, algo=algo, gamma=0.9, env_kwargs={"game": "unseeded", "max_episode_steps": 5})
    assert q[action] == pytest.approx(10, abs=0.3)


@pytest.mark.parametrize(("risk", "choice"), [("neutral", 1), ("cvar:0.5", 0), ("wang:-0.75", 0), ("pow:-2", 0)])
def test_only_the_neutral_policy_gambles(risk, choice):
    assert learned(8000, risk=risk)[0] == choice


@pytest.mark.parametrize("seed", [0, 1])
def test_a_rare_ruin_counts(seed):
    action, q, _ = learned(60_000, env="bench.tasks:Ruin-v0", seed=seed)
    assert action == 0 and q[1] < -1


@pytest.mark.parametrize(("risk", "route"), [("neutral", 1), ("cvar:0.25", 0)])
def test_caution_works_across_steps(risk, route):
    assert learned(80_000, env="bench.tasks:Routes-v0", risk=risk)[0] == route


@pytest.mark.parametrize(("tolerance", "choice", "score"), [(6, 1, 33.45), (0.5, 0, 20)])
def test_the_entropic_measure_holds_over_a_whole_episode(tolerance, choice, score):
    """At T = 6 a coin is worth -6 log((1 + exp(-2/3)) / 2) = 1.673 against the sure 1, and at T = 0.5 only 0.35."""
    graph = trained(60_000, env="bench.tasks:Bets-v0", gamma=1, risk=f"entropic:{tolerance}")
    actions, q, _ = graph(torch.arange(20.0)[:, None])
    assert set(actions.tolist()) == {choice} and q[0].max() == pytest.approx(score, rel=0.07)


def test_the_distribution_on_the_frozen_lake_is_true():
    result = scoring.measure({"env": "FrozenLake-v1"}, seed=0, forecast=True)
    assert result["score"] > 0.73 and result["forecast_error"] < 0.25 and result["q_error"] < 0.05


def test_the_distribution_is_true_on_a_task_that_never_ends():
    """At a short horizon. The suite measures the default one, where the band comes out too narrow."""
    result = scoring.measure({"env": SHOP, "gamma": 0.95, "steps": 80_000}, seed=0, forecast=True)
    assert result["forecast_error"] < 0.4 and result["q_error"] < 0.03


def test_a_constant_on_every_reward_of_an_endless_task_changes_only_the_values():
    plain, raised = (trained(3000, env=SHOP, env_kwargs={"bonus": bonus}, gamma_steps=50) for bonus in (0, 100))
    gamma = plain.agent.gamma()
    assert iqn.FIRST_GAMMA < gamma < iqn.Config.gamma  # in the middle of the annealing
    stocks = torch.arange(25.0)[:, None]
    assert torch.equal(plain(stocks)[0], raised(stocks)[0])
    torch.testing.assert_close(raised(stocks)[2] - 100 / (1 - gamma), plain(stocks)[2], rtol=0, atol=0.05)


def test_the_true_returns_of_an_endless_task_rise_by_all_that_a_constant_earns():
    orders = np.full(25, 3)
    plain, raised = (exact.Table(tasks.Shop(bonus), 1).returns(orders, 0.9, 0) for bonus in (0, 100))
    assert raised - plain == pytest.approx(100 / (1 - 0.9))


def test_a_rare_but_real_observation_keeps_its_size():
    actions, _, _ = trained(80_000, env="bench.tasks:Offer-v0")(torch.tensor([[0], [55], [68], [82], [95]]))
    assert actions.tolist() == [0, 0, 0, 1, 1]


def test_faint_and_sparse_rewards_are_learned_like_any_others():
    plain, faint = (trained(3000, env=env)(torch.eye(16))[2] for env in ("FrozenLake-v1", "bench.tasks:FaintLake-v0"))
    assert plain.max() > 0.1
    torch.testing.assert_close(1e6 * faint, plain, rtol=0, atol=0.01)


def test_values_do_not_run_away(tmp_path):
    """Every reward on the mountain is -1."""
    assert np.nanmax(iqn.train(tmp_path, env="MountainCar-v0", steps=60_000).log["predicted"]) < 0


def test_the_true_quantiles_of_a_coin_at_every_step():
    """With a discount of a half, tosses for 0 or 1 are the binary digits of a number that is uniform from 0 to 2."""
    env = Bandit()
    env.P, env.initial_state_distrib = {0: {0: [(0.5, 0, 0, False), (0.5, 0, 1, False)]}}, np.ones(1)
    returns = exact.Table(env, 1).returns(np.zeros(1, int), 0.5, 0)
    assert np.quantile(returns, [0.1, 0.3, 0.8]) == pytest.approx([0.2, 0.6, 1.6], abs=0.04)


@pytest.mark.parametrize(("gamma", "action"), [(0.45, 0), (0.55, 1)])
def test_the_plan_waits_for_twice_the_reward_at_a_discount_over_a_half(gamma, action):
    env, prize = Bandit(), [(1, 0, 2, True)]
    env.P = {0: {0: [(1, 0, 1, True)], 1: [(1, 1, 0, False)]}, 1: {0: prize, 1: prize}}
    env.initial_state_distrib = np.array([1, 0])
    assert exact.Table(env, 2).plan(gamma)[0] == action


def test_the_exact_scores_match_the_textbooks():
    assert exact.Table(gym.make("CliffWalking-v1"), 100).score() == -13
    assert exact.Table(gym.make("FrozenLake-v1"), 10_000).score() == pytest.approx(14 / 17)
    env, rng = gym.make("Blackjack-v1"), np.random.default_rng(0)
    hits, rewards = {hand: int(hand[0] < 17) for hand in exact.HANDS}, []
    env.np_random = rng
    for _ in range(20_000):
        hand, done = env.reset()[0], False
        while not done:
            hand, reward, done, _, _ = env.step(hits[hand])
        rewards.append(reward)
    assert exact.blackjack_score(hits) == pytest.approx(np.mean(rewards), abs=0.02)


@pytest.mark.parametrize("quirk", ["freak reward", "freak obs", "still"])
def test_a_freak_value_or_a_feature_that_hardly_moved_does_no_harm(quirk):
    graph = trained(12_000, env=QUIRKY, env_kwargs={"quirk": quirk, "length": 1})
    _, q, _ = graph(torch.tensor([[0, 0.01], [1, -0.01]]))
    np.testing.assert_allclose(q, np.eye(2), atol=0.3)


@pytest.mark.parametrize("unit", [2**10, 2**-10])
def test_reward_units_do_not_matter(unit):
    """Powers of two round alike, so there is no error for training to amplify."""
    plain, scaled = learned(3000), learned(3000, env_kwargs={"unit": unit})
    assert plain[0] == scaled[0]
    np.testing.assert_array_equal(scaled[2] / unit, plain[2])


@pytest.mark.parametrize(("game", "steps"), [("silent", 3000), ("endless", 3000), ("gamble", 300)])
def test_until_there_is_something_to_learn_it_acts_at_random_and_says_so(game, steps, tmp_path, capsys):
    rows = iqn.train(tmp_path, env=BANDIT, env_kwargs={"game": game, "max_episode_steps": 5}, steps=steps).log
    assert set(rows["epsilon"]) == {1} and "no update was made" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["float64", "tiny", "discrete", "tuple", "dict", "text"])
def test_any_observation_and_an_action_offset(kind, tmp_path):
    train(tmp_path, "--env", CUE, "--env-kwargs", f"kind={kind}", "--steps", 600)
    train(tmp_path, "--resume", "--steps", 3000)
    export_onnx.export(tmp_path)
    assert fly(tmp_path, "--episodes", 30)["mean"] == 1


def test_it_learns_to_land(lander):
    summary = fly(lander, "--episodes", 100)
    assert summary["mean"] > 265 and summary["landed"] >= 0.95
    assert [int(row["episode"]) for row in log(lander)][:1000] == list(range(1, 1001))
    assert json.loads((lander / "config.json").read_text())["episodes"] == 1000
    assert Image.open(lander / "curve.png").size == (640, 480)


def test_stop_at_saves_the_policy_that_passed(tmp_path):
    train(tmp_path, "--env", "CartPole-v1", "--stop-at", 150, "--steps", 100_000, "--eval-episodes", 5)
    before = contents(tmp_path)
    assert checkpoint(tmp_path)["replay"]["added"] < 100_000
    train(tmp_path, "--resume")
    assert contents(tmp_path) == before
    export_onnx.export(tmp_path)
    assert fly(tmp_path, "--episodes", 100, "--seed", iqn.TRIAL_SEED)["mean"] >= 150


def test_stop_at_gives_up_on_a_greedy_episode_that_never_ends(tmp_path):
    """Only a random action ends an episode here, and the policy soon learns to go on."""
    settings = dict(env=QUIRKY, env_kwargs={"quirk": "until wrong", "max_episode_steps": -1}, eval_episodes=0)
    iqn.train(tmp_path, steps=2000, **settings)
    iqn.train(tmp_path, resume=True, steps=2100, stop_at=1)
    assert checkpoint(tmp_path)["step"] == 2176 and checkpoint(tmp_path)["tested_step"] == 2048


def test_the_log_holds_the_loss_and_the_predicted_return(tmp_path):
    rows = iqn.train(tmp_path, env=BANDIT, env_kwargs={"game": "skewed", "unit": 50}, steps=4000).log
    assert rows["predicted"][-1000:].mean() == pytest.approx(50, rel=0.15) and rows["loss"][-1] > 0
    assert float(log(tmp_path)[-1]["predicted"]) == pytest.approx(rows["predicted"][-1], rel=1e-4)


def test_the_default_budget_is_in_steps():
    assert (iqn.Config().steps, iqn.Config().episodes) == (250_000, None)
    assert iqn.configure({"episodes": 1000}, {}).steps is None


def test_every_ablation_changes_a_setting_or_a_constant():
    for changes, _ in ablate.REMOVALS.values():
        for name, value in changes.items():
            assert attrgetter(name)(iqn if name[0].isupper() else iqn.Config()) != value


# ---- The latest policy, and the best ---------------------------------------------------------------------------------


def test_the_export_is_the_latest_policy_and_the_best_has_its_own_name(tmp_path, capsys, monkeypatch):
    healthy = iqn.train(tmp_path, env=QUIRKY, steps=12_000)
    assert healthy.evaluation["mean"] == 5 and "below" not in capsys.readouterr().out
    loss = iqn.total_loss
    with monkeypatch.context() as patch:
        patch.setattr(iqn, "total_loss", lambda z, targets, *rest: loss(z, -targets, *rest))
        collapsed = iqn.train(tmp_path, resume=True, steps=22_000)
    assert collapsed.evaluation["mean"] < 3 and "well below its best" in capsys.readouterr().out
    assert checkpoint(tmp_path)["best"]["step"] == 10_112
    latest, best = export_onnx.export(tmp_path), export_onnx.export(tmp_path, best=True)
    assert (latest.name, best.name) == ("policy.onnx", "policy-best.onnx")
    assert fly(best)["mean"] == 5 and fly(latest)["mean"] < 3


def test_a_short_run_has_no_best_stretch(run):
    with pytest.raises(iqn.UserError, match="too short"):
        export_onnx.export(run, best=True)


# ---- Environments as people write them -------------------------------------------------------------------------------


def test_only_an_endless_environment_is_cut_and_that_is_said(tmp_path, capsys):
    settings = dict(env=QUIRKY, episodes=1, num_envs=1, round_ticks=1024, eval_episodes=0)
    for length, said in (9999, 0), (0, 1):
        rows = iqn.train(tmp_path, overwrite=True, env_kwargs={"length": length}, **settings).log
        assert rows["length"][0] == (length or 10_000)
        assert capsys.readouterr().out.count("cut at the default time limit. --env-kwargs max_episode_steps") == said
    export_onnx.export(tmp_path)
    assert fly(tmp_path, "--episodes", 1)["timed_out"] == 1
    assert fly(tmp_path, "--episodes", 1, "--env-kwargs", "length=10000")["terminated"] == 1
    assert fly(tmp_path, "--episodes", 1, "--env-kwargs", "length=10005", "max_episode_steps=-1")["terminated"] == 1


def test_one_instance_trains_stops_early_evaluates_and_records(tmp_path):
    settings = dict(env=QUIRKY, env_kwargs={"quirk": "single"}, num_envs=1, round_ticks=128, stop_at=5)
    result = iqn.train(tmp_path, **settings)
    assert result.evaluation["mean"] == 5 and result.log["step"][-1] < 20_000
    export_onnx.export(tmp_path)
    for quirk in "single", "none":  # render() gives text, and None
        fly(tmp_path, "--episodes", 1, "--record", tmp_path / "a.gif", "--env-kwargs", f'quirk="{quirk}"')
        with Image.open(tmp_path / "a.gif") as gif:
            assert gif.size == (440, 400)
    fly(tmp_path, "--episodes", 1, "--record", tmp_path / "a.gif", "--env-kwargs", "quirk=floats")
    with Image.open(tmp_path / "a.gif") as gif:
        assert gif.convert("RGB").getpixel((200, 200)) == pytest.approx((204, 204, 204), abs=4)


def test_the_evaluation_is_saved_resized_skipped_and_bounded(tmp_path, monkeypatch):
    assert iqn.train(tmp_path, env=QUIRKY, steps=128, eval_episodes=0).evaluation == {}
    assert Quirky.steps == 128
    evaluation = iqn.train(tmp_path, resume=True, eval_episodes=7).evaluation
    assert len(evaluation["returns"]) == 7 and json.loads((tmp_path / "evaluation.json").read_text()) == evaluation
    assert evaluation["worst_5_percent"] == min(evaluation["returns"]) < evaluation["mean"]
    monkeypatch.setattr(time, "monotonic", lambda: Quirky.steps * 0.06)  # each step takes 60 ms
    assert len(iqn.train(tmp_path, resume=True, eval_episodes=None).evaluation["returns"]) == 33  # in 10 s


def test_an_evaluation_does_not_outlive_its_policy(run):
    assert (run / "evaluation.json").exists()
    train(run, "--resume", "--steps", 2000, "--eval-episodes", 0)
    assert not (run / "evaluation.json").exists()


@pytest.mark.parametrize(
    ("quirk", "cause"),
    [
        ("four values", "expected 5, got 4"),
        ("array reward", "The reward returned by `step()` must be a float"),
        ("no info", "not a tuple of the form `(obs, info)`"),
        ("no seed", "unexpected keyword argument 'seed'"),
        ("short", "not within the observation space"),
        ("late shape", "shape"),
        ("multi", "must be Discrete. Number MultiDiscrete"),
        ("text", "hold free text"),
    ],
)
def test_a_broken_rule_stops_the_run_and_is_named(quirk, cause, tmp_path):
    with warnings.catch_warnings(record=True, action="always") as warned, pytest.raises(Exception) as error:
        iqn.train(tmp_path, env=QUIRKY, env_kwargs={"quirk": quirk}, steps=1000)
    assert cause in " ".join([str(error.value), *(str(warning.message) for warning in warned)])


def test_fractions_declared_as_integers_are_not_cut_silently(tmp_path):
    with pytest.warns(UserWarning, match="dtype to be int64, actual type: float32"):
        iqn.train(tmp_path, env=QUIRKY, env_kwargs={"quirk": "fractions"}, steps=1)


def test_numpy_booleans_from_the_environment_stay_out_of_the_checkpoint(tmp_path):
    iqn.train(tmp_path, env=QUIRKY, env_kwargs={"quirk": "numpy flags"}, steps=1000, eval_episodes=0)
    assert iqn.train(tmp_path, resume=True, steps=2000, eval_episodes=5).evaluation["mean"] == 5


def test_actions_counted_in_bytes():
    assert trained(3000, env=QUIRKY, env_kwargs={"quirk": "bytes"})(torch.eye(2))[0].tolist() == [1, 0]


def test_the_commands_seed_an_environment_that_draws_from_the_global_streams(tmp_path):
    flags = "--env", BANDIT, "--env-kwargs", "game=unseeded", "max_episode_steps=9", "--steps", 300
    for name in "ab":
        script("iqn.py", *flags, "--out", tmp_path / name, cwd=ROOT, check=True)
    assert log(tmp_path / "a") == log(tmp_path / "b") != []
    export_onnx.export(tmp_path / "a")
    assert fly(tmp_path / "a")["returns"] == fly(tmp_path / "a")["returns"]


def test_a_wrapped_lander_keeps_its_landings():
    policy = play.Policy(SHIPPED)
    policy.env = "Wrapped-v0"
    assert play.watch(policy, play.parse_flags(["--episodes", "1"]), []).outcomes == ["landed"]


@pytest.fixture
def recipes(tmp_path, monkeypatch):
    """The files of docs/your-environment.md, in the working folder."""
    for name, code in tasks.recipes().items():
        (tmp_path / name).write_text(code, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def test_the_recipes_for_environments(recipes):
    assert iqn.train("first", env="my_env:MyEnv-v0", steps=2000).evaluation["mean"] == 1

    history = iqn.make_env("history:WindyHistory-v0", {})
    before, after = history.reset(seed=0)[0], history.step(2)[0]
    np.testing.assert_array_equal(after[8:], [*(after[:8] - before[:8]), 0, 0, 1, 0])
    assert history.spec.max_episode_steps == 1000
    reusing = gym.wrappers.TransformObservation(Quirky(), lambda obs: np.add(obs, 0, out=reused), None)
    history, reused = runpy.run_path("history.py")["History"](reusing), np.zeros(2, np.float32)
    history.reset(seed=0)
    assert any(history.step(0)[0][2] for _ in range(20))  # the coin changes, though its array is the same one

    taxi = iqn.make_env("legal:LegalTaxi-v0", {})
    taxi.reset(seed=0)
    assert {taxi.step(action)[1] for action in (4, 5) * 10} == {-1}  # never the -10 of an illegal action
    taxi = iqn.make_env("legal:LegalTaxi-v0", {"max_episode_steps": 300})
    taxi.reset(seed=0)
    assert [taxi.step(0)[3] for _ in range(300)].index(True) == 299  # past Taxi's own limit of 200

    for quirk, second in ("multi", (1, 2, 3)), ("binary", (0, 1)):
        numbered = runpy.run_path("numbered.py")["Numbered"](Quirky(quirk))
        combinations = [tuple(numbered.action(n)) for n in range(numbered.action_space.n)]
        assert combinations == [*itertools.product((0, 1), second)]


def test_the_recipe_for_other_packages(recipes):
    for package in "minatar", "minigrid":
        pytest.importorskip(package, reason="in bench/requirements.txt")
    for name, size in ("games:MinAtar/Breakout-v1", 400), ("games:DoorKey-v0", 147):
        assert iqn.make_env(name, {}).reset(seed=0)[0].shape == (size,)


def test_the_recipes_for_seeds_and_for_calling_the_policy(recipes):
    figure = runpy.run_path("seeds.py")["plt"].gcf()
    assert len(figure.axes[0].lines) == 3 and Path("seeds.png").exists()
    shutil.copy(SHIPPED, "policy.onnx")
    called = runpy.run_path("call.py")
    assert called["action"].tolist() == [2]  # low, and falling fast: only the main engine can help


# ---- Resuming ----------------------------------------------------------------------------------------------------

WINDY = "--env-kwargs", "enable_wind=true", "--buffer-size", 3000, "--hidden", 32, "--eval-episodes", 2


def test_a_split_run_equals_a_straight_one(tmp_path):
    train(tmp_path / "straight", *WINDY, "--episodes", 40)
    train(tmp_path / "split", *WINDY, "--steps", 200)
    for episodes in 20, 35, 40:
        train(tmp_path / "split", "--resume", "--episodes", episodes)
    assert checkpoint(tmp_path / "split")["replay"]["added"] > 3000
    assert_same_run(tmp_path / "straight", tmp_path / "split")


def test_a_split_run_equals_a_straight_one_across_time_limits(tmp_path):
    settings = dict(env="Taxi-v4", env_kwargs={"max_episode_steps": 20}, buffer_size=700, hidden=16, eval_episodes=0)
    iqn.train(tmp_path / "straight", steps=3000, **settings)
    for steps in 300, 1900, 3000:
        iqn.train(tmp_path / "split", resume=True, steps=steps, **settings)
    assert_same_run(tmp_path / "straight", tmp_path / "split")
    replay = checkpoint(tmp_path / "split")["replay"]
    assert replay["obs"].nbytes == replay["next_obs"].nbytes == 700 * 500  # a byte a value


def test_one_seed_gives_one_result_and_another_seed_another(short_run, tmp_path):
    for seed in 0, 1:
        train(tmp_path / str(seed), "--env", "CartPole-v1", "--steps", 1500, "--seed", seed)
    assert_same_run(short_run, tmp_path / "0")
    assert log(short_run) != log(tmp_path / "1")


def as_in_a_terminal():
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot send these signals to a child")
def test_signals_and_a_second_trainer(tmp_path):
    out, flags = tmp_path / "a run", ["--env", "CartPole-v1", "--steps", "80000"]
    train(tmp_path / "straight", *flags)
    for stop in signal.SIGKILL, signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        command = [sys.executable, ROOT / "iqn.py", "--out", out, *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=as_in_a_terminal) as process:
            next(line for line in process.stdout if line.startswith("Training"))
            while not (out / "checkpoint.pt").exists():
                time.sleep(0.01)
            with pytest.raises(iqn.UserError, match="Another trainer"):
                train(out, "--resume")
            time.sleep(0.2)
            process.send_signal(stop)
            assert ("--resume continues" in process.stdout.read()) == (stop != signal.SIGKILL)
        assert process.returncode == (-stop if stop == signal.SIGKILL else 128 + stop)
        flags = ["--resume"]
    train(out, "--resume")
    assert_same_run(tmp_path / "straight", out)


def test_a_closed_pipe_loses_nothing(tmp_path):
    for name, *flags in ("iqn.py", "--env", "CartPole-v1", "--steps", "1000"), ("play.py", SHIPPED, "--plot", "a.png"):
        command = [sys.executable, ROOT / name, *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, cwd=tmp_path) as process:
            process.stdout.close()
            assert process.stderr.read() == b""
        assert process.returncode == 0
    assert (tmp_path / "runs/default/evaluation.json").exists() and (tmp_path / "a.png").exists()


def test_an_exception_in_the_environment_saves_the_run(tmp_path):
    with pytest.raises(OSError, match="cable"):
        iqn.train(tmp_path, env=QUIRKY, env_kwargs={"quirk": "raises"}, steps=3000)
    assert checkpoint(tmp_path)["replay"]["added"] == 640
    assert iqn.train(tmp_path, resume=True).evaluation["mean"] == 5


def test_a_failure_in_the_first_round_does_not_resume_as_another_task(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, "--env", BANDIT, "--env-kwargs", "game=broken")
    with pytest.raises(iqn.UserError, match="no checkpoint yet"):
        train(tmp_path, "--resume")
    train(tmp_path, "--env", BANDIT, "--steps", 1, "--resume")
    assert checkpoint(tmp_path)["config"]["env"] == BANDIT


def upgrade(run):
    return script("docs/formats/upgrade.py", run)


@pytest.mark.parametrize("version", ["1", "2", "3", "4", "5"])
def test_a_released_run_exports_the_same_values_and_resumes(version, tmp_path):
    """Each folder is a short run on CartPole, and the policy that the same release exported from it."""
    run = shutil.copytree(ROOT / "docs" / "formats" / version, tmp_path / "run")
    before, old_policy, old_returns = checkpoint(run), play.Policy(run), fly(run)["returns"]
    if version == "1":
        original = (run / "checkpoint.pt").read_bytes()
        for action in (lambda: train(run, "--resume")), (lambda: export_onnx.export(run)):
            with pytest.raises(iqn.UserError, match="docs/formats/upgrade.py"):
                action()
        assert upgrade(run).returncode == 0 and "needs no upgrade" in upgrade(run).stderr
        assert (run / "checkpoint-1.pt").read_bytes() == original
    export_onnx.export(run)
    obs = {"obs": np.random.default_rng(0).normal(size=(200, 4)).astype("f")}  # some far outside what it has seen
    for new, old in zip(play.Policy(run).session.run(None, obs), old_policy.session.run(None, obs), strict=True):
        np.testing.assert_allclose(new, old, atol=1e-4)
    assert fly(run)["returns"] == old_returns and play.Policy(run).gamma == old_policy.gamma
    steps = before["replay"]["added"] + 1024
    rows = train(run, "--resume", "--steps", steps).log
    after = checkpoint(run)
    assert after["step"] == steps and not torch.equal(
        after["agent"]["online"]["head"], before["agent"]["online"]["head"]
    )
    assert rows["return"][: len(before["log"])].tolist() == before["log"][:, 2].tolist()


@pytest.mark.parametrize("version", ["2", "3", "4"])
def test_formats_2_to_4_are_migrated_whole(version, tmp_path, capsys):
    run = shutil.copytree(ROOT / "docs" / "formats" / version, tmp_path / "run")
    old = checkpoint(run)
    train(run, "--resume", "--eval-episodes", 0)
    new = checkpoint(run)
    assert new["format"] == iqn.FORMAT and "fresh episodes" not in capsys.readouterr().out
    assert new["rng"] == old["rng"] and torch.equal(new["log"].nan_to_num(), old["log"].nan_to_num())
    added, size, stride = old["replay"]["added"], old["config"]["buffer_size"], old["config"]["num_envs"]
    ring = old["replay"] | {"non_greedy": old["replay"]["strayed"]}
    for step in range(added)[-size:]:
        if version == "4":
            row = {name: ring[name][step % size] for name in iqn.Steps._fields}
        else:
            row = {name: ring[name][step % (size + stride)] for name in iqn.Steps._fields if name != "next_obs"}
            row["next_obs"] = ring["obs"][(step + stride) % (size + stride)]
            if step in ring["last_obs"]:
                row["next_obs"] = torch.tensor(np.frombuffer(ring["last_obs"][step], np.float32))
        assert all(torch.equal(new["replay"][name][step % size], value) for name, value in row.items())
    best = [(new["best"]["agent"], old["keeper"]["agent"])] if version == "2" else []  # the others are too short
    for ours, theirs in (new["agent"], old["agent"]), *best:
        torch.testing.assert_close(ours["optimiser"]["state"], theirs["optimiser"]["state"], rtol=0, atol=0)
        for name in "online", "target", "average":
            torch.testing.assert_close(ours[name], theirs[name], rtol=0, atol=0)
    assert fly(export_onnx.export(run, best=bool(best)))["episodes"] == 10


def test_an_old_best_snapshot_keeps_its_own_scale_and_clip():
    state = checkpoint(ROOT / "docs" / "formats" / "4")
    state["best"] = checkpoint(ROOT / "docs" / "formats" / "4")
    state["best"]["config"] |= {"obs_scale": 2, "obs_clip": 3}
    iqn.migrate(state)
    for snapshot, limit in (state, 4.5), (state["best"], 6):
        normaliser = iqn.unpack(iqn.Normaliser(4, "cpu"), snapshot["agent"]["normaliser"])
        assert normaliser.standardiser()(np.full(4, 1e9)).tolist() == [limit] * 4


@pytest.mark.parametrize(("ring", "added"), [(200_000, 256), (200, 1024)])
def test_format_1_is_migrated_whole(ring, added, tmp_path):
    old = checkpoint(ROOT / "docs" / "formats" / "1")  # its ring holds 256 rows, oldest first
    old["config"] |= {"buffer_size": ring, "lr": np.float64(0.001), "n_step": 1}  # that release stored NumPy's scalars
    old["replay"]["rows"][4][-20:] = False  # any ending there becomes a time limit
    old["replay"]["rows"][5][-20] = True
    columns = [column[-ring:] for column in old["replay"]["rows"]]
    old["replay"] = {"added": added, "rows": [column.roll(added % len(column), 0) for column in columns]}
    torch.save(old, tmp_path / "checkpoint.pt")
    with pytest.raises(iqn.UserError, match="docs/formats/upgrade.py"):
        train(tmp_path, "--resume")
    assert upgrade(tmp_path).returncode == 0
    train(tmp_path, "--resume", "--steps", added, "--eval-episodes", 0)
    new = checkpoint(tmp_path)
    config = iqn.Config(**new["config"] | {"round_updates": 1, "batch_size": 20_000})
    replay = iqn.unpack(iqn.Replay(iqn.Spaces(*new["spaces"]), ring), new["replay"])
    drawn = replay.sample(config, 1, (-9, 9), np.random.default_rng(0))
    obs, action, reward, next_obs, terminated, _ = (column.numpy() for column in columns)
    ours, theirs = (
        np.unique(np.column_stack([x, a, r, then * goes_on[:, None], goes_on]), axis=0)
        for x, a, r, then, goes_on in (drawn, (obs, action, reward, next_obs, ~terminated))
    )
    np.testing.assert_array_equal(ours, theirs)
    assert [env["actions"] for env in new["envs"]] == [flight["actions"] for flight in old["flights"]]
    assert new["rng"] == old["rng"] and new["config"]["lr"] == 0.001
    torch.testing.assert_close(new["agent"]["optimiser"]["state"], old["agent"]["adam"], rtol=0, atol=0)
    for name in "online", "target", "average":
        torch.testing.assert_close(new["agent"][name], old["agent"][name], rtol=0, atol=0)


def test_a_stored_setting_that_this_code_does_not_know_is_no_damage(run):
    state = checkpoint(run)
    state["config"]["my_own_flag"] = 3
    torch.save(state, run / "checkpoint.pt")
    export_onnx.export(run)
    assert train(run, "--resume", "--steps", 2000).evaluation["step"] == 2048


def test_a_full_disk_leaves_the_run_whole(run, monkeypatch):
    def fail(_, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    before = contents(run)
    monkeypatch.setattr(torch, "save", fail)
    for flag in "--resume", "--overwrite":
        with pytest.raises(iqn.UserError, match="No space left"):
            train(run, flag, "--env", "CartPole-v1", "--steps", 2000)
        assert contents(next(run.glob("before-overwrite*"), run)) == before


def test_files_held_open_on_windows_cost_neither_checkpoint_nor_evaluation(run, monkeypatch, capsys):
    def replace(scratch, path):
        if path.suffix in (".csv", ".png"):
            raise PermissionError(13, "Access is denied")
        os.replace(scratch, path)

    monkeypatch.setattr(Path, "replace", replace)
    train(run, "--resume", "--steps", 2048)
    assert checkpoint(run)["replay"]["added"] == json.loads((run / "evaluation.json").read_text())["step"] == 2048
    assert capsys.readouterr().out.count("warning: Cannot write") >= 2


def test_resume_refuses_a_run_without_its_checkpoint(run):
    (run / "checkpoint.pt").unlink()
    before = contents(run)
    with pytest.raises(iqn.UserError, match="checkpoint.pt is missing"):
        train(run, "--resume")
    assert contents(run) == before


def test_a_new_learning_rate_takes_effect(run):
    before = checkpoint(run)["agent"]
    train(run, "--resume", "--steps", 2000, "--lr", 1e-8)
    after = checkpoint(run)["agent"]
    assert after["rounds"] > before["rounds"]
    torch.testing.assert_close(after["online"]["trunk.0.weight"], before["online"]["trunk.0.weight"], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "flags", [("--env", "Acrobot-v1"), ("--hidden", 64), ("--seed", 1), ("--algo", "ddqn"), ("--env-kwargs", "a=1")]
)
def test_a_fixed_setting_is_refused_by_name(run, flags):
    with pytest.raises(iqn.UserError, match=f"{flags[0][2:].replace('-', '_')} is fixed"):
        train(run, "--resume", *flags)


def test_an_environment_that_does_not_replay_still_resumes(tmp_path, capsys):
    train(tmp_path, "--resume", "--env", BANDIT, "--env-kwargs", "game=unseeded", "max_episode_steps=9", "--steps", 128)
    assert "from step 0" in capsys.readouterr().out
    train(tmp_path, "--resume", "--steps", 600)
    assert "fresh episodes" in capsys.readouterr().out
    assert checkpoint(tmp_path)["replay"]["ended"][112:128].all()


def test_overwrite_sets_only_our_files_aside_and_never_deletes_a_run(run):
    ours = contents(run)
    (run / "notes.txt").write_text("mine")
    for flags in (), ("--overwrite", "--env", "Nope-v0"):
        with pytest.raises(iqn.UserError):
            train(run, *flags)
        assert contents(run) == ours | {"notes.txt": b"mine"}
    for _ in range(2):  # an attempt that saves nothing is no generation
        with pytest.raises(ZeroDivisionError):
            train(run, "--overwrite", "--env", BANDIT, "--env-kwargs", "game=broken")
    train(run, "--overwrite", "--env", BANDIT, "--steps", 1)
    second = contents(run)
    assert set(second) == {"notes.txt", *ours} - {"policy.onnx"}
    train(run, "--overwrite", "--env", "CartPole-v1", "--steps", 1)
    del second["notes.txt"]
    assert sorted(map(contents, run.glob("before-overwrite-*")), key=len) == [second, ours]


@pytest.mark.skipif(torch.cuda.is_available(), reason="stands in for a GPU")
@pytest.mark.parametrize("flags", ["--algo iqn", "--algo ddqn", "--risk cvar:0.5", "--risk entropic:5"])
def test_a_run_moves_between_the_cpu_and_a_simulated_gpu(flags, tmp_path, capsys):
    flags = "--env", "CartPole-v1", "--eval-episodes", 2, "--resume", *flags.split()
    train(tmp_path / "straight", *flags, "--steps", 2000)
    for device, steps in ("cuda", 700), ("cpu", 1000), ("cuda", 1500):
        with SecondDevice() if device == "cuda" else nullcontext():
            train(tmp_path / "moved", *flags, "--steps", steps, "--device", device)
    with pytest.raises(RuntimeError, match="CUDA"):  # so its tensors really are marked as the GPU's
        checkpoint(tmp_path / "moved")
    export_onnx.export(tmp_path / "moved")
    train(tmp_path / "moved", "--resume", "--steps", 2000)
    assert "no usable cuda" in capsys.readouterr().out
    assert_same_run(tmp_path / "straight", tmp_path / "moved")


def test_the_simulated_gpu_refuses_what_a_real_one_does():
    with SecondDevice():
        there = torch.ones(2, device="cuda") * 2
        for mistake in (lambda: there + torch.ones(2)), there.numpy, (lambda: np.asarray(there[:1])):
            with pytest.raises(RuntimeError, match="device"):
                mistake()
        assert (there.cpu() + torch.ones(2)).tolist() == [3, 3]


def test_a_cpu_run_leaves_the_gpu_alone(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda: pytest.fail("it woke the GPU"))
    assert trained(700).agent.rounds


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_resume_across_devices(tmp_path):
    train(tmp_path, "--env", CUE, "--env-kwargs", "kind=dict", "--steps", 1000, "--device", "cuda")
    train(tmp_path, "--resume", "--steps", 2000, "--device", "cpu")
    train(tmp_path, "--resume", "--steps", 3000, "--device", "cuda")
    export_onnx.export(tmp_path)
    assert fly(tmp_path)["mean"] == 1


# ---- From Python -----------------------------------------------------------------------------------------------------


@pytest.mark.parametrize("threaded", [False, True])
def test_python_calls_leave_the_caller_as_it_was(threaded, tmp_path):
    def work():
        torch.set_num_threads(2)
        seed = torch.manual_seed(5).get_state()
        result = iqn.train(out=str(tmp_path), env=CUE, env_kwargs={"kind": "dict"}, steps=2000)
        assert export_onnx.export(str(tmp_path)) == tmp_path / "policy.onnx"
        assert torch.equal(torch.get_rng_state(), seed) and torch.get_num_threads() == 2
        assert torch.tensor(1e-30) * 1e-10 > 0  # a denormal
        assert signal.getsignal(signal.SIGINT) is handler
        return result

    handler = signal.getsignal(signal.SIGINT)
    with ThreadPoolExecutor() as pool:
        result = pool.submit(work).result() if threaded else work()
    assert result.evaluation["mean"] == 1
    assert result.log["return"].tolist() == [float(row["return"]) for row in log(tmp_path)]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_trains_where_the_caller_has_turned_gradients_off(mode, tmp_path):
    with mode():
        assert iqn.train(tmp_path, env=QUIRKY, steps=2000).evaluation["mean"] == 5
        assert not torch.is_grad_enabled()


def test_numpy_scalars_work_as_settings(tmp_path):
    settings = dict(lr=np.logspace(-3, -2, 3)[0], seed=np.int64(3), gamma=np.float32(0.5), env=np.str_(BANDIT))
    iqn.train(tmp_path, steps=np.float64(128), env_kwargs={"unit": np.int8(2)}, **settings)
    iqn.train(tmp_path, resume=True, steps=256, **settings)
    assert checkpoint(tmp_path)["config"].items() >= dict(lr=0.001, seed=3, gamma=0.5, env_kwargs={"unit": 2}).items()


@pytest.mark.parametrize(
    "settings", [{"env_kwargs": {"a": Path()}}, {"env_kwargs": {"a": {1: 2}}}, {"lr": "1"}, {"env": Bandit}, {"rl": 1}]
)
def test_a_setting_that_cannot_be_stored_is_refused_before_training(settings, tmp_path):
    with pytest.raises(iqn.UserError, match=next(iter(settings))):
        iqn.train(tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_the_scripts_run_in_a_notebook(tmp_path, monkeypatch):
    """As under %run, with an output that is no file."""
    monkeypatch.chdir(tmp_path)
    for name, *flags in ("iqn.py", "--env", BANDIT, "--steps", "1"), ("export_onnx.py",), ("play.py",):
        monkeypatch.setattr(sys, "argv", [name, *flags])
        with redirect_stdout(io.StringIO()) as output:
            runpy.run_path(str(ROOT / name), run_name="__main__")
    assert "100.0% terminated" in output.getvalue()


def test_both_scripts_make_environments_alike():
    for name in "make_env", "literal", "key_value":
        assert inspect.getsource(getattr(iqn, name)) == inspect.getsource(getattr(play, name))
    assert iqn.TIME_LIMIT == play.TIME_LIMIT


def test_help_explains_every_flag_and_shows_the_everyday_ones_first(capsys):
    with pytest.raises(SystemExit):
        iqn.parse_flags(["--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert text.index("--episodes EPISODES stop after") < text.index("--gamma GAMMA the") < text.index("--lr LR Adam's")
    assert all(f"{name.upper()} (default" not in text for name in vars(iqn.Config()))


# ---- Bad input ---------------------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--lr nan", "lr must be"),
        ("--lr fast", "lr must be"),
        ("--lr none", "lr must be"),
        ("--stop-at nan", "stop_at"),
        ("--gamma 1.5", "gamma must be from 0 to 1"),
        ("--episodes 0", "episodes"),
        ("--episodes 2.5", "episodes"),
        ("--seed -1", "seed"),
        ("--hidden 1e9", "hidden"),
        ("--buffer-size 0", "buffer_size"),
        ("--steps 1e20", "steps must be"),
        ("--batch-size 65536 --round-updates 1024", "GB"),
        ("--risk cvar:2", "cvar must be from"),
        ("--risk wang:nan", "wang must be from"),
        ("--risk cpw:0.1", "cpw must be from"),
        ("--risk entropic:0", "entropic must be from"),
        ("--risk entropic", "--risk must be"),
        ("--device mps", "device is not available"),
        ("--env Taxi-v4 --buffer-size 9e6", "GB"),
        ("--risk brave", "--risk must be"),
        ("--algo ddqn --risk cvar:0.5", "--risk needs"),
        ("--algo ppo", "--algo"),
        ("--device cuda:99", "device is not available"),
        ("--resume --overwrite", "not allowed"),
        ("--env LunarLandr-v3", "LunarLander"),
        ("--env LunarLander-v2", "v3"),
        ("--env no_such_module:Env-v0", "no_such_module"),
        ("--env C:/envs/mine.py:Env-v0", "Check --env"),
        ("--env test_iqn:Trap", "gym.register"),
        ("--env Pendulum-v1", "Discrete"),
        ("--env-kwargs wind=true", "'wind'"),
        ("--env-kwargs gravity=-50", "between -12 and 0"),
        ("--env-kwargs enable_wind", "KEY=VALUE"),
        ("--env-kwargs enable_wind=flase", "true or false"),
        (f"--env {BANDIT} --env-kwargs gaem=1", "'gaem'"),
        (f"--env {CUE} --env-kwargs kind=image", "limits are 2000"),
        (f"--env {CUE} --env-kwargs kind=sequence", "vary in size"),
    ],
)
def test_bad_flags_name_their_cause_and_leave_nothing(flags, cause, tmp_path):
    with pytest.raises(iqn.UserError, match=cause) as error:
        train(tmp_path / "run", *flags.split())
    assert len(str(error.value).splitlines()) <= 2
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("key_value", [iqn.key_value, play.key_value])
def test_values_as_people_type_them(key_value):
    typed = ["a=True", " b = FALSE ", "c=-11", "d=.5", "e=4x4", 'f=[1, "x"]', "g=None", "h=__import__('os')", "i=a=b"]
    expected = [True, False, -11, 0.5, "4x4", [1, "x"], None, "__import__('os')", "a=b"]
    assert repr(dict(map(key_value, typed))) == repr(dict(zip("abcdefghi", expected, strict=True)))


def test_flags_as_people_type_them():
    flags = iqn.parse_flags(["--steps", "1e5", "--risk", "CVaR: 0.5", "--device", " CPU", "--algo", "IQN"])
    config = iqn.configure({name: flags[name] for name in ("steps", "risk", "device", "algo")}, {})
    assert config == iqn.Config(steps=100_000, risk="cvar:0.5", device="cpu")


@pytest.mark.parametrize("kwargs", ["game=faulty", "unit=0"])
def test_nan_from_the_environment_stops_the_run(kwargs, tmp_path):
    with pytest.raises(iqn.UserError, match="environment gave NaN or infinity"):
        train(tmp_path, "--env", BANDIT, "--env-kwargs", kwargs, "--steps", 9000)


def test_a_nan_loss_keeps_the_last_checkpoint(run, monkeypatch):
    before = contents(run)
    monkeypatch.setattr(iqn, "quantile_huber_loss", lambda predictions, *_: predictions.sum() * math.nan)
    with pytest.raises(iqn.UserError, match="loss became NaN"):
        train(run, "--resume", "--steps", 2000)
    assert contents(run) == before


def test_a_nan_in_any_layer_keeps_the_last_checkpoint(run, monkeypatch):
    before = contents(run)
    monkeypatch.setattr(iqn.Agent, "follow", lambda agent: agent.online.trunk[0].bias.data.fill_(math.nan))
    with pytest.raises(iqn.UserError, match="loss became NaN"):
        train(run, "--resume", "--steps", 1600)
    assert contents(run) == before


def test_the_users_own_exception_keeps_its_traceback(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, "--env", BANDIT, "--env-kwargs", "game=broken")
    with pytest.raises(KeyError):
        train(tmp_path, "--env", CUE, "--env-kwargs", "kind=unknown")


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize("damage", ["empty", "truncated", "flipped", "folder", "foreign", "pickle", "hollow", "newer"])
def test_a_bad_checkpoint_is_refused_and_left_alone(run, damage, monkeypatch):
    monkeypatch.chdir(run)
    path = run / "checkpoint.pt"
    data = bytearray(path.read_bytes())
    folder_flag = data.rindex(b"archive/data/3") - 8  # in the zip's directory, which no checksum covers
    data[folder_flag if damage == "folder" else len(data) // 2] ^= 0x10
    others = {"foreign": {"w": torch.ones(1)}, "pickle": checkpoint(run) | {"x": Trap()}, "hollow": {"format": 2}}
    others["newer"] = checkpoint(run) | {"format": iqn.FORMAT + 1}
    if damage in others:
        torch.save(others[damage], path)
    else:
        path.write_bytes(data[: {"empty": 0, "truncated": 1000}.get(damage)])
    before = contents(run)
    for action in (lambda: train(run, "--resume")), (lambda: export_onnx.export(run)):
        with pytest.raises(iqn.UserError, match="Upgrade" if damage == "newer" else "damaged"):
            action()
    if damage in ("pickle", "flipped"):
        assert "unchanged" in upgrade(run).stderr
    assert contents(run) == before and not (run / "sprung").exists()


def test_bad_paths(run, tmp_path):
    blocked, before = run / "config.json" / "below a file", contents(run)
    for action, cause in [
        (lambda: train(blocked), "cannot be written"),
        (lambda: export_onnx.export(tmp_path), "No checkpoint"),
        (lambda: export_onnx.export(run, run / "checkpoint.pt"), "ends in .onnx"),
        (lambda: export_onnx.export(run, blocked / "a.onnx"), "Cannot write"),
        (lambda: fly(tmp_path), "export"),
        (lambda: fly(run / "checkpoint.pt"), "no policy of ours"),
        (lambda: fly(run, "--plot", run / "policy.onnx"), "ends in .png"),
        (lambda: fly(run, run, "--record", "a.gif"), "one policy"),
        (lambda: fly(run, "--record", blocked / "a.gif"), "Cannot write"),
        (lambda: fly(SHIPPED, "--env-kwargs", "continuous=true"), "other observations or actions"),
        (lambda: fly(run, "--episodes", 0), "--episodes"),
    ]:
        with pytest.raises((iqn.UserError, play.UserError), match=cause):
            action()
    assert contents(run) == before


@pytest.mark.parametrize(("metadata", "cause"), [({}, "no policy of ours"), ({"format": "2"}, "Upgrade")])
def test_a_foreign_or_newer_onnx_file_is_refused(metadata, cause, tmp_path):
    model = onnx.load(SHIPPED)
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, tmp_path / "policy.onnx")
    with pytest.raises(play.UserError, match=cause):
        fly(tmp_path)


def without(module, folder):
    """An environment for a subprocess in which `module` cannot be imported."""
    (folder / f"{module}.py").write_text("raise ImportError('blocked')")
    return HEADLESS | {"PYTHONPATH": str(folder)}


def test_a_mistake_ends_in_a_line_or_two(tmp_path):
    for result, cause in [
        (script("iqn.py", cwd=tmp_path, env=without("Box2D", tmp_path)), "Box2D"),
        (script("export_onnx.py", cwd=tmp_path), "No checkpoint"),
        (script("play.py", SHIPPED, "--render", env=HEADLESS), "no display"),
    ]:
        assert result.returncode == 1 and cause in result.stderr and len(result.stderr.splitlines()) <= 2


# ---- Export and play ---------------------------------------------------------------------------------------------


def test_onnx_agrees_with_pytorch_at_any_batch_size(lander):
    state = checkpoint(lander)
    agent = iqn.unpack(iqn.Agent(iqn.Spaces(*state["spaces"]), iqn.Config(**state["config"])), state["agent"])
    obs, taus = state["replay"]["obs"][5000:5256], (torch.arange(32) + 0.5) / 32
    with torch.no_grad():
        features = agent.average.trunk(agent.normaliser.standardiser()(obs))
        each = torch.stack([agent.average(features, torch.full((256,), a), taus) for a in range(4)])
        expected = each.permute(2, 0, 1).sort().values.numpy() * agent.normaliser.unit + agent.average_offset
    session = onnxruntime.InferenceSession(lander / "policy.onnx")
    for size in 1, 7, 256:
        action, q, quantiles = session.run(["action", "q", "quantiles"], {"obs": obs[:size].numpy()})
        np.testing.assert_allclose(quantiles, expected[:size], atol=0.01)
        np.testing.assert_allclose(q, expected[:size].mean(2), atol=0.01)
        assert action.dtype == np.int64 and (action == q.argmax(1)).all()


def test_the_export_is_one_file_with_no_local_paths(lander):
    assert set(contents(lander)) == {name for name in iqn.FILES.split() if "*" not in name}
    model = onnx.load(lander / "policy.onnx")
    assert (model.opset_import[0].version, model.ir_version) == (17, 8)
    for data in (lander / "policy.onnx").read_bytes(), SHIPPED.read_bytes():
        assert not any(text.encode() in data for text in (str(ROOT), "site-packages", "iqn.py"))


def test_an_export_that_disagrees_is_not_written(run, monkeypatch):
    convert, before = export_onnx.convert, contents(run)

    def spoil(graph, example):
        model = convert(graph, example)
        graph.agent.normaliser.unit *= 1.01
        return model

    monkeypatch.setattr(export_onnx, "convert", spoil)
    with pytest.raises(iqn.UserError, match="off PyTorch"):
        export_onnx.export(run)
    assert contents(run) == before


@pytest.mark.parametrize("edit", ["nn.Tanh(),", "nn.ReLU(), nn.Linear(hidden, hidden),"])
def test_a_run_from_an_edited_network_exports_only_beside_that_copy(edit, tmp_path):
    source = (ROOT / "iqn.py").read_text(encoding="utf-8")
    (tmp_path / "iqn.py").write_text(source.replace("nn.ReLU(),", edit, 1), encoding="utf-8")
    script(tmp_path / "iqn.py", "--env", "CartPole-v1", "--steps", 1000, "--out", tmp_path, check=True)
    with pytest.raises(iqn.UserError, match="another network"):
        export_onnx.export(tmp_path)
    assert not (tmp_path / "policy.onnx").exists()
    assert script(shutil.copy(ROOT / "export_onnx.py", tmp_path), tmp_path).returncode == 0


def test_the_probe_is_spread_over_the_replay(tmp_path):
    """Every episode on the lake starts in the same corner."""
    iqn.train(tmp_path, env="FrozenLake-v1", steps=1000, eval_episodes=0)
    assert len(checkpoint(tmp_path)["probe"][0].unique(dim=0)) > 1


def test_a_dueling_head_takes_one_edit(tmp_path, monkeypatch):
    monkeypatch.setattr(iqn.Network, "f", lambda self: self.head + 3 * self.head.mean(0))
    iqn.train(tmp_path, env=BANDIT, steps=8000, warmup_steps=4000, epsilon=1)
    decision = play.Policy(export_onnx.export(tmp_path)).decide(np.ones(1, "f"))
    np.testing.assert_allclose(decision.quantiles[:, [4, 27]], [[1, 1], [-2, 6]], atol=0.6)


def test_a_q_that_is_not_the_mean_of_its_quantiles_is_not_written(tmp_path, monkeypatch):
    forward = iqn.Network.forward
    monkeypatch.setattr(iqn.Network, "forward", lambda *args: forward(*args) + 1)
    iqn.train(tmp_path, env=BANDIT, steps=700)
    with pytest.raises(iqn.UserError, match="not the mean"):
        export_onnx.export(tmp_path)


def test_risk_at_export_changes_the_choice_but_not_the_distribution(tmp_path):
    train(tmp_path, "--env", BANDIT, "--steps", 8000)
    export_onnx.export(tmp_path)
    export_onnx.export(tmp_path / "checkpoint.pt", risk="CVaR:0.25")
    names = "policy.onnx", "policy-cvar0.25.onnx"
    neutral, averse = (play.Policy(tmp_path / name).decide(np.ones(1, "f")) for name in names)
    assert (neutral[0], averse[0]) == (1, 0)
    assert neutral[1][1] == pytest.approx(2, abs=0.4) and averse[1][1] == pytest.approx(-2, abs=0.4)
    np.testing.assert_array_equal(neutral[2], averse[2])
    for tolerance, action in (1, 0), (100, 1):
        decision = play.Policy(export_onnx.export(tmp_path, risk=f"entropic:{tolerance}")).decide(np.ones(1, "f"))
        expected = -tolerance * np.log(np.exp(-neutral.quantiles.astype(float) / tolerance).mean(1))
        assert decision.action == action and decision.q == pytest.approx(expected, abs=1e-3)


def test_ddqn_exports_one_value_for_each_action_and_draws(tmp_path):
    train(tmp_path, "--algo", "ddqn", "--env", BANDIT, "--steps", 512, "--warmup-steps", 0)
    export_onnx.export(tmp_path)
    _, q, quantiles = play.Policy(tmp_path).decide(np.ones(1, "f"))
    np.testing.assert_allclose(quantiles, q[:, None], rtol=1e-4)
    assert fly(tmp_path, "--plot", tmp_path / "a.png", "--record", tmp_path / "a.gif")["coverage"] is None


def test_the_shipped_policy_lands_from_a_lone_file_without_torch(tmp_path):
    for path in SHIPPED, ROOT / "play.py":
        shutil.copy(path, tmp_path)
    flags = "policy.onnx", "--json", "--episodes", 50, "--plot", "a.png"
    summary = json.loads(script(tmp_path / "play.py", *flags, cwd=tmp_path, env=without("torch", tmp_path)).stdout)
    assert summary["mean"] == pytest.approx(np.mean(summary["returns"])) and summary["mean"] > 275
    assert summary["worst_5_percent"] == pytest.approx(np.mean(sorted(summary["returns"])[:3]))
    assert (summary["episodes"], summary["landed"], summary["crashed"], summary["timed_out"]) == (50, 1, 0, 0)
    assert fly(SHIPPED, "--seed", 7, "--episodes", 2)["returns"] == summary["returns"][7:9]


def test_a_lone_script_trains_on_a_module_in_the_working_folder(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    lone = shutil.copy(ROOT / "iqn.py", tmp_path / "elsewhere")
    (tmp_path / "mine.py").write_text(
        "import gymnasium\ngymnasium.register('Mine-v0', 'gymnasium.envs.classic_control:CartPoleEnv')"
    )
    assert script(lone, "--env", "mine:Mine-v0", "--episodes", 5, cwd=tmp_path).returncode == 0
    assert len(log(tmp_path / "runs" / "default")) >= 5


def test_play_notices_a_changed_checkpoint(run, capsys):
    fly(run)
    assert "has changed" not in capsys.readouterr().out
    train(run, "--resume", "--steps", 2000)
    fly(run)
    assert "has changed" in capsys.readouterr().out


def test_outcomes_and_coverage_by_hand():
    policy = play.Policy(SHIPPED)
    policy.gamma, uniform = 0.5, 100 * policy.levels  # the 10-90% band is 10 to 90
    score = play.Score(policy, play.make_env("LunarLander-v3", {}))
    score.add(play.Episode(0, 80, "landed", [-20, 0, 100], [uniform] * 3))  # returns of 5, 50 and 100
    score.add(play.Episode(1, 0, "crashed", [100, -100], [uniform] * 2))  # 50 and -100
    score.add(play.Episode(2, 310, "timed out", [210, 100], [uniform] * 2))  # too near its limit, so left out
    summary = score.summary()
    assert (summary["below_lowest"], summary["counted_steps"]) == (0.2, 5) and "the 5 steps" in score.verdict()
    assert [summary[name] for name in ("below_band", "coverage", "above_band")] == pytest.approx([0.4, 0.4, 0.2])
    assert score.row().split()[:5] == ["3", "130", "±", "182", "0"]  # 1.96 √((50² + 130² + 180²) / 2 / 3)


def test_a_step_far_from_the_time_limit_has_a_known_return():
    """At a discount of a half, what lies five steps on counts for 1/32, and the forecast of 2 stands in for it."""
    episode = play.Episode(0, 8, "timed out", [1] * 8, [np.array([1.0, 3.0])] * 8)
    assert episode.returns(0.5).tolist() == [2, 2, 2] and not len(episode.returns(1))


def test_a_task_that_never_ends_is_calibrated(tmp_path, capsys):
    iqn.train(tmp_path, env=SHOP, gamma=0.9, steps=30_000, eval_episodes=0)
    export_onnx.export(tmp_path)
    summary = fly(tmp_path, "--episodes", 50, "--plot", tmp_path / "a.png")
    assert summary["counted_steps"] == 50 * (200 - 29)  # 0.9 ** 29 is the first power under 5%
    assert summary["coverage"] == pytest.approx(0.8, abs=0.1) and "the 8,550 steps" in capsys.readouterr().out
    assert fly(tmp_path, "--env-kwargs", "max_episode_steps=9", "--plot", tmp_path / "a.png")["coverage"] is None
    assert "max_episode_steps=N" in capsys.readouterr().out


def test_several_policies_are_compared_on_the_same_seeds(lander, tmp_path, monkeypatch, capsys):
    from matplotlib.figure import Figure

    lone = shutil.copy(SHIPPED, tmp_path / "_a $\\b$.onnx")  # a name that matplotlib would hide, or typeset
    lines = script("play.py", lander, lone, "--json", "--seed", 5).stdout.splitlines()
    assert list(map(json.loads, lines)) == [fly(source, "--seed", 5) for source in (lander, lone)]
    figures, savefig = [], Figure.savefig
    monkeypatch.setattr(
        Figure, "savefig", lambda *args, **options: (figures.append(args[0]), savefig(*args, **options))
    )
    capsys.readouterr()
    play.play(play.parse_flags([str(lander), str(lone), "--plot", str(tmp_path / "a.png")]))
    _, first, second, _ = capsys.readouterr().out.splitlines()
    assert str(lander) in first and str(lone) in second and "landed" in first
    curves, returns = figures[0].axes
    assert returns.get_ylim()[0] == 0  # or the worst episodes would be cut off
    assert len(curves.lines) == 1 and curves.lines[0].get_ydata()[-1] > 200  # the lone policy has no log
    assert [text.get_text() for text in returns.get_legend().texts] == [str(lander), str(lone)]


def test_summaries_name_the_settings_and_the_risk(capsys):
    summary = fly(SHIPPED, "--episodes", 1, "--env-kwargs", "gravity=-9")
    assert "LunarLander-v3, gravity=-9, risk neutral" in capsys.readouterr().out
    assert (summary["env_kwargs"], summary["risk"]) == ({"gravity": -9}, "neutral")


def test_the_gif_holds_the_flight_and_ends_on_its_outcome(tmp_path, monkeypatch):
    texts, write, episode = [], play.Painter.write, play.Episode(0)
    monkeypatch.setattr(play.Painter, "write", lambda *args, **place: (texts.append(args[1]), write(*args, **place)))
    env = play.make_env("LunarLander-v3", {})
    list(play.fly(play.Score(play.Policy(SHIPPED), env), env, episode))
    fly(SHIPPED, "--episodes", 1, "--record", tmp_path / "a.gif")
    assert texts.count(f"landed, return {sum(episode.rewards):.4g}") == 1
    with Image.open(tmp_path / "a.gif") as gif:
        frames = len(episode.rewards) // 2 + 1
        assert (gif.size, gif.n_frames, gif.info["duration"]) == ((1040, 400), frames, 40)
        for frame, half in (0, slice(0, 200)), (gif.n_frames - 1, slice(200, 400)):  # from the sky to the ground
            gif.seek(frame)
            purple = np.abs(np.array(gif.convert("RGB"), int)[:, :600] - (128, 102, 230)).sum(2) < 40
            assert purple[half].sum() == purple.sum() > 100
        assert gif.info["duration"] == 1500 + 20 * (len(episode.rewards) % 2)


@pytest.mark.parametrize("fps", [15, 30])
def test_a_gif_keeps_real_speed(fps, tmp_path):
    import pygame

    with (tmp_path / "a.gif").open("wb") as file:
        gif = play.Gif(file, fps)
        for _ in range(4 * fps):
            gif.show(pygame.Surface((4, 4)), 1)
        file.write(b";")
    with Image.open(tmp_path / "a.gif") as gif:
        assert sum(frame.info["duration"] for frame in ImageSequence.Iterator(gif)) == 4000


def test_an_interrupted_recording_leaves_a_whole_one_alone(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    (tmp_path / "a.gif").write_text("whole")
    monkeypatch.setattr(play.Score, "add", interrupt)
    fly(SHIPPED, "--record", tmp_path / "a.gif")
    with Image.open(tmp_path / "a-partial.gif") as gif:
        assert gif.n_frames > 10 and (tmp_path / "a.gif").read_text() == "whole"


@pytest.mark.parametrize(("name", "given"), [("export_onnx", None), ("play", None), ("play", "0")])
def test_telemetry_is_off_before_onnxruntime_starts_unless_the_user_chose(name, given, tmp_path):
    (tmp_path / "onnxruntime.py").write_text("import os; raise SystemExit(os.environ['ORT_DISABLE_TELEMETRY'])")
    env = os.environ | {"PYTHONPATH": str(tmp_path), "ORT_DISABLE_TELEMETRY": given}
    assert script(f"{name}.py", env={key: text for key, text in env.items() if text}).stderr.strip() == (given or "1")


def test_a_gpu_that_is_counted_but_unusable_is_no_gpu(monkeypatch):
    def old_driver(*_, **__):
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", old_driver)
    with pytest.raises(iqn.UserError, match="driver"):
        iqn.configure({"device": "cuda"}, {})


def test_the_window_pauses_steps_and_closes(monkeypatch):
    import pygame

    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(pygame.display, "get_driver", lambda: "x11")
    window, picture = play.Window(1000), pygame.Surface((8, 8))

    def press(*keys):
        for key in keys:
            pygame.event.post(pygame.event.Event(pygame.KEYDOWN, key=key))
        window.show(picture, 1)

    flips = []

    def flip():  # while paused, the window keeps drawing the same picture until a key comes
        flips.append(window.paused)
        if len(flips) == 5:
            pygame.event.post(pygame.event.Event(pygame.KEYDOWN, key=pygame.K_RIGHT))

    monkeypatch.setattr(pygame.display, "flip", flip)
    press(pygame.K_SPACE)
    assert flips == [False, True, True, True, True] and window.paused
    press(pygame.K_SPACE)
    assert not window.paused
    with pytest.raises(KeyboardInterrupt):
        press(pygame.K_ESCAPE)
    pygame.event.post(pygame.event.Event(pygame.QUIT))
    with pytest.raises(KeyboardInterrupt):
        press()
    pygame.display.quit()
