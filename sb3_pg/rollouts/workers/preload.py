"""Imported by the fork server alone, so that workers share one import of torch and start in milliseconds."""

import gc
import os

import numpy as np

import sb3_pg.rollouts.workers.worker  # noqa: F401

gc.freeze()  # a collection in a worker would otherwise copy the shared pages
os.register_at_fork(after_in_child=np.random.seed)  # the server also forks other children, such as SubprocVecEnv's
