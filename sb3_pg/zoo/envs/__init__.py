"""The envs that the commands train on: vector back ends, process pools and episode statistics."""
