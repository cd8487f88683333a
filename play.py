"""Fly exported policies with onnxruntime: show the returns that one predicts, or compare several. Needs no PyTorch."""

import argparse
import hashlib
import inspect
import json
import math
import os
import random
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads it as it starts

import gymnasium as gym
import numpy as np
import onnxruntime

FORMAT = "1"  # of policy.onnx
TIME_LIMIT = 10_000  # steps, for an environment that has no limit of its own
ACTION_NAMES = {
    "LunarLander": ["do nothing", "left engine", "main engine", "right engine"],
    "CartPoleEnv": ["push left", "push right"],
    "AcrobotEnv": ["torque -1", "no torque", "torque +1"],
    "MountainCarEnv": ["push left", "coast", "push right"],
}
NEGLIGIBLE = 0.05  # the discount on what a time limit hides, below which a step's return counts as known
HOLD_SECONDS = 1.5  # of an episode's last picture
PAPER = "#14171f"
INK = "#f0f2f5"
GREY = "#8b93a3"
BLUE = "#4c8fd6"
ORANGE = "#f5a031"

State = dict[str, Any]


class UserError(Exception):
    """A mistake that the user can fix, reported without a traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def say(text: str) -> None:
    try:
        print(text, flush=True)
    except OSError:  # the reader has gone, as after `| head`, which is no reason to lose the pictures
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


# ---- The policy and its environment ------------------------------------------------------------------------------


class Decision(NamedTuple):
    action: int
    q: np.ndarray  # [actions]
    quantiles: np.ndarray  # [actions, K]


class Policy:
    """An ONNX file, and the environment that it is to play."""

    def __init__(self, source: Path) -> None:
        self.source = str(source)
        path = self.path = source / "policy.onnx" if os.path.isdir(source) else source
        require(os.path.isfile(path), f"No policy at {path}. Train, then export with export_onnx.py (iqn-export).")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4  # we report its errors ourselves
        try:
            self.session = onnxruntime.InferenceSession(path.read_bytes(), options, ["CPUExecutionProvider"])
            about = self.session.get_modelmeta().custom_metadata_map
            require(about["format"] == FORMAT, f"{path} has format {about['format']}. Upgrade to play it.")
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
                say(f"note: {file.name} has changed since this export. Export again to fly it.")

    def title(self) -> str:
        settings = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in self.env_kwargs.items()]
        return ", ".join([self.env, *settings, f"risk {self.risk}"])

    def decide(self, obs: np.ndarray) -> Decision:
        action, q, quantiles = self.session.run(None, {"obs": obs[None]})
        return Decision(action.item(), q[0], quantiles[0])


# From here to make_env is also in iqn.py, so that each script runs without the other.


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


def open_env(policy: Policy, pictures: bool) -> Any:
    """Never two at once, since a rig or a socket may allow only one."""
    kwargs = dict(policy.env_kwargs)
    kwargs.pop("render_mode", None)
    env = None
    if pictures:
        with suppress(Exception), warnings.catch_warnings(action="ignore"):  # it may take no render_mode, or not this
            env = make_env(policy.env, kwargs | {"render_mode": "rgb_array"})
    env = env or make_env(policy.env, kwargs)
    fits = env.observation_space.shape == (policy.obs_size,) and getattr(env.action_space, "n", 0) == policy.actions
    require(fits, f"{policy.env} has other observations or actions than the policy. Check --env-kwargs.")
    return env


# ---- Flying, and keeping score -----------------------------------------------------------------------------------


@dataclass
class Episode:
    seed: int
    total: float = 0.0
    outcome: str = ""  # until it has ended
    rewards: list[float] = field(default_factory=list)
    predictions: list[np.ndarray] = field(default_factory=list)  # the chosen action's quantiles, at each step

    def returns(self, gamma: float) -> np.ndarray:
        """The discounted return that followed each step, up to the last step for which it is known."""
        rewards = self.rewards[::-1]
        unknown = 0
        if self.outcome == "timed out":  # the last forecast stands in for the rest, where it hardly counts
            rewards[0] = self.predictions[-1].mean(dtype=float)
            unknown = sum(gamma ** np.arange(len(rewards)) >= NEGLIGIBLE)
        following = 0.0
        return np.flip([following := reward + gamma * following for reward in rewards][unknown:])


class Score:
    """What a policy's episodes add up to. Only one whole episode is kept, however many are flown."""

    def __init__(self, policy: Policy, env: Any) -> None:
        self.policy = policy
        self.lander = type(env.unwrapped).__name__ == "LunarLander"
        self.returns: list[float] = []
        self.outcomes: list[str] = []
        self.counted = 0  # the steps whose return is known
        self.below = np.zeros(len(policy.levels))  # real returns under each predicted quantile

    def add(self, episode: Episode) -> None:
        self.returns.append(episode.total)
        self.outcomes.append(episode.outcome)
        if not self.counted:
            self.example = episode
        real = episode.returns(self.policy.gamma)
        self.below += (real[:, None] < np.array(episode.predictions)[: len(real)]).sum(0)
        self.counted += len(real)

    def summary(self) -> State:
        count = len(self.returns)
        lowest, low, high = np.interp([0, 0.1, 0.9], self.policy.levels, self.below / max(self.counted, 1))
        shares = dict(coverage=high - low, below_band=low, above_band=1 - high, below_lowest=lowest)
        endings = "landed,crashed,timed out" if self.lander else "terminated,timed out"
        return dict(
            source=self.policy.source,
            env=self.policy.env,
            env_kwargs=self.policy.env_kwargs,
            risk=self.policy.risk,
            episodes=count,
            mean=np.mean(self.returns),
            std=np.std(self.returns),
            worst_5_percent=np.mean(sorted(self.returns)[: math.ceil(count / 20)]),
            **{name.replace(" ", "_"): self.outcomes.count(name) / count for name in endings.split(",")},
            **(shares if self.counted and len(self.below) > 1 else dict.fromkeys(shares)),
            counted_steps=self.counted,
            returns=self.returns,
            outcomes=self.outcomes,
        )

    def row(self) -> str:
        count = len(self.returns)
        interval = 1.96 * np.std(self.returns) / math.sqrt(count - 1) if count > 1 else math.inf
        shares = ", ".join(f"{self.outcomes.count(name) / count:.1%} {name}" for name in sorted(set(self.outcomes)))
        numbers = "{episodes:8} {mean:10.5g} ± {:<8.3g} {worst_5_percent:10.5g}".format(interval, **self.summary())
        return f"{numbers}   {shares:42} {self.policy.source} ({self.policy.title()})"

    def verdict(self) -> str:
        if len(self.below) == 1:
            return "DDQN has no quantiles to calibrate."
        if not self.counted:
            return "Every step was too near a time limit to calibrate.\nRaise it with --env-kwargs max_episode_steps=N."
        text = "The 10–90% band held {coverage:.0%} of real returns ({below_band:.0%} under, {above_band:.0%} over),\n"
        return (text + "at the {counted_steps:,} steps whose return is known.").format(**self.summary())


