"""Time to a mean return of 200 and of 280 on LunarLander, for us and the rivals. Run: python -m bench.speed"""

import importlib
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from bench.jobs import LANDER_SEED, Job, Result, print_table, run_all
from bench.referee import GOALS, Referee
from bench.search import seconds_to, show


class Side(NamedTuple):
    module: str
    function: str
    seeds: int
    cap: float = 240  # seconds


SIDES = {
    "iqn.py": Side("speed", "ours", 7),
    "PQN": Side("pqn", "train", 7),
    "CMA-ES, linear policy": Side("evolution", "train", 3, 120),
    "Control: SB3's DQN with our settings": Side("peers", "control", 3),
}


def ours(make_referee: Callable[[], Referee], seed: int) -> Result:
    import torch._dynamo  # noqa: F401  # the first optimiser would import it on the clock

    import iqn

    def act(obs: np.ndarray) -> np.ndarray:
        return run.agent.predict(obs)[0].argmax(1).numpy()

    referee = make_referee()
    with tempfile.TemporaryDirectory() as out, ExitStack() as stack:
        run = iqn.open_run(Path(out), False, False, {"seed": seed}, stack)
        episodes = 0
        while referee.check(act, run.replay.added) and episodes < 1000:
            iqn.train_round(run.agent, run.actor, run.replay)
            episodes += len(run.actor.finished)
        return referee.report(act, run.replay.added)


def race(side: Side, seed: int) -> Result:
    train = getattr(importlib.import_module(f"bench.{side.module}"), side.function)
    return train(partial(Referee, side.cap), seed)


def draw(results: dict[str, list[Result]]) -> None:
    figure = Figure(figsize=(9, 4.8), layout="constrained")
    axes = figure.subplots()
    for name, runs in results.items():
        curves = [np.array(run["curve"]).T for run in runs]
        seconds = np.geomspace(max(c[0, 0] for c in curves), np.median([c[0, -1] for c in curves]), 30)
        median = np.median([np.interp(seconds, *curve) for curve in curves], axis=0)
        axes.plot(seconds, median, label=name, linewidth=3 if name == "iqn.py" else 1.4)
    for goal in GOALS:
        axes.axhline(goal, color="grey", linestyle="--", linewidth=1)
    axes.set(xscale="log", ylim=(-400, 320), xlabel="seconds of training on one core (log scale)")
    axes.set(ylabel="greedy return, median of the seeds", title="LunarLander-v3")
    axes.set_xticks([1, 3, 10, 30, 100], ["1", "3", "10", "30", "100"])
    axes.grid(alpha=0.25)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    figure.savefig("docs/speed.png")


def spread(runs: list[Result], goal: int) -> str:
    times = seconds_to(goal, runs)
    if times[0] == np.inf:
        return "never"
    median, low, high = (show(seconds, "never") for seconds in (float(np.median(times)), times[0], times[-1]))
    return f"{median} ({low} to {high}), {np.isfinite(times).sum()} of {len(times)}"


def main() -> None:
    jobs: dict[str, Job] = {  # seed by seed, so that a slow spell hits every side alike
        f"{name} {LANDER_SEED + i}": partial(race, side, LANDER_SEED + i)
        for i in range(max(side.seeds for side in SIDES.values()))
        for name, side in SIDES.items()
        if i < side.seeds
    }
    done = run_all("speed", jobs, "torch._dynamo")
    results = {name: [done[f"{name} {LANDER_SEED + i}"] for i in range(side.seeds)] for name, side in SIDES.items()}
    rows = []
    for name, runs in results.items():
        means, landed, seconds = ([run[key] for run in runs] for key in ("mean", "landed", "seconds"))
        final = f"{np.median(means):.0f} ({min(means):.0f} to {max(means):.0f})", f"{np.mean(landed):.1%}"
        rows.append([name, *(spread(runs, goal) for goal in GOALS), *final, f"{np.median(seconds):.0f}"])
    print_table(["Trainer", "Seconds to 200", "Seconds to 280", "Final return", "Landed", "Final after (s)"], rows)
    steps = sorted(run["reached"].get("200", {}).get("steps", np.inf) for run in results["iqn.py"])
    print("\nOur steps to 200:", ", ".join(f"{count:,}" for count in steps))
    draw(results)


if __name__ == "__main__":
    main()
