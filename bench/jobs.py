"""Run benchmark jobs side by side, one to a core. Each result is a row in bench/results, keyed to its code."""

import ast
import hashlib
import json
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

RESULTS = Path("bench/results")
SCRIPTS = "iqn.py export_onnx.py play.py"
Result = dict[str, Any]


class Job(NamedTuple):
    call: Callable[[], Result]
    files: str  # that its result depends on

    def code(self) -> str:
        """Changes with the code and the call's arguments, but not with comments or layout."""
        trees = [ast.unparse(ast.parse(Path(file).read_bytes())) for file in self.files.split()]
        return hashlib.sha256(repr([trees, getattr(self.call, "args", ())]).encode()).hexdigest()[:12]


def rounded(result: Result) -> Result:
    return json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.5g}"))


def work(core: int, file: Path, label: Result, job: Job) -> None:
    os.sched_setaffinity(0, {core})
    row = label | rounded(job.call())
    with file.open("a") as rows:
        rows.write(json.dumps(row) + "\n")


def read_rows(file: Path) -> dict[str, Result]:
    """The latest row of each job."""
    return {row["job"]: row for row in map(json.loads, file.read_text().splitlines())}


def run_all(group: str, jobs: dict[str, Job], *preload: str) -> dict[str, Result]:
    """Each job's result by name. A job with no row from today's code runs in a fresh process on a core of its own."""
    file = RESULTS / f"{group}.jsonl"
    file.parent.mkdir(exist_ok=True)
    file.touch()
    known = read_rows(file)
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", ORT_DISABLE_TELEMETRY="1")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(list(preload))  # modules that are slow to import
    free: SimpleQueue[int] = SimpleQueue()
    for core in os.sched_getaffinity(0):
        free.put(core)

    def measure(name: str) -> None:
        label = {"job": name, "code": jobs[name].code()}
        if known.get(name, {}).get("code") == label["code"]:
            return
        core = free.get()
        process = context.Process(target=work, args=(core, file, label, jobs[name]))
        process.start()
        process.join()
        free.put(core)
        if process.exitcode:
            raise SystemExit(f"{name} did not finish. Run the same command again to continue.")
        print("finished", name, flush=True)

    with ThreadPoolExecutor(free.qsize()) as pool:
        list(pool.map(measure, jobs))
    rows = read_rows(file)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows.values()))
    return {name: rows[name] for name in jobs}


def print_table(header: list[str], rows: list[list[str]]) -> None:
    """In Markdown, as docs/benchmarks.md holds it."""
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(row), "|")
