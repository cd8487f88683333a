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
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import gymnasium as gym
import numpy as np
import onnxruntime

FORMAT = 1  # of policy.onnx
TIME_LIMIT = 1000  # steps, for an environment that has no limit of its own
ACTION_NAMES = {
    "LunarLander": ["do nothing", "left engine", "main engine", "right engine"],
    "CartPole": ["push left", "push right"],
    "Acrobot": ["torque -1", "no torque", "torque +1"],
    "MountainCar": ["push left", "coast", "push right"],
}
PAPER, INK, GREY, BLUE, ORANGE = "#14171f", "#f0f2f5", "#8b93a3", "#4c8fd6", "#f5a031"


class UserError(Exception):
    """A mistake that the user can fix, reported without a traceback."""


# ---- The policy and its environment ------------------------------------------------------------------------------


class Policy:
    def __init__(self, source: Path) -> None:
        path = source / "policy.onnx" if os.path.isdir(source) else source
        if not os.path.isfile(path):
            raise UserError(f"No policy at {path}. Train, then export with export_onnx.py (iqn-export) first.")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        try:
            self.session = onnxruntime.InferenceSession(path.read_bytes(), options, ["CPUExecutionProvider"])
            about = self.session.get_modelmeta().custom_metadata_map
            if int(about["format"]) != FORMAT:
                raise UserError(f"{path} has format {about['format']}, not {FORMAT}. Upgrade to play it.")
            self.env, self.env_kwargs, self.risk = about["env"], json.loads(about["env_kwargs"]), about["risk"]
            self.gamma, digest = float(about["gamma"]), about["checkpoint_sha256"]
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

    def decide(self, obs: np.ndarray) -> tuple[int, np.ndarray, np.ndarray]:
        """The action, each action's score [actions], and each action's quantiles [actions, K]."""
        action, q, quantiles = self.session.run(None, {"obs": obs[None]})
        return action.item(), q[0], quantiles[0]


# key_value and make_env are also in iqn.py, so that each script runs without the other.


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


def open_env(policy: Policy, overrides: dict[str, Any], pictures: bool) -> gym.Env:
    kwargs = {key: value for key, value in (policy.env_kwargs | overrides).items() if key != "render_mode"}
    env = make_env(policy.env, kwargs)
    if pictures and "rgb_array" in env.metadata.get("render_modes", ()):
        with suppress(UserError):  # if its constructor takes no render_mode, the distributions are drawn alone
            plain, env = env, make_env(policy.env, kwargs | {"render_mode": "rgb_array"})
            plain.close()
    sizes = gym.spaces.flatdim(env.observation_space), getattr(env.action_space, "n", None)
    if sizes != (policy.obs_size, policy.actions):
        raise UserError(f"{policy.env} has other observations or actions than the policy. Check --env-kwargs.")
    return env


# ---- Flying, and keeping score -----------------------------------------------------------------------------------


@dataclass
class Episode:
    seed: int
    total: float = 0.0
    terminated: bool = False
    rewards: list[float] = field(default_factory=list)
    predictions: list[np.ndarray] = field(default_factory=list)  # the chosen action's quantiles, at each step

    def outcome(self, lander: bool) -> str:
        if not self.terminated:
            return "timed out"
        return ("landed" if self.rewards[-1] == 100 else "crashed") if lander else "terminated"

    def returns(self, gamma: float) -> np.ndarray:
        """The discounted return that followed each step."""
        following = 0.0
        return np.array([following := reward + gamma * following for reward in reversed(self.rewards)])[::-1]


Watcher = Callable[[Episode, np.ndarray, np.ndarray], None]


def fly(policy: Policy, env: gym.Env, seed: int, watch: Watcher | None = None) -> Episode:
    episode, space, truncated = Episode(seed), env.observation_space, False
    flatten, first_action = gym.spaces.flatten.dispatch(type(space)), int(env.action_space.start)  # type: ignore[attr-defined]
    obs, _ = env.reset(seed=seed)
    while not (episode.terminated or truncated):
        action, q, quantiles = policy.decide(np.asarray(flatten(space, obs), np.float32))
        if not math.isfinite(q[0]):
            raise UserError(f"The environment gave NaN or infinity in an observation, in the episode with seed {seed}.")
        if watch:
            watch(episode, q, quantiles)
        obs, reward, episode.terminated, truncated, _ = env.step(action)
        episode.total += float(reward)
        episode.rewards.append(float(reward))
        episode.predictions.append(quantiles[action - first_action])
    if not math.isfinite(episode.total):
        raise UserError(f"The environment gave NaN or infinity in a reward, in the episode with seed {seed}.")
    return episode


