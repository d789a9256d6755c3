"""A custom baseline: the running mean of the return at each time step."""

import numpy as np
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_pg import Baseline, Batch, Reinforce


class TimeIndexedBaseline(Baseline):
    def __init__(self, horizon: int, rate: float = 0.3) -> None:
        self.means, self.rate = np.zeros(horizon), rate

    def predict(self, batch: Batch) -> np.ndarray:
        # `means` depends only on earlier batches, so subtracting it adds no bias.
        return self.means[batch.times]

    def fit(self, batch: Batch, rng: np.random.Generator) -> None:
        batch_means = np.bincount(batch.times, batch.returns) / np.bincount(batch.times)
        self.means[: len(batch_means)] += self.rate * (batch_means - self.means[: len(batch_means)])


if __name__ == "__main__":
    model = Reinforce(
        "MlpPolicy", "CartPole-v1", baseline=TimeIndexedBaseline, baseline_kwargs={"horizon": 500}, seed=0
    )
    initial_return = evaluate_policy(model, model.get_env())[0]
    final_return = evaluate_policy(model.learn(30_000), model.get_env())[0]
    print(f"Return on CartPole: {initial_return:.0f} before training, {final_return:.0f} after")