def fly(score: Score, env: Any, episode: Episode) -> Iterator[Decision]:
    """Fills in `episode` and scores it. Yields each decision before it is carried out, and the last one twice."""
    first_action = env.action_space.start
    random.seed(episode.seed)  # for an environment that draws from these, and not from its np_random
    np.random.seed(random.getrandbits(32))
    obs, _ = env.reset(seed=episode.seed)
    while not episode.outcome:
        decision = score.policy.decide(obs.astype(np.float32))
        yield decision
        obs, reward, terminated, truncated, _ = env.step(decision.action)
        reward = float(reward)
        require(math.isfinite(reward + obs.sum()), "The environment gave NaN or infinity.")
        episode.total += reward
        episode.rewards.append(reward)
        episode.predictions.append(decision.quantiles[decision.action - first_action])
        if terminated and score.lander:
            episode.outcome = "crashed" if env.unwrapped.lander.awake else "landed"  # Box2D rests a still body
        elif terminated or truncated:
            episode.outcome = "terminated" if terminated else "timed out"
    score.add(episode)
    yield decision


# ---- Pictures ----------------------------------------------------------------------------------------------------


def plot_forecasts(score: Score, left: Any, right: Any) -> None:
    """One episode's predicted band against its real returns, and the calibration of all episodes."""
    episode = score.example
    policy = score.policy
    low, middle, high = np.percentile(episode.predictions, [10, 50, 90], axis=1, method="hazen")
    left.stairs(high, baseline=low, fill=True, alpha=0.3, label="predicted 10–90%")
    left.stairs(middle, baseline=None, color=BLUE, label="predicted median")
    left.plot(episode.returns(policy.gamma), ".", color=ORANGE, label="what really followed")
    left.set(xlabel="step", ylabel=f"discounted return from here on (γ = {policy.gamma:g})")
    left.set_title(f"{policy.title()}\nSeed {episode.seed}: {episode.outcome}, return {episode.total:.4g}")
    left.legend()
    right.plot((0, 1), (0, 1), "k--")
    if score.summary()["coverage"] is not None:
        right.plot(policy.levels, score.below / score.counted, ".-")
    right.set(xlabel="quantile fraction τ", ylabel="share of real returns below it", title=score.verdict())


