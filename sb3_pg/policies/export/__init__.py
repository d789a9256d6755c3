"""Export of the deterministic policy to ONNX, together with the wrappers between it and its env."""

from sb3_pg.policies.export.layout import ObservationLayout
from sb3_pg.policies.export.onnx_file import export_policy

__all__ = ["ObservationLayout", "export_policy"]
