"""Fly an exported policy with onnxruntime, and show the return distribution that it predicts. Needs no PyTorch."""

import argparse
import hashlib
import inspect
import json
import math
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, NoReturn, Self

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads it as it starts

import gymnasium as gym
import numpy as np
import onnxruntime

FORMAT = 1  # of policy.onnx
TIME_LIMIT = 10_000  # steps, for an environment that has no limit of its own
ACTION_NAMES = {
    "LunarLander": ["do nothing", "left engine", "main engine", "right engine"],
    "CartPoleEnv": ["push left", "push right"],
    "AcrobotEnv": ["torque -1", "no torque", "torque +1"],
    "MountainCarEnv": ["push left", "coast", "push right"],
}
HOLD_SECONDS = 1.5  # of an episode's last picture
PAPER = "#14171f"
INK = "#f0f2f5"
GREY = "#8b93a3"
BLUE = "#4c8fd6"
ORANGE = "#f5a031"


class UserError(Exception):
    """A mistake that the user can fix, reported without a traceback."""


def say(text: str) -> None:
    try:
        print(text, flush=True)
    except OSError:  # the reader has gone, as after `| head`, which is no reason to lose the pictures
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


say_once = cache(say)


# ---- The policy and its environment ------------------------------------------------------------------------------


class Decision(NamedTuple):
    action: int
    q: np.ndarray  # [actions]
    quantiles: np.ndarray  # [actions, K]


class Policy:
    """An ONNX file, and the environment that it is to play."""

    def __init__(self, source: Path) -> None:
        path = source / "policy.onnx" if os.path.isdir(source) else source
        if not os.path.isfile(path):
            raise UserError(f"No policy at {path}. Train, then export with export_onnx.py (iqn-export) first.")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4  # we report its errors ourselves
        try:
            self.session = onnxruntime.InferenceSession(path.read_bytes(), options, ["CPUExecutionProvider"])
            about = self.session.get_modelmeta().custom_metadata_map
            if int(about["format"]) != FORMAT:
                raise UserError(f"{path} has format {about['format']}, not {FORMAT}. Upgrade to play it.")
            self.env = about["env"]
            self.env_kwargs = json.loads(about["env_kwargs"])
            self.risk = about["risk"]
            self.gamma = float(about["gamma"])
            digest = about["checkpoint_sha256"]
            self.obs_size = self.session.get_inputs()[0].shape[1]
            _, self.actions, count = self.session.get_outputs()[2].shape
        except UserError:
            raise
        except Exception:  # onnxruntime's errors share no base class
            raise UserError(f"{path} is damaged, or is no policy of ours. Write one with export_onnx.py.") from None
        self.levels = (np.arange(count) + 0.5) / count
        with suppress(OSError), path.with_name("checkpoint.pt").open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != digest:
                print(f"note: {file.name} has changed since this export. Export again to fly it.", file=sys.stderr)

    def title(self) -> str:
        settings = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in self.env_kwargs.items()]
        return ", ".join([self.env, *settings, f"risk {self.risk}"])

    def decide(self, obs: np.ndarray) -> Decision:
        action, q, quantiles = self.session.run(None, {"obs": obs[None]})
        return Decision(action.item(), q[0], quantiles[0])


# From here to make_env is also in iqn.py, so that each script runs without the other.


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


def open_env(policy: Policy, pictures: bool) -> Flat:
    """Never two at once, since a rig or a socket may allow only one."""
    kwargs = {key: value for key, value in policy.env_kwargs.items() if key != "render_mode"}
    env = None
    if pictures:
        with suppress(Exception), warnings.catch_warnings(action="ignore"):  # it may take no render_mode, or not this
            env = make_env(policy.env, kwargs | {"render_mode": "rgb_array"})
    env = env or make_env(policy.env, kwargs)
    if (env.size, getattr(env.action_space, "n", None)) != (policy.obs_size, policy.actions):
        raise UserError(f"{policy.env} has other observations or actions than the policy. Check --env-kwargs.")
    return env


def is_lander(env: Any) -> bool:
    return type(env.unwrapped).__name__ == "LunarLander"


# ---- Flying, and keeping score -----------------------------------------------------------------------------------