def plot_comparison(scores: list[Score], left: Any, right: Any) -> None:
    """Each run's learning curve, from the greedy episodes in its log, and each policy's returns."""
    for score in scores:
        line = right.ecdf(score.returns)
        with suppress(OSError, ValueError):  # a lone policy has no log
            log = np.loadtxt(score.policy.path.with_name("episodes.csv"), delimiter=",", skiprows=1, ndmin=2)
            epsilons = log[:, 4]
            groups = np.array_split(log[epsilons == epsilons.min()], 30)  # 0, but for a log of release 0.2.0
            _, steps, returns, *_ = np.transpose([group.mean(0) for group in groups if len(group)])
            left.plot(steps, returns, ".-", color=line.get_color())
    left.set(xlabel="training steps", ylabel="return of the greediest episodes", title="Learning")
    right.set(xlabel="return", ylabel="share of episodes below it", ylim=0, title="The policies, on the same seeds")
    right.set_yscale("function", functions=(np.sqrt, np.square))  # so that the worst episodes get room
    right.legend(right.lines, [score.policy.source for score in scores])


def plot(scores: list[Score], file: BinaryIO) -> None:
    import matplotlib.figure

    require(scores, "No episode ended, so there is nothing to plot.")
    with matplotlib.rc_context({"text.parse_math": False, "axes.titlesize": 11}):
        figure = matplotlib.figure.Figure(figsize=(12, 4.6), layout="constrained")
        axes = figure.subplots(1, 2)
        if len(scores) == 1:
            plot_forecasts(scores[0], *axes)
        else:
            plot_comparison(scores, *axes)
        figure.savefig(file, format="png")


