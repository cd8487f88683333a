"""Run benchmark jobs side by side, one to a core. Each result is a row in bench/results, with its commit."""

import json
import multiprocessing
import os
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from typing import Any

RESULTS = Path("bench/results")
FIRST_SEED = 700  # of the results; tuning uses seeds from 10,000 up
LANDER_SEED = 800  # the same, for the calm lander
SPARSE_SEED = 900  # and for DoorKey, Taxi in the rain and the rivers
Result = dict[str, Any]
Job = Callable[[], Result]


def rounded(result: Result) -> Result:
    return json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.5g}"))


def work(core: int, file: Path, label: Result, job: Job) -> None:
    os.sched_setaffinity(0, {core})
    row = label | rounded(job())
    with file.open("a") as rows:
        rows.write(json.dumps(row) + "\n")


def read_rows(file: Path) -> dict[str, Result]:
    """The latest row of each job."""
    return {row["job"]: row for row in map(json.loads, file.read_text().splitlines())}


def run_all(group: str, jobs: dict[str, Job], *preload: str) -> dict[str, Result]:
    """Each job's result by name. A job that has no row yet runs in a fresh process, on a core of its own."""
    file = RESULTS / f"{group}.jsonl"
    file.parent.mkdir(exist_ok=True)
    file.touch()
    known = read_rows(file)
    commit = subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], text=True).strip()
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", ORT_DISABLE_TELEMETRY="1")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(list(preload))  # modules that are slow to import
    free: SimpleQueue[int] = SimpleQueue()
    for core in os.sched_getaffinity(0):
        free.put(core)

    def measure(name: str) -> None:
        if name in known:
            return
        core = free.get()
        process = context.Process(target=work, args=(core, file, {"job": name, "commit": commit}, jobs[name]))
        process.start()
        process.join()
        free.put(core)
        if process.exitcode:
            raise SystemExit(f"{name} did not finish. Run the same command again to continue.")
        print("finished", name, flush=True)

    with ThreadPoolExecutor(free.qsize()) as pool:
        list(pool.map(measure, jobs))
    rows = read_rows(file)
    return {name: rows[name] for name in jobs}


def print_table(header: list[str], rows: list[list[str]]) -> None:
    """In Markdown, as docs/benchmarks.md holds it."""
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(row), "|")
