"""Exact policy gradients, by dynamic programming on a toy-text env's transition table."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_pg.analysis.gradients import sum_weighted_gradients
from sb3_pg.analysis.methods import Objective
from sb3_pg.envs.vec_env import has_action_masks, query_attribute
from sb3_pg.estimators.batch import Batch
from sb3_pg.policies.network import Network

_TERMINAL = -1


class TabularMdp:
    """A finite MDP: a transition table, an initial state distribution and a time limit.

    The table is ``P[s][a] = [(probability, next state, reward, terminated), ...]``. States and actions are indexed
    from 0, as in the network.
    """

    @classmethod
    def from_env(cls, env: VecEnv) -> TabularMdp | None:
        """Return the MDP shared by all sub-envs of ``env``, or None if there is none or they have action masks."""
        is_finite = all(isinstance(space, spaces.Discrete) for space in (env.observation_space, env.action_space))
        tables = query_attribute(env, "P") if is_finite else []
        if not (tables and (initial_distributions := query_attribute(env, "initial_state_distrib"))):
            return None
        if (
            has_action_masks(env)
            or any(table != tables[0] for table in tables)
            or np.ptp(initial_distributions, axis=0).any()
        ):
            return None
        horizon = next(iter(query_attribute(env, "_max_episode_steps")), None)
        try:
            return cls(tables[0], initial_distributions[0], horizon, env.observation_space, env.action_space)
        except LookupError, ValueError:  # a wrapper has changed the spaces
            return None

    def __init__(
        self, table: Any, initial_distribution: Any, horizon: int | None, state_space: Any, action_space: Any
    ) -> None:
        self.initial_distribution, self.horizon = np.reshape(initial_distribution, state_space.n).astype(float), horizon
        self.rewards = np.zeros((state_space.n, action_space.n))  # E[r | s, a]
        # Each row sums to 1 minus the termination probability.
        self.transitions = np.zeros((state_space.n, action_space.n, state_space.n))
        self._outcomes = set()
        for state, action in np.ndindex(self.rewards.shape):
            outcomes = table[state + state_space.start][action + action_space.start]
            for probability, next_state, reward, terminated in outcomes:
                self.rewards[state, action] += probability * reward
                self.transitions[state, action, next_state - state_space.start] += probability * (not terminated)
                outcome = _TERMINAL if terminated else next_state - state_space.start
                self._outcomes.add((state, action, float(np.float32(reward)), outcome))

    def matches_batch(self, batch: Batch) -> bool:
        """Whether every step in ``batch`` is possible in this MDP. A wrapper or subclass can change the dynamics."""
        rollout: Any = batch.rollout
        states = rollout.observations[..., 0]
        next_states = np.where(rollout.dones, _TERMINAL, np.roll(states, -1, axis=0).astype(int))
        is_truncated = np.zeros_like(rollout.dones)
        for index, observation in rollout.terminal_observations.items():
            next_states[index], is_truncated[index] = observation, True
        states, rewards, next_states, is_truncated, dones = (
            array.take(batch.rows)
            for array in (states, np.float32(rollout.rewards), next_states, is_truncated, rollout.dones)
        )
        steps = zip(states.tolist(), batch.actions.tolist(), rewards.tolist(), next_states.tolist(), strict=True)
        is_last = batch.times + 1 == self.horizon
        matches_horizon = dones[is_last].all() and is_last[is_truncated].all()
        return bool(
            matches_horizon
            and self.initial_distribution[states[batch.times == 0]].all()
            and self._outcomes.issuperset(steps)
        )

    def compute_gradients(self, network: Network, gamma: float) -> dict[Objective, np.ndarray]:
        """Σ_t Σ_s,a Pr(s_t = s) π(a|s) Q_t(s, a) ψ(s, a), with each objective's discounts."""
        states, actions = np.indices(self.rewards.shape).reshape(2, -1)
        state_action_batch = Batch(
            network.policy.observation_space,
            network.policy.action_space,
            states[:, None],
            np.arange(len(states)),
            actions,
        )
        with th.no_grad(), network.configure_torch_runtime():
            log_policy = th.cat(
                [network.compute_log_probs(chunk.inputs)[0] for chunk in state_action_batch.iterate_chunks()]
            )
        policy = log_policy.cpu().double().view(self.rewards.shape).softmax(dim=1).numpy()
        discounts = {
            Objective.UNDISCOUNTED: (1, 1),
            Objective.DISCOUNTED: (gamma, gamma),
            Objective.SURROGATE: (1, gamma),
        }
        weights = np.array(
            [policy * self._compute_weighted_advantages(policy, *discount_pair) for discount_pair in discounts.values()]
        )
        sums = sum_weighted_gradients(
            network, state_action_batch, weights.reshape(len(discounts), -1), np.zeros_like(states)
        )
        return dict(zip(discounts, sums[0], strict=True))

    def _compute_weighted_advantages(self, policy: np.ndarray, visit_discount: float, gamma: float) -> np.ndarray:
        """Σ_t visit_discount^t · Pr(s_t = s) · (Q_t(s, a) − V_t(s)), of shape (states, actions)."""
        state_transition_matrix = np.einsum("sa,sax->sx", policy, self.transitions)
        if self.horizon is None:
            visits, values = self._solve_infinite_horizon(policy, state_transition_matrix, visit_discount, gamma)
            weighted_action_values = visits[:, None] * (self.rewards + gamma * self.transitions @ values)
        else:
            visits_by_time = [self.initial_distribution]
            for _ in range(self.horizon - 1):
                visits_by_time.append(visit_discount * visits_by_time[-1] @ state_transition_matrix)
            weighted_action_values, values = np.zeros_like(policy), np.zeros(len(policy))  # V = 0 at the horizon
            for visits in reversed(visits_by_time):
                action_values = self.rewards + gamma * self.transitions @ values
                weighted_action_values += visits[:, None] * action_values
                values = (policy * action_values).sum(axis=1)
        # Subtracting V leaves the gradient unchanged and reduces its rounding error.
        return weighted_action_values - (policy * weighted_action_values).sum(axis=1, keepdims=True)

    def _solve_infinite_horizon(
        self, policy: np.ndarray, state_transition_matrix: np.ndarray, visit_discount: float, gamma: float
    ) -> np.ndarray:
        """Return each state's discounted visit count and value for an infinite horizon, (2, states)."""
        # An unreachable state may never terminate, which would make the linear system singular.
        is_reachable = self.initial_distribution > 0
        while (newly_reachable := state_transition_matrix[is_reachable].any(axis=0) & ~is_reachable).any():
            is_reachable |= newly_reachable
        state_transition_matrix = state_transition_matrix * is_reachable[:, None]
        identity = np.eye(len(state_transition_matrix))
        visits = np.linalg.solve(identity - visit_discount * state_transition_matrix.T, self.initial_distribution)
        return np.array(
            [visits, np.linalg.solve(identity - gamma * state_transition_matrix, (policy * self.rewards).sum(axis=1))]
        )