class Painter:
    """Draws the environment and, beside it, a panel with a curve for each action's return distribution."""

    HEIGHT = 400
    WIDTH = 440
    ROWS = 6  # the best actions, which are shown
    LEFT = 128  # this and the next three bound the curves
    RIGHT = 420
    TOP = 76
    BOTTOM = 346

    span: tuple[float, float]  # that the axis has had to cover in this episode

    def __init__(self, policy: Policy, env: Any) -> None:
        import matplotlib
        import pygame

        pygame.font.init()
        self.font = pygame.font.Font(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), 14)
        self.policy = policy
        self.env = env
        numbered = [f"action {env.action_space.start + i}" for i in range(policy.actions)]
        names = ACTION_NAMES.get(type(env.unwrapped).__name__, [])
        self.names = names if len(names) == policy.actions else numbered

    def write(self, text: str, colour: str, **place: tuple[float, float]) -> None:
        image = self.font.render(text, True, colour)
        self.panel.blit(image, image.get_rect(**place))

    def x(self, value: Any) -> Any:
        return self.LEFT + (value - self.ticks[0]) / np.ptp(self.ticks) * (self.RIGHT - self.LEFT)

    def draw_heading(self, episode: Episode) -> None:
        self.write(self.policy.title(), INK, topleft=(14, 8))
        self.write(f"seed {episode.seed}, step {len(episode.rewards)}", GREY, topleft=(14, 29))
        self.write(f"{episode.outcome or 'playing'}, return {episode.total:.4g}", ORANGE, topright=(self.RIGHT, 29))
        self.write("orange: the chosen action      white lines: scores", GREY, topleft=(14, 50))

    def draw_axis(self, quantiles: np.ndarray, fresh: bool) -> None:
        """The axis only widens during an episode, in whole ticks, so that what moves is the prediction."""
        import pygame
        from matplotlib.ticker import MaxNLocator

        low, high = np.quantile(quantiles, [0.04, 0.96])
        margin = 0.2 * max(high - low, abs(low + high) / 2) or 1
        needed = [low - margin, high + margin, *([] if fresh else self.span)]
        self.span = min(needed), max(needed)
        self.ticks = MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(*self.span)
        for tick in self.ticks:
            x = self.x(tick)
            pygame.draw.line(self.panel, "#2c3240", (x, self.TOP), (x, self.BOTTOM + 4))
            self.write(f"{tick:.4g}", GREY, midtop=(x, self.BOTTOM + 6))
        self.write("predicted discounted return", GREY, midtop=((self.LEFT + self.RIGHT) / 2, self.BOTTOM + 27))

    def draw_action(self, decision: Decision, action: int, floor: float, height: float) -> None:
        import pygame

        colour = ORANGE if action == decision.q.argmax() else BLUE
        pixels = np.arange(self.LEFT, self.RIGHT)
        centres = self.x(decision.quantiles[action])
        blur = max(2, centres.std() / 4)
        density = np.exp(-0.5 * ((pixels[:, None] - centres) / blur) ** 2).sum(1)  # a bell on each quantile
        outline = np.column_stack([pixels, floor - 0.85 * height * density / max(density.max(), 1)]).tolist()
        pygame.draw.polygon(self.panel, colour, [(self.LEFT, floor), *outline, (self.RIGHT, floor)])
        pygame.draw.aalines(self.panel, colour, False, outline)
        mark = self.x(decision.q[action]).clip(self.LEFT, self.RIGHT)
        pygame.draw.line(self.panel, INK, (mark, floor), (mark, floor - 0.92 * height))
        self.write(self.names[action], colour, bottomleft=(14, floor - 18))
        self.write(f"{decision.q[action]:#.4g}", GREY, bottomleft=(14, floor))

    def beside_scene(self) -> Any:
        import pygame

        pixels: Any = None
        with suppress(NotImplementedError):
            pixels = self.env.render() if self.env.render_mode else None
        if np.ndim(pixels) != 3:  # text or None, whatever render_mode says
            return self.panel
        if pixels.dtype.kind == "f" and pixels.max() <= 1:
            pixels = 255 * pixels
        scene = pygame.surfarray.make_surface(pixels.swapaxes(0, 1)[..., :3])
        scene = pygame.transform.scale_by(scene, self.HEIGHT / scene.get_height())
        picture = pygame.Surface((scene.get_width() + self.WIDTH, self.HEIGHT))
        picture.blits([(scene, (0, 0)), (self.panel, (scene.get_width(), 0))])
        return picture

    def paint(self, episode: Episode, decision: Decision) -> Any:
        import pygame

        self.panel = pygame.Surface((self.WIDTH, self.HEIGHT))
        self.panel.fill(PAPER)
        self.draw_heading(episode)
        shown = sorted(np.argsort(-decision.q, kind="stable")[: self.ROWS])
        self.draw_axis(decision.quantiles[shown], fresh=not episode.rewards)
        height = (self.BOTTOM - self.TOP) / len(shown)
        for row, action in enumerate(shown, 1):
            self.draw_action(decision, action, self.TOP + row * height, height)
        return self.beside_scene()


class Window:
    """Shows pictures at the environment's own speed. Closing it raises KeyboardInterrupt, as Ctrl-C does."""

    def __init__(self, fps: float) -> None:
        import pygame

        with suppress(pygame.error):
            pygame.display.init()
        visible = pygame.display.get_init() and pygame.display.get_driver() not in ("offscreen", "dummy")
        require(visible, "There is no display for --render. Use --record FILE.gif instead.")
        pygame.display.set_caption("IQN (space: pause, right arrow: step, Esc: quit)")
        pygame.key.set_repeat(300, 40)
        self.fps = fps
        self.clock = pygame.time.Clock()
        self.paused = False

    def show(self, picture: Any, frames: float) -> None:
        import pygame

        screen = pygame.display.get_surface() or pygame.display.set_mode(picture.get_size())
        while frames > 0 or self.paused:
            frames -= 1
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