@dataclass
class Episode:
    seed: int
    total: float = 0.0
    outcome: str = ""  # until it has ended
    rewards: list[float] = field(default_factory=list)
    predictions: list[np.ndarray] = field(default_factory=list)  # the chosen action's quantiles, at each step

    @property
    def terminated(self) -> bool:
        return self.outcome != "timed out"

    def returns(self, gamma: float) -> np.ndarray:
        """The discounted return that followed each step."""
        following = 0.0
        return np.array([following := reward + gamma * following for reward in reversed(self.rewards)])[::-1]


def fly(policy: Policy, env: Any, episode: Episode) -> Iterator[Decision]:
    """Fills in `episode`. Yields each decision before it is carried out, and the last once more at the end."""
    first_action = int(env.action_space.start)
    obs, _ = env.reset(seed=episode.seed)
    while not episode.outcome:
        flat = obs.astype(np.float32)
        if not math.isfinite(flat.sum()):
            raise UserError(f"The environment gave NaN or infinity in an observation, with seed {episode.seed}.")
        decision = policy.decide(flat)
        yield decision
        obs, reward, terminated, truncated, _ = env.step(decision.action)
        episode.total += reward
        episode.rewards.append(reward)
        episode.predictions.append(decision.quantiles[decision.action - first_action])
        if terminated and is_lander(env):
            episode.outcome = "crashed" if env.unwrapped.lander.awake else "landed"  # Box2D rests a still body
        elif terminated or truncated:
            episode.outcome = "terminated" if terminated else "timed out"
    if not math.isfinite(episode.total):
        raise UserError(f"The environment gave NaN or infinity in a reward, with seed {episode.seed}.")
    yield decision


