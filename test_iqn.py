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
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from PIL import Image

import export_onnx
import iqn
import play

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
            "unseeded": random.random,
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


gym.register("Bandit-v0", Bandit)
gym.register("Cue-v0", Cue)
BANDIT, CUE = "test_iqn:Bandit-v0", "test_iqn:Cue-v0"


def train(out, *flags):
    return iqn.train(**iqn.parse_flags(["--out", str(out), *map(str, flags)]))


def fly(source, *flags):
    return play.play(play.parse_flags([str(source), *map(str, flags)]))


def script(name, *flags, **options):
    command = [sys.executable, ROOT / name, *map(str, flags)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, **options)


def trained(steps, **settings):
    run = iqn.Run(iqn.configure({"env": BANDIT} | settings))
    with iqn.tuned_torch():
        while run.steps < steps:
            run.round()
    return run


def learned(steps, **settings):
    """(action, q, quantiles) at the start of an episode, after training."""
    run = trained(steps, **settings)
    obs = iqn.Episode(run.envs, run.envs.envs[0], 0).obs
    with torch.no_grad():
        graph = export_onnx.Graph(run.policy(), run.envs.spaces, 32)
        return [output[0].numpy() for output in graph(torch.tensor(obs[None]).float())]


def checkpoint(run):
    return torch.load(run / "checkpoint.pt", weights_only=True)


def log(run):
    with (run / "episodes.csv").open() as file:
        return [row | {"seconds": None} for row in csv.DictReader(file)]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def assert_same_run(one, other):
    a, b = checkpoint(one), checkpoint(other)
    for part in "online", "target", "average", "adam":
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
    assert iqn.quantile_huber_loss(predictions, targets, torch.tensor(levels), kappa) == pytest.approx(expected)


@pytest.mark.parametrize("kappa", [0, 0.3, 2])
def test_loss_against_a_plain_loop(kappa):
    torch.manual_seed(0)
    predictions, targets, levels, total = torch.randn(3, 7), torch.randn(5, 7), torch.rand(3), 0
    for row, i, j in itertools.product(range(7), range(3), range(5)):
        delta = float(targets[j, row] - predictions[i, row])
        huber = delta**2 / 2 / kappa if abs(delta) < kappa else abs(delta) - kappa / 2
        total += abs(float(levels[i]) - (delta < 0)) * huber
    assert iqn.quantile_huber_loss(predictions, targets, levels, kappa) == pytest.approx(total / 35, rel=1e-5)


def test_network_is_the_papers_formula():
    network = iqn.Network(iqn.Spaces(3, 2, 0), iqn.Config(hidden=5, cosines=4))
    torch.nn.init.normal_(network.head)
    features, actions, levels = torch.randn(3, 5), torch.tensor([1, 0, 1]), torch.tensor([0.1, 0.8])
    quantiles = network.quantiles(features, actions, levels)
    for k, row in itertools.product(range(2), range(3)):
        phi = network.embedding(torch.tensor([math.cos(math.pi * i * levels[k]) for i in range(4)])).relu()
        torch.testing.assert_close(quantiles[k, row], network.head[actions[row]] @ (features[row] * phi))


@pytest.mark.parametrize(
    ("risk", "levels", "expected"),
    [
        ("neutral", [0.3], [0.3]),
        ("cvar:0.25", [0.2, 1], [0.05, 0.25]),
        ("wang:-1", [0.5, 0.841345], [0.158655, 0.5]),  # the normal table at -1, 0 and 1
        ("wang:2", [0.158655], [0.841345]),
        ("cpw:0.5", [0.36, 0.64], [0.6 / 1.96, 0.8 / 1.96]),
        ("pow:1", [0.25], [0.5]),
        ("pow:-2", [0.875], [0.5]),
    ],
)
def test_risk_measures_by_hand(risk, levels, expected):
    assert iqn.distort(risk, torch.tensor(levels)).tolist() == pytest.approx(expected, abs=1e-5)


