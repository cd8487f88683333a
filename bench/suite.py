"""Every task with default settings. Run: python -m bench.suite [--seeds N] [--tasks NAME ...]"""

import argparse
import math
import sys
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure

from bench.exact import Table
from bench.jobs import FIRST_SEED, LANDER_SEED, SPARSE_SEED, Job, Result, print_table, run_all
from bench.scoring import measure
from iqn import FIRST_GAMMA, Config

PRELOAD = "bench.scoring", "torch._dynamo", "matplotlib.figure"


class Task(NamedTuple):
    settings: dict[str, Any]
    best: float  # exact where the task's rules give it, and else a little above any score that we have seen
    grain: float  # a shortfall that hardly matters
    seeds: int = 2
    episodes: int = 200  # flown, where there is no exact score
    first: int = FIRST_SEED
    forecast: bool = False  # whether to check its quantiles against the true ones

    def job(self, seed: int, **changes: Any) -> Job:
        return partial(measure, self.settings | changes, seed, self.episodes, self.forecast)

    def log_regret(self, runs: list[Result]) -> float:
        """0 for the best score, 1 for a grain short of it, and 1 more for each doubling of that."""
        return float(np.mean([math.log2(1 + max(self.best - run["score"], 0) / self.grain) for run in runs]))


LANDER = {"episodes": 1000}
PAPER = dict(mean_weight=0, kappa=1, n_step=1, gamma=0.99, gamma_steps=0, recency=1, levels=8, target_levels=8)
PAPER |= dict(lr=0.001, lr_steps=10**9)
FREAK = LANDER | {"env": "bench.tasks:Freak-v0"}
TASKS = {
    "Lander": Task(LANDER, 292, 3, 30, 500, LANDER_SEED),
    "Lander, wind": Task(LANDER | {"env_kwargs": {"enable_wind": True}}, 260, 10, episodes=300),
    "Lander, a reward of 1e6": Task(FREAK | {"env_kwargs": {"what": "reward"}}, 292, 3),
    "Lander, an observation of 1e6": Task(FREAK | {"env_kwargs": {"what": "obs"}}, 292, 3),
    "CartPole-v1": Task({"env": "CartPole-v1"}, 500, 5, episodes=100),
    "Acrobot-v1": Task({"env": "Acrobot-v1"}, -70, 3),
    "MountainCar-v0": Task({"env": "MountainCar-v0"}, -97, 2),
    "FrozenLake-v1": Task({"env": "FrozenLake-v1"}, 0.7442, 0.01, forecast=True),
    "FrozenLake, rewards × 1e-6": Task({"env": "bench.tasks:FaintLake-v0", "steps": 60_000}, 0.7442, 0.01),
    "FrozenLake8x8-v1": Task({"env": "FrozenLake8x8-v1"}, 0.9132, 0.01, 6, forecast=True),
    "Pond": Task({"env": "bench.tasks:Pond-v0"}, 0.9808, 0.01, 8),
    "CliffWalking-v1": Task({"env": "CliffWalking-v1"}, -13, 1),
    "CliffWalkingSlippery-v1": Task({"env": "CliffWalkingSlippery-v1"}, -64.71, 1, forecast=True),
    "Taxi-v4": Task({"env": "Taxi-v4"}, 7.93, 0.2, 10),
    "Taxi, rain": Task({"env": "Taxi-v4", "env_kwargs": {"is_rainy": True}}, 3.955, 0.2, 6, first=SPARSE_SEED),
    "Blackjack-v1": Task({"env": "Blackjack-v1"}, -0.04311, 0.003),
    "DoorKey-5x5": Task({"env": "bench.tasks:Door-v0"}, 0.965, 0.01, 8, 100, SPARSE_SEED),
    "Shop": Task({"env": "bench.tasks:Shop-v0"}, 1127, 10, 6, forecast=True),
    "Shop, rewards + 100": Task(
        {"env": "bench.tasks:Shop-v0", "env_kwargs": {"bonus": 100}}, 21_127, 10, forecast=True
    ),
    "Offer": Task({"env": "bench.tasks:Offer-v0"}, 6.25, 0.1),
    "Rare ruin": Task({"env": "bench.tasks:Ruin-v0"}, 0, 0.1),
}
EXTRAS = {  # shown, but no part of the suite's one number
    "Lander, DDQN": Task(LANDER | {"algo": "ddqn"}, 292, 3, 10, 500, LANDER_SEED),
    "Lander, nearest to the paper": Task(LANDER | PAPER, 292, 3, 2, 500, LANDER_SEED),
    "Lander, after 40,000 steps": Task({"steps": 40_000}, 292, 3, 10, 40, LANDER_SEED),
    "Acrobot, a reward of 1e6": Task(
        {"env": FREAK["env"], "env_kwargs": {"what": "reward", "task": "Acrobot-v1"}}, -70, 3
    ),
    "Routes": Task({"env": "bench.tasks:Routes-v0", "gamma": 1}, 25 / 3, 0.1),
    "River": Task({"env": "bench.tasks:River-v0"}, 108.1, 1, first=SPARSE_SEED, forecast=True),
    "River, twice as long": Task(
        {"env": "bench.tasks:River-v0", "env_kwargs": {"length": 12}}, 90, 1, 4, first=SPARSE_SEED
    ),
}
EVERY = TASKS | EXTRAS


