"""What each mechanism earns: tasks of the suite, with it turned off by a setting. Run: python -m bench.ablate"""

from typing import Any

from bench.jobs import Result, print_table
from bench.suite import EVERY, each, run_tasks

SEEDS = 2
MORE_SEEDS = {"Lander": 4, "The annealed discount: DoorKey-5x5": 6}  # for a task, or for one row
REMOVALS: dict[str, tuple[dict[str, Any], list[str]]] = {  # the settings that remove it, and the tasks that it is for
    "The mean's error": ({"mean_weight": 0}, ["Rare ruin", "Pond"]),
    "n-step targets": ({"n_step": 1}, ["Lander", "MountainCar-v0"]),
    "The annealed discount": ({"gamma_steps": 0}, ["DoorKey-5x5", "Taxi, rain", "MountainCar-v0"]),
    "The higher ε on time-outs": ({"LOST_EPSILON": 0}, ["Taxi-v4", "DoorKey-5x5", "MountainCar-v0"]),
    "Held actions": ({"MAX_HOLD": 0}, ["MountainCar-v0", "Pond", "River, twice as long"]),
    "Exploring starts": ({"START_EPSILON": 0}, ["Lander", "Blackjack-v1", "Rare ruin", "Offer", "Routes"]),
    "Replay's recency": ({"recency": 1}, ["Lander", "Acrobot-v1", "MountainCar-v0"]),
    "The falling learning rate": ({"LR_FLOOR": 1}, ["Lander", "Shop", "FrozenLake-v1"]),
    "The averaged weights": (
        {"AVERAGING": 1e9},
        ["Lander", "Blackjack-v1", "CliffWalkingSlippery-v1", "Acrobot-v1"],
    ),
    "Reward centring": ({"Normaliser.endless": False}, ["Shop", "River"]),
    "Clipping outliers": (
        {"OUTLIER": 1e30},
        ["Lander, a reward of 1e6", "Lander, an observation of 1e6", "Acrobot, a reward of 1e6"],
    ),
}


def describe(runs: list[Result]) -> str:
    """The scores, and how true the forecasts are where that is known."""
    text = each(runs, "score")
    if "forecast_error" in runs[0]:
        text += "; error " + each(runs, "forecast_error", ".2f")
    if "q" in runs[0]:
        text += "; refused " + ", ".join(f"{min(run['q']):.2f}" for run in runs)
    return text


def main() -> None:
    rows = []
    for name, (changes, tasks) in REMOVALS.items():
        for title in tasks:
            task = EVERY[title]
            label = f"{name}: {title}"
            seeds = MORE_SEEDS.get(label) or MORE_SEEDS.get(title, SEEDS)
            whole = run_tasks("suite", {title: task}, seeds)[title]
            lacking = run_tasks("ablate", {label: task._replace(settings=task.settings | changes)}, seeds)[label]
            cost = task.log_regret(lacking) - task.log_regret(whole)
            rows.append([name, title, describe(whole), describe(lacking), f"{cost:+.1f}"])
    print_table(["Removed", "Task", "With it", "Without", "Log regret"], rows)


if __name__ == "__main__":
    main()
