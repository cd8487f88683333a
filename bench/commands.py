"""Time the three commands as a user runs them, each in a process of its own."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from bench.referee import ENV


class Finished(NamedTuple):
    output: str
    seconds: float
    megabytes: float


def start(script: str, *flags: object) -> subprocess.Popen:
    command = [sys.executable, script, *map(str, flags)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def run(script: str, *flags: object, status: int = 0) -> Finished:
    began, process = time.perf_counter(), start(script, *flags)
    assert process.stdout is not None
    output = process.stdout.read()
    _, waited, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(waited) != status:
        raise RuntimeError(f"{process.args!r} printed:\n{output}")
    return Finished(output, time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e6)


def simulator_seconds(steps: int) -> float:
    """What LunarLander alone needs for that many random steps, going by 50,000 of them."""
    env = gym.make(ENV)
    actions = np.random.default_rng(0).integers(4, size=50_000).tolist()
    env.reset(seed=0)
    began = time.perf_counter()
    for action in actions:
        if any(env.step(action)[2:4]):
            env.reset()
    return (time.perf_counter() - began) * steps / len(actions)


def read_log(folder: str | Path) -> np.ndarray:
    return np.genfromtxt(Path(folder, "episodes.csv"), delimiter=",", names=True, ndmin=1)
