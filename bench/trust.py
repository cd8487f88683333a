"""Kills and resumes, and a collapse. Run: python -m bench.trust"""

import json
import random
import signal
import tempfile
import time
from functools import partial
from pathlib import Path

from bench.commands import export_and_play, run, start
from bench.jobs import SCRIPTS, Job, Result, print_table, run_all

SEEDS = 400, 401
KILLS = 10  # for each seed


def fingerprint(folder: str) -> tuple[list[bytes], list]:
    import torch

    agent = torch.load(Path(folder, "checkpoint.pt"), weights_only=True)["agent"]
    weights = [tensor.numpy().tobytes() for part in ("online", "target", "average") for tensor in agent[part].values()]
    rows = [line.split(",") for line in Path(folder, "episodes.csv").read_text().splitlines()]
    return weights, [row[:5] + row[6:] for row in rows]  # all but the seconds


def collapse(folder: str) -> Result:
    """Trains on with a learning rate a hundred times too high."""
    before = json.loads(Path(folder, "evaluation.json").read_text())["mean"]
    run("iqn.py", "--out", folder, "--resume", "--lr", 0.6, "--episodes", 1200)
    exported = export_and_play(folder)["mean"]
    run("export_onnx.py", folder, "--latest", "--output", Path(folder, "last.onnx"))
    latest = json.loads(run("play.py", Path(folder, "last.onnx"), "--json", "--episodes", 20).output.splitlines()[-1])
    return {"before": before, "exported": exported, "latest": latest["mean"]}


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
                time.sleep(rng.uniform(0, 12 if stop == signal.SIGKILL else 2))  # past a timed checkpoint, at times
                if process.poll() is None:
                    sent.append(stop.name)
                    process.send_signal(stop)
                process.communicate()
        run("iqn.py", "--out", split, "--resume")
        return {"signals": sent, "equal": fingerprint(straight) == fingerprint(split)} | collapse(straight)


def main() -> None:
    jobs = {f"kills {seed}": Job(partial(kills, seed), f"{SCRIPTS} bench/trust.py bench/commands.py") for seed in SEEDS}
    runs = list(run_all("trust", jobs).values())
    sent = [name for result in runs for name in result["signals"]]
    rows = [
        ["Signals sent", ", ".join(f"{sent.count(name)} {name}" for name in sorted(set(sent)))],
        ["Killed runs equal to the straight run", f"{sum(result['equal'] for result in runs)} of {len(runs)}"],
    ]
    titles = {"before": "Return before `--resume --lr 0.6`", "exported": "After it", "latest": "After it, `--latest`"}
    rows += [[title, ", ".join(f"{result[key]:.0f}" for result in runs)] for key, title in titles.items()]
    print_table(["Check", "Result"], rows)


if __name__ == "__main__":
    main()
