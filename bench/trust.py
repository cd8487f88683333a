"""Kills and resumes, classic control, and a run of ten times the usual length. Run: python -m bench.trust"""

import random
import re
import signal
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from bench.commands import export_and_play, read_log, run, start, whole_run
from bench.jobs import Result, print_table, run_all

SEEDS = range(200, 205)
CLASSIC = "CartPole-v1", "Acrobot-v1"
KILLS, KILLED_RUNS = 20, 2


def fingerprint(folder: str) -> tuple[list[bytes], list]:
    import torch

    agent = torch.load(Path(folder, "checkpoint.pt"), weights_only=True)["agent"]
    weights = [tensor.numpy().tobytes() for part in ("online", "target", "average") for tensor in agent[part].values()]
    return weights, [row[:-1] for row in read_log(folder).tolist()]  # all but the seconds


def kills(seed: int) -> Result:
    """One run, killed again and again at random moments, against the same run left alone."""
    rng, flags, sent = random.Random(seed), ["--seed", seed, "--episodes", 1000], []
    with tempfile.TemporaryDirectory() as straight, tempfile.TemporaryDirectory() as split:
        run("iqn.py", *flags, "--out", straight)
        for _ in range(KILLS // KILLED_RUNS):
            stop = rng.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
            with start("iqn.py", *flags, "--out", split, "--resume") as process:
                time.sleep(rng.uniform(1, 12.5 if stop == signal.SIGKILL else 3))  # past a timed checkpoint, at times
                if process.poll() is None:
                    sent.append(stop.name)
                    process.send_signal(stop)
                process.communicate()
        run("iqn.py", "--out", split, "--resume")
        return {"signals": sent, "equal": fingerprint(straight) == fingerprint(split)}


def long_run(seed: int) -> Result:
    """Time per step and memory, in each fifth of 10,000 episodes."""
    with tempfile.TemporaryDirectory() as folder:
        memory = []
        with start("iqn.py", "--seed", seed, "--episodes", 10_000, "--out", folder) as process:
            while process.poll() is None:
                memory += re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
                time.sleep(1)
        fifths = np.array_split(read_log(folder), 5)
        return export_and_play(folder) | {
            "microseconds": [1e6 * np.ptp(part["seconds"]) / np.ptp(part["step"]) for part in fifths],
            "megabytes": [np.median(part) * 1024 / 1e6 for part in np.array_split(np.array(memory, float), 5)],
        }


def main() -> None:
    jobs: dict[str, Callable[[], Result]] = {"long": partial(long_run, SEEDS[0])}
    jobs |= {f"kills {seed}": partial(kills, seed) for seed in SEEDS[:KILLED_RUNS]}
    jobs |= {f"{env} {s}": partial(whole_run, f"--env {env} --steps 100000", s) for env in CLASSIC for s in SEEDS}
    done = run_all("trust", jobs)

    killed, long = [done[f"kills {seed}"] for seed in SEEDS[:KILLED_RUNS]], done["long"]
    sent = [name for result in killed for name in result["signals"]]
    rows = [
        ["Signals sent", ", ".join(f"{sent.count(name)} {name}" for name in sorted(set(sent)))],
        ["Killed runs equal to the straight run", f"{sum(result['equal'] for result in killed)} of {len(killed)}"],
        *([f"{env}, each seed", ", ".join(f"{done[f'{env} {s}']['mean']:.1f}" for s in SEEDS)] for env in CLASSIC),
        ["10,000 episodes: return, landed", f"{long['mean']:.1f}, {long['landed']:.1%}"],
        ["10,000 episodes: µs a step, by fifths", ", ".join(f"{value:.0f}" for value in long["microseconds"])],
        ["10,000 episodes: MB, by fifths", ", ".join(f"{value:.0f}" for value in long["megabytes"])],
    ]
    print_table(["Check", "Result"], rows)


if __name__ == "__main__":
    main()
