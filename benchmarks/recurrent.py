"""Recurrent policies beside sb3-contrib's RecurrentPPO, in CPU seconds of one thread.

python benchmarks/recurrent.py speed      # steps per second, and the time to a return of 475, on CartPoleNoVel-v1
python benchmarks/recurrent.py scaling    # time and memory as episodes get longer
"""

import argparse
import math
import resource
import time
from importlib.resources import files

import numpy as np
import rl_zoo3.import_envs  # noqa: F401
import torch as th
import yaml
from gymnasium import Env, spaces
from joblib.externals.loky import ProcessPoolExecutor
from peers import load_zoo_config
from sb3_contrib import RecurrentPPO
from speed import format_table
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize, sync_envs_normalization
from tasks import make_vector_env
from threshold import create_model

from sb3_pg import ActorCritic, Reinforce
from sb3_pg.zoo.config.parsing import evaluate_expression

ENV_ID, THRESHOLD, EPISODE_COUNT = "CartPoleNoVel-v1", 475, 10
TIME_TUNED_ARGUMENTS = {
    "n_steps": 64,
    "gamma": 0.99,
    "gae_lambda": 0.9,
    "target_kl": 0.03,
    "cg_max_steps": 4,
    "vf_history": 1,
    "vf_batch_size": 256,
}
# The lengths of the episodes of one batch.
SCALING_CASES = {
    "4 × 500": [500] * 4,
    "4 × 5000": [5000] * 4,
    "40 × 500": [500] * 40,
    "1 × 10,000 and 1000 × 10": [10_000] + [10] * 1000,
}


class RecurrentThresholdTimer(BaseCallback):
    """Evaluates at each 10% increase in training time, and stops at the threshold. Evaluation is not timed."""

    def _on_training_start(self):
        self.env = make_vector_env(ENV_ID, EPISODE_COUNT, seed=10**6)
        if self.model.get_vec_normalize_env():
            self.env = VecNormalize(self.env, training=False, norm_reward=False)
        self.start_time, self.next_evaluation_seconds, self.seconds_to_threshold = time.process_time(), 0.5, math.inf

    def _on_rollout_start(self):
        self.seconds, self.step_count = time.process_time() - self.start_time, self.model.num_timesteps
        if self.seconds >= self.next_evaluation_seconds:
            if self.model.get_vec_normalize_env():
                sync_envs_normalization(self.training_env, self.env)
            if evaluate_policy(self.model, self.env, EPISODE_COUNT)[0] >= THRESHOLD:
                self.seconds_to_threshold = self.seconds
            self.start_time, self.next_evaluation_seconds = time.process_time() - self.seconds, 1.1 * self.seconds

    def _on_step(self):
        return self.seconds_to_threshold == math.inf


def measure_speed(seed_count, name_filter):
    peer_config = load_zoo_config("ppo_lstm", ENV_ID)
    config = yaml.safe_load((files("sb3_pg.hyperparams") / "actor_critic.yml").read_text())[ENV_ID]
    for each in (peer_config, config):
        each["policy_kwargs"] = evaluate_expression("policy_kwargs", each["policy_kwargs"])
    defaults = {"policy": "MlpLstmPolicy", "n_envs": 1, "n_timesteps": 100_000}
    learners = {
        "RecurrentPPO, the Zoo's settings": (RecurrentPPO, peer_config),
        "ActorCritic, configured": (ActorCritic, config),
        "ActorCritic, tuned for time": (ActorCritic, config | TIME_TUNED_ARGUMENTS),
        "ActorCritic, defaults": (ActorCritic, defaults),
    }
    learners = {name: learner for name, learner in learners.items() if name_filter in name}
    ActorCritic("MlpLstmPolicy", ENV_ID).learn(1)  # triggers torch's lazy imports
    timers = {name: [] for name in learners}
    for seed in range(seed_count):
        for name, (algorithm, learner_config) in learners.items():
            model, total_timesteps = create_model(algorithm, learner_config, ENV_ID, seed)
            model.learn(total_timesteps, timer := RecurrentThresholdTimer())
            timers[name].append(timer)
            print(name, seed, timer.step_count, timer.seconds, timer.seconds_to_threshold, flush=True)
    for name, runs in timers.items():
        yield {
            "Learner": name,
            "Steps per second": f"{np.median([run.step_count / run.seconds for run in runs]):.0f}",
            f"Seconds to {THRESHOLD}": f"{np.median([run.seconds_to_threshold for run in runs]):.1f}",
        }


class FixedLengthEnv(Env):
    observation_space, action_space = spaces.Box(-1, 1, (4,)), spaces.Discrete(2)

    def __init__(self, lengths):
        self.lengths, self.episode_index = lengths, -1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode_index, self.t = self.episode_index + 1, 0
        return self.np_random.random(4, np.float32), {}

    def step(self, action):
        self.t += 1
        terminated = self.t == self.lengths[self.episode_index % len(self.lengths)]
        return self.np_random.random(4, np.float32), float(action), terminated, False, {}


def measure_scaling_case(name):
    th.set_num_threads(1)
    Reinforce("MlpLstmPolicy", FixedLengthEnv([5]), n_episodes=2).learn(20)
    lengths = SCALING_CASES[name]
    model = Reinforce("MlpLstmPolicy", FixedLengthEnv(lengths), n_episodes=len(lengths), seed=0)
    start_time, start_kib = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    model.learn(2 * sum(lengths))
    return {
        "Episodes in a batch": name,
        "µs per step": f"{1e6 * (time.process_time() - start_time) / model.num_timesteps:.0f}",
        "Peak memory growth, MiB": f"{(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - start_kib) / 1024:.0f}",
    }


def measure_scaling():
    for name in SCALING_CASES:
        with ProcessPoolExecutor(1) as executor:  # a new process has its own peak
            yield executor.submit(measure_scaling_case, name).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("section", choices=["speed", "scaling"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", default="", help="time only the learners whose name contains this substring")
    arguments = parser.parse_args()
    th.set_num_threads(1)
    print(
        format_table(
            list(measure_speed(arguments.seeds, arguments.only) if arguments.section == "speed" else measure_scaling())
        )
    )


if __name__ == "__main__":
    main()
