"""Rewrite a run's format 1 checkpoint as format 2, which iqn.py opens. The original stays, as checkpoint-1.pt."""

import argparse
import math
import shutil
import sys
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from filelock import FileLock

State = dict[str, Any]


def load(path: Path) -> State:
    """Release 0.1.0 could store NumPy's scalars among the settings, so those are allowed, and nothing else."""
    scalars: list = [np.float64().__reduce__()[0], np.dtype, *(type(np.dtype(code)) for code in "dfilU?")]
    with zipfile.ZipFile(path) as archive, torch.serialization.safe_globals(scalars):
        if archive.testzip() or any(entry.external_attr & 0x10 for entry in archive.infolist()):
            raise ValueError("it is damaged")
        return torch.load(path, map_location="cpu", weights_only=True)


def plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(plain, value))
    return value.item() if isinstance(value, np.generic) else value


def upgrade_replay(old: State, config: State) -> State:
    """Format 1 stored each next observation. Format 2 takes it from the environment's next row, in a longer ring."""
    added, stride = old["added"], config["num_envs"]
    size = config["buffer_size"] + stride
    steps = torch.arange(max(0, added - config["buffer_size"]), added)
    obs, action, reward, next_obs, terminated, ended = (column[steps % config["buffer_size"]] for column in old["rows"])
    columns = dict(obs=obs, action=action, reward=reward, terminated=terminated, ended=ended)
    replay = {name: column.new_zeros(min(size, added + stride), *column.shape[1:]) for name, column in columns.items()}
    replay["obs"][(steps + stride) % size] = next_obs
    for name, column in columns.items():
        replay[name][steps % size] = column
    cut = ended & ~terminated
    last_obs = {int(step): row.float().numpy().tobytes() for step, row in zip(steps[cut], next_obs[cut], strict=True)}
    return replay | {"added": added, "strayed": torch.zeros_like(replay["ended"]), "last_obs": last_obs}


def upgrade_agent(old: State, config: State, replay: State) -> State:
    obs, returns = old["obs_moments"], old["return_moments"]
    units = {
        "mean": torch.as_tensor(obs["mean"], dtype=torch.float64),
        "var": torch.as_tensor(obs["variance"], dtype=torch.float64),
        "count": obs["count"],
        "payouts": replay["reward"].abs().max().double().repeat(2),
        "reward": (math.sqrt(returns["mean"][0] ** 2 + returns["variance"][0]) or 1) / config["return_scale"],
    }
    betas = config["adam_beta1"], config["adam_beta2"]
    adam = torch.optim.Adam([*old["online"].values()], betas=betas, eps=config["adam_eps"], fused=True)
    optimiser = adam.state_dict() | {"state": old["adam"]}
    return old | {"units": units, "optimiser": optimiser, "experience": replay["added"]}


def upgrade(old: State) -> State:
    config = old["config"] | {"obs_clip": 1e30, "gamma_steps": 0}  # that release neither clipped nor annealed
    replay = upgrade_replay(old["replay"], config)
    return {
        "format": 2,
        "config": config,
        "spaces": old["spaces"],
        "agent": upgrade_agent(old["agent"], config, replay),
        "replay": replay,
        "keeper": {"agent": {}},
        "envs": old["flights"],
        "rng": old["rng"],
        "log": F.pad(old["log"], (0, 2), value=math.nan),
        "seconds": old["seconds"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the run's folder, or its checkpoint")
    path = parser.parse_args().run
    path = path / "checkpoint.pt" if path.is_dir() else path
    original, scratch = path.with_stem(f"{path.stem}-1"), path.with_name(f".{path.name}.tmp")
    try:
        old = load(path)
        if old["format"] != 1:
            sys.exit(f"{path} has format {old['format']}, and needs no upgrade.")
        with FileLock(path.with_name(".lock"), timeout=0):
            torch.save(upgrade(plain(old)), scratch)
            if original.exists() and original.read_bytes() != path.read_bytes():
                raise FileExistsError(f"{original} is in the way")
            shutil.copyfile(path, original)
            scratch.replace(path)
    except Exception as error:  # damage shows as any of a dozen types
        sys.exit(f"error: cannot upgrade {path}, which is unchanged: {error!r}")
    print(f"Upgraded {path}. The original is {original}.")


if __name__ == "__main__":
    main()
