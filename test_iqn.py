"""Every expected value here is worked by hand or known from the environment, never copied from a run."""

import copy
import csv
import itertools
import json
import math
import os
import random
import shutil
import signal
import subprocess
import sys
import time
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


def learned(steps, **settings):
    """A bandit's (action, q, quantiles) after training."""
    trainer = iqn.Trainer(iqn.configure({"env": BANDIT} | settings))
    while trainer.steps < steps:
        trainer.round()
    with torch.no_grad():
        return [output[0].numpy() for output in trainer.agent.policy()(torch.ones(1, 1))]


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
    network = iqn.Network(3, 2, iqn.Config(hidden=5, cosines=4))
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
        replay.add(iqn.Steps(obs, np.array([t, t]), np.array([t + 1, 100]), obs + 0.5, terminated, ends))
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
    assert set(drawn[:, 0]) == {-3, *range(4, 10), *range(-9, -3)}  # the 13 that are left


def test_our_call_of_adam_equals_pytorchs_class():
    config = iqn.Config(hidden=4, cosines=2)
    ours = iqn.Network(3, 2, config)
    theirs = copy.deepcopy(ours)
    adam = iqn.Adam(ours, config)
    reference = torch.optim.Adam(theirs.parameters(), 0.1, (config.adam_beta1, config.adam_beta2), config.adam_eps)
    for _ in range(5):
        our_loss, their_loss = (sum((w - 1).square().sum() for w in network.parameters()) for network in (ours, theirs))
        adam.descend(our_loss, 0.1)
        reference.zero_grad()
        their_loss.backward()
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    torch.testing.assert_close(adam.state_dict(), reference.state_dict()["state"])


def test_moments_match_numpy():
    rows, moments = np.random.default_rng(0).normal(1e6, 3, (100, 2)), iqn.Moments(2)
    for batch in np.split(rows, [1, 1, 40]):
        moments.add(batch)
    np.testing.assert_allclose([moments.mean, moments.variance], [rows.mean(0), rows.var(0)])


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
    trainer = iqn.Trainer(iqn.Config(env=BANDIT, env_kwargs={"game": "silent"}))
    while trainer.steps < 3000:
        trainer.round()
    assert trainer.epsilon() == 1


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
    monkeypatch.setattr(iqn, "evaluate", lambda *_: np.zeros(100))  # slow for a lander that hovers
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
    obs = {"obs": iqn.Steps(*before["replay"]["rows"]).obs.numpy()}
    for new, old in zip(play.Policy(run).session.run(None, obs), old_policy.session.run(None, obs), strict=True):
        np.testing.assert_allclose(new, old, atol=1e-4)
    assert fly(run)["returns"] == old_returns
    assert train(run, "--resume", "--steps", 2048) == 0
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
    assert iqn.Steps(*checkpoint(tmp_path)["replay"]["rows"]).ended[112:128].all()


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
    agent = iqn.Agent(*state["spaces"], iqn.Config(**state["config"]))
    agent.load_state_dict(state["agent"])
    obs = iqn.Steps(*state["replay"]["rows"]).obs[5000:5256]
    with torch.no_grad():
        mean, gain, unit = agent.units()
        features = agent.average.trunk((obs - mean) * gain)  # the training path, not the one that is exported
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

    def spoil(policy, example):
        model = convert(policy, example)
        policy.q_weights = policy.q_weights * 1.01
        return model

    monkeypatch.setattr(export_onnx, "convert", spoil)
    with pytest.raises(iqn.UserError, match="off PyTorch"):
        export_onnx.export(run)
    assert contents(run) == before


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
    policy.gamma, score, uniform = 0.5, play.Score(policy), 100 * policy.levels  # the 10-90% band is 10 to 90
    score.add(play.Episode(0, 80, True, [-20, 0, 100], [uniform] * 3))  # returns of 5, 50 and 100
    score.add(play.Episode(1, 0, True, [100, -100], [uniform] * 2))  # 50 and -100
    score.add(play.Episode(2, 300, False, [200, 100], [uniform] * 2))  # cut off, so left out
    summary = score.summary()
    assert summary["outcomes"] == ["landed", "crashed", "timed out"]
    assert [summary[name] for name in ("below_band", "coverage", "above_band")] == pytest.approx([0.4, 0.4, 0.2])


def test_the_gif_holds_the_flight(tmp_path):
    steps = len(play.fly(play.Policy(SHIPPED), gym.make("LunarLander-v3"), 0).rewards)
    fly(SHIPPED, "--episodes", 1, "--record", tmp_path / "a.gif")
    with Image.open(tmp_path / "a.gif") as gif:
        assert (gif.size, gif.n_frames, gif.info["duration"]) == ((1040, 400), math.ceil(steps / 2), 40)
        for frame, half in (0, slice(0, 200)), (gif.n_frames - 1, slice(200, 400)):  # from the sky to the ground
            gif.seek(frame)
            purple = np.abs(np.array(gif.convert("RGB"), int)[:, :600] - (128, 102, 230)).sum(2) < 40
            assert purple[half].sum() == purple.sum() > 100


def test_the_window_pauses_steps_and_closes(monkeypatch):
    import pygame

    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(pygame.display, "get_driver", lambda: "x11")
    window, picture = play.Window(1000), pygame.Surface((8, 8))

    def press(*keys):
        for key in keys:
            pygame.event.post(pygame.event.Event(pygame.KEYDOWN, key=key))
        window.show(picture)

    press(pygame.K_SPACE, pygame.K_RIGHT)
    assert window.paused
    press(pygame.K_SPACE)
    assert not window.paused
    with pytest.raises(KeyboardInterrupt):
        press(pygame.K_ESCAPE)
    pygame.event.post(pygame.event.Event(pygame.QUIT))
    with pytest.raises(KeyboardInterrupt):
        press()
    pygame.display.quit()
