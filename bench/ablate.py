"""What each mechanism earns: tasks of the suite, with it turned off by a setting. Run: python -m bench.ablate"""

from typing import Any

from bench.jobs import print_table
from bench.suite import TASKS, each, run_tasks

SEEDS = 4  # or as many as the suite has for a task
REMOVALS: dict[str, tuple[dict[str, Any], list[str]]] = {  # the settings that remove it, and the tasks that it is for
    "The mean's error": ({"mean_weight": 0}, ["Rare ruin", "Pond"]),
    "n-step targets": ({"n_step": 1}, ["Lander", "MountainCar-v0"]),
    "The annealed discount": ({"gamma_steps": 0}, ["DoorKey-5x5", "Taxi, rain"]),
    "The higher ε on time-outs": ({"LOST_EPSILON": 0}, ["Taxi-v4", "DoorKey-5x5", "MountainCar-v0"]),
    "Held actions": ({"MAX_HOLD": 0}, ["MountainCar-v0", "Pond"]),
    "Exploring starts": ({"START_EPSILON": 0}, ["Lander", "Blackjack-v1", "Rare ruin", "Offer"]),
    "Replay's recency": ({"recency": 1}, ["Lander", "Acrobot-v1"]),
    "The falling learning rate": ({"LR_FLOOR": 1}, ["Lander", "Shop"]),
    "The averaged weights": ({"AVERAGING": 1e9}, ["Lander", "Blackjack-v1", "CliffWalkingSlippery-v1"]),
    "Reward centring": ({"Normaliser.endless": False}, ["Shop", "Shop, rewards + 100"]),
    "Clipping outliers": ({"OUTLIER": 1e30}, ["Lander, a reward of 1e6", "Lander, an observation of 1e6"]),
}


def main() -> None:
    pairs = [(name, task) for name, (_, tasks) in REMOVALS.items() for task in tasks]
    whole = run_tasks("suite", {task: TASKS[task] for _, task in pairs}, SEEDS)
    lacking = {
        f"{name}: {task}": TASKS[task]._replace(settings=TASKS[task].settings | REMOVALS[name][0])
        for name, task in pairs
    }
    done = run_tasks("ablate", lacking, SEEDS)
    rows = []
    for name, task in pairs:
        sides = whole[task], done[f"{name}: {task}"]
        cells = [each(runs, "score") for runs in sides]
        if TASKS[task].forecast:
            cells = [
                f"{cell}; error {each(runs, 'forecast_error', '.2f')}" for cell, runs in zip(cells, sides, strict=True)
            ]
        cost = TASKS[task].log_regret(sides[1]) - TASKS[task].log_regret(sides[0])
        rows.append([name, task, *cells, f"{cost:+.1f}"])
    print_table(["Removed", "Task", "With it", "Without", "Log regret"], rows)


if __name__ == "__main__":
    main()