def at_levels(quantiles: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """[steps, K] at the exported midpoints -> [steps, levels], by linear interpolation."""
    count = quantiles.shape[1]
    position = np.clip(levels * count - 0.5, 0, count - 1)
    below = quantiles[:, position.astype(int)]
    above = quantiles[:, np.ceil(position).astype(int)]
    return below + (above - below) * (position % 1)


class Score:
    """What the episodes add up to. Only one whole episode is kept, however many are flown."""

    LEVELS = np.arange(20) / 20  # 0 stands for the lowest exported quantile

    def __init__(self, policy: Policy, lander: bool) -> None:
        self.policy = policy
        self.endings = ("landed", "crashed", "timed out") if lander else ("terminated", "timed out")
        self.returns: list[float] = []
        self.outcomes: list[str] = []
        self.example: Episode | None = None
        self.steps = 0
        self.below = np.zeros(len(self.LEVELS))  # real returns under each level's prediction

    def add(self, episode: Episode) -> None:
        self.returns.append(episode.total)
        self.outcomes.append(episode.outcome)
        if self.example is None or (episode.terminated and not self.example.terminated):
            self.example = episode
        if episode.terminated and len(self.policy.levels) > 1:  # a time limit hides the rest of the true return
            predicted = at_levels(np.array(episode.predictions), self.LEVELS)
            self.below += (episode.returns(self.policy.gamma)[:, None] < predicted).sum(0)
            self.steps += len(predicted)

    def calibration(self) -> dict[str, Any]:
        lowest, low, high = np.interp([0, 0.1, 0.9], self.LEVELS, self.below / max(self.steps, 1))
        shares = {"coverage": high - low, "below_band": low, "above_band": 1 - high, "below_lowest": lowest}
        return shares if self.steps else dict.fromkeys(shares)

    def summary(self) -> dict[str, Any]:
        returns = np.sort(self.returns)
        return {
            "env": self.policy.env,
            "env_kwargs": self.policy.env_kwargs,
            "risk": self.policy.risk,
            "episodes": len(returns),
            "mean": returns.mean(),
            "std": returns.std(),
            "worst_5_percent": returns[: math.ceil(len(returns) / 20)].mean(),
            **{name.replace(" ", "_"): self.outcomes.count(name) / len(returns) for name in self.endings},
            **self.calibration(),
            "returns": self.returns,
            "outcomes": self.outcomes,
        }

    def describe(self) -> str:
        count = len(self.returns)
        shares = ", ".join(f"{self.outcomes.count(name) / count:.1%} {name}" for name in sorted(set(self.outcomes)))
        text = f"{count} episode{'s' * (count > 1)}: "
        text += "mean return {mean:.5g}, std {std:.3g}, worst 5% {worst_5_percent:.5g}; " + shares
        if self.steps:
            text += "\nThe 10-90% band held {coverage:.0%} of real returns"
            text += " ({below_band:.0%} under, {above_band:.0%} over)."
            text += " {below_lowest:.1%} fell under the lowest quantile, where {nominal:.1%} should."
        return self.policy.title() + "\n" + text.format(nominal=self.policy.levels[0], **self.summary())


# ---- Pictures ----------------------------------------------------------------------------------------------------


def plot_episode(axes: Any, episode: Episode, policy: Policy) -> None:
    predictions = np.array(episode.predictions)
    edges = np.arange(len(predictions) + 1) - 0.5
    spread = len(policy.levels) > 1
    marker = "o" if len(predictions) < 20 else ""
    for tail, alpha, label in [(0.1, 0.25, "predicted 10–90%"), (0.25, 0.45, "predicted 25–75%")] * spread:
        low, high = at_levels(predictions, np.array([tail, 1 - tail])).T
        axes.stairs(high, edges, baseline=low, fill=True, color=BLUE, alpha=alpha, label=label)
    label = "predicted median" if spread else "predicted mean"
    axes.plot(np.median(predictions, axis=1), color="#1d5a9c", marker=marker, label=label)
    if episode.terminated:
        axes.plot(episode.returns(policy.gamma), color="#d9600b", marker=marker, label="what really followed")
    axes.set(xlabel="step", ylabel=f"discounted return from here on (γ = {policy.gamma:g})")
    axes.set_title(f"Seed {episode.seed}: {episode.outcome}, return {episode.total:.4g}")
    axes.use_sticky_edges = False
    axes.legend()


def plot_calibration(axes: Any, score: Score) -> None:
    axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="predicted level", ylabel="share of real returns below it")
    if score.steps:
        levels = np.maximum(score.LEVELS, score.policy.levels[0])
        axes.plot((0, 1), (0, 1), "--", color=GREY, label="perfect calibration")
        axes.plot(levels, score.below / score.steps, "o-", color="#1d5a9c", label=f"{score.steps:,} steps")
        axes.set_title(f"The 10–90% band held {score.calibration()['coverage']:.0%} of real returns")
        axes.legend()
    else:
        why = "A time limit cut off every episode,\nso no true return is known."
        if len(score.policy.levels) == 1:
            why = "DDQN has no quantiles."
        axes.text(0.5, 0.5, f"Nothing to calibrate.\n{why}", ha="center", va="center")


def plot(score: Score, file: BinaryIO) -> None:
    """One episode's predicted bands against its real returns, and the calibration of all episodes."""
    from matplotlib.figure import Figure

    if score.example is None:
        raise UserError("No episode ended, so there is nothing to plot.")
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    figure.suptitle(score.policy.title(), parse_math=False)
    left, right = figure.subplots(1, 2, width_ratios=(1.7, 1))
    plot_episode(left, score.example, score.policy)
    plot_calibration(right, score)
    for axes in left, right:
        axes.grid(alpha=0.25)
    figure.savefig(file, format="png", dpi=110)


