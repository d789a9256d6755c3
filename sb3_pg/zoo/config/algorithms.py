"""The algorithms by their Zoo names, and the paths of their default hyperparameters."""

from importlib.resources import files

from gymnasium import spaces
from rl_zoo3 import ALGOS
from sb3_contrib import MaskablePPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space

from sb3_pg import ActorCritic, Reinforce
from sb3_pg.utils.validation import check_choice

PLUGIN_ALGORITHMS: dict[str, type[BaseAlgorithm]] = {"reinforce": Reinforce, "actor_critic": ActorCritic}
#: The algorithms that the Zoo lacks.
ADDED_ALGORITHMS: dict[str, type[BaseAlgorithm]] = PLUGIN_ALGORITHMS | {"maskable_ppo": MaskablePPO}


def get_algorithm_class(algo: str) -> type[BaseAlgorithm]:
    algorithms = ADDED_ALGORITHMS | ALGOS
    check_choice("The algorithm", algo, algorithms)
    return algorithms[algo]


def get_algorithm_name(algorithm_class: type) -> str:
    """The Zoo name of the class or of its nearest base that has one, or else the class's own name."""
    names: dict[type, str] = {cls: name for name, cls in (ADDED_ALGORITHMS | ALGOS).items()}
    return next((names[base] for base in algorithm_class.__mro__ if base in names), algorithm_class.__name__)


def get_default_config_path(algo: str) -> str:
    directory = files("sb3_pg.hyperparams") if algo in PLUGIN_ALGORITHMS else files("rl_zoo3") / "hyperparams"
    return str(directory / f"{algo.removeprefix('maskable_')}.yml")


def select_policy(algo: str, observation_space: spaces.Space) -> str:
    """The name of the algorithm's standard policy for ``observation_space``."""
    if isinstance(observation_space, spaces.Dict | spaces.Tuple):
        prefix = "MultiInput"
    else:
        prefix = "Cnn" if is_image_space(observation_space) else "Mlp"
    return f"{prefix}LstmPolicy" if algo == "ppo_lstm" else f"{prefix}Policy"