def test_n_step_returns_across_termination_truncation_and_the_wrap():
    """Two environments, ten steps each, in a ring of 13. The first pays 1, 2, 3...; the second always pays 100."""
    replay = iqn.Replay(1, iqn.Config(num_envs=2, round_ticks=1, buffer_size=13, n_step=3, gamma=0.5))
    for t in range(10):
        obs, ends = np.array([[t], [-t]]), np.array([t == 8, t == 5])
        terminated = ends & [False, True]
        replay.add(iqn.Steps(obs, np.array([t, t]), np.array([t + 1, 100]), obs + 0.5, terminated, ends, np.zeros(2)))
    expected = {  # start: obs, rewards, next obs, discount
        8: (4, 5 + 3 + 1.75, 6.5, 0.125),
        10: (5, 6 + 3.5 + 2, 7.5, 0.125),  # over the wrap
        14: (7, 8 + 4.5, 8.5, 0.25),  # truncated, so it bootstraps
        18: (9, 10, 9.5, 0.5),  # the newest
        9: (-4, 150, -4.5, 0),  # terminated
        11: (-5, 100, -4.5, 0),
        13: (-6, 175, -7.5, 0.125),
    }
    obs, _, rewards, next_obs, discounts = replay.n_step(np.array(list(expected)))
    assert list(zip(obs[:, 0], rewards, next_obs[:, 0], discounts, strict=True)) == list(expected.values())
    drawn = replay.sample(5000, np.random.default_rng(0))[0]
    assert set(drawn[:, 0].tolist()) == {-3, *range(4, 10), *range(-9, -3)}  # the 13 that are left


def two_action_agent(**settings):
    """Its target network values action 0 at 1 for sure, and action 1 at 8τ - 2: a mean of 2, but often below 0."""
    agent = iqn.Agent(iqn.Spaces(1, 2, 0), iqn.Config(hidden=2, **settings))
    for network in agent.online, agent.target:
        network.trunk = torch.nn.Identity()
        network.phi = lambda levels: torch.stack([torch.ones_like(levels), levels], 1)
        network.head.data = torch.tensor([[1.0, 0.0], [-2.0, 8.0]])
    return agent


NEXT = iqn.Batch(None, None, torch.tensor([10.0]), torch.ones(1, 2), torch.tensor([0.5]))


@pytest.mark.parametrize(("risk", "expected"), [("neutral", [10, 12]), ("cvar:0.5", [10.5, 10.5])])
def test_the_risk_measure_picks_the_targets_action(risk, expected):
    targets = iqn.make_targets(two_action_agent(risk=risk), NEXT, torch.tensor([0.25, 0.75]))
    assert targets[:, 0].tolist() == expected


def test_ddqn_chooses_with_one_network_and_values_with_the_other():
    agent = two_action_agent(algo="ddqn")
    agent.online.head.data[0, 0] = 50
    assert iqn.make_targets(agent, NEXT, torch.tensor([0.5])).item() == 10.5


def test_schedules_by_hand():
    config = iqn.Config(kappa=1, kappa_steps=100, lr=1, lr_steps=200, epsilon=0.1, epsilon_steps=1000)
    np.testing.assert_allclose([iqn.schedules(config, n) for n in (50, 400, 10**6)], [(10, 1), (2.5, 0.5), (1, 0.2)])
    assert [iqn.epsilon(config, steps) for steps in (0, 250, 5000)] == [1, 0.75, 0.1]


@pytest.mark.parametrize(("recency", "share"), [(1, 0.25), (2, 0.5)])
def test_replay_favours_the_newest_quarter(recency, share):
    replay = iqn.Replay(1, iqn.Config(recency=recency))
    obs, zeros = np.arange(400)[:, None], np.zeros(400, bool)
    replay.add(iqn.Steps(obs, zeros, zeros, obs, ~zeros, ~zeros, zeros))
    assert (replay.sample(20_000, np.random.default_rng(0)).obs >= 300).float().mean() == pytest.approx(share, abs=0.01)


