"""Write a trained policy as one ONNX file, after checking that onnxruntime agrees with PyTorch."""

import argparse
import json
import logging
import os
import warnings
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads it as it starts

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn

import iqn

FORMAT = 1  # of policy.onnx
OPSET = 17  # the first with LayerNormalization
CHECKED_OBSERVATIONS = 1024


class Graph(nn.Module):
    """What the ONNX file computes. The quantiles come from the very method that training fits."""

    def __init__(self, policy: iqn.Policy, first_action: int) -> None:
        super().__init__()
        self.policy = policy
        self.first_action = first_action

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """action [batch], q [batch, actions] and quantiles [batch, actions, K], sorted."""
        q = self.policy(obs)
        quantiles = self.policy.quantiles(obs)
        return q.argmax(1) + self.first_action, q, quantiles.topk(quantiles.shape[2], largest=False).values


def real_observations(checkpoint: iqn.State) -> np.ndarray:
    """Observations from all over the run's replay."""
    obs = checkpoint["replay"]["obs"].numpy()
    return obs[np.linspace(0, len(obs) - 1, CHECKED_OBSERVATIONS, dtype=int)].astype(np.float32)


def convert(graph: Graph, example: np.ndarray) -> onnx.ModelProto:
    for name in "torch.onnx", "onnxscript":  # they list the optional packages that they lack, and each conversion
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            graph.eval(),
            (torch.from_numpy(example),),
            input_names=["obs"],
            output_names=["action", "q", "quantiles"],
            dynamic_shapes=({0: "batch"},),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import)  # so that older runtimes open it
    body = model.graph
    for part in (body, *body.node, *body.input, *body.output, *body.value_info, *body.initializer):
        part.ClearField("metadata_props")  # stack traces, with this computer's paths in them
    return model


@torch.no_grad()
def verify(model: bytes, graph: Graph, obs: np.ndarray, neutral: bool) -> None:
    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    _, q, quantiles = (output.numpy() for output in graph(torch.from_numpy(obs)))
    tolerance = 1e-4 * np.abs(quantiles).max()
    if neutral and np.abs(q - quantiles.mean(2)).max() > tolerance:
        raise iqn.UserError("q is not the mean of its quantiles. Make Network.q_weights agree with Network.quantiles.")
    for size in (1, 7, 256):
        batches = [session.run(None, {"obs": obs[start : start + size]}) for start in range(0, len(obs), size)]
        their_action, their_q, their_quantiles = map(np.concatenate, zip(*batches, strict=True))
        regret = q.max(1) - q[np.arange(len(obs)), their_action - graph.first_action]  # a tie may break either way
        gap = np.max([regret.max(), np.abs(their_q - q).max(), np.abs(their_quantiles - quantiles).max()])
        if not gap <= tolerance:
            raise iqn.UserError(f"onnxruntime is {gap:.3g} off PyTorch at batch size {size}, so nothing was written.")


def export(
    source: str | Path = iqn.DEFAULT_RUN,
    output: str | Path | None = None,
    risk: str | None = None,
    best: bool = False,
) -> Path:
    """Exports a run folder or a checkpoint, and returns the path of the ONNX file."""
    path = Path(source, "checkpoint.pt") if os.path.isdir(source) else Path(source)
    if not os.path.isfile(path):
        raise iqn.UserError(f"No checkpoint at {path}. Name a run folder, or train one first.")
    checkpoint, digest = iqn.load_checkpoint(path)
    config = iqn.configure({"device": "cpu"} | ({} if risk is None else {"risk": risk}), checkpoint["config"])
    iqn.require(checkpoint["best"] or not best, "This run is too short to have a best stretch. Drop --best.")
    name = "policy-best" if best else "policy"  # another policy than the run's own must not replace it
    if config.risk != checkpoint["config"]["risk"]:
        name += "-" + config.risk.replace(":", "")
    output = Path(output or path.with_name(f"{name}.onnx"))
    if output.suffix.lower() != ".onnx":
        raise iqn.UserError(f"--output must name a file that ends in .onnx, not {output}.")

    spaces = iqn.Spaces(*checkpoint["spaces"])
    agent = iqn.unpack(iqn.Agent(spaces, config), (checkpoint["best"] if best else checkpoint)["agent"])
    graph = Graph(agent.policy(), spaces.first_action)
    obs = real_observations(checkpoint)

    model = convert(graph, obs[:2])
    metadata = {"format": FORMAT, "env_kwargs": json.dumps(config.env_kwargs), "checkpoint_sha256": digest}
    metadata |= {name: getattr(config, name) for name in ("env", "algo", "risk")}
    metadata["gamma"] = iqn.discount(config, agent.experience)
    onnx.helper.set_model_props(model, {name: str(value) for name, value in metadata.items()})
    data = model.SerializeToString()
    verify(data, graph, obs, config.risk == "neutral")
    with iqn.replacing(output) as file:
        file.write(data)
    iqn.say(f"Wrote {output} ({len(data) / 1000:,.0f} kB). It agrees with PyTorch on observations from the run.")
    return output


@iqn.as_program()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("source", nargs="?", default=iqn.DEFAULT_RUN, help="a run or checkpoint (default: %(default)s)")
    add("--output", metavar="FILE", help="where to write (default: policy.onnx beside the checkpoint)")
    add("--risk", metavar="SPEC", help="act with this risk measure, such as wang:-0.3 (default: as trained)")
    add("--best", action="store_true", help="take the snapshot of the run's best stretch, not its latest policy")
    export(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
