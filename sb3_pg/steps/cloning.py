"""Behaviour cloning: maximise Σ log π(a|s) over an expert's steps."""

import math
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import maybe_transpose

from sb3_pg.envs.composite.actions import FlatActionSpace
from sb3_pg.envs.composite.paths import index_steps_by_path
from sb3_pg.envs.masks import MaskConverter
from sb3_pg.envs.spaces import SpaceConverter, format_actions, get_category_counts, get_leaves
from sb3_pg.estimators.batch import Batch
from sb3_pg.estimators.segments import Segments
from sb3_pg.policies.network import Network
from sb3_pg.policies.sequences import stack_hidden_state
from sb3_pg.steps.gradient import compute_policy_gradient_loss

_DEFAULT_MINIBATCHES, _MIN_DEFAULT_EPOCHS = 1000, 10
_MAX_LOG_STD_DECREASE = 1.0


def create_demonstration_batch(policy: BasePolicy, observations: Any, actions: Any, action_masks: Any) -> Batch:
    """Validate an expert's steps against the policy's spaces, and convert them to the network's values."""
    space: Any = policy.observation_space
    if isinstance(space, spaces.Dict):
        observations = _validate_leaves("observations", observations, space.spaces)
    else:
        observations = _validate_samples("observations", observations, space)
    if isinstance(policy.action_space, FlatActionSpace):
        part_spaces = {path: part.space for path, part in policy.action_space.parts.items()}
        actions = _validate_leaves("actions", actions, part_spaces, check_bounds=True)
    else:
        actions = _validate_samples("actions", actions, policy.action_space, check_bounds=True)
    for leaf, action_leaf in product(get_leaves(observations), get_leaves(actions)):
        if len(leaf) != len(action_leaf):
            raise ValueError(f"len(observations)={len(leaf)} must equal len(actions)={len(action_leaf)}.")

    space_converter = SpaceConverter(space, policy.action_space, policy.squash_output)
    samples = space_converter.from_env(actions).reshape(len(get_leaves(actions)[0]), -1)
    if action_masks is not None:
        mask_converter = MaskConverter(policy.action_space)
        action_masks = mask_converter(action_masks, len(samples), "step")
        choices = samples[:, -len(mask_converter.offsets) :].astype(np.int64)  # continuous parts come first
        is_legal = np.take_along_axis(action_masks, choices + mask_converter.offsets, axis=1).all(axis=1)
        if not is_legal.all():
            raise ValueError(f"actions[{is_legal.argmin()}] is not legal under its own action mask.")
    samples = format_actions(samples, policy.action_space)
    return Batch(
        space,
        policy.action_space,
        space_converter.to_network(observations),
        np.arange(len(samples)),
        samples,
        action_masks,
    )


def mark_episodes(batch: Batch, episode_starts: Any, network: Network) -> Batch:
    """The demonstrations divided into episodes, each of which a recurrent network reads from its first step."""
    if episode_starts is None:
        if network.is_recurrent:
            raise ValueError(
                "A recurrent policy requires episode_starts: one flag for each step, true where an episode starts."
            )
        return batch
    starts = _validate_samples("episode_starts", episode_starts, spaces.Discrete(2))
    if len(starts) != len(batch):
        raise ValueError(f"len(episode_starts)={len(starts)} must equal len(actions)={len(batch)}.")
    if not starts[0]:
        raise ValueError("episode_starts[0] must be true. It flags each episode's first step, and not its last.")
    episodes, episode_count = starts.cumsum() - 1, int(starts.sum())
    hidden_state = network.create_hidden_state(episode_count)
    segments = Segments(episodes, stack_hidden_state(hidden_state)) if hidden_state else None
    return replace(batch, episodes=episodes, n_episodes=episode_count, segments=segments)


def _validate_leaves(name: str, values: Any, leaf_spaces: dict[str, Any], check_bounds: bool = False) -> dict[str, Any]:
    """The steps of a composite space as one array for each path of ``leaf_spaces``."""
    leaves = index_steps_by_path(values, leaf_spaces)
    if leaves.keys() != leaf_spaces.keys():
        raise ValueError(f"{name} must have the keys or paths {list(leaf_spaces)}; got {list(leaves)[:20]}.")
    return {
        path: _validate_samples(f"{name}[{path!r}]", leaves[path], space, check_bounds)
        for path, space in leaf_spaces.items()
    }


def _validate_samples(name: str, values: Any, space: Any, check_bounds: bool = False) -> np.ndarray:
    """``values`` as an array of shape (n, *space.shape) whose rows belong to ``space``."""
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} has rows of different shapes. Join episodes with np.concatenate.") from error
    if array.dtype.kind not in "biuf" or not array.ndim or not len(array):
        raise ValueError(f"{name} must be an array of numbers with at least one row; got {array.dtype} {array.shape}.")
    if array.ndim == 4:
        array = maybe_transpose(array, space)
    if [size for size in array.shape[1:] if size != 1] != [size for size in space.shape if size != 1]:
        raise ValueError(f"{name} must have shape {('n', *space.shape)} to match {space}; got {array.shape}.")
    array = array.reshape(len(array), *space.shape)
    is_integer = not np.issubdtype(space.dtype, np.floating)
    is_valid = np.isfinite(array) & (array == np.rint(array) if is_integer and array.dtype.kind == "f" else True)
    if not isinstance(space, spaces.Box):
        low = getattr(space, "start", 0)
        counts = np.reshape(get_category_counts(space), space.shape)
        is_valid &= (array >= low) & (array < low + counts)
    elif check_bounds or is_integer:
        comparable = array if is_integer else array.astype(space.dtype)
        is_valid &= (comparable >= space.low) & (comparable <= space.high)
    if not is_valid.all():
        row = np.argwhere(~is_valid)[0, 0]
        raise ValueError(f"{name}[{row}] = {np.array2string(array[row], threshold=12)} is not in {space}.")
    return array.astype(space.dtype, copy=False)


def fit_behavior_cloning(
    network: Network,
    batch: Batch,
    n_epochs: int | None,
    batch_size: int,
    learning_rate: float,
    rng: np.random.Generator,
) -> None:
    """Fit the actor to ``batch`` by minibatch Adam."""
    minibatch_count = math.ceil(len(batch) / batch_size)
    n_epochs = n_epochs or max(math.ceil(_DEFAULT_MINIBATCHES / minibatch_count), _MIN_DEFAULT_EPOCHS)
    optimizer = th.optim.Adam(network.partition_parameters(batch.example_inputs).actor, lr=learning_rate, fused=True)
    # The maximum-likelihood Gaussian for a deterministic expert has no variance, and could never explore again.
    log_std = getattr(network.policy, "log_std", None)
    min_log_std = None if log_std is None else log_std.detach() - _MAX_LOG_STD_DECREASE
    for _ in range(n_epochs):
        for chunk in batch.sample_inputs(len(batch), rng).split_evenly(minibatch_count):
            log_probs, _ = network.compute_log_probs(chunk.inputs)
            optimizer.zero_grad()
            compute_policy_gradient_loss(log_probs, th.full_like(log_probs, 1 / len(chunk))).backward()
            optimizer.step()
            if log_std is not None:
                log_std.data.clamp_(min=min_log_std)
    optimizer.zero_grad()
