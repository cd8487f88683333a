"""IQN against DDQN, risk attitudes and calibration, calm and in wind. Run: python -m bench.compare"""

from collections.abc import Callable
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from bench.commands import whole_run
from bench.jobs import Result, print_table, run_all
from bench.referee import Referee

WIND, AVERSE, OPTIMISTIC = "--env-kwargs enable_wind=true", "cvar:0.6", "wang:0.5"
LONGER = ", 2000 episodes"  # such a run begins as its shorter twin does, so it solves at the same step
ROWS = {  # name: flags, seeds
    "IQN, calm": ("", 10),
    "DDQN, calm": ("--algo ddqn", 5),
    f"IQN {OPTIMISTIC}, calm": (f"--risk {OPTIMISTIC}", 5),
    "IQN, wind": (WIND, 5),
    "DDQN, wind": (f"--algo ddqn {WIND}", 5),
    f"IQN {AVERSE}, wind": (f"--risk {AVERSE} {WIND}", 5),
    f"IQN, wind{LONGER}": (f"--episodes 2000 {WIND}", 5),
}
EXPORT_RISK = {"IQN, wind": "cvar:0.25"}
FIRST_SEED = 200  # tuning used none of the seeds from 200 to 299


def steps_to_solve(flags: str, seed: int) -> Result:
    """Tested whenever the steps have grown by 15%. A run that never solves counts with all of its steps."""
    import iqn

    typed = iqn.parse_flags(flags.split())
    config = iqn.configure({name: typed[name] for name in typed.keys() & vars(iqn.Config())} | {"seed": seed})
    trainer, referee, due = iqn.Run(config), Referee(**config.env_kwargs), 10_000.0
    while trainer.progress() < 1:
        trainer.round()
        if trainer.steps >= due:
            due, policy = trainer.steps * 1.15, trainer.policy()
            if referee.test(policy.act)[1]:  # type: ignore[arg-type]
                return {"solved": True, "solved_steps": trainer.steps}
    return {"solved": False, "solved_steps": trainer.steps}


def interval(values: np.ndarray, form: str, statistic: Callable[..., np.ndarray] = np.mean) -> str:
    """The statistic over seeds, with its 95% bootstrap interval."""
    resampled = statistic(np.random.default_rng(0).choice(values, (10_000, len(values))), axis=1)
    low, high = np.quantile(resampled, [0.025, 0.975])
    return f"{statistic(values):{form}} ({low:{form}} to {high:{form}})"


def column(runs: list[Result], key: str) -> np.ndarray:
    return np.array([run[key] for run in runs])


def outcomes(runs: list[Result]) -> list[str]:
    forms = {"mean": ".1f", "worst_5_percent": ".0f", "landed": ".1%", "crashed": ".1%", "timed_out": ".1%"}
    return [interval(column(runs, key), form) for key, form in forms.items()]


def report(results: dict[str, list[Result]]) -> None:
    rows = []
    for name, runs in results.items():
        unsolved = int((~column(runs, "solved")).sum())
        steps = interval(column(runs, "solved_steps") / 1000, ".0f", np.median) + f", {unsolved} never" * (unsolved > 0)
        rows.append([name, str(len(runs)), steps, *outcomes(runs)])
    for name, risk in EXPORT_RISK.items():
        runs = [run["export_risk"] for run in results[name]]
        rows.append([f"{name}, {risk} at export only", str(len(runs)), "", *outcomes(runs)])
    print_table(["", "Seeds", "Thousand steps to 200", "Return", "Worst 5%", "Landed", "Crashed", "Timed out"], rows)

    rows = []
    for name in "IQN, calm", "IQN, wind":
        held, under, over = (column(results[name], key) for key in ("coverage", "below_band", "above_band"))
        each = ", ".join(f"{share:.0%}" for share in sorted(held))
        rows.append([name, *(interval(share, ".0%") for share in (held, under, over)), each])
    print_table(["", "Inside the 10–90% band", "Under it", "Over it", "Inside, each seed"], rows)

    rows = [
        [str(FIRST_SEED + i), f"{run['mean']:.1f}", f"{run['landed']:.1%}", f"{run['steps']:,.0f}"]
        + [f"{value:.1f}" for value in (run["seconds"], run["seconds"] / run["simulator_seconds"])]
        + [f"{run['megabytes']:.0f}"]
        for i, run in enumerate(results["IQN, calm"])
    ]
    print_table(["Seed", "Return", "Landed", "Steps", "Whole process (s)", "× simulator", "Peak MB"], rows)


def draw(results: dict[str, list[Result]]) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, weather in zip(figure.subplots(1, 2, sharey=True), ("calm", "wind"), strict=True):
        for name, runs in results.items():
            if not name.endswith(weather):
                continue
            grid = np.linspace(8000, min(column(runs, "steps")), 100)
            recent = np.ones(30) / 30
            curves = [
                np.interp(grid, s[29:], np.convolve(r, recent, "valid")) for s, r in (run["curve"] for run in runs)
            ]
            low, median, high = np.quantile(curves, [0.25, 0.5, 0.75], axis=0)
            axes.plot(grid / 1000, median, label=name.split(",")[0])
            axes.fill_between(grid / 1000, low, high, alpha=0.2)
        axes.set(title=f"LunarLander-v3, {weather}", xlabel="thousand steps")
        axes.legend(loc="lower right", title="median and quartiles of the seeds")
        axes.grid(alpha=0.25)
    figure.axes[0].set_ylabel("training return, mean of the last 30")
    figure.savefig("docs/curves.png")


def main() -> None:
    seeds = {name: range(FIRST_SEED, FIRST_SEED + count) for name, (_, count) in ROWS.items()}
    jobs: dict[str, Callable[[], Result]] = {}
    for name, (flags, _) in ROWS.items():
        for seed in seeds[name]:
            jobs[f"{name} {seed} whole"] = partial(whole_run, flags, seed, EXPORT_RISK.get(name))
            jobs[f"{name.removesuffix(LONGER)} {seed} solve"] = partial(steps_to_solve, flags, seed)
    done = run_all("compare", jobs)
    results = {
        name: [done[f"{name} {s} whole"] | done[f"{name.removesuffix(LONGER)} {s} solve"] for s in seeds[name]]
        for name in ROWS
    }
    report(results)
    draw(results)


if __name__ == "__main__":
    main()
