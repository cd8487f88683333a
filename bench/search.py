"""The search over the two fastest rivals' settings, on seeds that no result uses. Run: python -m bench.search"""

import importlib
import math
from functools import partial
from typing import Any

import numpy as np

from bench.jobs import Job, Result, print_table, run_all
from bench.referee import Referee

SEEDS = range(50, 53)
CAP_SECONDS = 30
TRIED: dict[str, list[dict[str, Any]]] = {  # each beside the defaults of its module's `train`
    "evolution": [
        {},
        {"limit": 400},
        {"episodes": 1},
        {"episodes": 2, "limit": 400},
        {"episodes": 1, "limit": 400, "population": 28},
    ],
    "pqn": [
        {},
        {"exploring": 20_000},
        {"exploring": 20_000, "trace": 0.85},
        {"exploring": 20_000, "gamma": 0.997},
        {"exploring": 20_000, "lr": 5e-3},
        {"exploring": 50_000, "gamma": 0.997, "lr": 5e-3, "trace": 0.85},
        {"gamma": 0.995, "trace": 0.85},
    ],
}


def attempt(module: str, settings: dict[str, Any], seed: int) -> Result:
    referee = partial(Referee, CAP_SECONDS, first_goal_only=True)
    return importlib.import_module(f"bench.{module}").train(referee, seed, **settings)


def seconds_to(goal: int, runs: list[Result]) -> list[float]:
    return sorted(run["reached"].get(str(goal), {}).get("seconds", math.inf) for run in runs)


def show(seconds: float, never: str = f"over {CAP_SECONDS}") -> str:
    return f"{seconds:.3g}" if seconds < math.inf else never


def main() -> None:
    tries = [(module, settings) for module in TRIED for settings in TRIED[module]]
    jobs: dict[str, Job] = {
        f"{module} {settings} {seed}": partial(attempt, module, settings, seed)
        for seed in SEEDS
        for module, settings in tries
    }
    done = run_all("search", jobs)
    rows = []
    for module, settings in tries:
        times = seconds_to(200, [done[f"{module} {settings} {seed}"] for seed in SEEDS])
        changes = ", ".join(f"{name} {value}" for name, value in settings.items())
        each = ", ".join(show(seconds) for seconds in times)
        rows.append([module, changes or "first guess", show(float(np.median(times))), each])
    print_table(["Rival", "Settings", "Seconds to 200, median", "Each seed"], rows)


if __name__ == "__main__":
    main()
