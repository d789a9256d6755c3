# RL Zoo 2.9's A2C settings for the -v4 envs, under the -v5 ids, for which it has no configuration.
HalfCheetah-v5: &mujoco
  policy: MlpPolicy
  n_timesteps: 1_000_000
  normalize: true

Hopper-v5: *mujoco
