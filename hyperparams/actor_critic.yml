# RL Zoo configurations for ActorCritic. `lin_x` falls linearly from x to 0 over the budget.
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
  n_envs: 16
  n_steps: 16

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
  n_envs: 64
  n_steps: 64
  gae_lambda: 0.9
  normalize: true
  natural_gradient: true
  target_kl: lin_0.02
  vf_epochs: 2
  cg_damping: 0.1
  ent_coef: 0.0
  vf_history: 1

# Tuned
MountainCar-v0:
  policy: MlpPolicy
  n_timesteps: 500_000
  n_envs: 16
  n_steps: 218
  gamma: 0.9999
  gae_lambda: 0.986
  normalize: true
  natural_gradient: true
  target_kl: lin_0.005
  vf_epochs: 1
  vf_learning_rate: 0.0013
  cg_damping: 0.1
  ent_coef: 0.0
  vf_history: 1

# Not tuned
MountainCarContinuous-v0:
  policy: MlpPolicy
  n_timesteps: 100_000
  n_envs: 4
  n_steps: 256
  gamma: 0.999
  gae_lambda: 0.95
  normalize: true
  natural_gradient: true
  target_kl: lin_0.04
  vf_epochs: 5
  vf_batch_size: 256
  policy_kwargs: {log_std_init: -1.0}
  use_sde: true
  sde_sample_freq: 32
  rescale_action: false
  cg_damping: 0.1
  vf_history: 1

# Tuned
Pendulum-v1:
  policy: MlpPolicy
  n_timesteps: 150_000
  n_envs: 8
  n_steps: 200
  gamma: 0.98
  gae_lambda: 0.8
  normalize: true
  natural_gradient: true
  target_kl: lin_0.03
  vf_epochs: 5
  vf_batch_size: 256
  rescale_action: false
  cg_damping: 0.1
  vf_history: 1

# Tuned
FrozenLake-v1:
  policy: MlpPolicy
  n_timesteps: 200_000
  n_envs: 16
  n_steps: 470
  gamma: 0.988
  gae_lambda: 0.93
  natural_gradient: true
  target_kl: lin_0.011
  vf_epochs: 1
  vf_learning_rate: 0.0007
  cg_damping: 0.1
  ent_coef: 0.0
  vf_history: 1

# Tuned
Blackjack-v1:
  policy: MlpPolicy
  env_wrapper: gymnasium.wrappers.FlattenObservation
  n_timesteps: 200_000
  n_envs: 32
  n_steps: 30
  gamma: 1.0
  gae_lambda: 0.93
  natural_gradient: true
  target_kl: lin_0.08
  vf_epochs: 10
  vf_learning_rate: 0.0003
  normalize_observation: false
  cg_damping: 0.1
  ent_coef: 0.0
  vf_history: 1

# Tuned
LunarLander-v3:
  policy: MlpPolicy
  n_timesteps: 2_000_000
  n_envs: 32
  n_steps: 64
  gamma: 0.999
  gae_lambda: 0.95
  normalize: true
  learning_rate: lin_0.003
  vf_batch_size: 128
  vf_learning_rate: 0.001
  policy_kwargs: dict(activation_fn=nn.ReLU)

# Tuned
LunarLanderContinuous-v3:
  policy: MlpPolicy
  n_timesteps: 3_000_000
  n_envs: 32
  n_steps: 64
  gamma: 0.995
  gae_lambda: 0.95
  normalize: true
  learning_rate: lin_0.003
  vf_batch_size: 128
  vf_learning_rate: 0.001
  policy_kwargs: dict(activation_fn=nn.ReLU, log_std_init=-1.2)  # with more noise, the lander never comes to rest
  rescale_action: false

# Tuned
BipedalWalker-v3:
  policy: MlpPolicy
  n_timesteps: 1_500_000
  n_envs: 16
  n_steps: 128
  gamma: 0.99
  gae_lambda: 0.95
  normalize: true
  natural_gradient: true
  target_kl: lin_0.03
  vf_epochs: 5
  vf_batch_size: 256
  vf_learning_rate: 0.001
  rescale_action: false
  cg_damping: 0.1
  vf_history: 1

# Tuned
InvertedPendulum-v5:
  policy: MlpPolicy
  n_timesteps: 100_000
  n_envs: 4
  n_steps: 240
  gamma: 0.95
  gae_lambda: 0.985
  normalize: true
  natural_gradient: true
  target_kl: lin_0.018
  ent_coef: 0.0015
  vf_epochs: 1
  vf_batch_size: 256
  vf_learning_rate: 0.0056
  policy_kwargs: {log_std_init: -0.75}
  rescale_action: false
  cg_damping: 0.1
  vf_history: 1

# Tuned
InvertedDoublePendulum-v5:
  policy: MlpPolicy
  n_timesteps: 300_000
  n_envs: 8
  n_steps: 32
  gamma: 0.98
  gae_lambda: 0.9
  normalize: true
  learning_rate: lin_0.002
  vf_epochs: 1
  vf_batch_size: 256
  policy_kwargs: {log_std_init: -0.5}
  rescale_action: false