def at_levels(quantiles: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """[steps, K] at the exported midpoints -> [steps, levels], by linear interpolation."""
    count = quantiles.shape[1]
    position = np.clip(levels * count - 0.5, 0, count - 1)
    below = position.astype(int)
    return quantiles[:, below] + (quantiles[:, np.ceil(position).astype(int)] - quantiles[:, below]) * (
        position - below
    )


class Score:
    """What the episodes add up to. Only one whole flight is kept, however many are flown."""

    LEVELS = np.arange(1, 20) / 20
    LOW, HIGH = 1, 17  # where 10% and 90% are among them

    def __init__(self, policy: Policy) -> None:
        self.policy, self.lander = policy, policy.env.startswith("LunarLander")
        self.returns: list[float] = []
        self.outcomes: list[str] = []
        self.example: Episode | None = None
        self.steps, self.below = 0, np.zeros(len(self.LEVELS))  # real returns under each level's prediction

    def add(self, episode: Episode) -> None:
        self.returns.append(episode.total)
        self.outcomes.append(episode.outcome(self.lander))
        if self.example is None or (episode.terminated and not self.example.terminated):
            self.example = episode
        if episode.terminated and len(self.policy.levels) > 1:  # a time limit hides the rest of the true return
            predicted = at_levels(np.array(episode.predictions), self.LEVELS)
            self.below += (episode.returns(self.policy.gamma)[:, None] < predicted).sum(0)
            self.steps += len(predicted)

    def summary(self) -> dict[str, Any]:
        returns = np.sort(self.returns)
        worst = returns[: math.ceil(len(returns) / 20)].mean()
        result = {"episodes": len(returns), "mean": returns.mean(), "std": returns.std(), "worst_5_percent": worst}
        for outcome in ("landed", "crashed", "timed out") if self.lander else ("terminated", "timed out"):
            result[outcome.replace(" ", "_")] = self.outcomes.count(outcome) / len(returns)
        low, high = self.below[[self.LOW, self.HIGH]] / max(self.steps, 1)
        band = {"coverage": high - low, "below_band": low, "above_band": 1 - high}
        return (
            result
            | (band if self.steps else dict.fromkeys(band))
            | {"returns": self.returns, "outcomes": self.outcomes}
        )

    def describe(self) -> str:
        summary, count = self.summary(), len(self.returns)
        shares = ", ".join(f"{self.outcomes.count(name) / count:.1%} {name}" for name in sorted(set(self.outcomes)))
        text = f"{count} episode{'s' * (count > 1)}: "
        text += "mean return {mean:.5g}, std {std:.3g}, worst 5% {worst_5_percent:.5g}; " + shares
        if self.steps:
            text += (
                "\nThe 10-90% band held {coverage:.0%} of real returns ({below_band:.0%} under, {above_band:.0%} over)."
            )
        return text.format(**summary)


# ---- Pictures ----------------------------------------------------------------------------------------------------


def plot(score: Score, file: BinaryIO) -> None:
    """One flight's predicted bands against its real returns, and the calibration of all flights."""
    from matplotlib.figure import Figure

    episode, gamma = score.example, score.policy.gamma
    assert episode is not None
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    flight, calibration = figure.subplots(1, 2, width_ratios=(1.7, 1))
    bands = at_levels(np.array(episode.predictions), np.array([0.1, 0.25, 0.5, 0.75, 0.9])).T
    steps, spread = np.arange(len(episode.rewards)), len(score.policy.levels) > 1
    marker = "o" if len(steps) < 20 else ""
    for low, high, alpha, label in [(0, 4, 0.25, "predicted 10–90%"), (1, 3, 0.45, "predicted 25–75%")] * spread:
        flight.bar(steps, bands[high] - bands[low], 1, bands[low], color=BLUE, alpha=alpha, label=label)
    flight.plot(bands[2], color="#1d5a9c", marker=marker, label="predicted median" if spread else "predicted mean")
    if episode.terminated:
        flight.plot(episode.returns(gamma), color="#d9600b", marker=marker, label="what really followed")
    flight.set(xlabel="step", ylabel=f"discounted return from here on (γ = {gamma:g})")
    title = f"{score.policy.env}, seed {episode.seed}: {episode.outcome(score.lander)}, return {episode.total:.4g}"
    flight.set_title(title, parse_math=False)
    flight.use_sticky_edges = False
    flight.legend()

    calibration.set(xlim=(0, 1), ylim=(0, 1), xlabel="predicted level", ylabel="share of real returns below it")
    if score.steps:
        calibration.plot((0, 1), (0, 1), "--", color=GREY, label="perfect calibration")
        calibration.plot(score.LEVELS, score.below / score.steps, "o-", color="#1d5a9c", label=f"{score.steps:,} steps")
        calibration.set_title(f"The 10–90% band held {score.summary()['coverage']:.0%} of real returns")
        calibration.legend()
    else:
        why = "A time limit cut off every episode,\nso no true return is known." if spread else "DDQN has no quantiles."
        calibration.text(0.5, 0.5, f"Nothing to calibrate.\n{why}", ha="center", va="center")
    for axes in flight, calibration:
        axes.grid(alpha=0.25)
    figure.savefig(file, format="png", dpi=110)


class Painter:
    """Draws the environment and, beside it, a curve for each action's return distribution."""

    HEIGHT, WIDTH, ROWS = 400, 440, 6  # of the panel, which shows the best ROWS actions
    LEFT, RIGHT, TOP, BOTTOM = 128, 420, 66, 346  # of the curves

    def __init__(self, policy: Policy, env: gym.Env) -> None:
        import matplotlib
        import pygame

        pygame.font.init()
        self.font = pygame.font.Font(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), 14)
        self.policy, self.env, self.low, self.high = policy, env, math.inf, -math.inf
        self.needed: list[float] = []  # values that the axis has had to span in this episode
        numbered = [f"action {env.action_space.start + i}" for i in range(policy.actions)]  # type: ignore[attr-defined]
        self.names = ACTION_NAMES.get(policy.env.split("-")[0], numbered)

    def write(self, text: str, colour: str, **place: tuple[float, float]) -> None:
        image = self.font.render(text, True, colour)
        self.panel.blit(image, image.get_rect(**place))

    def x(self, value: Any) -> Any:
        return self.LEFT + (value - self.low) / (self.high - self.low) * (self.RIGHT - self.LEFT)

    def draw_axis(self, quantiles: np.ndarray, fresh: bool) -> None:
        """The axis only widens during an episode, in whole ticks, so that what moves is the prediction."""
        import pygame
        from matplotlib.ticker import MaxNLocator

        low, high = np.quantile(quantiles, [0.04, 0.96])
        if fresh or low < self.low or high > self.high:
            margin = 0.2 * max(high - low, abs(low + high) / 2) or 1
            self.needed = [low - margin, high + margin, *([] if fresh else self.needed)]
            self.ticks = MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(min(self.needed), max(self.needed))
            self.low, self.high = self.ticks[0], self.ticks[-1]
        for tick in self.ticks:
            pygame.draw.line(self.panel, "#2c3240", (self.x(tick), self.TOP), (self.x(tick), self.BOTTOM + 4))
            self.write(f"{tick:.4g}", GREY, midtop=(self.x(tick), self.BOTTOM + 6))
        self.write("predicted discounted return", GREY, midtop=((self.LEFT + self.RIGHT) / 2, self.BOTTOM + 27))

    def paint(self, episode: Episode, q: np.ndarray, quantiles: np.ndarray) -> Any:
        import pygame

        self.panel = pygame.Surface((self.WIDTH, self.HEIGHT))
        self.panel.fill(PAPER)
        self.write(f"seed {episode.seed}, step {len(episode.rewards)}", GREY, topleft=(14, 12))
        self.write(f"return so far {episode.total:.4g}", INK, topright=(self.RIGHT, 12))
        score = "mean" if self.policy.risk == "neutral" else f"score under {self.policy.risk}"
        self.write(f"▶ chosen action      white line: {score}", GREY, topleft=(14, 36))
        shown = np.sort(np.argsort(-q, kind="stable")[: self.ROWS])
        self.draw_axis(quantiles[shown], fresh=not episode.rewards)
        pixels, height = np.arange(self.LEFT, self.RIGHT + 1), (self.BOTTOM - self.TOP) / len(shown)
        for row, action in enumerate(shown):
            chosen, floor, centres = action == q.argmax(), self.TOP + (row + 1) * height, self.x(quantiles[action])
            colour, blur = ORANGE if chosen else BLUE, max(2.0, float(centres.std()) / 4)
            density = np.exp(-0.5 * ((pixels[:, None] - centres) / blur) ** 2).sum(1)  # a bell on each quantile
            outline = np.column_stack([pixels, floor - 0.85 * height * density / max(density.max(), 1)]).tolist()
            pygame.draw.polygon(self.panel, colour, [(self.LEFT, floor), *outline, (self.RIGHT, floor)])
            pygame.draw.aalines(self.panel, colour, False, outline)
            mark = float(np.clip(self.x(q[action]), self.LEFT, self.RIGHT))
            pygame.draw.line(self.panel, INK, (mark, floor), (mark, floor - 0.92 * height))
            self.write("▶" * int(chosen), colour, bottomleft=(8, floor - 18))
            self.write(self.names[action], colour if chosen else INK, bottomleft=(24, floor - 18))
            self.write(f"{q[action]:#.4g}", GREY, bottomleft=(24, floor))
        if self.env.render_mode is None:
            return self.panel
        scene = pygame.surfarray.make_surface(np.swapaxes(self.env.render(), 0, 1))  # type: ignore[arg-type]
        if scene.get_height() != self.HEIGHT:
            scene = pygame.transform.smoothscale_by(scene, self.HEIGHT / scene.get_height())
        picture = pygame.Surface((scene.get_width() + self.WIDTH, self.HEIGHT))
        picture.blits([(scene, (0, 0)), (self.panel, (scene.get_width(), 0))])
        return picture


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
        self.fps, self.clock, self.paused = fps, pygame.time.Clock(), False

    def show(self, picture: Any) -> None:
        import pygame

        screen = pygame.display.get_surface() or pygame.display.set_mode(picture.get_size())
        while True:
            screen.blit(picture)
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
        self.file, self.stride, self.seen = file, math.ceil(fps / 25), 0
        self.milliseconds = 1000 * self.stride / fps
        self.previous: np.ndarray | None = None

    def show(self, picture: Any) -> None:
        import pygame
        from PIL import GifImagePlugin, Image

        self.seen += 1
        if (self.seen - 1) % self.stride:
            return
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
        options: dict[str, Any] = {"duration": self.milliseconds, "transparency": self.CLEAR, "disposal": 1}
        self.file.writelines(GifImagePlugin.getdata(frame, include_color_table=True, **options))
        self.previous = pixels


