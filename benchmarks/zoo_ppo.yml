# RL Zoo 2.9's PPO settings for the -v4 envs, under the -v5 ids, for which it has no configuration.
HalfCheetah-v5: &halfcheetah
  policy: MlpPolicy
  policy_kwargs: dict(log_std_init=-2, ortho_init=False, activation_fn=nn.ReLU, net_arch=dict(pi=[256, 256], vf=[256, 256]))
  n_timesteps: 1_000_000
  normalize: true
  n_envs: 1
  n_steps: 512
  n_epochs: 20
  batch_size: 64
  gamma: 0.98
  gae_lambda: 0.92
  learning_rate: 2.0633e-05
  clip_range: 0.1
  max_grad_norm: 0.8
  ent_coef: 0.000401762
  vf_coef: 0.58096

Hopper-v5:
  <<: *halfcheetah
  n_epochs: 5
  batch_size: 32
  gamma: 0.999
  gae_lambda: 0.99
  learning_rate: 9.80828e-05
  clip_range: 0.2
  max_grad_norm: 0.7
  ent_coef: 0.00229519
  vf_coef: 0.835671
