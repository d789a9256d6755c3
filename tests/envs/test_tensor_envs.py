from itertools import product

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from helpers import get_parameter_vector

from sb3_pg import ActorCritic, VectorEnvAdapter

DEVICES = ["cpu", "cuda"] if th.cuda.is_available() else ["cpu"]


class TensorSimulator(VectorEnv):
    """Env i is truncated after 2 + i steps. It takes only tensors, and reuses its own, as GPU simulators do."""

    num_envs = 3
    single_observation_space = spaces.Dict(time=spaces.Box(0, 9, (1,)))

    def __init__(self, mode, device, action_space):
        self.metadata, self.single_action_space = {"autoreset_mode": mode}, action_space
        self.mode, self.time = mode, th.zeros(3, 1, device=device)
        self.lengths = th.arange(2, 5, device=device)

    def reset(self, *, seed=None, options=None):
        mask = options["reset_mask"] if options else th.ones_like(self.lengths, dtype=th.bool)
        self.time.masked_fill_(mask[:, None], 0)
        return {"time": self.time}, {}

    def step(self, actions):
        assert actions.device == self.time.device
        needs_reset = self.time[:, 0] == self.lengths
        self.time += 1
        self.time[needs_reset] = 0
        truncated, infos = self.time[:, 0] == self.lengths, {"log": {"action": actions}}
        if self.mode is AutoresetMode.SAME_STEP:
            infos |= {"final_observation": {"time": self.time.clone()}, "_final_observation": truncated}
            self.time[truncated] = 0
        return {"time": self.time}, actions.float().flatten() * ~needs_reset, th.zeros_like(truncated), truncated, infos


class ArraySimulator(TensorSimulator):
    def reset(self, *, seed=None, options=None):
        super().reset(options=options and {"reset_mask": th.tensor(options["reset_mask"])})
        return {"time": self.time.numpy()}, {}

    def step(self, actions):
        _, *columns, infos = super().step(th.tensor(actions))
        final = {"final_obs": {"time": infos["final_observation"]["time"].numpy()}} if len(infos) > 1 else {}
        return {"time": self.time.numpy()}, *(column.numpy() for column in columns), final


@pytest.mark.parametrize(("mode", "device"), list(product(AutoresetMode, DEVICES)))
@pytest.mark.parametrize("action_space", [spaces.Discrete(2), spaces.Box(-1, 1, (1,))])
def test_tensor_env_trains_like_array_env(algorithm, mode, device, action_space):
    tensor_model, array_model = (
        algorithm("MultiInputPolicy", env, 0.01, n_steps=6, seed=0).learn(30)
        for env in (TensorSimulator(mode, device, action_space), ArraySimulator(mode, "cpu", action_space))
    )
    np.testing.assert_array_equal(get_parameter_vector(tensor_model), get_parameter_vector(array_model))
    assert {episode["l"] for episode in tensor_model.ep_info_buffer} == {2, 3, 4}


def test_adapter_returns_arrays_and_terminal_observation():
    env = VectorEnvAdapter(TensorSimulator(AutoresetMode.SAME_STEP, "cpu", spaces.Discrete(2)))
    env.reset()
    (first, *_), (second, _, dones, infos) = (env.step(np.array([1, 0, 1])) for _ in range(2))
    assert (first["time"].tolist(), second["time"].tolist()) == ([[1], [1], [1]], [[0], [2], [2]])
    assert dones.tolist() == [True, False, False]
    assert infos[0]["terminal_observation"]["time"].tolist() == [2]
    assert type(infos[2]["log"]["action"]) is np.int64


def test_undeclared_same_step_mode_raises():
    env = TensorSimulator(AutoresetMode.SAME_STEP, "cpu", spaces.Discrete(2))
    env.metadata = {}
    with pytest.raises(ValueError, match=r"AutoresetMode\.SAME_STEP"):
        ActorCritic("MultiInputPolicy", env).learn(1)
