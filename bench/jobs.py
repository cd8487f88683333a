"""Run benchmark jobs side by side, one to a core, and keep each result so that a stopped command continues."""

import json
import multiprocessing
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from typing import Any

RESULTS = Path("runs/bench")
Result = dict[str, Any]


def work(core: int, file: Path, job: Callable[[], Result]) -> None:
    os.sched_setaffinity(0, {core})
    scratch = file.with_suffix(".tmp")
    scratch.write_text(json.dumps(job()))
    scratch.replace(file)


def run_all(group: str, jobs: Mapping[str, Callable[[], Result]]) -> dict[str, Result]:
    """Each job's result by name. A job with no result on disk yet runs in a fresh process on a core of its own."""
    folder = RESULTS / group
    folder.mkdir(parents=True, exist_ok=True)
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    free: SimpleQueue[int] = SimpleQueue()
    for core in os.sched_getaffinity(0):
        free.put(core)

    def result(name: str) -> Result:
        file = folder / f"{name}.json"
        if not file.exists():
            core = free.get()
            process = multiprocessing.get_context("spawn").Process(target=work, args=(core, file, jobs[name]))
            process.start()
            process.join()
            free.put(core)
            if process.exitcode:
                raise SystemExit(f"{name} did not finish. Run the same command again to continue.")
            print("finished", name, flush=True)
        return json.loads(file.read_text())

    with ThreadPoolExecutor(free.qsize()) as pool:
        return dict(zip(jobs, pool.map(result, jobs), strict=True))


def print_table(header: list[str], rows: list[list[str]]) -> None:
    """In Markdown, as docs/benchmarks.md holds it."""
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(row), "|")
