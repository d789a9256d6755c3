"""Measures the effect of behavior cloning on ten demonstrations, with default arguments.

    python benchmarks/cloning.py --plot docs/images/cloning.png

On CartPole it evaluates the cloned policy. On LunarLander it counts the steps until the last 20 training episodes
average 200, with and without cloning Gymnasium's own controller first. The count includes the demonstrations'
timesteps.
"""

import argparse

import gymnasium as gym
import numpy as np
from gymnasium.envs.box2d.lunar_lander import heuristic
from matplotlib.figure import Figure
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_pg import ActorCritic, Reinforce

N_DEMONSTRATIONS, WINDOW_SIZE, RETURN_THRESHOLD = 10, 20, 200


def select_cartpole_action(env, observation):
    return int(observation @ [0.1, 0.5, 10, 2] > 0)


def collect_demonstrations(env_id, controller, seed):
    """The controller's observations and actions, and its mean return."""
    env, observations, actions, total_reward = gym.make(env_id), [], [], 0.0
    for episode in range(N_DEMONSTRATIONS):
        observation, done = env.reset(seed=1000 * (seed + 1) + episode)[0], False
        while not done:
            observations.append(observation)
            actions.append(controller(env, observation))
            observation, reward, terminated, truncated, _ = env.step(actions[-1])
            total_reward, done = total_reward + reward, terminated or truncated
    return np.array(observations), np.array(actions), total_reward / N_DEMONSTRATIONS


class LearningCurveCallback(BaseCallback):
    """The mean of the last 20 returns after each episode."""

    def __init__(self, timestep_offset):
        super().__init__()
        self.timestep_offset, self.returns, self.points = timestep_offset, [], []
        self.threshold_timestep = None

    def _on_step(self):
        if episode := self.locals["infos"][0].get("episode"):
            self.returns.append(episode["r"])
            if len(self.returns) >= WINDOW_SIZE:
                self.points.append((self.timestep_offset + self.num_timesteps, np.mean(self.returns[-WINDOW_SIZE:])))
                if self.threshold_timestep is None and self.points[-1][1] >= RETURN_THRESHOLD:
                    self.threshold_timestep = self.points[-1][0]
        return True


def benchmark_cartpole(seed):
    observations, actions, expert_return = collect_demonstrations("CartPole-v1", select_cartpole_action, seed)
    model = Reinforce("MlpPolicy", "CartPole-v1", seed=seed).pretrain(observations, actions)
    greedy, sampled = (
        evaluate_policy(model, model.env, 20, deterministic=deterministic)[0] for deterministic in (True, False)
    )
    print(
        f"CartPole, seed {seed}: controller {expert_return:.0f}, clone {greedy:.0f}, clone when sampling {sampled:.0f}"
    )


def benchmark_lunar_lander(algorithm, seed, uses_cloning, total_timesteps):
    model, timestep_offset, description = algorithm("MlpPolicy", "LunarLander-v3", seed=seed), 0, "from scratch"
    if uses_cloning:
        observations, actions, expert_return = collect_demonstrations("LunarLander-v3", heuristic, seed)
        model.pretrain(observations, actions)
        timestep_offset = len(actions)
        description = f"cloned from {len(actions)} steps with a return of {expert_return:.0f}"
    curve = LearningCurveCallback(timestep_offset)
    model.learn(total_timesteps, curve)
    means = [mean for _, mean in curve.points]
    print(
        f"LunarLander, {algorithm.__name__}, seed {seed}, {description}:"
        f" {RETURN_THRESHOLD} at {curve.threshold_timestep or f'over {total_timesteps}'} steps;"
        f" first {means[0]:.0f}, lowest {min(means):.0f}, last {means[-1]:.0f}",
        flush=True,
    )
    return np.array(curve.points)


def plot_curves(curves, path):
    figure = Figure(figsize=(12.8, 5.6), dpi=100, layout="constrained")
    for axes, (name, runs) in zip(figure.subplots(1, 2, sharey=True), curves.items(), strict=True):
        axes.axhline(RETURN_THRESHOLD, color="0.3", linestyle="--")
        for uses_cloning, color, label in (
            (True, "#009E73", "pretrain, then learn"),
            (False, "#D55E00", "learn alone"),
        ):
            lines = [axes.plot(points[:, 0] / 1000, points[:, 1], color=color)[0] for points in runs[uses_cloning]]
            lines[0].set_label(label)
        axes.set_title(f"{name} on LunarLander-v3, one line a seed", fontsize=16)
        axes.set_xlabel("Thousands of steps, with the demonstrations", fontsize=14)
        axes.tick_params(labelsize=13)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="lower right", fontsize=14, frameon=False)
    figure.supylabel(f"Return, mean of the last {WINDOW_SIZE} episodes", fontsize=14)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--steps", type=int, default=30_000, help="timesteps per LunarLander run")
    parser.add_argument("--plot", default="cloning.png")
    args = parser.parse_args()
    for seed in args.seeds:
        benchmark_cartpole(seed)
    curves = {
        algorithm.__name__: {
            uses_cloning: [benchmark_lunar_lander(algorithm, seed, uses_cloning, args.steps) for seed in args.seeds]
            for uses_cloning in (True, False)
        }
        for algorithm in (Reinforce, ActorCritic)
    }
    plot_curves(curves, args.plot)


if __name__ == "__main__":
    main()