class Painter:
    """Draws the environment and, beside it, a panel with a curve for each action's return distribution."""

    HEIGHT = 400
    WIDTH = 440
    ROWS = 6  # the best actions, which are shown
    LEFT = 128  # this and the next three bound the curves
    RIGHT = 420
    TOP = 76
    BOTTOM = 346

    def __init__(self, policy: Policy, env: Any) -> None:
        import matplotlib
        import pygame

        pygame.font.init()
        self.font = pygame.font.Font(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), 14)
        self.policy = policy
        self.env = env
        self.low = math.inf
        self.high = -math.inf
        self.needed: list[float] = []  # values that the axis has had to span in this episode
        numbered = [f"action {env.action_space.start + i}" for i in range(policy.actions)]
        names = ACTION_NAMES.get(type(env.unwrapped).__name__, [])
        self.names = names if len(names) == policy.actions else numbered

    def write(self, text: str, colour: str, **place: tuple[float, float]) -> None:
        image = self.font.render(text, True, colour)
        self.panel.blit(image, image.get_rect(**place))

    def x(self, value: Any) -> Any:
        return self.LEFT + (value - self.low) / (self.high - self.low) * (self.RIGHT - self.LEFT)

    def draw_heading(self, episode: Episode) -> None:
        self.write(self.policy.title(), INK, topleft=(14, 8))
        self.write(f"seed {episode.seed}, step {len(episode.rewards)}", GREY, topleft=(14, 29))
        if episode.outcome:
            self.write(f"{episode.outcome}, return {episode.total:.4g}", ORANGE, topright=(self.RIGHT, 29))
        else:
            self.write(f"return so far {episode.total:.4g}", INK, topright=(self.RIGHT, 29))
        score = "mean" if self.policy.risk == "neutral" else f"score under {self.policy.risk}"
        self.write(f"▶ chosen action      white line: {score}", GREY, topleft=(14, 50))

    def draw_axis(self, quantiles: np.ndarray, fresh: bool) -> None:
        """The axis only widens during an episode, in whole ticks, so that what moves is the prediction."""
        import pygame
        from matplotlib.ticker import MaxNLocator

        low, high = np.quantile(quantiles, [0.04, 0.96])
        if fresh or low < self.low or high > self.high:
            margin = 0.2 * max(high - low, abs(low + high) / 2) or 1
            self.needed = [low - margin, high + margin, *([] if fresh else self.needed)]
            self.ticks = MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(min(self.needed), max(self.needed))
            self.low = self.ticks[0]
            self.high = self.ticks[-1]
        for tick in self.ticks:
            x = self.x(tick)
            pygame.draw.line(self.panel, "#2c3240", (x, self.TOP), (x, self.BOTTOM + 4))
            self.write(f"{tick:.4g}", GREY, midtop=(x, self.BOTTOM + 6))
        self.write("predicted discounted return", GREY, midtop=((self.LEFT + self.RIGHT) / 2, self.BOTTOM + 27))

    def draw_action(self, decision: Decision, action: int, floor: float, height: float) -> None:
        import pygame

        chosen = action == decision.q.argmax()
        colour = ORANGE if chosen else BLUE
        pixels = np.arange(self.LEFT, self.RIGHT + 1)
        centres = self.x(decision.quantiles[action])
        blur = max(2.0, float(centres.std()) / 4)
        density = np.exp(-0.5 * ((pixels[:, None] - centres) / blur) ** 2).sum(1)  # a bell on each quantile
        outline = np.column_stack([pixels, floor - 0.85 * height * density / max(density.max(), 1)]).tolist()
        pygame.draw.polygon(self.panel, colour, [(self.LEFT, floor), *outline, (self.RIGHT, floor)])
        pygame.draw.aalines(self.panel, colour, False, outline)
        mark = float(np.clip(self.x(decision.q[action]), self.LEFT, self.RIGHT))
        pygame.draw.line(self.panel, INK, (mark, floor), (mark, floor - 0.92 * height))
        self.write("▶" * int(chosen), colour, bottomleft=(8, floor - 18))
        self.write(self.names[action], colour if chosen else INK, bottomleft=(24, floor - 18))
        self.write(f"{decision.q[action]:#.4g}", GREY, bottomleft=(24, floor))

    def beside_scene(self) -> Any:
        import pygame

        pixels: Any = None
        with suppress(NotImplementedError):
            pixels = self.env.render() if self.env.render_mode else None
        if np.ndim(pixels) != 3:  # text or None, whatever render_mode says
            return self.panel
        scene = pygame.surfarray.make_surface(np.swapaxes(pixels, 0, 1)[..., :3])
        if scene.get_height() != self.HEIGHT:
            scene = pygame.transform.smoothscale_by(scene, self.HEIGHT / scene.get_height())
        picture = pygame.Surface((scene.get_width() + self.WIDTH, self.HEIGHT))
        picture.blits([(scene, (0, 0)), (self.panel, (scene.get_width(), 0))])
        return picture

    def paint(self, episode: Episode, decision: Decision) -> Any:
        import pygame

        self.panel = pygame.Surface((self.WIDTH, self.HEIGHT))
        self.panel.fill(PAPER)
        self.draw_heading(episode)
        shown = np.sort(np.argsort(-decision.q, kind="stable")[: self.ROWS])
        self.draw_axis(decision.quantiles[shown], fresh=not episode.rewards)
        height = (self.BOTTOM - self.TOP) / len(shown)
        for row, action in enumerate(shown, start=1):
            self.draw_action(decision, action, self.TOP + row * height, height)
        return self.beside_scene()