# Tuned
Reacher-v5:
  policy: MlpPolicy
  n_timesteps: 500_000
  n_envs: 16
  n_steps: 112
  gamma: 0.9
  gae_lambda: 0.985
  normalize: true
  natural_gradient: true
  target_kl: lin_0.023
  vf_epochs: 1
  vf_batch_size: 256
  vf_learning_rate: 0.0056
  policy_kwargs: {log_std_init: 0.25}
  rescale_action: false
  cg_damping: 0.1
  vf_history: 1

# Tuned
HalfCheetah-v5:
  policy: MlpPolicy
  n_timesteps: 1_000_000
  n_envs: 16
  n_steps: 64
  gamma: 0.98
  gae_lambda: 0.92
  normalize: true
  natural_gradient: true
  target_kl: lin_0.03
  vf_epochs: 5
  vf_batch_size: 256
  policy_kwargs: {log_std_init: -1.0}
  rescale_action: false
  cg_damping: 0.1
  vf_history: 1

# Not tuned
Hopper-v5:
  policy: MlpPolicy
  n_timesteps: 1_000_000
  n_envs: 16
  n_steps: 128
  gamma: 0.995
  gae_lambda: 0.95
  normalize: true
  natural_gradient: true
  target_kl: lin_0.04
  vf_epochs: 5
  vf_batch_size: 256
  policy_kwargs: {log_std_init: -0.5}
  rescale_action: false
  cg_damping: 0.1
  vf_history: 1

# Tuned
Walker2d-v5:
  policy: MlpPolicy
  n_timesteps: 1_000_000
  n_envs: 16
  n_steps: 128
  gamma: 0.99
  gae_lambda: 0.95
  normalize: true
  natural_gradient: true
  target_kl: lin_0.04
  vf_epochs: 5
  vf_batch_size: 256
  policy_kwargs: {log_std_init: -0.5}
  rescale_action: false
  cg_damping: 0.1
  vf_history: 1

# Tuned
Swimmer-v5:
  policy: MlpPolicy
  n_timesteps: 1_000_000
  n_envs: 2
  n_steps: 1_000
  gamma: 0.9999
  gae_lambda: 0.98
  natural_gradient: true
  target_kl: lin_0.02
  vf_epochs: 5
  vf_batch_size: 256
  policy_kwargs: {log_std_init: 0.7}  # with less noise, many seeds settle on a slow stroke
  normalize_observation: false
  rescale_action: false
  cg_damping: 0.1
  vf_history: 1

# Tuned
Ant-v5:
  policy: MlpPolicy
  n_timesteps: 1_000_000
  n_envs: 16
  n_steps: 16
  gamma: 0.99
  gae_lambda: 0.9
  normalize: true
  learning_rate: lin_0.001
  vf_batch_size: 128
  vf_learning_rate: 0.001
  policy_kwargs: {log_std_init: -1.2}
  rescale_action: false

# Tuned, on short runs. These need `pip install minatar` and `--gym-packages minatar`.
MinAtar/Asterix-v1: &minatar
  policy: CnnPolicy
  n_timesteps: 5_000_000
  n_envs: 64
  gae_lambda: 0.8
MinAtar/Freeway-v1: *minatar
MinAtar/Breakout-v1:
  <<: *minatar
  ent_coef: lin_0.1

# Tuned
CartPoleNoVel-v1:
  policy: MlpLstmPolicy
  n_timesteps: 200_000
  n_envs: 16
  n_steps: 128
  gamma: 0.995  # the cart drifts off the track over hundreds of steps
  gae_lambda: 0.95
  ent_coef: 0.0
  cg_max_steps: 5
  vf_history: 2
  policy_kwargs: dict(net_arch=[64], activation_fn=nn.ReLU, enable_critic_lstm=True)  # RecurrentPPO's in the Zoo

# Tuned
PendulumNoVel-v1:
  policy: MlpLstmPolicy
  n_timesteps: 150_000
  n_envs: 4
  gamma: 0.95

# Tuned. Without gSDE the policy learns to do nothing.
MountainCarContinuousNoVel-v0:
  policy: MlpLstmPolicy
  n_timesteps: 200_000
  n_envs: 16
  n_steps: 256
  gamma: 0.999
  use_sde: true
  policy_kwargs: {net_arch: [64], lstm_hidden_size: 32, log_std_init: 0.0}  # with less noise, some seeds miss the goal

# Not tuned: the constructor's defaults. These need `--gym-packages popgym`.
popgym-RepeatPreviousEasy-v0: &popgym
  policy: MlpLstmPolicy
  n_timesteps: 100_000
popgym-RepeatFirstEasy-v0: *popgym
popgym-CountRecallEasy-v0: *popgym
