"""Everything that training remembers between updates, apart from the network, its optimizer and SB3's counters."""

from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from sb3_pg.estimators.advantage_scaling import update_running_mean
from sb3_pg.estimators.baselines import Baseline, NoBaseline
from sb3_pg.estimators.batch import Batch
from sb3_pg.policies.observation_statistics import ObservationStatistics
from sb3_pg.policies.sequences import HiddenState
from sb3_pg.steps.scaling import ScalingState
from sb3_pg.utils.episode_history import EpisodeHistory


@dataclass
class TrainingState:
    """One object to save, load and reset. A new field is saved automatically, and older files give it its default."""

    rng: np.random.Generator = field(default_factory=np.random.default_rng)
    baseline: Baseline = field(default_factory=NoBaseline)
    #: As in ``CollectorState``.
    episode_step_counts: np.ndarray | None = None
    hidden_state: HiddenState = None
    #: Running statistics of earlier batches, which are 0 until there is one.
    mean_episode_length: float = 0.0
    advantage_scale: float = 0.0
    remaining_warmup_updates: int = 0
    requires_vec_normalize: bool = False
    #: Valid steps in all updates so far, over all calls of ``learn``.
    trained_steps: int = 0
    #: The ``num_timesteps`` at which the built-in schedules last started.
    schedule_start: int = 0
    scaling: ScalingState = field(default_factory=ScalingState)
    #: Whether the policy is new, and no batch has had a reward signal yet.
    uses_random_restarts: bool = True
    #: The learning curve over all calls of ``learn``, and its timestep at which ``num_timesteps`` last restarted.
    episode_history: EpisodeHistory = field(default_factory=list)
    history_offset: int = 0

    def record_update(self, batch: Batch, advantage_scale: float) -> None:
        self.advantage_scale = advantage_scale
        self.mean_episode_length = update_running_mean(self.mean_episode_length, len(batch) / batch.n_episodes, 0.5)
        self.remaining_warmup_updates = max(self.remaining_warmup_updates - 1, 0)
        self.trained_steps += len(batch)

    def reset_estimates(self, baseline: Baseline) -> None:
        """Discard what was learned about the returns, which no longer applies to a new policy."""
        self.baseline = baseline
        self.mean_episode_length = self.advantage_scale = 0.0

    def state_dict(self) -> dict[str, Any]:
        """Builtins and NumPy arrays, unless a custom baseline holds something else."""
        return {
            **{each.name: getattr(self, each.name) for each in fields(self)},
            "rng": self.rng.bit_generator.state,
            "scaling": vars(self.scaling) | {"statistics": self.scaling.statistics and tuple(self.scaling.statistics)},
            "baseline": self.baseline.state_dict(),
            "baseline_name": type(self.baseline).__name__,
        }

    def load_state_dict(self, state: dict[str, Any], include_baseline: bool = True) -> None:
        for name in {each.name for each in fields(self)} & state.keys() - {"rng", "baseline", "scaling"}:
            setattr(self, name, state[name])
        self.rng.bit_generator.state = state["rng"]
        statistics = state["scaling"]["statistics"]
        self.scaling = ScalingState(
            **state["scaling"] | {"statistics": statistics and ObservationStatistics(*statistics)}
        )
        if include_baseline:
            self.baseline.load_state_dict(state["baseline"])
