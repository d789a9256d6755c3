"""Each estimator's variance relative to plain REINFORCE, early and late in one training run of ``Reinforce``.

    python benchmarks/variance.py --out variance

It prints a Markdown table, and writes each measurement's CSV and plot.
"""

import argparse
from pathlib import Path

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_pg import Reinforce
from sb3_pg.analysis import measure_variance, plot_variance

SHARED_KWARGS = {
    "baseline": "linear",
    "gamma": 0.99,
    "n_steps": 512,
    "normalize_observation": False,
    "rescale_action": False,
}
NATURAL_GRADIENT_KWARGS = {"natural_gradient": True, "target_kl": 0.02, "cg_damping": 0.1, "ent_coef": 0.0}
# env_id: (timesteps at which to measure, whether to use VecNormalize, model_kwargs)
CONFIGS = {
    "CartPole-v1": ((2_000, 15_000, 100_000), False, {"natural_gradient": False}),
    "LunarLander-v3": ((10_000, 200_000), True, {**NATURAL_GRADIENT_KWARGS, "n_steps": 2048}),
    "HalfCheetah-v5": ((10_000, 200_000), True, {**NATURAL_GRADIENT_KWARGS, "gamma": 0.98}),
}


def measure_checkpoints(env_id, seed, output_directory):
    """Yields (column heading, variance report) at each checkpoint."""
    checkpoints, uses_vec_normalize, model_kwargs = CONFIGS[env_id]
    env = make_vec_env(env_id)
    model = Reinforce(
        "MlpPolicy", VecNormalize(env) if uses_vec_normalize else env, seed=seed, **SHARED_KWARGS | model_kwargs
    )
    for steps in checkpoints:
        model.learn(steps - model.num_timesteps, reset_num_timesteps=False)
        report = measure_variance(model, seed=seed)
        (output_directory / f"{env_id}-{steps}.csv").write_text(report.to_csv())
        title = f"Policy gradient estimators on {env_id}, after {steps:,} steps"
        plot_variance(report, title).savefig(output_directory / f"{env_id}-{steps}.png")
        yield f"{env_id}, {steps // 1000}k steps", report


def format_reduction_factor(interval):
    """Formats the variance reduction factor and its confidence interval."""
    if not interval.value:
        return "no variance"
    if not interval.low or interval.high > 1000 * interval.low:
        return "too uncertain"
    value, high, low = (float(f"{1 / number:.2g}") for number in interval)
    return f"{value:g} ({low:g}–{high:g})".replace("e+0", "e")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--envs", nargs="+", choices=CONFIGS, default=list(CONFIGS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("variance"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    reports = dict(item for env_id in args.envs for item in measure_checkpoints(env_id, args.seed, args.out))
    columns = reports.values()
    rows = [["Times lower than `plain`", *reports], ["---"] * (len(reports) + 1)]
    rows += [["Mean return", *(f"{report.mean_return:.0f}" for report in columns)]]
    rows += [["Episodes measured", *(str(report.n_episodes) for report in columns)]]
    for name in list(next(iter(columns)).measurements)[1:]:
        rows.append([f"`{name}`", *(format_reduction_factor(report[name].relative_variance) for report in columns)])
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


if __name__ == "__main__":
    main()
