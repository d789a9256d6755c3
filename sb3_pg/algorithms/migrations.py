"""Conversion of agents that were saved in an earlier format version."""

import io
import pickle
from typing import Any

_BASELINE_NAMES = {
    "MovingAverage": "MovingAverageBaseline",
    "LeaveOneOut": "LeaveOneOutBaseline",
    "Optimal": "OptimalBaseline",
    "Linear": "LinearFeatureBaseline",
    "Value": "ValueFunctionBaseline",
}
# The modules of version 1 that a pickled subclass, argument or function can refer to.
_MODULE_NAMES = {
    "sb3_pg.actor_critic": "sb3_pg.algorithms.actor_critic",
    "sb3_pg.reinforce": "sb3_pg.algorithms.reinforce",
    "sb3_pg.buffers.advantages": "sb3_pg.algorithms.buffer",
    "sb3_pg.batch": "sb3_pg.estimators.batch",
    "sb3_pg.baselines.averages": "sb3_pg.estimators.baselines",
    "sb3_pg.baselines.base": "sb3_pg.estimators.baselines",
    "sb3_pg.baselines.linear": "sb3_pg.estimators.baselines",
    "sb3_pg.baselines.value": "sb3_pg.estimators.baselines",
}


class _RenamingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in _MODULE_NAMES:
            module, name = _MODULE_NAMES[module], _BASELINE_NAMES.get(name, name)
        return super().find_class(module, name)


def unpickle_with_current_names(data: bytes) -> Any:
    """``pickle.loads``, with references to classes that have moved or been renamed redirected."""
    return _RenamingUnpickler(io.BytesIO(data)).load()


def migrate_version_1(
    arguments: dict[str, Any], state: dict[str, Any], sb3_data: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The constructor arguments and training state of version 1, in version 2.

    :param sb3_data: the JSON of SB3's ``data`` member
    """
    # Version 1 had no scaling, no replay and a fixed batch size. These arguments select its behaviour.
    arguments = arguments | {"normalize_observation": False, "rescale_action": False}
    if arguments["algorithm"] == "ActorCritic":
        arguments["vf_history"] = 1
    if arguments.get("natural_gradient") and arguments.get("n_steps") is None and arguments.get("n_episodes") is None:
        arguments["n_steps"] = sb3_data["n_steps"]
    return arguments, {
        "rng": state["rng"],
        "baseline": state["baseline"],
        "baseline_name": _BASELINE_NAMES.get(state["baseline_name"], state["baseline_name"]),
        "episode_step_counts": state["elapsed"],
        "mean_episode_length": state["episode_length"],
        "advantage_scale": state["advantage_scale"],
        "remaining_warmup_updates": state["warm_up_left"],
        "requires_vec_normalize": sb3_data.get("_last_original_obs") is not None,
        "trained_steps": sb3_data.get("num_timesteps", 0),
        "schedule_start": sb3_data.get("_num_timesteps_at_start", 0),
        "scaling": {"statistics": None},
        "uses_random_restarts": False,
    }
