"""What caution buys over whole episodes, on two undiscounted tasks. Run: python -m bench.risk"""

from bench.jobs import print_table
from bench.suite import Task, each, run_tasks

EPISODES = 20_000
CASES = {  # training steps, the share of the episodes that is the tail, in percent, and the measures
    "Bets": (60_000, 25, ["neutral", "cvar:0.25", "entropic:6", "entropic:1"]),
    "Season": (250_000, 5, ["neutral", "cvar:0.25", "entropic:70", "entropic:50", "entropic:35"]),
}


def main() -> None:
    tasks = {
        f"{name} {risk}": Task(
            dict(env=f"bench.tasks:{name}-v0", gamma=1, risk=risk, steps=steps), 0, 1, episodes=EPISODES
        )
        for name, (steps, _, risks) in CASES.items()
        for risk in risks
    }
    done = run_tasks("risk", tasks, 2)
    for name, (_, percent, risks) in CASES.items():
        columns = ("score", ".1f"), (f"worst_{percent}", ".1f"), ("seconds", ".0f")
        rows = [[f"`{risk}`", *(each(done[f"{name} {risk}"], *column) for column in columns)] for risk in risks]
        print_table([name, "Mean return", f"Worst {percent}%", "Seconds"], rows)


if __name__ == "__main__":
    main()
