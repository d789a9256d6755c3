"""Training, tuning and playback through RL Zoo and Optuna."""


def register() -> None:
    """Add ``reinforce``, ``actor_critic`` and ``maskable_ppo`` to RL Zoo's ``train()`` and ``enjoy()``. Idempotent."""
    from sb3_pg.zoo.patches import register_algorithms  # deferred, so that --help does not import torch

    register_algorithms()
