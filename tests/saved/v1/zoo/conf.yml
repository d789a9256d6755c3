default:
  policy: MlpPolicy
  n_timesteps: 600
  n_steps: 100
  normalize: true
  frame_stack: 2
  natural_gradient: false
  learning_rate: lin_0.01
  env_kwargs: {max_episode_steps: 20}
  policy_kwargs: dict(net_arch=[4], activation_fn=nn.ReLU)
