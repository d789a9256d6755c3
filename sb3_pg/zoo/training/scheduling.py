"""Counting a callback's calls in timesteps, for periodic evaluations and checkpoints."""

from stable_baselines3.common.callbacks import BaseCallback


class EvenlySpacedCallback(BaseCallback):
    """Runs once for every ``n_envs`` timesteps, so that ``n_calls`` measures them.

    Once some workers have finished their share, a step covers fewer envs.
    """

    def on_step(self) -> bool:
        n_envs = self.model.n_envs
        return self.model.num_timesteps // n_envs == self.num_timesteps // n_envs or super().on_step()
