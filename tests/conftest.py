import pytest
import torch as th
from hypothesis import settings

from sb3_pg import ActorCritic, Reinforce

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")
th.set_num_threads(1)


@pytest.fixture(params=[Reinforce, ActorCritic])
def algorithm(request):
    return request.param
