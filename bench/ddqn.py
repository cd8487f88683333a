"""The search over DDQN's own settings, on lander seeds that no result uses. Run: python -m bench.ddqn"""

from typing import Any

from bench.jobs import print_table
from bench.suite import EXTRAS, each, mean, run_tasks

FIRST_SEED = 13_000
SEEDS = 2
TRIED: list[dict[str, Any]] = [{}, {"lr": 0.003}, {"n_step": 3}, {"n_step": 8}, {"target_rate": 0.02}]


def main() -> None:
    base = EXTRAS["Lander, DDQN"]._replace(first=FIRST_SEED)
    tasks = {str(changes or "IQN's"): base._replace(settings=base.settings | changes) for changes in TRIED}
    done = run_tasks("ddqn", tasks, SEEDS)
    rows = [[name, each(runs, "score", ".1f"), mean(runs, "landed", ".1%")] for name, runs in done.items()]
    print_table(["DDQN's settings", "Each seed", "Landed"], rows)


if __name__ == "__main__":
    main()
