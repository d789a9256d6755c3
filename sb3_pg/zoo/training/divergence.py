"""Distinguishing a diverged model, which is a result of its hyperparameters, from a failure of the env."""

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

from sb3_pg.utils.errors import DivergenceError
from sb3_pg.utils.validation import is_finite_array


def has_finite_parameters(model: BaseAlgorithm) -> bool:
    return all(parameter.isfinite().all() for parameter in model.policy.parameters())


def is_divergence(error: Exception, model: BaseAlgorithm) -> bool:
    # The Zoo's algorithms do not detect divergence. torch.distributions or the env then rejects their output.
    is_rejected_by_torch = isinstance(error, ValueError) and "but found invalid values" in str(error)
    return isinstance(error, DivergenceError) or is_rejected_by_torch or not has_finite_parameters(model)


class FiniteEnvOutputCallback(BaseCallback):
    """Stops one of the Zoo's algorithms before non-finite env output reaches its parameters."""

    def _on_step(self) -> bool:
        for key, description in (("rewards", "reward"), ("new_obs", "observation")):
            value = self.locals.get(key, 0)  # ARS has neither
            for array in value.values() if isinstance(value, dict) else [value]:
                if not is_finite_array(np.asarray(array)):
                    raise ValueError(f"The env returned a non-finite {description} at timestep {self.num_timesteps}.")
        return True