# ---- The command -------------------------------------------------------------------------------------------------


@contextmanager
def writing(path: Path, suffix: str) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only once it is whole."""
    if path.suffix.lower() != suffix or os.path.isdir(path):
        raise UserError(f"{path} must be a file name that ends in {suffix}.")
    scratch = path.with_name(f".{path.name}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with scratch.open("wb") as file:
            yield file
        scratch.replace(path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error}. Check its folder's space and permissions.") from None
    finally:
        with suppress(OSError):
            scratch.unlink()
    print(f"Wrote {path}.")


def play(args: argparse.Namespace) -> dict[str, Any]:
    policy = Policy(args.source)
    score = Score(policy)
    with ExitStack() as stack:
        env = stack.enter_context(open_env(policy, dict(args.env_kwargs), args.render or args.record))
        fps = env.metadata.get("render_fps") or 30
        screens: list[Window | Gif] = [Window(fps)] if args.render else []
        png = stack.enter_context(writing(args.plot, ".png")) if args.plot else None
        if gif := stack.enter_context(writing(args.record, ".gif")) if args.record else None:
            screens.append(Gif(gif, fps))
        painter = Painter(policy, env) if screens else None

        def watch(episode: Episode, q: np.ndarray, quantiles: np.ndarray) -> None:
            assert painter is not None
            picture = painter.paint(episode, q, quantiles)
            for screen in screens:
                screen.show(picture)

        with suppress(KeyboardInterrupt):  # what was flown so far still counts
            for seed in range(args.seed, args.seed + args.episodes):
                score.add(fly(policy, env, seed, watch if screens else None))
                if not args.json:
                    print(f"seed {seed}: return {score.returns[-1]:.5g}, {score.outcomes[-1]}", flush=bool(screens))
        print(score.describe() if score.returns else "Stopped before an episode had ended.")
        if gif:
            gif.write(b";")  # the format's end mark
        if png and not score.returns:
            raise UserError("No episode ended, so there is nothing to plot.")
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
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # any path prints on any console
    try:
        args = parse_flags()
        with redirect_stdout(sys.stderr if args.json else sys.stdout):
            summary = play(args)
    except UserError as error:
        sys.exit(f"error: {error}")
    if args.json:
        print(json.dumps(summary))


if __name__ == "__main__":
    main()
