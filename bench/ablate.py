"""What each departure from the paper earns: the suite's tasks with one of them removed. Run: python -m bench.ablate"""

import sys
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from bench import scoring
from bench.jobs import Job, Result, print_table, run_all
from bench.suite import FILES, FIRST_SEED, PRELOAD, TASKS, each, job

SEEDS = range(FIRST_SEED, FIRST_SEED + 2)


class Removal(NamedTuple):
    task: str  # that it is there for
    settings: dict[str, Any] = {}
    old: str = ""  # text in iqn.py, where no setting turns it off
    new: str = ""


REMOVALS = {
    "Cutting a window before a stray step": Removal(
        "CliffWalkingSlippery-v1", old=" | self.strayed[following % self.size]"
    ),
    "The online network's choice in the target": Removal(
        "MountainCar-v0",
        old="F.linear(agent.online.trunk(batch.next_obs), agent.online.",
        new="F.linear(agent.target.trunk(batch.next_obs), agent.target.",
    ),
    "The slow target (0.2 for 0.06)": Removal("MountainCar-v0", {"target_rate": 0.2}),
    "The mean's error": Removal("Rare ruin", {"mean_weight": 0}),
    "The unsquared reward unit": Removal("Rare ruin", old="targets.abs().mean()", new="targets.square().mean().sqrt()"),
    "The tails' weights": Removal("FrozenLake8x8-v1", old="(4 * slices * (1 - slices)).rsqrt()", new="slices**0"),
    "The lower tail's long targets": Removal("Lander, wind", {"tail_n_step": 0}),
    "Random first actions": Removal("Two routes, cvar:0.25", {"first_epsilon": 0}),
    "Exploring when stuck": Removal("Taxi-v4", {"stuck_epsilon": 0}),
    "Its lingering": Removal("Taxi-v4", old="self.boldness[i] *= 0.9", new="self.boldness[i] = 0.0"),
    "Its exception for changing rewards": Removal(
        "Lander", old="len(np.unique(steps.reward)) > 1 + len(steps.reward) / 2", new="False"
    ),
    "The growing horizon": Removal("DoorKey-5x5", {"gamma_steps": 0}),
    "Clipping a freak reward": Removal("Lander, a reward of 1e6", old=".clamp(-limit, limit)"),
    "Clipping a freak observation": Removal(
        "Lander, an observation of 1e6", {"obs_clip": 1e30}, old=".clip(-self.lows[0], self.highs[0])"
    ),
}


def measure(removal: Removal, seed: int) -> Result:
    source = (Path(__file__).parents[1] / "iqn.py").read_text(encoding="utf-8")
    module = sys.modules["iqn"] = ModuleType("iqn")
    exec(source.replace(removal.old, removal.new), vars(module))
    vars(scoring)["iqn"] = module
    task = TASKS[removal.task]
    return scoring.measure(task.settings | removal.settings, seed, task.episodes)


def describe(runs: list[Result]) -> str:
    text = each(runs, "score")
    if "q" in runs[0]:
        return f"action {text}; `q` " + ", ".join("{:.1f} and {:.1f}".format(*run["q"]) for run in runs)
    if "landed" in runs[0]:
        text += f"; landed {each(runs, 'landed', '.1%')}"
        return text + f"; under the lowest quantile {each(runs, 'below_lowest', '.1%')}"
    text += f"; highest `q` {max(run['highest_q'] for run in runs):.3g}"
    if "q_error" in runs[0]:
        text += "; forecast error " + each(runs, "forecast_error", ".2f")
        text += "; `q` off by " + each(runs, "q_error", ".0%")
    return text


def main() -> None:
    pairs = [(name, removal.task) for name, removal in REMOVALS.items()]
    seeds = {task: SEEDS[: TASKS[task].seeds] for _, task in pairs}
    whole = run_all("suite", {f"{task} {seed}": job(task, seed) for task in seeds for seed in seeds[task]}, *PRELOAD)
    jobs = {
        f"{name}: {task} {seed}": Job(partial(measure, REMOVALS[name], seed), FILES)
        for name, task in pairs
        for seed in seeds[task]
    }
    done = run_all("ablate", jobs, *PRELOAD)
    rows = []
    for name, task in pairs:
        with_it = [whole[f"{task} {seed}"] for seed in seeds[task]]
        without = [done[f"{name}: {task} {seed}"] for seed in seeds[task]]
        rows.append([name, task, describe(with_it), describe(without)])
    print_table(["Removed", "Task", "With it", "Without"], rows)


if __name__ == "__main__":
    main()
