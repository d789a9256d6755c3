"""ONNX Runtime gives the same actions as ``predict``, for every kind of policy and space."""

import functools
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from helpers import StepCounterEnv
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from torch.onnx._internal.exporter._registration import ONNXRegistry

from sb3_pg import ActorCritic, FlatDictObservation, Reinforce
from sb3_pg.cli import main
from sb3_pg.envs.composite.paths import index_by_path
from sb3_pg.envs.spaces import get_category_counts

BOX, INTEGER_BOX = spaces.Box(-1, 1, (3,)), spaces.Box(-2, 3, (2, 2), np.int32)
RAW_BOX = spaces.Box(np.array([1e3, -0.1]), np.array([2e3, 0.1]), dtype=np.float64)
DISCRETE, MULTI_DISCRETE = spaces.Discrete(4, start=-1), spaces.MultiDiscrete([3, 2], start=[5, -1])
BITS, IMAGE = spaces.MultiBinary(3), spaces.Box(0, 255, (36, 38, 3), np.uint8)
SMALL_IMAGE, GRID = spaces.Box(0, 255, (7, 8, 3), np.uint8), spaces.Box(0, 1, (5, 5, 2), bool)
NESTED = spaces.Dict(camera=IMAGE, raw=RAW_BOX, state=spaces.Tuple([DISCRETE, MULTI_DISCRETE, BITS]))
MIXED = spaces.Dict(tool=DISCRETE, arm=spaces.Tuple([RAW_BOX, BITS, INTEGER_BOX]), gears=MULTI_DISCRETE)
LSTM = {"lstm_hidden_size": 6}
SAVED_DIRECTORY = Path(__file__).parent / "saved" / "v1"


