# RL Zoo configurations for Reinforce. `lin_x` falls linearly from x to 0 over the budget.
# Each is marked "Tuned" (chosen among several settings, on seeds from 100 up) or "Not tuned".
# docs/results.md has the returns of those that have been measured.

# Not tuned: the constructor's defaults
default:
  policy: MlpPolicy
  n_timesteps: 100_000

# Not tuned
atari:
  policy: CnnPolicy
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  n_timesteps: 10_000_000
  ent_coef: 0.01
  n_envs: 2
  max_episode_length: 27_000

# Not tuned
CartPole-v1:
  policy: MlpPolicy
  n_timesteps: 100_000
  learning_rate: lin_0.004
  normalize_observation: false

# Tuned
Acrobot-v1:
  policy: MlpPolicy
  n_timesteps: 2_000_000
  n_envs: 32
  n_steps: 256
  normalize: true
  natural_gradient: true
  target_kl: lin_0.02
  baseline: value
  baseline_kwargs: {epochs: 2}
  cg_damping: 0.1
  ent_coef: 0.0
  gamma: 0.99

# Tuned
MountainCar-v0:
  policy: MlpPolicy
  n_timesteps: 500_000
  n_envs: 16
  n_steps: 82
  gamma: 0.995
  normalize: true
  natural_gradient: true
  target_kl: 0.016
  ent_coef: 0.014
  baseline: leave_one_out
  cg_damping: 0.1

# Not tuned
MountainCarContinuous-v0:
  policy: MlpPolicy
  n_timesteps: 100_000
  n_envs: 1
  n_steps: 1_000
  gamma: 0.999
  normalize: true
  natural_gradient: true
  target_kl: lin_0.04
  policy_kwargs: {log_std_init: -1.0}
  use_sde: true
  sde_sample_freq: 32
  rescale_action: false
  cg_damping: 0.1
  baseline: linear

# Tuned
Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 300_000
  n_envs: 8
  n_steps: 200
  gamma: 0.97
  natural_gradient: true
  target_kl: lin_0.03
  baseline: value
  baseline_kwargs: {epochs: 5, batch_size: 256, learning_rate: 0.001}
  normalize_observation: false
  rescale_action: false
  cg_damping: 0.1

# Tuned
FrozenLake-v1:
  policy: MlpPolicy
  n_timesteps: 200_000
  n_envs: 16
  n_steps: 360
  gamma: 0.9999
  natural_gradient: true
  target_kl: 0.056
  ent_coef: 0.029
  baseline: value
  cg_damping: 0.1

# Tuned
Blackjack-v1:
  policy: MlpPolicy
  env_wrapper: gymnasium.wrappers.FlattenObservation
  n_timesteps: 200_000
  n_envs: 32
  n_steps: 8
  gamma: 1.0
  learning_rate: 0.002
  ent_coef: 0.002
  baseline: leave_one_out
  normalize_observation: false

# Tuned
LunarLander-v3:
  policy: MlpPolicy
  n_timesteps: 8_000_000
  n_envs: 16
  n_steps: 512
  normalize: true
  learning_rate: lin_0.007
  ent_coef: 0.02
  baseline: value
  baseline_kwargs: {epochs: 2, batch_size: 256, learning_rate: 0.001}
  policy_kwargs: dict(activation_fn=nn.ReLU)

# Tuned
LunarLanderContinuous-v3:
  policy: MlpPolicy
  n_timesteps: 8_000_000
  n_envs: 16
  n_steps: 512
  normalize: true
  learning_rate: lin_0.005
  baseline: value
  baseline_kwargs: {epochs: 2, batch_size: 128, learning_rate: 0.001}
  policy_kwargs: dict(activation_fn=nn.ReLU, log_std_init=-0.6)
  rescale_action: false

# Tuned
BipedalWalker-v3:
  policy: MlpPolicy
  n_timesteps: 1_500_000
  n_envs: 4
  n_steps: 1_000
  gamma: 0.99
  normalize: true
  natural_gradient: true
  target_kl: lin_0.05
  baseline: value
  baseline_kwargs: {epochs: 5, batch_size: 256, learning_rate: 0.001}
  rescale_action: false
  cg_damping: 0.1

