"""Sutton & Barto's short corridor (2nd edition, Example 13.1 and Figures 13.1 and 13.2), trained with ``Reinforce``.

    python benchmarks/corridor.py --plot docs/images/corridor.png

The runs of one setting share a model, to avoid 100,000 updates. Run i is env i, which observes only i. The policy is
linear with no bias, so run i has two weights of its own, as in the book, and their gradient depends only on its own
episode. A batch is one episode from each env, and ĝ averages over it, so the step size is multiplied by the number of
runs.
"""

import argparse

import numpy as np
import torch as th
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from matplotlib.figure import Figure
from stable_baselines3.common.callbacks import BaseCallback

from sb3_pg import Baseline, Reinforce

INITIAL_PROBABILITY, OPTIMAL_PROBABILITY = 0.05, 2 - np.sqrt(2)
TIME_LIMIT = 1000  # a large step can make a policy nearly deterministic, and its episodes then rarely terminate


def compute_expected_return(p):
    """The expected return of going right with probability p."""
    return -2 * (2 - p) / (p * (1 - p))


OPTIMAL_RETURN = compute_expected_return(OPTIMAL_PROBABILITY)


class CorridorVectorEnv(VectorEnv):
    """Three cells and a goal. Each step costs 1, and in the second cell left and right are swapped."""

    def __init__(self, n_runs):
        self.num_envs, self.metadata = n_runs, {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space, self.single_action_space = spaces.Discrete(n_runs), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.positions, self.timesteps = np.zeros((2, self.num_envs), dtype=int)
        return np.arange(self.num_envs), {}

    def step(self, actions):
        is_active = (self.positions < 3) & (self.timesteps < TIME_LIMIT)
        displacements = np.where((actions == 1) != (self.positions == 1), 1, -1)
        self.positions = is_active * np.maximum(self.positions + displacements, 0)
        self.timesteps = is_active * (self.timesteps + 1)
        return np.arange(self.num_envs), -1.0 * is_active, self.positions == 3, self.timesteps == TIME_LIMIT, {}


class ScalarBaseline(Baseline):
    """One scalar w per run, updated sequentially over t by w ← w + α (G_t − w)."""

    def __init__(self, n_runs, step_size):
        self.values, self.step_size = np.zeros(n_runs), step_size

    def predict(self, batch):
        return self.values[batch.observations.ravel()]

    def fit(self, batch, rng):
        for run, target in zip(batch.observations.ravel(), batch.returns, strict=True):
            self.values[run] += self.step_size * (target - self.values[run])


class ReturnRecorder(BaseCallback):
    """Records each run's return from every batch, and stops after ``n_episodes`` updates."""

    def __init__(self, n_episodes):
        super().__init__()
        self.n_episodes, self.episode_returns = n_episodes, []

    def _on_step(self):
        return len(self.episode_returns) < self.n_episodes

    def _on_rollout_end(self):
        buffer = self.model.rollout_buffer
        self.episode_returns.append((buffer.rewards * buffer.counted).sum(axis=0))


def train_runs(step_size, baseline_step_size, n_runs, n_episodes, seed):
    """The returns (episodes, runs), and each run's final probability of moving right."""
    model = Reinforce(
        "MlpPolicy",
        CorridorVectorEnv(n_runs),
        step_size * n_runs,
        n_episodes=n_runs,
        gamma=1,
        baseline=ScalarBaseline if baseline_step_size else "none",
        baseline_kwargs={"n_runs": n_runs, "step_size": baseline_step_size} if baseline_step_size else None,
        normalize_advantage=False,
        max_grad_norm=None,
        policy_kwargs={"net_arch": [], "optimizer_class": th.optim.SGD},
        seed=seed,
    )
    layer = model.policy.action_net
    layer.bias.requires_grad_(False)
    layer.weight.data[:] = th.tensor([[1 - INITIAL_PROBABILITY], [INITIAL_PROBABILITY]]).log()
    recorder = ReturnRecorder(n_episodes)
    model.learn(n_runs * n_episodes * (TIME_LIMIT + 1), recorder, log_interval=None)
    return np.array(recorder.episode_returns), layer.weight.detach().softmax(dim=0)[1].numpy()


def plot_curves(curves, n_runs, path):
    figure = Figure(figsize=(12.8, 5.6), dpi=100, layout="constrained")
    panels = {"Figure 13.1: REINFORCE": [(12, 0), (13, 0), (14, 0)], "Figure 13.2: with a baseline": [(13, 0), (9, 6)]}
    colors = dict(zip(curves, ["#0072B2", "#D55E00", "#CC79A7", "#009E73"], strict=True))
    for axes, (title, settings) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        axes.axhline(OPTIMAL_RETURN, color="0.3", linestyle="--", label=f"best possible, {OPTIMAL_RETURN:.2f}")
        for policy_exponent, baseline_exponent in settings:
            label = rf"$\alpha = 2^{{-{policy_exponent}}}$"
            if baseline_exponent:
                label += rf", baseline $\alpha = 2^{{-{baseline_exponent}}}$"
            axes.plot(
                curves[policy_exponent, baseline_exponent],
                color=colors[policy_exponent, baseline_exponent],
                linewidth=1,
                label=label,
            )
        axes.set_title(title, fontsize=17)
        axes.set_xlabel("Episode", fontsize=14)
        axes.tick_params(labelsize=13)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="lower right", fontsize=14, frameon=False)
    figure.supylabel(f"Return, mean of {n_runs} runs", fontsize=14)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="corridor.png")
    args = parser.parse_args()
    print(f"The optimal p is {OPTIMAL_PROBABILITY:.3f}, with a return of {OPTIMAL_RETURN:.2f}.\n")
    print("| Step size | Baseline's | Final p: mean ± sd | Return, last 100 episodes | Truncated episodes |")
    print("|---|---|---|---|---|")
    curves = {}
    for policy_exponent, baseline_exponent in [(12, 0), (13, 0), (14, 0), (9, 6)]:
        step_sizes = 2.0**-policy_exponent, baseline_exponent and 2.0**-baseline_exponent
        returns, p = train_runs(*step_sizes, args.runs, args.episodes, args.seed)
        curves[policy_exponent, baseline_exponent] = returns.mean(axis=1)
        cells = [
            f"2^-{policy_exponent}",
            f"2^-{baseline_exponent}" if baseline_exponent else "none",
            f"{p.mean():.3f} ± {p.std():.3f}",
        ]
        print("|", " | ".join(cells), f"| {returns[-100:].mean():.2f} | {np.sum(returns <= -TIME_LIMIT)} |", flush=True)
    plot_curves(curves, args.runs, args.plot)


if __name__ == "__main__":
    main()
