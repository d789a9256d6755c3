"""The usual course exercise: REINFORCE on total returns, then with reward-to-go, then with a baseline too."""

import sb3_pg

methods = {"total": {"returns": "total", "baseline": "none"}, "reward-to-go": {"baseline": "none"}, "baseline": {}}
results = sb3_pg.compare_methods("CartPole-v1", methods, total_timesteps=10_000, seeds=5, eval_episodes=5)
print(results[["method", "mean", "iqm", "worst"]])
sb3_pg.plot_learning_curve(results).savefig("curves.png")
