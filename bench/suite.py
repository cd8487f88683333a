"""Every task with default settings, beside its reference. Run: python -m bench.suite [--seeds N] [--name NAME]"""

import argparse
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from bench.jobs import Job, Result, print_table, run_all
from bench.scoring import measure

FIRST_SEED = 400  # tuning used seeds from 10,000 up
FILES = "iqn.py export_onnx.py bench/scoring.py bench/exact.py bench/tasks.py"
PRELOAD = "bench.scoring", "torch._dynamo"


class Task(NamedTuple):
    settings: dict[str, Any]
    reference: str
    seeds: int = 5
    episodes: int = 200  # flown, where there is no exact score


LANDER = {"episodes": 1000}
WIND = LANDER | {"env_kwargs": {"enable_wind": True}}
TASKS = {
    "CartPole-v1": Task({"env": "CartPole-v1"}, "495", episodes=100),
    "Acrobot-v1": Task({"env": "Acrobot-v1"}, "−80, mean −75"),
    "MountainCar-v0": Task({"env": "MountainCar-v0"}, "−104, mean −100"),
    "FrozenLake-v1": Task({"env": "FrozenLake-v1"}, "0.73"),
    "FrozenLake8x8-v1": Task({"env": "FrozenLake8x8-v1"}, "0.87"),
    "CliffWalking-v1": Task({"env": "CliffWalking-v1"}, "−13"),
    "CliffWalkingSlippery-v1": Task({"env": "CliffWalkingSlippery-v1"}, "−66"),
    "Taxi-v4": Task({"env": "Taxi-v4"}, "7.7"),
    "Blackjack-v1": Task({"env": "Blackjack-v1"}, "−0.05"),
    "DoorKey-5x5": Task({"env": "bench.tasks:Door-v0"}, "0.95", episodes=100),
    "Lander": Task(LANDER, "285, mean 289", 10, 500),
    "Lander, wind": Task(WIND, "mean 240", episodes=300),
    "Lander, wind, history": Task(LANDER | {"env": "bench.tasks:History-v0"}, "", 3, 300),
    "Lander, DDQN": Task(LANDER | {"algo": "ddqn"}, "", 3, 300),
    "Lander, wind, DDQN": Task(WIND | {"algo": "ddqn"}, "", 3, 300),
    "Lander, a reward of 1e6": Task(LANDER | {"env": "bench.tasks:Freak-v0", "env_kwargs": {"what": "reward"}}, "", 1),
    "Lander, an observation of 1e6": Task(
        LANDER | {"env": "bench.tasks:Freak-v0", "env_kwargs": {"what": "obs"}}, "", 1
    ),
    "Rare ruin": Task({"env": "bench.tasks:Ruin-v0"}, "action 0"),
    "Two routes": Task({"env": "bench.tasks:Routes-v0"}, "action 1", 3),
    "Two routes, cvar:0.25": Task({"env": "bench.tasks:Routes-v0", "risk": "cvar:0.25"}, "action 0"),
    "MinAtar Breakout": Task({"env": "bench.tasks:Breakout-v0", "steps": 1_000_000}, "", 1, 100),
    "MinAtar Space Invaders": Task({"env": "bench.tasks:Invaders-v0", "steps": 1_000_000}, "", 1, 100),
}


def each(runs: list[Result], key: str, form: str = ".4g") -> str:
    return ", ".join(format(run[key], form) for run in runs)


def mean(runs: list[Result], key: str, form: str = ".4g") -> str:
    return format(np.mean([run[key] for run in runs]), form)


def report(results: dict[str, list[Result]]) -> None:
    rows = []
    for name, runs in results.items():
        best = mean(runs, "best") if "best" in runs[0] else ""
        highest = f"{max(run['highest_q'] for run in runs):.3g}"
        scores = each(runs, "score"), mean(runs, "score")
        rows.append([name, *scores, TASKS[name].reference, best, highest, mean(runs, "seconds", ".0f")])
    print_table(["Task", "Each seed", "Mean", "Aim", "Best possible", "Highest `q`", "Seconds"], rows)
    rows = [
        [name, each(runs, "forecast_error", ".2f"), each(runs, "q_error", ".1%")]
        for name, runs in results.items()
        if "q_error" in runs[0]
    ]
    print_table(["Task", "Forecast error", "Error of `q`"], rows)
    rows = [
        [name, *(mean(runs, key, ".2%") for key in ("landed", "crashed")), each(runs, "below_lowest", ".1%")]
        for name, runs in results.items()
        if "landed" in runs[0]
    ]
    print_table(["Task", "Landed", "Crashed", "Under the lowest quantile"], rows)


def draw(results: dict[str, list[Result]]) -> None:
    """The first seed's distribution at the start of an episode."""
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2), ("FrozenLake-v1", "CliffWalkingSlippery-v1"), strict=True):
        run = results[name][0]
        levels = (np.arange(len(run["true"])) + 0.5) / len(run["true"])
        axes.plot(levels, run["true"], color="#d9600b", linewidth=3, label="true, from the task's rules")
        axes.plot(levels, run["predicted"], "o", color="#1d5a9c", markersize=4, label="predicted")
        axes.set(title=name, xlabel="level τ", ylabel="discounted return from the start")
        axes.grid(alpha=0.25)
        axes.legend(loc="lower right")
    figure.savefig("docs/truth.png")


def job(name: str, seed: int) -> Job:
    return Job(partial(measure, TASKS[name].settings, seed, TASKS[name].episodes), FILES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10, help="at most this many for a task")
    parser.add_argument("--name", default="suite", help="of the file of results, to keep another version's apart")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS, metavar="TASK")
    args = parser.parse_args()
    seeds = {name: range(FIRST_SEED, FIRST_SEED + min(TASKS[name].seeds, args.seeds)) for name in args.tasks}
    order = sorted(((seed, name) for name in seeds for seed in seeds[name]), key=lambda pair: pair[0])
    done = run_all(args.name, {f"{name} {seed}": job(name, seed) for seed, name in order}, *PRELOAD)
    results = {name: [done[f"{name} {seed}"] for seed in seeds[name]] for name in seeds}
    report(results)
    if args.name == "suite" and args.tasks is TASKS:
        draw(results)


if __name__ == "__main__":
    main()
