"""The gradient of the loss, and the update rules that turn it into a change of parameters."""

from sb3_pg.steps.base import Step, UpdateBatch
from sb3_pg.steps.natural_gradient import NaturalGradientStep
from sb3_pg.steps.optimizer import OptimizerStep
from sb3_pg.steps.orthogonal import OrthogonalStep
from sb3_pg.steps.random_restart import RandomRestartStep

__all__ = ["NaturalGradientStep", "OptimizerStep", "OrthogonalStep", "RandomRestartStep", "Step", "UpdateBatch"]
