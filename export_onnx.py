"""Write a trained policy as one ONNX file, after checking that onnxruntime agrees with PyTorch."""

import json
import logging
import os
import warnings
from pathlib import Path
from typing import NoReturn

import numpy as np
import onnx
import onnxruntime
import torch

import iqn

FORMAT = 1  # of policy.onnx
CHECKED_OBSERVATIONS = 1024


def real_observations(checkpoint: iqn.State, config: iqn.Config) -> np.ndarray:
    """Observations from all over the run's replay, or from random play if the run was too short."""
    obs = iqn.Steps(*checkpoint["replay"]["rows"]).obs
    if len(obs) >= CHECKED_OBSERVATIONS:
        return np.asarray(obs)[np.linspace(0, len(obs) - 1, CHECKED_OBSERVATIONS, dtype=int)]
    trainer = iqn.Trainer(iqn.Config(env=config.env, env_kwargs=config.env_kwargs, epsilon=1))
    while trainer.steps < CHECKED_OBSERVATIONS:
        trainer.collect()
    return trainer.replay.rows.obs[:CHECKED_OBSERVATIONS]


def convert(policy: iqn.Policy, example: np.ndarray) -> onnx.ModelProto:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the optional packages that it lacks
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            policy.eval(),
            (torch.from_numpy(example),),
            input_names=["obs"],
            output_names=["action", "q", "quantiles"],
            dynamic_shapes=({0: "batch"},),
            opset_version=20,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")  # stack traces, with this computer's paths in them
    return model


@torch.no_grad()
def verify(model: bytes, policy: iqn.Policy, obs: np.ndarray) -> None:
    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    _, q, quantiles = (output.numpy() for output in policy(torch.from_numpy(obs)))
    tolerance = 1e-4 * np.abs(quantiles).max()
    for size in (1, 7, 256):
        batches = [session.run(None, {"obs": obs[start : start + size]}) for start in range(0, len(obs), size)]
        their_action, their_q, their_quantiles = map(np.concatenate, zip(*batches, strict=True))
        regret = q.max(1) - q[np.arange(len(obs)), their_action - policy.first_action]  # a tie may break either way
        gap = np.max([regret.max(), np.abs(their_q - q).max(), np.abs(their_quantiles - quantiles).max()])
        if not gap <= tolerance:
            raise iqn.UserError(f"onnxruntime is {gap:.3g} off PyTorch at batch size {size}, so nothing was written.")


def export(source: Path = iqn.DEFAULT_RUN, output: Path | None = None, risk: str | None = None) -> None:
    path = source / "checkpoint.pt" if os.path.isdir(source) else source
    output = output or path.with_name("policy.onnx")
    if not os.path.isfile(path):
        raise iqn.UserError(f"No checkpoint at {path}. Name a run folder, or train one: {iqn.command('iqn')}")
    if output.suffix.lower() != ".onnx":
        raise iqn.UserError(f"--output must name a file that ends in .onnx, not {output}.")
    checkpoint, digest = iqn.load_checkpoint(path)
    config = iqn.configure({"device": "cpu"} | ({} if risk is None else {"risk": risk}), checkpoint["config"])
    obs_size, actions, first_action = checkpoint["spaces"]
    agent = iqn.Agent(obs_size, actions, first_action, config)
    agent.load_state_dict(checkpoint["agent"])
    policy, obs = agent.policy(), real_observations(checkpoint, config)

    model = convert(policy, obs[:2])
    metadata = {"format": FORMAT, "env_kwargs": json.dumps(config.env_kwargs), "checkpoint_sha256": digest}
    metadata |= {name: getattr(config, name) for name in ("env", "algo", "gamma", "risk")}
    onnx.helper.set_model_props(model, {name: str(value) for name, value in metadata.items()})
    data = model.SerializeToString()
    verify(data, policy, obs)
    with iqn.replacing(output) as file:
        file.write(data)
    print(f"Wrote {output} ({len(data) / 1000:,.0f} kB). It agrees with PyTorch on {len(obs):,} real observations.")
    print("Next:", iqn.command("play", output, "--render"))


def main() -> NoReturn:
    parser = iqn.Parser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("source", nargs="?", type=Path, default=iqn.DEFAULT_RUN, help="a run or checkpoint (default: %(default)s)")
    add("--output", type=Path, metavar="FILE", help="where to write (default: policy.onnx beside the checkpoint)")
    add("--risk", metavar="SPEC", help="act with this risk measure, such as wang:-0.3 (default: as trained)")
    iqn.run_command(lambda: export(**vars(parser.parse_args())))


if __name__ == "__main__":
    main()
