"""SBX and Tianshou behind SB3's ``learn`` and ``predict``. Instantiate them only in a ``PeerProcess``."""

from importlib.resources import files

import numpy as np
import torch as th
import yaml
from gymnasium import spaces
from stable_baselines3.common.utils import LinearSchedule
from tasks import make_env


def load_zoo_config(algorithm: str, env_id: str) -> dict:
    """Returns RL Zoo's tuned hyperparameters, with each ``lin_x`` as a schedule that unpickles without RL Zoo."""
    config = yaml.safe_load((files("rl_zoo3") / "hyperparams" / f"{algorithm}.yml").read_text())[env_id]
    return {
        key: LinearSchedule(float(value.removeprefix("lin_")), 0, 1) if str(value).startswith("lin_") else value
        for key, value in config.items()
    }


def create_sbx_ppo(*args, **kwargs):
    from sbx import PPO

    return PPO(*args, **kwargs)


class TianshouReinforce:
    """Tianshou's REINFORCE on its own vector env, with the network and settings of its MuJoCo example."""

    def __init__(self, name: str, n_envs: int, n_steps: int, learning_rate: float = 1e-3, seed: int = 0) -> None:
        from tianshou.algorithm import Reinforce
        from tianshou.algorithm.modelfree.reinforce import DiscreteActorPolicy, ProbabilisticActorPolicy
        from tianshou.algorithm.optim import AdamOptimizerFactory
        from tianshou.data import Collector, VectorReplayBuffer
        from tianshou.env import DummyVectorEnv
        from tianshou.utils.net.common import Net
        from tianshou.utils.net.continuous import ContinuousActorProbabilistic
        from tianshou.utils.net.discrete import DiscreteActor

        th.manual_seed(seed)
        env = make_env(name)
        action_space = env.action_space
        hidden_layers = Net(state_shape=env.observation_space.shape, hidden_sizes=[64, 64], activation=th.nn.Tanh)
        if isinstance(action_space, spaces.Discrete):
            actor = DiscreteActor(preprocess_net=hidden_layers, action_shape=int(action_space.n), softmax_output=False)
            policy = DiscreteActorPolicy(actor=actor, action_space=action_space, deterministic_eval=True)
        else:
            policy = ProbabilisticActorPolicy(
                actor=ContinuousActorProbabilistic(
                    preprocess_net=hidden_layers, action_shape=action_space.shape, unbounded=True
                ),
                dist_fn=lambda moments: th.distributions.Independent(th.distributions.Normal(*moments), 1),
                action_space=action_space,
                deterministic_eval=True,
            )
        optimizer = AdamOptimizerFactory(lr=learning_rate)
        self.algorithm = Reinforce(policy=policy, optim=optimizer, return_standardization=True)
        self.batch_size = n_envs * n_steps
        envs = DummyVectorEnv([lambda: make_env(name)] * n_envs)
        envs.seed(seed)
        self.collector = Collector(self.algorithm, envs, VectorReplayBuffer(self.batch_size, n_envs))
        self.collector.reset()
        self.num_timesteps = 0

    def learn(self, total_timesteps: int, callback=None, **_):
        from tianshou.utils.torch_utils import policy_within_training_step

        self.num_timesteps = 0
        while self.num_timesteps < total_timesteps and not (callback and callback.check_stop_condition(self)):
            with policy_within_training_step(self.algorithm.policy):
                self.num_timesteps += self.collector.collect(n_step=self.batch_size).n_collected_steps
                self.algorithm.update(buffer=self.collector.buffer, batch_size=None, repeat=1)
            self.collector.reset_buffer(keep_statistics=True)
        return self

    def predict(self, observations: np.ndarray, deterministic: bool = True):
        from tianshou.data import Batch

        with th.no_grad():
            return self.algorithm.policy(Batch(obs=observations, info={})).act.numpy(), None

    def get_vec_normalize_env(self) -> None:
        return None