class Gif:
    """Writes each picture as it comes, since Pillow's own save would hold them all. Only changed pixels are stored."""

    CLEAR = 63  # the palette's last entry

    def __init__(self, file: BinaryIO, fps: float) -> None:
        self.file = file
        self.fps = fps
        self.owed = 0.0  # hundredths of a second, which the format counts in
        self.previous: np.ndarray | None = None

    def show(self, picture: Any, frames: float) -> None:
        self.owed += 100 * frames / self.fps
        if self.owed >= 4:  # so at most 25 pictures a second
            self.write(picture, round(self.owed))
            self.owed -= round(self.owed)

    def write(self, picture: Any, hundredths: int) -> None:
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
        options: State = dict(duration=10 * hundredths, transparency=self.CLEAR, disposal=1, include_color_table=True)
        self.file.writelines(GifImagePlugin.getdata(frame, **options))
        self.previous = pixels


# ---- The command -------------------------------------------------------------------------------------------------


@contextmanager
def writing(path: Path, suffix: str, stopped: list[bool]) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only once it is whole. If play was stopped, it replaces no earlier file."""
    require(path.suffix.lower() == suffix and not os.path.isdir(path), f"{path} is no file name that ends in {suffix}.")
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


def watch(policy: Policy, args: argparse.Namespace, stopped: list[bool]) -> Score:
    """Flies a policy's episodes, on any screens that were asked for. What was flown before a Ctrl-C still counts."""
    policy.env_kwargs.update(args.env_kwargs)
    with ExitStack() as stack:
        env = stack.enter_context(open_env(policy, args.render or args.record))
        score = Score(policy, env)
        fps = env.metadata.get("render_fps") or 30
        screens: list = [Window(fps)] if args.render else []
        if args.record:
            file = stack.enter_context(writing(args.record, ".gif", stopped))
            stack.callback(file.write, b";")  # the format's end mark
            screens.append(Gif(file, fps))
        painter: Any = screens and Painter(policy, env)
        try:
            for episode in map(Episode, range(args.seed, args.seed + args.episodes)):
                for decision in fly(score, env, episode):
                    picture = painter and painter.paint(episode, decision)
                    for screen in screens:
                        screen.show(picture, HOLD_SECONDS * fps if episode.outcome else 1)
                if len(args.sources) == 1 and not args.json:
                    say(f"seed {episode.seed}: return {episode.total:.5g}, {episode.outcome}")
        except KeyboardInterrupt:
            stopped.append(True)
    return score


def play(args: argparse.Namespace) -> list[State]:
    policies = list(map(Policy, args.sources))
    stopped: list[bool] = []
    with writing(args.plot, ".png", stopped) if args.plot else nullcontext() as png:
        scores = [watch(policy, args, stopped) for policy in policies if not stopped]
        scores = [score for score in scores if score.returns]
        say("episodes       mean ± 95%        worst 5%   outcomes                                   policy")
        for score in scores:
            say(score.row())
        if len(scores) == 1:
            say(scores[0].verdict())
        if png:
            plot(scores, png)
    return [score.summary() for score in scores] or [{"episodes": 0, "returns": []}]


def parse_flags(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, usage="%(prog)s [RUN ...] [flags]", allow_abbrev=False)
    add = parser.add_argument
    add("sources", nargs="*", type=Path, default=[Path("runs/default")], help="run folders or .onnx files")
    add("--episodes", type=int, default=10, help="how many to fly (default: 10)")
    add("--seed", type=int, default=0, help="episode i starts from this seed + i (default: 0)")
    add("--render", action="store_true", help="show a window; space pauses, the right arrow steps, Esc quits")
    add("--record", type=Path, help="write the same picture to this .gif, with no display")
    add("--plot", type=Path, help="plot predicted returns against real ones, or the comparison, in this .png")
    add("--env-kwargs", type=key_value, nargs="+", action="extend", default=[], help="KEY=VALUE, over those trained")
    add("--json", action="store_true", help="print a line of JSON for each policy, and nothing else")
    args = parser.parse_args(argv)
    require(args.episodes > 0 and args.seed >= 0, "--episodes must be at least 1, and --seed at least 0.")
    require(len(args.sources) == 1 or not args.record, "--record takes one policy.")
    return args


def main() -> None:
    os.environ["PYGAME_HIDE_SUPPORT_PROMPT"] = "1"
    with suppress(AttributeError):  # a notebook's output has no such settings, and its signals are not ours
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)  # type: ignore[union-attr]
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        args = parse_flags()
        with redirect_stdout(sys.stderr if args.json else sys.stdout):
            summaries = play(args)
    except UserError as error:
        sys.exit(f"error: {error}")
    if args.json:
        say("\n".join(map(json.dumps, summaries)))


if __name__ == "__main__":
    main()
