"""Workers that die, hang or raise, and the end of their processes."""

import os
import signal
import subprocess
import sys
import time
import traceback
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers import FunctionCallback, get_parameter_vector
from stable_baselines3.common.monitor import load_results
from worker_envs import FaultyEnv

from sb3_pg import ActorCritic, Reinforce, WorkerVecEnv

KILLED_LEARNER = """
import multiprocessing, os
from concurrent.futures import ProcessPoolExecutor
from sb3_pg.rollouts.workers.host import initialize_local_host
executor = ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), initialize_local_host, (None, {}))
print(executor.submit(os.getpid).result(), flush=True)
os.kill(os.getpid(), 9)
"""


def is_running(pid):
    """False for a zombie too, since an orphan may have no parent that reaps it."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_for_exit(pids):
    deadline = time.monotonic() + 10
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline, f"Some of the processes {pids} are still running."
        time.sleep(0.01)


@pytest.fixture
def token_path(tmp_path):
    (path := tmp_path / "token").touch()
    return path


@pytest.mark.parametrize(
    ("fault", "fault_step", "n_envs", "message"),
    [
        ("die", 2, 2, "terminated"),
        ("die", 20, 4, "terminated"),
        ("hang", 20, 2, "made no progress for timeout=1 seconds"),
        ("freeze", 20, 2, "made no progress for timeout=1 seconds"),
    ],
)
def test_replacement_repeats_the_share_exactly(fault, fault_step, n_envs, message, create_env, token_path):
    def train(env):
        model = Reinforce("MlpPolicy", env, n_episodes=2 * n_envs, seed=0).learn(40 * n_envs)
        return get_parameter_vector(model), model.num_timesteps

    env = create_env(partial(FaultyEnv, fault, fault_step, token_path), n_envs, timeout=1)
    pids = set(env.env_method("get_pid"))
    with pytest.warns(RuntimeWarning, match=f"The worker of env.* {message}"):
        result = train(env)
    np.testing.assert_equal(result, train(create_env(FaultyEnv, n_envs)))
    assert pids - set(env.env_method("get_pid"))
    wait_for_exit(pids - set(env.env_method("get_pid")))


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_timeout_applies_to_a_step_and_not_to_a_share(create_env):
    env = create_env(partial(FaultyEnv, max_delay=0.06), 1, 1, timeout=1)
    assert ActorCritic("MlpPolicy", env, n_steps=70).learn(1).num_timesteps == 70


def test_replacement_keeps_configuration_and_monitor_files(create_env, tmp_path):
    env = create_env(FaultyEnv, monitor_dir=tmp_path, monitor_kwargs={"allow_early_resets": False})
    env.env_method("set_wrapper_attr", "reward_scale", 5.0)
    model = ActorCritic("MlpPolicy", env, n_steps=10, seed=0)
    starts = []

    def configure_and_kill(callback):
        starts.append(model.rollout_buffer.episode_starts[0, 0])
        env.env_method("double_rewards")
        if len(starts) == 2:
            os.kill(env.env_method("get_pid")[0], signal.SIGKILL)

    with pytest.warns(RuntimeWarning, match="The worker of env 0 terminated"):
        model.learn(60, FunctionCallback(on_rollout_end=configure_and_kill))
    assert starts[2], "the replacement began a new episode"
    assert env.get_attr("reward_scale") == [40, 40]
    assert sorted(load_results(tmp_path).r) == sorted(info["r"] for info in model.ep_info_buffer)


def test_step_after_replacement_requires_reset(create_env, token_path):
    env, actions = create_env(partial(FaultyEnv, "die", 0, token_path)), np.zeros(2, dtype=int)
    env.reset()
    with pytest.warns(RuntimeWarning), pytest.raises(ChildProcessError, match=r"ended its episodes. Call reset\(\)"):
        env.step(actions)
    env.reset()
    assert env.step(actions)[1].shape == (2,)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_repeated_deaths_end_training(create_env):
    with pytest.raises(ChildProcessError, match=r"env 0 terminated.*failed 4 consecutive times"):
        Reinforce("MlpPolicy", create_env(partial(FaultyEnv, "die"), 1, 1)).learn(1)


@pytest.mark.parametrize(
    ("fault", "error_type", "message"),
    [("raise_key_error", KeyError, "missing joint"), ("raise_unpicklable_error", RuntimeError, "joint 7 is broken")],
)
def test_env_exception_has_its_traceback_and_training_can_continue(fault, error_type, message, create_env, token_path):
    model = Reinforce("MlpPolicy", create_env(partial(FaultyEnv, fault, 1, token_path)), n_episodes=4)
    with pytest.raises(error_type, match=message) as error_info:
        model.learn(1)
    assert f"in {fault}" in "".join(traceback.format_exception(error_info.value))
    assert model.learn(1, reset_num_timesteps=False).rollout_buffer.batch.n_episodes == 4


def test_failed_constructor_leaves_no_process(tmp_path):
    def create_single_env():
        (tmp_path / str(os.getpid())).touch()
        return FaultyEnv()

    with pytest.raises(ZeroDivisionError):
        WorkerVecEnv([create_single_env, lambda: create_single_env() and 1 / 0], 2)
    with pytest.raises(ChildProcessError, match=r"env 1 terminated .* while starting"):
        WorkerVecEnv([create_single_env, lambda: create_single_env().die()], 2)
    pids = [path.name for path in tmp_path.iterdir()]
    assert len(pids) == 4
    wait_for_exit(pids)


def test_close_closes_envs_and_ends_their_children(create_env, tmp_path):
    class RecordingEnv(FaultyEnv):
        def close(self):
            (tmp_path / str(os.getpid())).touch()

    env = create_env(RecordingEnv)
    pids = env.env_method("get_pid") + env.env_method("start_simulator")
    env.close()
    assert {int(path.name) for path in tmp_path.iterdir()} == set(pids[:2])
    wait_for_exit(pids)
    with pytest.raises(ValueError, match="is closed"):
        env.reset()


def test_worker_exits_after_its_learner_is_killed():
    with subprocess.Popen([sys.executable, "-c", KILLED_LEARNER], stdout=subprocess.PIPE) as learner:
        pid = int(learner.stdout.readline())
    wait_for_exit([pid])


def test_keyboard_interrupt_ends_workers_and_learn_restarts_them(create_env, token_path):
    env = create_env(partial(FaultyEnv, "interrupt_learner", 1, token_path))
    env.env_method("set_wrapper_attr", "learner_pid", os.getpid(), force=False)
    model, pids = Reinforce("MlpPolicy", env, n_episodes=4), env.env_method("get_pid")
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
    try:
        with pytest.raises(KeyboardInterrupt):
            model.learn(1)
    finally:
        signal.signal(signal.SIGINT, handler)
    wait_for_exit(pids)
    assert model.learn(1, reset_num_timesteps=False).rollout_buffer.batch.n_episodes == 4
