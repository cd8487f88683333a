"""Prove a refactor: the weights after 10,000 steps, here and at a commit. Run: python -m bench.same COMMIT"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

CASES = "--algo iqn", "--algo ddqn", "--risk cvar:0.5"


def weights(script: Path, flags: str) -> list[torch.Tensor]:
    with tempfile.TemporaryDirectory() as out:
        budget = "--steps", "10000", "--eval-episodes", "0"
        subprocess.run([sys.executable, script, "--out", out, *budget, *flags.split()], check=True, capture_output=True)
        agent = torch.load(Path(out, "checkpoint.pt"), weights_only=True)["agent"]
    return [weight for network in ("online", "target", "average") for weight in agent[network].values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    source = subprocess.check_output(["git", "show", f"{parser.parse_args().commit}:iqn.py"])
    with tempfile.TemporaryDirectory() as folder:
        theirs = Path(folder, "iqn.py")
        theirs.write_bytes(source)
        same = [all(map(torch.equal, weights(Path("iqn.py"), flags), weights(theirs, flags))) for flags in CASES]
    for flags, equal in zip(CASES, same, strict=True):
        print(flags, "the same weights" if equal else "OTHER WEIGHTS", sep=": ")
    sys.exit(not all(same))


if __name__ == "__main__":
    main()
