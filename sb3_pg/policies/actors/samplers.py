"""SB3's action distributions in NumPy: from the network's last layers to a sample."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch as th

from sb3_pg.envs.spaces import get_category_counts

_BLOCK_VALUES = 1024


class NoiseBuffer:
    """Random numbers drawn many steps at a time, since one draw costs about as much as a network layer."""

    def __init__(self, draw: Callable[..., np.ndarray]) -> None:
        self._draw = draw
        self.clear()

    def clear(self) -> None:
        self._rows: Iterator[np.ndarray] = iter(())

    def sample_noise(self, array: np.ndarray) -> np.ndarray:
        row = next(self._rows, None)
        if row is None or row.shape != array.shape:
            row_count = max(1, _BLOCK_VALUES // array.size)
            self._rows = iter(self._draw(size=(row_count, *array.shape)).astype(np.float32))
            row = next(self._rows)
        return row


class Sampler:
    """``sample_actions`` takes the action layer's output (n, k) and input (n, hidden), and may overwrite the output."""

    noise: NoiseBuffer

    def sample_actions(self, output: np.ndarray, hidden: np.ndarray, masks: Any, deterministic: bool) -> np.ndarray:
        raise NotImplementedError

    def reset_noise(self, n_envs: int, env_mask: np.ndarray | None = None) -> None:
        raise NotImplementedError("Only gSDE has exploration matrices.")


class CategoricalSampler(Sampler):
    """argmax(logits + Gumbel noise) is a sample from softmax(logits), with no exponential or sum."""

    def __init__(self, policy: Any, rng: np.random.Generator) -> None:
        self.noise = NoiseBuffer(rng.gumbel)
        ends = np.cumsum(get_category_counts(policy.action_space)).tolist()
        self._components = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
        self._is_scalar = policy.action_space.shape == ()

    def sample_actions(self, output: np.ndarray, hidden: np.ndarray, masks: Any, deterministic: bool) -> np.ndarray:
        if not deterministic:
            output += self.noise.sample_noise(output)
        if masks is not None:
            output = np.where(masks, output, -np.inf)
        if self._is_scalar:
            return output.argmax(1)
        return np.array([output[:, component].argmax(1) for component in self._components]).T


class BernoulliSampler(Sampler):
    """logit + logistic noise > 0 with probability sigmoid(logit)."""

    def __init__(self, policy: Any, rng: np.random.Generator) -> None:
        self.noise = NoiseBuffer(rng.logistic)

    def sample_actions(self, output: np.ndarray, hidden: np.ndarray, masks: Any, deterministic: bool) -> np.ndarray:
        bits = (output if deterministic else output + self.noise.sample_noise(output)) > 0
        if masks is not None:
            bits = (bits | ~masks[:, 0::2]) & masks[:, 1::2]
        return bits.astype(np.int8)


class GaussianSampler(Sampler):
    """mean + exp(log_std) · ε."""

    def __init__(self, policy: Any, rng: np.random.Generator) -> None:
        self.noise = NoiseBuffer(rng.standard_normal)
        self._log_std = policy.log_std.detach().numpy()
        self._shape = (-1, *policy.action_space.shape)

    def sample_actions(self, output: np.ndarray, hidden: np.ndarray, masks: Any, deterministic: bool) -> np.ndarray:
        if not deterministic:
            output += np.exp(self._log_std) * self.noise.sample_noise(output)
        return output.reshape(self._shape)


class MixedSampler(CategoricalSampler):
    """A Gaussian sample of the first outputs, followed by a categorical sample for each discrete component."""

    def __init__(self, policy: Any, rng: np.random.Generator) -> None:
        super().__init__(policy, rng)
        self._log_std = policy.log_std.detach().numpy()
        is_mean = np.arange(policy.action_net.out_features) < len(self._log_std)
        self.noise = NoiseBuffer(lambda size: np.where(is_mean, rng.standard_normal(size), rng.gumbel(size=size)))

    def sample_actions(self, output: np.ndarray, hidden: np.ndarray, masks: Any, deterministic: bool) -> np.ndarray:
        mean_count = len(self._log_std)
        if not deterministic:
            noise = self.noise.sample_noise(output)
            noise[:, :mean_count] *= np.exp(self._log_std)
            output += noise
        choices = super().sample_actions(output[:, mean_count:], hidden, masks, deterministic=True)
        return np.concatenate([output[:, :mean_count], choices], axis=1, dtype=np.float32)


class StateDependentSampler(Sampler):
    """gSDE: mean + hidden · Θ, where each env keeps its matrix Θ ~ N(0, std²) until ``reset_noise``."""

    def __init__(self, policy: Any, rng: np.random.Generator) -> None:
        self.noise = NoiseBuffer(rng.standard_normal)
        self._policy = policy
        self._shape = (-1, *policy.action_space.shape)
        self._matrices = np.empty(0)

    def reset_noise(self, n_envs: int, env_mask: np.ndarray | None = None) -> None:
        with th.no_grad():
            std = self._policy.action_dist.get_std(self._policy.log_std).numpy()
        matrices = std * self.noise.sample_noise(np.empty((n_envs, *std.shape)))
        self._matrices = matrices if env_mask is None else np.where(env_mask[:, None, None], matrices, self._matrices)

    def sample_actions(self, output: np.ndarray, hidden: np.ndarray, masks: Any, deterministic: bool) -> np.ndarray:
        if not deterministic:
            output += (hidden[:, None] @ self._matrices)[:, 0]
        return (np.tanh(output) if self._policy.squash_output else output).reshape(self._shape)
