"""The options that ``sb3-pg train`` adds to the Zoo's. ``--help`` imports this module, so it must not import torch."""

from dataclasses import dataclass

BACKENDS = ("dummy", "subproc", "gymnasium", "envpool", "workers")
#: The value that the command gives the Zoo for a missing --eval-freq. The budget then determines it.
AUTOMATIC_EVAL_FREQ = -(2**31)


@dataclass(frozen=True)
class TrainOptions:
    vec_env: str | None = None
    stochastic_eval: bool = False
    #: None: one for each trial, and more for a trial that may be the best.
    trial_seeds: int | None = None
    #: None: one concurrent trial, or as many workers of ``--vec-env workers`` as there are CPUs.
    workers: int | None = None
    ray: str | None = None
    resume: bool = False
    #: Whether a progress bar replaces SB3's tables, as it does without --verbose.
    shows_progress: bool = False
    #: Whether the user set --seed. The Zoo replaces a missing one with a random one.
    has_seed: bool = False
    #: Passed here and not to the Zoo, which would upload its password under --track.
    storage: str | None = None
