"""Time to solve LunarLander, and the final policy: us against the peers. Run: python -m bench.speed"""

from functools import partial

import numpy as np
from matplotlib.figure import Figure

from bench.jobs import Result, print_table, run_all
from bench.referee import CAP_SECONDS, SOLVED, Referee

SIDES = {  # function: title, seeds. Our tuning used none of ours
    "ours": ("iqn.py", range(200, 210)),
    "control": ("Control: SB3 DQN with our settings", range(100, 103)),
    "sb3_dqn": ("Stable-Baselines3 DQN", range(100, 103)),
    "sb3_ppo": ("Stable-Baselines3 PPO", range(100, 103)),
    "sbx_dqn": ("SBX DQN", range(100, 103)),
    "sb3_qrdqn": ("sb3-contrib QR-DQN", range(100, 101)),
    "tianshou_iqn": ("Tianshou IQN", range(100, 103)),
}


def ours(seed: int) -> Result:
    import iqn

    referee = Referee()
    trainer = iqn.Run(iqn.Config(seed=seed))

    def act(obs: np.ndarray) -> np.ndarray:
        return np.array(trainer.policy().act(list(obs)))

    while referee.check(act, trainer.steps):
        trainer.round()
        if trainer.progress() >= 1 and not referee.final:
            referee.score_final(act, trainer.steps)
    return referee.report()


def peer(name: str, seed: int) -> Result:
    from bench import peers

    return getattr(peers, name)(seed)


def draw(results: dict[str, list[Result]]) -> None:
    figure = Figure(figsize=(9, 4.8), layout="constrained")
    axes = figure.subplots()
    for name, runs in results.items():
        curves = [np.array(run["curve"]).T for run in runs]
        seconds = np.geomspace(max(c[0, 0] for c in curves), np.median([c[0, -1] for c in curves]), 30)
        median = np.median([np.interp(seconds, *curve) for curve in curves], axis=0)
        axes.plot(seconds, median, label=SIDES[name][0], linewidth=3 if name == "ours" else 1.4)
    axes.axhline(SOLVED, color="grey", linestyle="--", linewidth=1)
    axes.set(xscale="log", ylim=(-400, 320), xlabel="seconds of training on one core (log scale)")
    axes.set(ylabel="greedy return, median of the seeds", title="LunarLander-v3")
    axes.set_xticks([1, 3, 10, 30, 100, 300], ["1", "3", "10", "30", "100", "300"])
    axes.grid(alpha=0.25)
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    figure.savefig("docs/speed.png")


def main() -> None:
    seeds = {name: seeds for name, (_, seeds) in SIDES.items()}
    jobs = {
        f"{name}-{seed}": partial(ours, seed) if name == "ours" else partial(peer, name, seed)
        for name in SIDES
        for seed in seeds[name]
    }
    done = run_all("speed", jobs)
    results = {name: [done[f"{name}-{seed}"] for seed in seeds[name]] for name in SIDES}
    times = {name: sorted(run["solved_seconds"] or np.inf for run in runs) for name, runs in results.items()}

    def show(seconds: float) -> str:
        return f"{seconds:.3g}" if seconds < np.inf else f"over {CAP_SECONDS}"

    rows = []
    for name, runs in results.items():
        median, finals = float(np.median(times[name])), [run["final"] for run in runs]
        ratio = min(median, CAP_SECONDS) / np.median(times["ours"])
        rows.append([
            SIDES[name][0], show(median), ", ".join(map(show, times[name])),
            "over " * (median == np.inf) + f"{ratio:.1f}",
            f"{np.mean([final['mean'] for final in finals]):.1f} ({min(final['mean'] for final in finals):.1f})",
            f"{np.mean([final['landed'] for final in finals]):.1%}",
            f"{np.median([final['seconds'] for final in finals]):.0f}",
        ])  # fmt: skip
    header = ["Trainer", "Solved, median (s)", "Each seed (s)", "× ours", "Final return (worst seed)", "Landed"]
    print_table([*header, "Final after (s)"], rows)
    draw(results)


if __name__ == "__main__":
    main()
