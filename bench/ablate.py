"""What each departure from the paper earns: the suite's tasks with one of them removed. Run: python -m bench.ablate"""

import sys
from functools import partial
from pathlib import Path
from types import ModuleType

from bench import scoring
from bench.jobs import Job, Result, print_table, run_all
from bench.suite import FILES, FIRST_SEED, PRELOAD, TASKS, job

SEEDS = range(FIRST_SEED, FIRST_SEED + 2)
REMOVALS: dict[str, tuple[str, ...]] = {  # name: text in iqn.py, what replaces it, and the tasks that it is there for
    "Cutting a window before a stray step": (" | self.strayed[following % self.size]", "", "CliffWalkingSlippery-v1"),
    "The online network's choice in the target": (
        "F.linear(agent.online.trunk(batch.next_obs), agent.online.",
        "F.linear(agent.target.trunk(batch.next_obs), agent.target.",
        "MountainCar-v0",
    ),
    "The slow target (0.2 for 0.06)": ("setting(0.06, ", "setting(0.2, ", "MountainCar-v0"),
    "The mean's error": ("mean_weight: float = setting(0.1,", "mean_weight: float = setting(0.0,", "Rare ruin"),
    "The tails' weights": ("1 / (4 * slices * (1 - slices))", "torch.ones_like(slices)", "FrozenLake-v1"),
    "Exploring when stuck": ("setting(0.4, ", "setting(0.0, ", "Taxi-v4"),
    "The growing horizon": ("setting(30_000, ", "setting(0, ", "Taxi-v4", "DoorKey-5x5"),
    "Clipping a freak reward": ("batch.reward.clamp(-limit, limit)", "batch.reward", "Lander, a reward of 1e6"),
    "Clipping a freak observation": ("obs.clip(-self.lows[0], self.highs[0])", "obs", "Lander, an observation of 1e6"),
}


def source_without(name: str) -> str:
    old, new, *_ = REMOVALS[name]
    return (Path(__file__).parents[1] / "iqn.py").read_text(encoding="utf-8").replace(old, new)


def measure(source: str, task: str, seed: int) -> Result:
    module = sys.modules["iqn"] = ModuleType("iqn")
    exec(source, vars(module))
    vars(scoring)["iqn"] = module
    return job(task, seed).call()


def describe(runs: list[Result]) -> str:
    text = ", ".join(f"{run['score']:.4g}" for run in runs)
    if "q" in runs[0]:
        return "action " + text
    text += f"; highest `q` {max(run['highest_q'] for run in runs):.3g}"
    if "q_error" in runs[0]:
        text += "; forecast error " + ", ".join(f"{run['forecast_error']:.2f}" for run in runs)
        text += "; `q` off by " + ", ".join(f"{run['q_error']:.0%}" for run in runs)
    return text


def main() -> None:
    pairs = [(name, task) for name, (_, _, *tasks) in REMOVALS.items() for task in tasks]
    seeds = {task: SEEDS[: TASKS[task].seeds] for _, task in pairs}
    whole = run_all("suite", {f"{task} {seed}": job(task, seed) for task in seeds for seed in seeds[task]}, *PRELOAD)
    jobs = {
        f"{name}: {task} {seed}": Job(partial(measure, source_without(name), task, seed), FILES)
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
