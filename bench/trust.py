"""Kill runs at random, and resume them. Run: python -m bench.trust"""

import random
import signal
import tempfile
import time
from functools import partial
from pathlib import Path

from bench.commands import run, start
from bench.jobs import FIRST_SEED, Job, Result, print_table, run_all

SEEDS = range(FIRST_SEED, FIRST_SEED + 2)
KILLS = 10  # for each seed


def fingerprint(folder: str) -> tuple[list[bytes], list]:
    import torch

    agent = torch.load(Path(folder, "checkpoint.pt"), weights_only=True)["agent"]
    weights = [tensor.numpy().tobytes() for part in ("online", "target", "average") for tensor in agent[part].values()]
    rows = [line.split(",") for line in Path(folder, "episodes.csv").read_text().splitlines()]
    return weights, [row[:5] + row[6:] for row in rows]  # all but the seconds


def kills(seed: int) -> Result:
    """One run, killed again and again at random moments, against the same run left alone."""
    rng = random.Random(seed)
    flags = "--seed", seed, "--episodes", 1000
    sent = []
    with tempfile.TemporaryDirectory() as straight, tempfile.TemporaryDirectory() as split:
        run("iqn.py", *flags, "--out", straight)
        for _ in range(KILLS):
            stop = rng.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
            with start("iqn.py", *flags, "--out", split, "--resume") as process:
                assert process.stdout is not None
                next(line for line in process.stdout if line.startswith("Training"))
                time.sleep(rng.uniform(0, 12 if stop == signal.SIGKILL else 1.5))  # past a timed checkpoint, at times
                if process.poll() is None:
                    sent.append(stop.name)
                    process.send_signal(stop)
                process.communicate()
        run("iqn.py", "--out", split, "--resume")
        return {"signals": sent, "equal": fingerprint(straight) == fingerprint(split)}


def main() -> None:
    jobs: dict[str, Job] = {f"kills {seed}": partial(kills, seed) for seed in SEEDS}
    runs = list(run_all("trust", jobs).values())
    sent = [name for result in runs for name in result["signals"]]
    rows = [
        ["Signals sent", ", ".join(f"{sent.count(name)} {name}" for name in sorted(set(sent)))],
        ["Killed runs equal to the straight run", f"{sum(result['equal'] for result in runs)} of {len(runs)}"],
    ]
    print_table(["Check", "Result"], rows)


if __name__ == "__main__":
    main()
