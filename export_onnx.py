"""Write a trained policy as one ONNX file, after checking it against the trainer's own outputs."""

import argparse
import hashlib
import json
import logging
import os
import warnings
from contextlib import suppress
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

    def __init__(self, snapshot: iqn.State, spaces: iqn.Spaces, settings: iqn.State) -> None:
        super().__init__()
        config = iqn.configure(settings | {"device": "cpu"}, snapshot["config"])
        self.agent = iqn.unpack(iqn.Agent(spaces, config), snapshot["agent"])
        self.network = self.agent.average  # so that the exporter finds its weights
        self.first_action = spaces.first_action

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """action [batch], q [batch, actions] and quantiles [batch, actions, K], sorted."""
        q, quantiles = self.agent.predict(obs)
        return q.argmax(1) + self.first_action, q, quantiles.topk(quantiles.shape[2], largest=False).values


def rebuild(snapshot: iqn.State, spaces: iqn.Spaces) -> Graph:
    """Weights fit an edited network as well as their own, so only the trainer's outputs can tell the two apart."""
    with suppress(RuntimeError):  # they do not even fit the network
        graph = Graph(snapshot, spaces, {})
        if "probe" not in snapshot:
            iqn.say("note: an earlier release wrote this checkpoint, so an edit to its network would go unnoticed.")
            return graph
        obs, *theirs = snapshot["probe"]
        pairs = zip(graph.agent.predict(obs), theirs, strict=True)
        tolerance = 0.01 * graph.agent.normaliser.unit  # room for another device's rounding
        if all(ours.shape == their.shape and ours.allclose(their, atol=tolerance) for ours, their in pairs):
            return graph
    raise iqn.UserError("The run was trained with another network than this iqn.py has. Export beside that copy of it.")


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
            opset_version=18,  # the exporter's lowest; it can convert down only once the constants are folded
            verbose=False,
        )
    assert program is not None
    model = onnx.version_converter.convert_version(program.model_proto, OPSET)
    model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import)  # so that older runtimes open it
    body = model.graph
    for part in (body, *body.node, *body.input, *body.output, *body.value_info, *body.initializer):
        part.ClearField("metadata_props")  # stack traces, with this computer's paths in them
    return model


def verify(model: bytes, graph: Graph, obs: np.ndarray) -> None:
    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    _, q, quantiles = (output.numpy() for output in graph(torch.from_numpy(obs)))
    tolerance = 1e-4 * np.abs(quantiles).max()
    if graph.agent.config.risk == "neutral" and np.abs(q - quantiles.mean(2)).max() > tolerance:
        raise iqn.UserError("q is not the mean of its quantiles. Make Agent.scorer agree with Network.forward.")
    if graph.agent.config.risk.startswith("entropic"):  # its logarithm rounds more coarsely
        tolerance += 1e-3 * graph.agent.normaliser.unit
    for size in (1, 7, 256):
        batches = [session.run(None, {"obs": obs[start : start + size]}) for start in range(0, len(obs), size)]
        their_action, their_q, their_quantiles = map(np.concatenate, zip(*batches, strict=True))
        regret = q.max(1) - q[np.arange(len(obs)), their_action - graph.first_action]  # a tie may break either way
        gap = np.max([regret.max(), np.abs(their_q - q).max(), np.abs(their_quantiles - quantiles).max()])
        iqn.require(
            gap <= tolerance, f"onnxruntime is {gap:.3g} off PyTorch in batches of {size}. Nothing was written."
        )


def export(
    source: str | Path = iqn.DEFAULT_RUN,
    output: str | Path | None = None,
    risk: str | None = None,
    best: bool = False,
) -> Path:
    """Exports a run folder or a checkpoint, and returns the path of the ONNX file."""
    path = Path(source, "checkpoint.pt") if os.path.isdir(source) else Path(source)
    iqn.require(os.path.isfile(path), f"No checkpoint at {path}. Name a run folder, or train one first.")
    checkpoint = iqn.load_checkpoint(path)
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    snapshot = checkpoint["best"] if best else checkpoint
    iqn.require(snapshot, "This run is too short to have a best stretch. Drop --best.")
    spaces = iqn.Spaces(*checkpoint["spaces"])
    graph = rebuild(snapshot, spaces)
    if risk is not None:
        graph = Graph(snapshot, spaces, {"risk": risk})
    config = graph.agent.config

    name = "policy-best" if best else "policy"  # another policy than the run's own must not replace it
    if config.risk != snapshot["config"]["risk"]:
        name += "-" + config.risk.replace(":", "")
        iqn.say(f"It acts by {config.risk}, but its quantiles stay those of the policy that was trained.")
    output = Path(output or path.with_name(f"{name}.onnx"))
    iqn.require(output.suffix.lower() == ".onnx", f"--output must name a file that ends in .onnx, not {output}.")

    replayed = checkpoint["replay"]["obs"].numpy()
    obs = replayed[np.linspace(0, len(replayed) - 1, CHECKED_OBSERVATIONS, dtype=int)].astype(np.float32)
    model = convert(graph, obs[:2])
    metadata = {"format": FORMAT, "env_kwargs": json.dumps(config.env_kwargs), "checkpoint_sha256": digest}
    metadata |= {"env": config.env, "algo": config.algo, "risk": config.risk, "gamma": graph.agent.gamma()}
    onnx.helper.set_model_props(model, {name: str(value) for name, value in metadata.items()})
    data = model.SerializeToString()
    verify(data, graph, obs)
    with suppress(OSError):  # the write then names the cause
        output.parent.mkdir(parents=True)
    with iqn.replacing(output) as file:
        file.write(data)
    iqn.say(f"Wrote {output} ({len(data) / 1000:,.0f} kB), and verified it. play.py (iqn-play) flies it.")
    return output


@iqn.as_program()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, usage="%(prog)s [RUN] [flags]", allow_abbrev=False)
    add = parser.add_argument
    add("source", nargs="?", default=iqn.DEFAULT_RUN, help="a run or checkpoint (default: %(default)s)")
    add("--output", metavar="FILE", help="where to write (default: policy.onnx beside the checkpoint)")
    add("--risk", metavar="SPEC", help="act with this risk measure, such as entropic:50 (default: as trained)")
    add("--best", action="store_true", help="take the snapshot of the run's best stretch, not its latest policy")
    export(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