@pytest.fixture(scope="module", autouse=True)
def cache_operator_registry():
    """torch rebuilds it for each export, which takes half of the time."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(ONNXRegistry, "from_torchlib", staticmethod(functools.cache(ONNXRegistry.from_torchlib)))
        yield


def create_env(observation_space, action_space, has_masks=False):
    env = StepCounterEnv()
    env.observation_space, env.action_space = observation_space, action_space
    if has_masks:
        env.action_masks = lambda: np.ones(sum(get_category_counts(action_space)), dtype=bool)
    return env


def randomize_weights(model):
    """Make the action depend on the observation, and lie beyond a bound at times."""
    for module in model.policy.modules():
        if isinstance(module, th.nn.Linear | th.nn.LSTM):
            for weight in (parameter for parameter in module.parameters() if parameter.ndim == 2):
                weight.data += 2 * th.randn_like(weight) / weight.shape[1] ** 0.5
    return model


def sample_masks(action_space, count, rng):
    counts = get_category_counts(action_space)
    return np.hstack(
        [(rng.random((count, n)) < 0.5) | np.eye(n, dtype=bool)[rng.integers(n, size=count)] for n in counts]
    )


def get_named_leaves(prefix, values, space):
    leaves = index_by_path(values, index_by_path(space))
    return {f"{prefix}/{path}".rstrip("/"): leaf for path, leaf in leaves.items()}


def assert_same_actions(path, model, env, normalize=lambda observations: observations):
    """Compare three steps of batches of two sizes. Each side carries its own hidden state."""
    session, rng = onnxruntime.InferenceSession(path), np.random.default_rng(0)
    output_names, distinct_actions = [output.name for output in session.get_outputs()], set()
    leaf_spaces = get_named_leaves("action", env.action_space, env.action_space)
    for count in (1, 8):
        space, state, state_inputs = batch_space(env.observation_space, count), None, {}
        space.seed(0)
        if lstm := getattr(model.policy, "lstm_actor", None):
            zeros = np.zeros((lstm.num_layers, count, lstm.hidden_size), np.float32)
            state_inputs = {"hidden_state": zeros, "cell_state": zeros}
        for _ in range(3):
            observations, starts = space.sample(), rng.random(count) < 0.3
            masks = sample_masks(env.action_space, count, rng) if hasattr(env, "action_masks") else None
            inputs = get_named_leaves("observation", observations, env.observation_space) | state_inputs
            inputs |= ({} if masks is None else {"action_masks": masks}) | ({"episode_start": starts} if lstm else {})
            outputs = dict(zip(output_names, session.run(None, inputs), strict=True))
            actions, state = model.predict(normalize(observations), state, starts, True, masks)
            state_inputs = {name: outputs.pop(f"next_{name}") for name in state_inputs}
            np.testing.assert_allclose(list(state_inputs.values()), state or [], atol=1e-4)
            for index, action in enumerate(actions):
                expected = get_named_leaves("action", action, env.action_space)
                assert outputs.keys() == expected.keys()
                for name, leaf in expected.items():
                    actual, leaf_space = outputs[name][index], leaf_spaces[name]
                    np.testing.assert_allclose(actual, leaf.astype(leaf_space.dtype), rtol=1e-4, atol=1e-4, strict=True)
                    assert leaf_space.contains(np.asarray(actual))
                distinct_actions.add(str(action))
    assert len(distinct_actions) > 1


@pytest.mark.parametrize(
    ("policy", "observation_space", "action_space", "has_masks", "policy_kwargs"),
    [
        ("MlpPolicy", MULTI_DISCRETE, BITS, True, {}),
        (MaskableActorCriticPolicy, BOX, MULTI_DISCRETE, True, {}),
        ("CnnPolicy", SMALL_IMAGE, INTEGER_BOX, False, {}),
        ("MlpLstmPolicy", DISCRETE, DISCRETE, True, LSTM | {"n_lstm_layers": 2}),
        ("CnnLstmPolicy", GRID, BITS, False, LSTM),
        ("MultiInputLstmPolicy", spaces.Tuple([BOX, BITS]), spaces.Tuple([DISCRETE, BOX]), True, LSTM),
    ],
    ids=lambda value: getattr(value, "__name__", value if isinstance(value, str) else ""),
)
def test_onnx_runtime_matches_predict(policy, observation_space, action_space, has_masks, policy_kwargs, tmp_path):
    env = create_env(observation_space, action_space, has_masks)
    model = randomize_weights(Reinforce(policy, env, policy_kwargs={"net_arch": [8]} | policy_kwargs, seed=0))
    assert_same_actions(model.export_onnx(tmp_path / "agent.onnx"), model, env)


def test_export_includes_vec_normalize_and_squashes_gsde_actions(tmp_path):
    env = create_env(RAW_BOX, spaces.Box(10, 30, (2,)))
    normalizer = VecNormalize(DummyVecEnv([lambda: env]), clip_obs=1.2)
    normalizer.obs_rms.update(np.array([RAW_BOX.low, RAW_BOX.high, 0.9 * RAW_BOX.high, 0.8 * RAW_BOX.high]))
    model = ActorCritic("MlpPolicy", normalizer, use_sde=True, policy_kwargs={"squash_output": True}, seed=0)
    path = randomize_weights(model).export_onnx(tmp_path / "new" / "directory" / "agent")
    assert list(tmp_path.rglob("*.*")) == [path] == [tmp_path / "new/directory/agent.onnx"]
    assert sys.prefix.encode() not in path.read_bytes()
    assert_same_actions(path, model, env, normalizer.normalize_obs)
    assert type(model.policy.action_dist.get_noise(th.ones(1, 64))) is th.Tensor  # tracing left no placeholder


def test_saved_agent_exports_without_its_env(tmp_path, capsys):
    env = create_env(NESTED, MIXED, has_masks=True)
    env.get_observation = NESTED.sample
    normalizer = VecNormalize(DummyVecEnv([lambda: FlatDictObservation(env)]), norm_obs_keys=["raw"])
    model = ActorCritic("MultiInputPolicy", normalizer, n_steps=4, policy_kwargs={"net_arch": [8]}, seed=0).learn(1)
    randomize_weights(model).save(tmp_path / "agent")
    main(["export", "--agent", str(tmp_path / "agent.zip")])
    assert str(tmp_path / "agent.onnx") in capsys.readouterr().out

    def normalize(observations):
        return normalizer.normalize_obs(index_by_path(observations, normalizer.observation_space.keys()))

    assert_same_actions(tmp_path / "agent.onnx", model, env, normalize)


def test_export_command_includes_statistics_and_frame_stack_of_version_1_run(tmp_path):
    log_directory = SAVED_DIRECTORY / "zoo" / "output"
    flags = ["--algo", "actor_critic", "--env", "Pendulum-v1", "-f", str(log_directory), "--load-best"]
    main(["export", *flags, "--out", str(tmp_path / "best.onnx")])
    run_directory = log_directory / "actor_critic" / "Pendulum-v1_1"
    raw_env = make_vec_env("Pendulum-v1", 2, seed=0, env_kwargs={"max_episode_steps": 4})
    normalizer = VecNormalize.load(run_directory / "best_model_vecnormalize.pkl", raw_env)
    normalizer.training = False
    env, model = VecFrameStack(normalizer, 2), ActorCritic.load(run_directory / "best_model.zip")
    session = onnxruntime.InferenceSession(tmp_path / "best.onnx")
    observations, frames, dones = env.reset(), np.ones((2, 6), np.float32), np.ones(2, dtype=bool)
    for _ in range(10):
        inputs = {"observation": normalizer.get_original_obs(), "frames": frames, "episode_start": dones}
        actions, frames = session.run(["action", "next_frames"], inputs)
        np.testing.assert_allclose(frames, observations, atol=1e-6)
        np.testing.assert_allclose(actions, model.predict(observations, deterministic=True)[0], atol=1e-6)
        observations, _, dones, _ = env.step(actions)
    with pytest.raises(ValueError, match="requires its statistics"):
        model.export_onnx(tmp_path / "best.onnx")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Pass --env"),
        (["--agent", "agent.zip", "--load-best"], "select a run's agent"),
        (["--agent", "agent.zip", "--out", "agent.zip"], "could overwrite"),
        (["--agent", "."], "is a directory"),
        (["--agent", "agent.zip"], "No such file"),
        (["--env", "CartPole-v1"], "No run of reinforce on CartPole-v1"),
    ],
)
def test_export_command_reports_usage_errors(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        main(["export", *arguments])
    assert message in capsys.readouterr().err


class BranchingExtractor(FlattenExtractor):
    def forward(self, observations):
        return observations if observations.sum() > 0 else -observations


class FixedBatchExtractor(FlattenExtractor):
    def forward(self, observations):
        return observations.reshape(len(observations), -1)


class CustomPredictPolicy(ActorCriticPolicy):
    def predict(self, *args, **kwargs):
        return np.zeros(3), None


@pytest.mark.parametrize(
    ("policy", "extractor", "wrap_env", "message"),
    [
        ("MlpPolicy", BranchingExtractor, None, "torch.onnx cannot export"),
        ("MlpPolicy", FixedBatchExtractor, None, r"not len\(tensor\)"),
        (CustomPredictPolicy, FlattenExtractor, None, "overrides predict"),
        (
            "MlpPolicy",
            FlattenExtractor,
            lambda env: VecFrameStack(VecFrameStack(VecNormalize(env), 2), 2),
            "outside VecNormalize",
        ),
    ],
)
def test_failed_export_leaves_older_file_intact(policy, extractor, wrap_env, message, tmp_path):
    env = DummyVecEnv([lambda: create_env(BOX, BOX)])
    policy_kwargs = {"features_extractor_class": extractor, "net_arch": []}
    model = Reinforce(policy, wrap_env(env) if wrap_env else env, policy_kwargs=policy_kwargs)
    (path := tmp_path / "agent.onnx").write_bytes(b"older")
    with pytest.raises(ValueError, match=message):
        model.export_onnx(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"older"]


def test_export_without_extra_names_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ImportError, match="pip install onnx onnxscript"):
        Reinforce("MlpPolicy", StepCounterEnv()).export_onnx(tmp_path / "agent")
