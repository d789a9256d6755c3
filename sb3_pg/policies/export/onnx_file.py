"""Tracing the agent and writing its ONNX file."""

import copy
import logging
import os
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch as th

from sb3_pg.envs.normalization import NormalizerSnapshot
from sb3_pg.policies.export.graph import DeterministicAgent
from sb3_pg.policies.export.layout import ObservationLayout
from sb3_pg.policies.network import uses_default_methods
from sb3_pg.utils.files import write_atomically
from sb3_pg.utils.runtime import override_attribute

_REGISTRY_LOGGER = "torch.onnx._internal.exporter._registration"  # it warns that torchvision is not installed


def export_policy(
    path: str | os.PathLike[str],
    policy: Any,
    layout: ObservationLayout,
    normalizer: NormalizerSnapshot | None,
    has_masks: bool,
) -> Path:
    """Write one self-contained ONNX file atomically, and return its path. A path without a suffix gets ``.onnx``."""
    if find_spec("onnxscript") is None:
        raise ImportError("ONNX export requires the onnx extra: pip install onnx onnxscript")
    if not uses_default_methods(policy, "predict"):
        raise ValueError(f"{type(policy).__name__} overrides predict, which cannot be exported. Override _predict.")
    if normalizer is not None and not (normalizer.is_last_transform or layout.stack_axes):
        raise ValueError(
            "A wrapper outside VecNormalize may transform the normalized observations, and cannot be exported. "
            "If it does not, set an env without it; otherwise train with VecNormalize as the outermost wrapper."
        )
    # Tracing stores placeholder tensors in the policy's distribution, so it runs on a copy.
    memo = {id(policy.action_dist): copy.copy(policy.action_dist), id(policy.optimizer): None}
    policy_copy = copy.deepcopy(policy, memo).cpu().requires_grad_(False)
    agent = DeterministicAgent(policy_copy, layout, normalizer, has_masks).eval()
    target = Path(path) if Path(path).suffix else Path(f"{path}.onnx")
    write_atomically(target, _trace_agent(agent).SerializeToString())
    return target


def _trace_agent(agent: DeterministicAgent) -> Any:
    """The ``onnx.ModelProto`` of ``agent``."""
    inputs = agent.create_example_inputs()
    dynamic_axes = {name: agent.get_dynamic_axes(name) for name in inputs}
    with (
        agent.network.configure_torch_runtime(),
        warnings.catch_warnings(action="ignore"),  # about torch's own LSTM and axis names
        override_attribute(logging.getLogger(_REGISTRY_LOGGER), "disabled", True),
    ):
        try:
            program: Any = th.onnx.export(
                agent,
                kwargs={"inputs": inputs},
                input_names=list(inputs),
                output_names=agent.get_output_names(),
                dynamic_shapes={"inputs": dynamic_axes},
                verbose=False,
            )
        except th.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).partition("\n")[0].rstrip(".:")
            raise ValueError(
                f"torch.onnx cannot export this {type(agent.policy).__name__} ({cause}). A custom layer must not "
                "branch on a tensor's values or loop over the batch, and must use tensor.shape[0], not len(tensor)."
            ) from error
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    return program.model_proto