def test_each_slice_holds_one_random_level():
    agent, rng = two_action_agent(), np.random.default_rng(0)
    slices = torch.stack([8 * agent.draw_levels(8, rng) for _ in range(500)])
    assert (slices.floor() == torch.arange(8)).all()
    assert slices.frac().std() == pytest.approx(12**-0.5, abs=0.01)


@pytest.mark.parametrize("algo", ["iqn", "ddqn"])
def test_a_round_leaves_no_tensor_on_the_cpu(algo, monkeypatch):
    """The meta device has no values, so neither a list of actions nor fused Adam. Mixing it with the CPU fails."""

    class OneDevice(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            assert len({arg.device for arg in args if torch.is_tensor(arg) and arg.ndim}) <= 1, function
            return [0] * len(args[0]) if function is torch.Tensor.tolist else function(*args, **kwargs or {})

    run = iqn.Run(iqn.Config(env=BANDIT, algo=algo, device="meta", warmup_steps=0))
    run.agent.optimiser.param_groups[0]["fused"] = False
    with OneDevice():
        iqn.train_round(run.agent, run.envs, run.replay, run.rng)
    assert all(weight.grad.is_meta for weight in run.agent.online.parameters())


def test_a_skewed_distribution_is_recovered_with_its_tails():
    action, _, quantiles = learned(40_000, env_kwargs={"game": "skewed"})
    truth = -np.log(1 - (np.arange(32) + 0.5) / 32)
    np.testing.assert_allclose(quantiles[action, :-1], truth[:-1], rtol=0.08, atol=0.08)


@pytest.mark.parametrize("algo", ["iqn", "ddqn"])
def test_a_time_limit_is_no_ending(algo):
    action, q, _ = learned(20_000, algo=algo, gamma=0.9, env_kwargs={"game": "endless", "max_episode_steps": 5})
    assert q[action] == pytest.approx(10, abs=0.3)


@pytest.mark.parametrize(("risk", "choice"), [("neutral", 1), ("cvar:0.5", 0), ("wang:-0.75", 0), ("pow:-2", 0)])
def test_only_the_neutral_policy_gambles(risk, choice):
    assert learned(8000, risk=risk)[0] == choice


@pytest.mark.parametrize("unit", [1000, 0.001])
def test_reward_units_do_not_matter(unit):
    plain, scaled = learned(3000), learned(3000, env_kwargs={"unit": unit})
    assert plain[0] == scaled[0]
    np.testing.assert_allclose(scaled[2] / unit, plain[2], atol=1e-3)


def test_exploration_stays_random_until_a_reward_is_seen():
    assert set(trained(3000, env_kwargs={"game": "silent"}).rows()["epsilon"]) == {1}


@pytest.mark.parametrize("kind", ["float64", "tiny", "discrete", "tuple", "dict"])
def test_any_observation_and_an_action_offset(kind, tmp_path):
    train(tmp_path, "--env", CUE, "--env-kwargs", f"kind={kind}", "--steps", 600)
    train(tmp_path, "--resume", "--steps", 3000)
    export_onnx.export(tmp_path)
    assert fly(tmp_path, "--episodes", 30)["mean"] == 1


def test_it_learns_to_land(lander):
    summary = fly(lander, "--episodes", 100)
    assert summary["mean"] > 265 and summary["landed"] >= 0.95
    assert [int(row["episode"]) for row in log(lander)][:1000] == list(range(1, 1001))
    assert json.loads((lander / "config.json").read_text())["versions"]["torch"] == torch.__version__
    assert Image.open(lander / "curve.png").size == (800, 450)


def test_stop_at_saves_the_policy_that_passed(tmp_path):
    train(tmp_path, "--env", "CartPole-v1", "--stop-at", 150, "--steps", 100_000)
    before = contents(tmp_path)
    assert checkpoint(tmp_path)["replay"]["added"] < 100_000
    train(tmp_path, "--resume")
    assert contents(tmp_path) == before
    export_onnx.export(tmp_path)
    assert fly(tmp_path, "--episodes", 100, "--seed", iqn.EVALUATION_SEED)["mean"] >= 150


def test_an_endless_environment_gets_a_stated_limit(tmp_path, capsys):
    train(tmp_path, "--env", BANDIT, "--env-kwargs", "game=endless", "--episodes", 1, "--num-envs", 4)
    assert "at most 1000 steps" in capsys.readouterr().out
    export_onnx.export(tmp_path)
    summary = fly(tmp_path, "--episodes", 1, "--plot", tmp_path / "plot.png")
    assert (summary["returns"], summary["timed_out"], summary["coverage"]) == ([1000], 1, None)


# ---- Resuming ----------------------------------------------------------------------------------------------------

WINDY = "--env-kwargs", "enable_wind=true", "--buffer-size", 3000, "--hidden", 32, "--seed", 3


def test_a_split_run_equals_a_straight_one(tmp_path, monkeypatch):
    monkeypatch.setattr(iqn.Envs, "evaluate", lambda *_: np.zeros(100))  # slow for a lander that hovers
    train(tmp_path / "straight", *WINDY, "--episodes", 40)
    train(tmp_path / "split", *WINDY, "--steps", 200)
    for episodes in 20, 35, 40:
        train(tmp_path / "split", "--resume", "--episodes", episodes)
    assert checkpoint(tmp_path / "split")["replay"]["added"] > 3000
    assert_same_run(tmp_path / "straight", tmp_path / "split")


def test_one_seed_gives_one_result_and_another_seed_another(short_run, tmp_path):
    for seed in 0, 1:
        train(tmp_path / str(seed), "--env", "CartPole-v1", "--steps", 1500, "--seed", seed)
    assert_same_run(short_run, tmp_path / "0")
    assert log(short_run) != log(tmp_path / "1")


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot send these signals to a child")
def test_signals_and_a_second_trainer(tmp_path):
    out, flags = tmp_path / "a run", ["--env", "CartPole-v1", "--steps", "40000"]
    train(tmp_path / "straight", *flags)
    for stop in signal.SIGKILL, signal.SIGINT, signal.SIGTERM:
        command = [sys.executable, ROOT / "iqn.py", "--out", out, *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            next(line for line in process.stdout if line.startswith("Training"))
            while not (out / "checkpoint.pt").exists():
                time.sleep(0.01)
            with pytest.raises(iqn.UserError, match="Another trainer"):
                train(out, "--resume")
            time.sleep(0.2)
            process.send_signal(stop)
            assert (f"--resume --out '{out}'" in process.stdout.read()) == (stop != signal.SIGKILL)
        assert process.returncode == (-stop if stop == signal.SIGKILL else 128 + stop)
        flags = ["--resume"]
    train(out, "--resume")
    assert_same_run(tmp_path / "straight", out)


def test_a_run_written_by_release_0_1_0_opens_whole(tmp_path):
    """docs/formats/1 is 1,024 steps of CartPole, and the policy that the same release exported from it."""
    run = shutil.copytree(ROOT / "docs" / "formats" / "1", tmp_path / "run")
    before, old_policy, old_returns = checkpoint(run), play.Policy(run), fly(run)["returns"]
    after = iqn.open_run(iqn.RunFolder(run, overwrite=False), {}, resume=True).state_dict()
    for part in "agent", "replay", "log":
        torch.testing.assert_close(after[part], before[part], rtol=0, atol=0)
    assert after["flights"] == before["flights"] and after["config"].items() >= before["config"].items()
    export_onnx.export(run)
    obs = {"obs": before["replay"]["rows"][0].numpy()}
    for new, old in zip(play.Policy(run).session.run(None, obs), old_policy.session.run(None, obs), strict=True):
        np.testing.assert_allclose(new, old, atol=1e-4)
    assert fly(run)["returns"] == old_returns
    train(run, "--resume", "--steps", 2048)
    assert checkpoint(run)["agent"]["updates"] > before["agent"]["updates"]


def test_a_full_disk_leaves_the_run_whole(run, monkeypatch):
    def fail(_, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    before = contents(run)
    monkeypatch.setattr(torch, "save", fail)
    for flag in "--resume", "--overwrite":
        with pytest.raises(iqn.UserError, match="No space left"):
            train(run, flag, "--env", "CartPole-v1", "--steps", 2000)
        assert contents(run) == before


def test_a_log_held_open_on_windows_does_not_stop_training(run, monkeypatch):
    def held(*_, **__):
        raise PermissionError(13, "Access is denied")

    folder = iqn.RunFolder(run, overwrite=False)
    trainer, folder.next_save = iqn.open_run(folder, {}, resume=True), 0
    trainer.round()
    monkeypatch.setattr(np, "savetxt", held)
    folder.save_if_due(trainer)
    assert checkpoint(run)["replay"]["added"] == trainer.steps


def test_a_new_learning_rate_takes_effect(run):
    before = checkpoint(run)["agent"]
    train(run, "--resume", "--steps", 2000, "--lr", 1e-8)
    after = checkpoint(run)["agent"]
    assert after["updates"] > before["updates"]
    torch.testing.assert_close(after["online"], before["online"], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "flags", [("--env", "Acrobot-v1"), ("--hidden", 64), ("--seed", 1), ("--algo", "ddqn"), ("--env-kwargs", "a=1")]
)
def test_a_fixed_setting_is_refused_by_name(run, flags):
    with pytest.raises(iqn.UserError, match=f"{flags[0]} is fixed"):
        train(run, "--resume", *flags)


def test_an_environment_that_does_not_replay_still_resumes(tmp_path, capsys):
    train(tmp_path, "--resume", "--env", BANDIT, "--env-kwargs", "game=unseeded", "max_episode_steps=9", "--steps", 128)
    assert "from scratch" in capsys.readouterr().out
    train(tmp_path, "--resume", "--steps", 600)
    assert "fresh episodes" in capsys.readouterr().out
    assert checkpoint(tmp_path)["replay"]["rows"][5][112:128].all()


def test_overwrite_removes_only_our_files_and_only_for_a_valid_run(run):
    (run / "notes.txt").write_text("mine")
    before = contents(run)
    bad = [(), ("--overwrite", "--env", "Nope-v0"), ("--overwrite", "--env", BANDIT, "--env-kwargs", "game=faulty")]
    for flags in bad:
        with pytest.raises(iqn.UserError):
            train(run, *flags, "--steps", 9000)
        assert contents(run) == before
    train(run, "--overwrite", "--env", BANDIT, "--steps", 1)
    assert set(contents(run)) == set(before) - {"policy.onnx"}
    assert checkpoint(run)["config"]["env"] == BANDIT


@pytest.mark.skipif(torch.cuda.is_available(), reason="stands in for a GPU")
def test_a_checkpoint_marked_as_cuda_resumes_and_exports_on_a_cpu(run, monkeypatch):
    state = checkpoint(run)
    state["config"]["device"] = "cuda"
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
        torch.save(state, run / "checkpoint.pt")
    with pytest.raises(RuntimeError, match="CUDA"):
        checkpoint(run)
    export_onnx.export(run)
    train(run, "--resume", "--steps", 2000)
    assert checkpoint(run)["replay"]["added"] == 2048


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


def test_numpy_scalars_work_as_settings(tmp_path):
    settings = dict(lr=np.logspace(-3, -2, 3)[0], seed=np.int64(3), gamma=np.float32(0.5), env=np.str_(BANDIT))
    iqn.train(tmp_path, steps=np.float64(128), env_kwargs={"unit": np.int8(2)}, **settings)
    iqn.train(tmp_path, resume=True, steps=256, **settings)
    assert checkpoint(tmp_path)["config"].items() >= dict(lr=0.001, seed=3, gamma=0.5, env_kwargs={"unit": 2}).items()


@pytest.mark.parametrize(
    "settings", [{"env_kwargs": {"a": Path()}}, {"env_kwargs": {"a": {1: 2}}}, {"lr": "1"}, {"env": Bandit}, {"rl": 1}]
)
def test_a_setting_that_cannot_be_stored_is_refused_before_training(settings, tmp_path):
    with pytest.raises(iqn.UserError, match=next(iter(settings)).replace("_", "-")):
        iqn.train(tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_config_gives_ddqn_its_defaults_as_the_flag_does():
    assert iqn.Config(algo="ddqn") == iqn.configure({"algo": "DDQN"})
    assert iqn.Config(algo="ddqn").kappa != iqn.Config().kappa
    assert iqn.Config(algo="ddqn", kappa=0.5).kappa == 0.5


def test_the_scripts_run_in_a_notebook(tmp_path, monkeypatch):
    """As under %run, with an output that is no file."""
    monkeypatch.chdir(tmp_path)
    for name, *flags in ("iqn.py", "--env", BANDIT, "--steps", "1"), ("export_onnx.py",), ("play.py",):
        monkeypatch.setattr(sys, "argv", [name, *flags])
        with redirect_stdout(io.StringIO()) as output:
            runpy.run_path(str(ROOT / name), run_name="__main__")
    assert "10 episodes" in output.getvalue()


def test_both_scripts_make_environments_alike():
    for name in "make_env", "key_value":
        assert inspect.getsource(getattr(iqn, name)) == inspect.getsource(getattr(play, name))
    assert iqn.TIME_LIMIT == play.TIME_LIMIT


def test_help_shows_the_everyday_flags_first(capsys):
    with pytest.raises(SystemExit):
        iqn.parse_flags(["--help"])
    everyday, tuning = capsys.readouterr().out.split("tuning:")
    assert "--episodes" in everyday and "--lr" not in everyday and "--lr" in tuning


# ---- Bad input ---------------------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--lr nan", "--lr must be"),
        ("--lr fast", "--lr"),
        ("--lr none", "--lr"),
        ("--stop-at nan", "--stop-at"),
        ("--gamma 1.5", "--gamma must be between 0 and 1"),
        ("--episodes 0", "--episodes"),
        ("--episodes 2.5", "--episodes"),
        ("--seed -1", "--seed"),
        ("--hidden 1e9", "--hidden"),
        ("--buffer-size 10", "--buffer-size"),
        ("--batch-size 65536 --round-updates 1024", "GB"),
        ("--risk cvar:2", "cvar takes"),
        ("--risk wang:nan", "wang takes"),
        ("--risk brave", "--risk must be"),
        ("--algo ddqn --risk cvar:0.5", "--risk needs"),
        ("--algo ppo", "--algo"),
        ("--device cuda:99", "cuda:99 is not available"),
        ("--resume --overwrite", "not allowed"),
        ("--env LunarLandr-v3", "LunarLander"),
        ("--env LunarLander-v2", "v3"),
        ("--env no_such_module:Env-v0", "no_such_module"),
        ("--env C:/envs/mine.py:Env-v0", "Check --env"),
        ("--env Pendulum-v1", "Discrete"),
        ("--env-kwargs wind=true", "'wind'"),
        ("--env-kwargs gravity=-50", "between -12 and 0"),
        ("--env-kwargs enable_wind", "KEY=VALUE"),
        ("--env-kwargs enable_wind=flase", "true or false"),
        (f"--env {BANDIT} --env-kwargs gaem=1", "'gaem'"),
        (f"--env {CUE} --env-kwargs kind=image", "at most 2000"),
        (f"--env {CUE} --env-kwargs kind=sequence", "varying"),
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
    config = iqn.configure({name: flags[name] for name in ("steps", "risk", "device", "algo")})
    assert config == iqn.Config(episodes=None, steps=100_000, risk="cvar:0.5", device="cpu")


@pytest.mark.parametrize(("kwargs", "cause"), [("game=faulty", "a reward"), ("unit=0", "an observation")])
def test_nan_from_the_environment_stops_the_run(kwargs, cause, tmp_path):
    with pytest.raises(iqn.UserError, match=f"NaN or infinity in {cause}"):
        train(tmp_path, "--env", BANDIT, "--env-kwargs", kwargs, "--steps", 9000)


def test_a_nan_loss_keeps_the_last_checkpoint(run, monkeypatch):
    before = contents(run)
    monkeypatch.setattr(iqn, "quantile_huber_loss", lambda predictions, *_: predictions.sum() * math.nan)
    with pytest.raises(iqn.UserError, match="loss became NaN"):
        train(run, "--resume", "--steps", 2000)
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
    others = {"foreign": {"w": torch.ones(1)}, "pickle": Trap(), "hollow": {"format": 1}}
    others["newer"] = checkpoint(run) | {"format": iqn.FORMAT + 1}
    if damage in others:
        torch.save(others[damage], path)
    else:
        path.write_bytes(data[: {"empty": 0, "truncated": 1000}.get(damage)])
    before = contents(run)
    for action in (lambda: train(run, "--resume")), (lambda: export_onnx.export(run)):
        with pytest.raises(iqn.UserError, match="Upgrade" if damage == "newer" else "damaged"):
            action()
    assert contents(run) == before


def test_bad_paths(run, tmp_path):
    blocked, before = run / "config.json" / "below a file", contents(run)
    for action, cause in [
        (lambda: train(blocked), "Cannot write"),
        (lambda: export_onnx.export(tmp_path), "No checkpoint"),
        (lambda: export_onnx.export(run, run / "checkpoint.pt"), "ends in .onnx"),
        (lambda: export_onnx.export(run, blocked / "a.onnx"), "Cannot write"),
        (lambda: fly(tmp_path), "export"),
        (lambda: fly(run / "checkpoint.pt"), "no policy of ours"),
        (lambda: fly(run, "--plot", run / "policy.onnx"), "ends in .png"),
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
    agent = iqn.Agent(iqn.Spaces(*state["spaces"]), iqn.Config(**state["config"]))
    agent.load_state_dict(state["agent"])
    obs, unit = state["replay"]["rows"][0][5000:5256], agent.units.reward
    with torch.no_grad():
        features = agent.average.trunk(agent.units.standardise(obs))
        each = [agent.average.quantiles(features, torch.full((256,), a), iqn.midpoints(32)) for a in range(4)]
        expected = (torch.stack(each).permute(2, 0, 1).sort().values * unit).numpy()
    session = onnxruntime.InferenceSession(lander / "policy.onnx")
    for size in 1, 7, 256:
        action, q, quantiles = session.run(["action", "q", "quantiles"], {"obs": obs[:size].numpy()})
        np.testing.assert_allclose(quantiles, expected[:size], atol=0.01)
        np.testing.assert_allclose(q, expected[:size].mean(2), atol=0.01)
        assert action.dtype == np.int64 and (action == q.argmax(1)).all()


def test_the_export_is_one_file_with_no_local_paths(lander):
    assert set(contents(lander)) == set(iqn.RunFolder.FILES)
    for data in (lander / "policy.onnx").read_bytes(), SHIPPED.read_bytes():
        assert not any(text.encode() in data for text in (str(ROOT), "site-packages", "iqn.py"))


def test_an_export_that_disagrees_is_not_written(run, monkeypatch):
    convert, before = export_onnx.convert, contents(run)

    def spoil(graph, example):
        model = convert(graph, example)
        graph.policy.units.reward *= 1.01
        graph.policy.q_weights = graph.policy.q_weights * 1.01
        return model

    monkeypatch.setattr(export_onnx, "convert", spoil)
    with pytest.raises(iqn.UserError, match="off PyTorch"):
        export_onnx.export(run)
    assert contents(run) == before


def test_a_dueling_head_takes_one_edit(tmp_path, monkeypatch):
    monkeypatch.setattr(iqn.Network, "f", lambda self: self.head + 3 * self.head.mean(0))
    iqn.train(tmp_path, env=BANDIT, steps=8000)
    decision = play.Policy(export_onnx.export(tmp_path)).decide(np.ones(1, "f"))
    np.testing.assert_allclose(decision.quantiles[:, [4, 27]], [[1, 1], [-2, 6]], atol=0.6)


def test_a_q_that_is_not_the_mean_of_its_quantiles_is_not_written(run, monkeypatch):
    quantiles = iqn.Network.quantiles
    monkeypatch.setattr(iqn.Network, "quantiles", lambda *args: quantiles(*args) + 1)
    with pytest.raises(iqn.UserError, match="not the mean"):
        export_onnx.export(run)


def test_risk_at_export_changes_the_choice_but_not_the_distribution(tmp_path):
    train(tmp_path, "--env", BANDIT, "--steps", 8000)
    export_onnx.export(tmp_path)
    export_onnx.export(tmp_path / "checkpoint.pt", tmp_path / "averse.onnx", "CVaR:0.25")
    neutral, averse = (play.Policy(tmp_path / name).decide(np.ones(1, "f")) for name in ("policy.onnx", "averse.onnx"))
    assert (neutral[0], averse[0]) == (1, 0)
    assert neutral[1][1] == pytest.approx(2, abs=0.4) and averse[1][1] == pytest.approx(-2, abs=0.4)
    np.testing.assert_array_equal(neutral[2], averse[2])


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
    assert "changed" not in capsys.readouterr().err
    train(run, "--resume", "--steps", 2000)
    fly(run)
    assert "changed" in capsys.readouterr().err


def test_outcomes_and_coverage_by_hand():
    policy = play.Policy(SHIPPED)
    policy.gamma, score, uniform = 0.5, play.Score(policy, True), 100 * policy.levels  # the 10-90% band is 10 to 90
    score.add(play.Episode(0, 80, "landed", [-20, 0, 100], [uniform] * 3))  # returns of 5, 50 and 100
    score.add(play.Episode(1, 0, "crashed", [100, -100], [uniform] * 2))  # 50 and -100
    score.add(play.Episode(2, 300, "timed out", [200, 100], [uniform] * 2))  # cut off, so left out
    summary = score.summary()
    assert summary["below_lowest"] == 0.2
    assert [summary[name] for name in ("below_band", "coverage", "above_band")] == pytest.approx([0.4, 0.4, 0.2])


def test_summaries_name_the_settings_and_the_risk(capsys):
    summary = fly(SHIPPED, "--episodes", 1, "--env-kwargs", "gravity=-9")
    assert "LunarLander-v3, gravity=-9, risk neutral" in capsys.readouterr().out
    assert (summary["env_kwargs"], summary["risk"]) == ({"gravity": -9}, "neutral")


def test_the_gif_holds_the_flight_and_ends_on_its_outcome(tmp_path, monkeypatch):
    texts, write, episode = [], play.Painter.write, play.Episode(0)
    monkeypatch.setattr(play.Painter, "write", lambda *args, **place: (texts.append(args[1]), write(*args, **place)))
    list(play.fly(play.Policy(SHIPPED), gym.make("LunarLander-v3"), episode))
    fly(SHIPPED, "--episodes", 1, "--record", tmp_path / "a.gif")
    assert texts.count(f"landed, return {sum(episode.rewards):.4g}") == 1
    with Image.open(tmp_path / "a.gif") as gif:
        frames = math.ceil(len(episode.rewards) / 2) + 1
        assert (gif.size, gif.n_frames, gif.info["duration"]) == ((1040, 400), frames, 40)
        for frame, half in (0, slice(0, 200)), (gif.n_frames - 1, slice(200, 400)):  # from the sky to the ground
            gif.seek(frame)
            purple = np.abs(np.array(gif.convert("RGB"), int)[:, :600] - (128, 102, 230)).sum(2) < 40
            assert purple[half].sum() == purple.sum() > 100
        assert gif.info["duration"] == 1500


def test_the_window_pauses_steps_and_closes(monkeypatch):
    import pygame

    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(pygame.display, "get_driver", lambda: "x11")
    window, picture = play.Window(1000), pygame.Surface((8, 8))

    def press(*keys):
        for key in keys:
            pygame.event.post(pygame.event.Event(pygame.KEYDOWN, key=key))
        window.show(picture)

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