# Tuned
InvertedPendulum-v5:
  policy: MlpPolicy
  n_timesteps: 100_000
  n_envs: 4
  n_steps: 150
  gamma: 0.9925
  normalize: true
  natural_gradient: true
  target_kl: lin_0.038
  ent_coef: 0.00035
  baseline: value
  policy_kwargs: {log_std_init: -0.4}
  rescale_action: false
  cg_damping: 0.1

# Tuned
InvertedDoublePendulum-v5:
  policy: MlpPolicy
  n_timesteps: 300_000
  n_envs: 4
  n_steps: 500
  gamma: 0.98
  natural_gradient: true
  target_kl: lin_0.01
  baseline: value
  baseline_kwargs: {epochs: 5, batch_size: 256, learning_rate: 0.001}
  policy_kwargs: {log_std_init: -1.0}
  normalize_observation: false
  rescale_action: false
  cg_damping: 0.1

# Tuned
Reacher-v5:
  policy: MlpPolicy
  n_timesteps: 500_000
  n_envs: 16
  n_steps: 5
  gamma: 0.9
  normalize: true
  natural_gradient: true
  target_kl: lin_0.011
  policy_kwargs: {log_std_init: -0.65}
  rescale_action: false
  cg_damping: 0.1
  baseline: linear

# Tuned
HalfCheetah-v5:
  policy: MlpPolicy
  n_timesteps: 1_000_000
  n_envs: 2
  n_steps: 1_000
  gamma: 0.95
  normalize: true
  natural_gradient: true
  target_kl: lin_0.05
  baseline: value
  baseline_kwargs: {epochs: 5, batch_size: 256, learning_rate: 0.001}
  policy_kwargs: {log_std_init: -1.0}
  rescale_action: false
  cg_damping: 0.1

# Tuned: natural gradient updates often stall here
Hopper-v5:
  policy: MlpPolicy
  n_timesteps: 1_000_000
  n_envs: 4
  n_steps: 1_000
  gamma: 0.995
  normalize: true
  natural_gradient: false
  learning_rate: lin_0.003
  baseline: value
  baseline_kwargs: {epochs: 5, batch_size: 256, learning_rate: 0.001}
  policy_kwargs: {log_std_init: -0.5}
  rescale_action: false

# Tuned
Walker2d-v5:
  policy: MlpPolicy
  n_timesteps: 1_000_000
  n_envs: 1
  n_steps: 2_000
  gamma: 0.99
  normalize: true
  natural_gradient: true
  target_kl: lin_0.02
  baseline: value
  baseline_kwargs: {epochs: 5, batch_size: 256, learning_rate: 0.001}
  policy_kwargs: {log_std_init: -0.25}
  ent_coef: 0.005
  rescale_action: false
  cg_damping: 0.1

# Tuned
Swimmer-v5:
  policy: MlpPolicy
  n_timesteps: 1_000_000
  n_envs: 2
  n_steps: 1_000
  gamma: 1.0
  natural_gradient: true
  target_kl: lin_0.02
  policy_kwargs: {log_std_init: 0.7}  # with less noise, many seeds settle on a slow stroke
  normalize_observation: false
  rescale_action: false
  cg_damping: 0.1
  baseline: linear

# Tuned
Ant-v5:
  policy: MlpPolicy
  n_timesteps: 1_000_000
  n_envs: 1
  n_steps: 2_000
  gamma: 0.97
  normalize: true
  natural_gradient: true
  target_kl: lin_0.02
  policy_kwargs: {log_std_init: -1.5}
  rescale_action: false
  cg_damping: 0.1
  baseline: linear

# Tuned
CartPoleNoVel-v1:
  policy: MlpLstmPolicy
  n_timesteps: 300_000
  n_envs: 8
  gamma: 0.995  # the cart drifts off the track over hundreds of steps
  ent_coef: 0.0
  policy_kwargs: {net_arch: [64], lstm_hidden_size: 32}

# Not tuned: the constructor's defaults
PendulumNoVel-v1:
  policy: MlpLstmPolicy
  n_timesteps: 100_000

# Not tuned. Without gSDE the policy learns to do nothing.
MountainCarContinuousNoVel-v0:
  policy: MlpLstmPolicy
  n_timesteps: 100_000
  use_sde: true

# Not tuned: the constructor's defaults. These need `--gym-packages popgym`.
popgym-RepeatPreviousEasy-v0: &popgym
  policy: MlpLstmPolicy
  n_timesteps: 100_000
popgym-RepeatFirstEasy-v0: *popgym
popgym-CountRecallEasy-v0: *popgym
