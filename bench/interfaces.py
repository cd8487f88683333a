"""Time each thing that users call. Needs a display for --render. Run: xvfb-run python -m bench.interfaces"""

import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np

import play
from bench.commands import Finished, read_log, run, simulator_seconds
from bench.jobs import Job, Result, print_table, run_all
from bench.referee import ENV

POLICY = Path("docs/policy.onnx")


def cost(finished: Finished) -> str:
    return f"{finished.seconds:.2f} s, {finished.megabytes:.0f} MB"


def steps_in(episodes: int) -> int:
    policy = play.Policy(POLICY)
    env = play.open_env(policy, pictures=False)
    score = play.Score(policy, env)
    return sum(len(list(play.fly(score, env, play.Episode(seed)))) - 1 for seed in range(episodes))


def start_up() -> Result:
    run("iqn.py", "--help")  # so that all are timed with the libraries in the disk cache
    return {
        "`import torch`, for scale": cost(run("-c", "import torch")),
        "`iqn.py --help`": cost(run("iqn.py", "--help")),
        "`iqn.py`, refusing an environment": cost(run("iqn.py", "--env", "Pendulum-v1", status=1)),
        "`export_onnx.py`, refusing a path": cost(run("export_onnx.py", "nowhere", status=1)),
        "`play.py`, refusing a path": cost(run("play.py", "nowhere", status=1)),
        "`play.py --episodes 1`": cost(run("play.py", POLICY, "--episodes", 1)),
    }


def decision() -> Result:
    from stable_baselines3 import DQN

    session, obs = play.Policy(POLICY).session, np.ones((256, 8), np.float32)
    peer = DQN("MlpPolicy", ENV, policy_kwargs={"net_arch": [256, 256]}, device="cpu")
    one, action, binding = obs[:1], np.zeros(1, np.int64), session.io_binding()
    binding.bind_cpu_input("obs", one)
    binding.bind_ortvalue_output("action", play.onnxruntime.OrtValue.ortvalue_from_numpy(action))

    def bound() -> int:
        one[0] = obs[1]
        session.run_with_iobinding(binding)
        return action.item()

    calls: dict[str, Callable[[], object]] = {
        "One ONNX decision, all three outputs": lambda: session.run(None, {"obs": one}),
        "One ONNX decision, `action` alone": lambda: session.run(["action"], {"obs": one}),
        "One ONNX decision, with `io_binding`": bound,
        "256 ONNX decisions in a batch": lambda: session.run(None, {"obs": obs}),
        "Stable-Baselines3's `predict`, the Zoo's DQN": lambda: peer.predict(obs[0], deterministic=True),
    }
    turns = [[timeit.timeit(call, number=500) / 500 for call in calls.values()] for _ in range(21)]  # so noise hits all
    return {name: f"{1e6 * seconds:.1f} µs" for name, seconds in zip(calls, np.median(turns, axis=0), strict=True)}


def playing() -> Result:
    headless = run("play.py", POLICY, "--episodes", 500)
    ratio = headless.seconds / simulator_seconds(steps_in(500))
    result = {"`play.py --episodes 500`": f"{cost(headless)}; {ratio:.2f} × the simulator"}
    with tempfile.TemporaryDirectory() as folder:
        for episodes in 1, 5:
            recording = run("play.py", POLICY, "--episodes", episodes, "--record", Path(folder, "a.gif"))
            size = Path(folder, "a.gif").stat().st_size / 1e6
            result[f"`play.py --record`, {episodes} episode{'s' * (episodes > 1)}"] = (
                f"{cost(recording)}; a file of {size:.1f} MB"
            )
        result["`play.py A B --plot`, 200 episodes each"] = cost(
            run("play.py", POLICY, POLICY, "--episodes", 200, "--plot", Path(folder, "a.png"))
        )
        result["`play.py --plot`, 100 episodes"] = cost(
            run("play.py", POLICY, "--episodes", 100, "--plot", Path(folder, "a.png"))
        )
    return result


def window() -> Result:
    policy, stamps = play.Policy(POLICY), []
    env = play.open_env(policy, pictures=True)
    screen, painter = play.Window(env.metadata["render_fps"]), play.Painter(policy, env)

    for episode in map(play.Episode, range(3)):
        for decision in play.fly(play.Score(policy, env), env, episode):
            screen.show(painter.paint(episode, decision), 1)
            stamps.append((time.perf_counter(), time.process_time()))
    wall, busy = np.diff(stamps, axis=0).mean(0)
    return {"`play.py --render`": f"{1 / wall:.1f} frames a second, at {1000 * busy:.1f} ms of work each"}


def whole_command() -> Result:
    with tempfile.TemporaryDirectory() as folder:
        training = run("iqn.py", "--episodes", 1000, "--out", folder)
        ratio = training.seconds / simulator_seconds(read_log(folder)["step"][-1])
    return {"`iqn.py --episodes 1000`": f"{cost(training)}; {ratio:.1f} × the simulator"}


def sizes() -> Result:
    result = {}
    for name, flags in {
        "the lander": "",
        "Taxi": "--env Taxi-v4",
        "MinAtar Breakout": "--env bench.tasks:Breakout-v0",
        "500 floats and 50 actions": "--env bench.tasks:Wide-v0",
    }.items():
        with tempfile.TemporaryDirectory() as folder:
            training = run("iqn.py", *flags.split(), "--steps", 40_000, "--eval-episodes", 0, "--out", folder)
            log = read_log(folder)
            each = 1e6 * log["seconds"][-1] / log["step"][-1]
            size = Path(folder, "checkpoint.pt").stat().st_size / 1e6
            result[f"Train 40,000 steps, {name}"] = f"{cost(training)}; {each:.0f} µs a step, checkpoint {size:.0f} MB"
            result[f"Export, {name}"] = cost(run("export_onnx.py", folder))
    return result


def main() -> None:
    calls = whole_command, sizes, start_up, decision, playing, window
    jobs: dict[str, Job] = {call.__name__: call for call in calls}
    done = run_all("interfaces", jobs)
    rows = [[name, text] for result in done.values() for name, text in result.items() if name not in ("job", "commit")]
    print_table(["Interface", "Cost"], rows)


if __name__ == "__main__":
    main()
