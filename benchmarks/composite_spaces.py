"""The constructor's defaults on tasks whose Dict action has a discrete and a continuous part.

python benchmarks/composite_spaces.py
"""

import argparse
import time
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.env_util import make_vec_env

from sb3_pg import ActorCritic, FlatDictObservation, Reinforce

EVALUATION_SEED = 10**6


def create_mixed_pendulum() -> gym.Env:
    """Pendulum, whose torque is a direction in {−1, 0, 1} times a magnitude in [0, 2]."""
    space = spaces.Dict(direction=spaces.Discrete(3, start=-1), magnitude=spaces.Box(0, 2, (1,)))
    return gym.wrappers.TransformAction(gym.make("Pendulum-v1"), lambda a: a["direction"] * a["magnitude"], space)


class ProcurementEnv(gym.Env):
    """Each day for 20 days, order a quantity from one available supplier, whose prices change daily.

    Demand is uniform on [200, 800]. A unit costs 1 to 3 to buy, 0.5 to hold overnight, and 6 if it is short.
    """

    observation_space = spaces.Dict(
        market=spaces.Dict(prices=spaces.Box(1, 3, (3,)), available=spaces.MultiBinary(3)), stock=spaces.Box(0, np.inf)
    )
    action_space = spaces.Dict(supplier=spaces.Discrete(3), quantity=spaces.Box(0, 2000))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self.day, self.stock = 0, 0.0
        return self.sample_market(), {}

    def sample_market(self) -> dict:
        self.prices = self.np_random.uniform(1, 3, 3).astype(np.float32)
        self.available = (self.np_random.random(3) < 0.7) | (np.arange(3) == self.np_random.integers(3))
        market = {"prices": self.prices, "available": self.available.astype(np.int8)}
        return {"market": market, "stock": np.float32([self.stock])}

    def action_masks(self) -> dict:
        return {"supplier": self.available}

    def step(self, action: dict) -> tuple[dict, float, bool, bool, dict]:
        quantity = float(action["quantity"][0])
        balance = self.stock + quantity - self.np_random.uniform(200, 800)
        self.day, self.stock = self.day + 1, max(balance, 0.0)
        cost = float(self.prices[action["supplier"]]) * quantity + 0.5 * self.stock + 6 * max(-balance, 0.0)
        return self.sample_market(), -cost, False, self.day == 20, {}


def select_base_stock_actions(level: float, observations: dict, **_: object) -> tuple[list[dict], None]:
    """Order up to ``level`` from the cheapest available supplier."""
    suppliers = np.where(observations["market/available"], observations["market/prices"], np.inf).argmin(axis=1)
    rows = zip(suppliers, np.maximum(level - observations["stock"], 0), strict=True)
    return [{"supplier": supplier, "quantity": quantity} for supplier, quantity in rows], None


#: The function that creates the env, the policy, the training steps, and the evaluation episodes.
TASKS = {
    "mixed_pendulum": (create_mixed_pendulum, "MlpPolicy", 100_000, 50),
    "procurement": (ProcurementEnv, "MultiInputPolicy", 30_000, 200),
}


def evaluate_model(model: object, task: str) -> float:
    create_env, *_, episode_count = TASKS[task]
    is_procurement = task == "procurement"
    env = make_vec_env(create_env, 25, EVALUATION_SEED, wrapper_class=FlatDictObservation if is_procurement else None)
    return evaluate_policy(model, env, episode_count, use_masking=is_procurement)[0]


def evaluate_base_stock() -> float:
    """The return of the best level, which is selected on the evaluation episodes themselves."""
    functions = [partial(select_base_stock_actions, level) for level in range(650, 800, 25)]
    return max(evaluate_model(SimpleNamespace(predict=function), "procurement") for function in functions)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    print("task,method,seed,return,cpu_seconds")
    for task in args.tasks:
        create_env, policy, step_count, _ = TASKS[task]
        if task == "procurement":
            print(f"{task},base stock,,{evaluate_base_stock():.3f},")
        for algorithm in (Reinforce, ActorCritic):
            for seed in args.seeds:
                start_time = time.process_time()
                model = algorithm(policy, create_env(), seed=seed).learn(step_count)
                seconds = time.process_time() - start_time
                print(f"{task},{algorithm.__name__},{seed},{evaluate_model(model, task):.3f},{seconds:.1f}", flush=True)


if __name__ == "__main__":
    main()
