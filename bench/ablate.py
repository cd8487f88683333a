"""What each mechanism earns: tasks of the suite, with it turned off by a setting. Run: python -m bench.ablate"""

from typing import Any

from bench.jobs import Result, print_table
from bench.suite import EVERY, each, run_tasks

# The settings that remove each mechanism, and the tasks to try that on, each with its number of seeds.
REMOVALS: dict[str, tuple[dict[str, Any], dict[str, int]]] = {
    "The mean's error": ({"mean_weight": 0}, {"Rare ruin": 2, "Pond": 2}),
    "n-step targets": ({"n_step": 1}, {"Lander": 4, "MountainCar-v0": 2}),
    "The annealed discount": (
        {"gamma_steps": 0},
        {
            "DoorKey-5x5": 6,
            "Lander, after 40,000 steps": 10,
            "Taxi-v4": 10,
            "Taxi, rain": 2,
            "MountainCar-v0": 2,
            "Pond": 8,
        },
    ),
    "The higher ε on time-outs": (
        {"LOST_EPSILON": 0},
        {"Taxi-v4": 2, "River, twice as long": 4, "DoorKey-5x5": 2, "MountainCar-v0": 2},
    ),
    "Held actions": ({"MAX_HOLD": 0}, {"MountainCar-v0": 2, "Pond": 2, "River, twice as long": 2}),
    "Exploring starts": (
        {"START_EPSILON": 0},
        {"Lander": 4, "Blackjack-v1": 2, "Rare ruin": 2, "Offer": 2, "Routes": 2},
    ),
    "Replay's recency": ({"recency": 1}, {"Lander": 4, "Acrobot-v1": 2, "MountainCar-v0": 2}),
    "The falling learning rate": (
        {"LR_FLOOR": 1},
        {"Lander": 12, "Shop": 6, "FrozenLake8x8-v1": 6, "FrozenLake-v1": 2, "Pond": 2},
    ),
    "The averaged weights": (
        {"AVERAGING": 1e9},
        {"Lander": 4, "Blackjack-v1": 2, "CliffWalkingSlippery-v1": 2, "Acrobot-v1": 2},
    ),
    "Reward centring": ({"Normaliser.endless": False}, {"Shop": 2, "River": 2}),
    "Clipping outliers": (
        {"OUTLIER": 1e30},
        {"Lander, a reward of 1e6": 2, "Lander, an observation of 1e6": 2, "Acrobot, a reward of 1e6": 2},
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
    tasks = {}
    for name, (changes, seeds) in REMOVALS.items():
        for title, count in seeds.items():
            task = EVERY[title]
            tasks[f"{name}: {title}"] = task._replace(settings=task.settings | changes, seeds=count)
    rows = []
    for label, lacking in run_tasks("ablate", tasks).items():
        name, title = label.split(": ")
        task = EVERY[title]._replace(seeds=len(lacking))
        whole = run_tasks("suite", {title: task})[title]
        cost = task.log_regret(lacking) - task.log_regret(whole)
        rows.append([name, title, describe(whole), describe(lacking), f"{cost:+.1f}"])
    print_table(["Removed", "Task", "With it", "Without", "Log regret"], rows)


if __name__ == "__main__":
    main()
