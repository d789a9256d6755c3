"""Runs a Ray cluster on loopback: a head without CPUs, and two nodes of one CPU.

It prints the address, and kills the last node for each line on stdin.
"""

import sys

from ray._private.node import Node
from ray._private.ray_constants import ENABLE_RAY_CLUSTER
from ray.cluster_utils import Cluster

assert not ENABLE_RAY_CLUSTER
# Even with the dashboard and usage statistics off, this server asks cloud metadata addresses where it runs.
assert Node.start_api_server
Node.start_api_server = lambda *args, **kwargs: None

node_arguments = {"num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 10**8}
health_checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}  # a dead node is noticed sooner
cluster = Cluster()
cluster.add_node(num_cpus=0, include_dashboard=False, _system_config=health_checks, **node_arguments)
nodes = [cluster.add_node(num_cpus=1, **node_arguments) for _ in range(2)]
print(cluster.address, flush=True)
for _ in sys.stdin:
    cluster.remove_node(nodes.pop(), allow_graceful=False)
    print("removed", flush=True)
cluster.shutdown()
