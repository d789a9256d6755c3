"""Peak memory and time of one batch of images, as the batch and the episodes grow tenfold. Linux only."""

import multiprocessing
import resource
import time
from pathlib import Path

import torch as th
from tasks import FrameEnv

from sb3_pg import ActorCritic, Reinforce

FRAME_MIB = 84 * 84 * 4 / 2**20
ADDRESS_SPACE_LIMIT_MIB = 1836  # additional address space allowed for the non-terminating episode


def read_memory_mib(field: str) -> float:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def measure_batch(algorithm: type, episode_length: float, n_episodes: int) -> str:
    th.set_num_threads(1)
    algorithm("CnnPolicy", FrameEnv(2), n_episodes=1).learn(1)  # triggers torch's lazy imports
    model = algorithm("CnnPolicy", FrameEnv(episode_length), n_episodes=n_episodes)
    if episode_length == float("inf"):
        limit = int((read_memory_mib("VmSize") + ADDRESS_SPACE_LIMIT_MIB) * 2**20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    initial_rss_mib, start_time, error_suffix = read_memory_mib("VmRSS"), time.perf_counter(), ""
    try:
        model.learn(1)
    except ValueError:
        error_suffix = " (ValueError)"
    seconds, timestep_count = time.perf_counter() - start_time, model.num_timesteps
    peak_growth_mib = read_memory_mib("VmHWM") - initial_rss_mib
    cells = [
        algorithm.__name__,
        f"{n_episodes} × {episode_length}{error_suffix}",
        f"{timestep_count * FRAME_MIB:.0f}",
        f"{peak_growth_mib:.0f}",
    ]
    return f"| {' | '.join(cells)} | {1000 * seconds / timestep_count:.2f} |"


if __name__ == "__main__":
    print("| algorithm | episodes × length | frames, MiB | peak growth, MiB | ms a step |\n|---|---|---|---|---|")
    sizes = [(500, 2), (500, 20), (5000, 2)]
    cases = [(algorithm, *size) for algorithm in (Reinforce, ActorCritic) for size in sizes]
    for case in [*cases, (Reinforce, float("inf"), 1)]:
        with multiprocessing.get_context("spawn").Pool(1) as pool:  # VmHWM is per process
            print(pool.apply(measure_batch, case), flush=True)