class Window:
    """Shows pictures at the environment's own speed. Closing it raises KeyboardInterrupt, as Ctrl-C does."""

    def __init__(self, fps: float) -> None:
        import pygame

        with suppress(pygame.error):
            pygame.display.init()
        if not pygame.display.get_init() or pygame.display.get_driver() in ("offscreen", "dummy"):
            raise UserError("There is no display for --render. Use --record FILE.gif instead.")
        pygame.display.set_caption("IQN (space: pause, right arrow: step, Esc: quit)")
        pygame.key.set_repeat(300, 40)
        self.fps = fps
        self.clock = pygame.time.Clock()
        self.paused = False

    def hold(self, picture: Any) -> None:
        for _ in range(math.ceil(HOLD_SECONDS * self.fps)):
            self.show(picture)
            if self.paused:  # the right arrow steps on to the next episode
                return

    def show(self, picture: Any) -> None:
        import pygame

        screen = pygame.display.get_surface() or pygame.display.set_mode(picture.get_size())
        while True:
            screen.blit(picture, (0, 0))
            pygame.display.flip()
            self.clock.tick(self.fps)
            while event := pygame.event.poll():
                key = event.key if event.type == pygame.KEYDOWN else None
                if event.type == pygame.QUIT or key == pygame.K_ESCAPE:
                    raise KeyboardInterrupt
                if key == pygame.K_RIGHT:
                    self.paused = True
                    return
                self.paused ^= key == pygame.K_SPACE
            if not self.paused:
                return


class Gif:
    """Writes each picture as it comes, since Pillow's own save would hold them all. Only changed pixels are stored."""

    CLEAR = 63  # the palette's last entry

    def __init__(self, file: BinaryIO, fps: float) -> None:
        self.file = file
        self.stride = math.ceil(fps / 25)
        self.seconds = self.stride / fps  # that a frame stands for
        self.seen = 0
        self.owed = 0.0  # seconds. The format counts in hundredths, so a later frame makes up for the rounding
        self.previous: np.ndarray | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.file.write(b";")  # the format's end mark

    def show(self, picture: Any) -> None:
        if self.seen % self.stride == 0:
            self.write(picture, self.seconds)
        self.seen += 1

    def hold(self, picture: Any) -> None:
        self.write(picture, HOLD_SECONDS)
        self.seen = 0

    def write(self, picture: Any, seconds: float) -> None:
        import pygame
        from PIL import GifImagePlugin, Image

        data = pygame.image.tobytes(picture, "RGBX")
        pixels = np.frombuffer(data, np.uint32).reshape(picture.get_size()[::-1])
        frame = Image.frombytes("RGB", picture.get_size(), data, "raw", "RGBX").quantize(
            self.CLEAR, Image.Quantize.FASTOCTREE
        )
        frame.putpalette(bytes(frame.getpalette() or ()).ljust(3 * (self.CLEAR + 1), b"\0"))
        if self.previous is None:
            self.file.writelines(GifImagePlugin.getheader(frame.copy(), info={"loop": 0})[0])
        else:
            frame.paste(self.CLEAR, mask=Image.fromarray(pixels == self.previous))
        hundredths = round(100 * (seconds + self.owed))
        self.owed += seconds - hundredths / 100
        options: dict[str, Any] = {"duration": 10 * hundredths, "transparency": self.CLEAR, "disposal": 1}
        self.file.writelines(GifImagePlugin.getdata(frame, include_color_table=True, **options))
        self.previous = pixels