def each(runs: list[Result], key: str, form: str = ".5g") -> str:
    return ", ".join(format(run[key], form) for run in runs)


def mean(runs: list[Result], key: str, form: str = ".5g") -> str:
    return format(np.mean([run[key] for run in runs]), form)


def run_tasks(group: str, tasks: dict[str, Task], most: int = sys.maxsize) -> dict[str, list[Result]]:
    """Each task's results, on at most so many seeds."""
    seeds = {name: range(task.first, task.first + min(task.seeds, most)) for name, task in tasks.items()}
    jobs = {f"{name} {seed}": tasks[name].job(seed) for name in seeds for seed in seeds[name]}
    done = run_all(group, jobs, *PRELOAD)
    return {name: [done[f"{name} {seed}"] for seed in seeds[name]] for name in seeds}


def report(results: dict[str, list[Result]]) -> None:
    regrets = {name: TASKS[name].log_regret(runs) for name, runs in results.items() if name in TASKS}
    rows = []
    for name, runs in results.items():
        known = [f"{TASKS[name].best:g}", f"{regrets[name]:.1f}"] if name in TASKS else ["", ""]
        rows.append([name, each(runs, "score"), mean(runs, "score"), *known])
    print_table(["Task", "Each seed", "Mean", "Best", "Log regret"], rows)
    print(f"\nMean log regret: {np.mean(list(regrets.values())):.2f}")
    rows = [
        [name, each(runs, "forecast_error", ".2f"), each(runs, "q_error", ".1%"), each(runs, "coverage", ".0%")]
        for name, runs in results.items()
        if "q_error" in runs[0]
    ]
    print_table(["Task", "Forecast error", "Error of `q`", "In the 10–90% band"], rows)
    rows = [
        [name, *(mean(runs, key, ".2%") for key in ("landed", "crashed")), each(runs, "below_lowest", ".1%")]
        for name, runs in results.items()
        if "landed" in runs[0]
    ]
    print_table(["Task", "Landed", "Crashed", "Under the lowest quantile"], rows)


def report_plans() -> None:
    """What a perfect learner would score where "best" needs a clock that the observation lacks."""
    rows = []
    for name in "FrozenLake-v1", "FrozenLake8x8-v1", "Pond":
        table = Table(gym.make(TASKS[name].settings["env"]))
        scores = table.score(), table.score(table.plan(Config.gamma)), table.score(table.plan(FIRST_GAMMA))
        rows.append([name, *(f"{score:.3f}" for score in scores)])
    print_table(["Task", "Best", f"Exact for γ = {Config.gamma}", f"Exact for γ = {FIRST_GAMMA}"], rows)


def draw(results: dict[str, list[Result]]) -> None:
    """The first seed's distribution at the start of an episode."""
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    for axes, name in zip(figure.subplots(1, 3), ("FrozenLake-v1", "CliffWalkingSlippery-v1", "Shop"), strict=True):
        run = results[name][0]
        taus = (np.arange(len(run["true"])) + 0.5) / len(run["true"])
        axes.plot(taus, run["true"], color="#d9600b", linewidth=3, label="true, from the task's rules")
        axes.plot(taus, run["predicted"], "o", color="#1d5a9c", markersize=4, label="predicted")
        axes.set(title=name, xlabel="quantile fraction τ", ylabel="discounted return from the start")
        axes.grid(alpha=0.25)
        axes.legend(loc="lower right")
    figure.savefig("docs/truth.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=sys.maxsize, help="at most this many for a task")
    parser.add_argument("--tasks", nargs="+", choices=EVERY, default=EVERY, metavar="NAME")
    args = parser.parse_args()
    results = run_tasks("suite", {name: EVERY[name] for name in args.tasks}, args.seeds)
    report(results)
    if args.tasks is EVERY:
        report_plans()
        draw(results)


if __name__ == "__main__":
    main()