# ---- The command -------------------------------------------------------------------------------------------------


@contextmanager
def writing(path: Path, suffix: str, stopped: list[bool]) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only once it is whole. If play was stopped, it replaces no earlier file."""
    if path.suffix.lower() != suffix or os.path.isdir(path):
        raise UserError(f"{path} must be a file name that ends in {suffix}.")
    scratch = path.with_name(f".{path.name}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with scratch.open("wb") as file:
            yield file
        if stopped and path.exists():
            path = path.with_stem(f"{path.stem}-partial")
        scratch.replace(path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error}. Check its folder's space and permissions.") from None
    finally:
        with suppress(OSError):
            scratch.unlink()
    say(f"Wrote {path}.")


def watch(policy: Policy, env: Flat, seeds: range, screens: list[Window | Gif]) -> Iterator[Episode]:
    """Flies an episode from each seed, and shows it on the screens."""
    painter = Painter(policy, env) if screens else None
    for seed in seeds:
        episode = Episode(seed)
        for decision in fly(policy, env, episode):
            picture = painter and painter.paint(episode, decision)
            for screen in screens:
                if episode.outcome:
                    screen.hold(picture)
                else:
                    screen.show(picture)
        yield episode


def play(args: argparse.Namespace) -> dict[str, Any]:
    say_once.cache_clear()
    policy = Policy(args.source)
    policy.env_kwargs.update(args.env_kwargs)
    stopped: list[bool] = []
    with ExitStack() as stack:
        env = stack.enter_context(open_env(policy, args.render or args.record))
        score = Score(policy, is_lander(env))
        fps = env.metadata.get("render_fps") or 30
        screens: list[Window | Gif] = [Window(fps)] if args.render else []
        if args.record:
            file = stack.enter_context(writing(args.record, ".gif", stopped))
            screens.append(stack.enter_context(Gif(file, fps)))
        png = stack.enter_context(writing(args.plot, ".png", stopped)) if args.plot else None
        try:
            for episode in watch(policy, env, range(args.seed, args.seed + args.episodes), screens):
                score.add(episode)
                if not args.json:
                    say(f"seed {episode.seed}: return {episode.total:.5g}, {episode.outcome}")
        except KeyboardInterrupt:  # what was flown so far still counts
            stopped.append(True)
        say(score.describe() if score.returns else "Stopped before an episode had ended.")
        if png:
            plot(score, png)
    return score.summary() if score.returns else {"episodes": 0, "returns": []}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def parse_flags(argv: list[str] | None = None) -> argparse.Namespace:
    parser = Parser(description=__doc__, allow_abbrev=False, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("source", nargs="?", type=Path, default=Path("runs/default"), help="a run folder or an .onnx file")
    add("--episodes", type=int, default=10, metavar="N", help="how many to fly")
    add("--seed", type=int, default=0, metavar="S", help="episode i starts from seed S + i")
    add("--render", action="store_true", help="show a window; space pauses, the right arrow steps, Esc quits")
    add("--record", type=Path, metavar="FILE.gif", help="write the same picture as a GIF, with no display")
    add("--plot", type=Path, metavar="FILE.png", help="plot predicted returns against real ones")
    add("--env-kwargs", type=key_value, nargs="+", action="extend", default=[], metavar="KEY=VALUE",
        help="override the trained environment's settings")  # fmt: skip
    add("--json", action="store_true", help="print one JSON object, and nothing else, on standard output")
    args = parser.parse_args(argv)
    if args.episodes < 1 or args.seed < 0:
        parser.error("--episodes must be at least 1, and --seed at least 0")
    return args


def main() -> None:
    os.environ["PYGAME_HIDE_SUPPORT_PROMPT"] = "1"
    with suppress(AttributeError):  # a notebook's output has no such settings, and its signals are not ours
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)  # type: ignore[union-attr]
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup. Windows has none
            signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        args = parse_flags()
        with redirect_stdout(sys.stderr if args.json else sys.stdout):
            summary = play(args)
    except UserError as error:
        sys.exit(f"error: {error}")
    if args.json:
        say(json.dumps(summary))


if __name__ == "__main__":
    main()
