"""``compare_methods``, ``tune_hyperparameters`` and ``plot_learning_curve``, called as from a notebook."""

import os
import runpy
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import optuna
import pytest
import zoo_helpers
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import pyplot
from sb3_contrib import MaskablePPO
from stable_baselines3 import A2C
from stable_baselines3.common.monitor import load_results

from sb3_pg import Reinforce, compare_methods, plot_learning_curve, tune_hyperparameters
from sb3_pg.utils.episode_history import average_segments, record_episodes
from sb3_pg.zoo.comparison.report import format_results, summarize_records
from sb3_pg.zoo.tuning import trials as trials_module

pytestmark = pytest.mark.usefixtures("cli")  # for its empty working directory

compare_briefly = partial(compare_methods, total_timesteps=20, seeds=1, eval_episodes=2, progress_bar=False)

NOTEBOOK_CELL = """
import gymnasium as gym
import numpy as np

REWARD = {reward}

class ConstantEnv(gym.Env):
    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return np.zeros(1, np.float32), {{}}

    def step(self, action):
        return np.zeros(1, np.float32), REWARD * {factor}, True, False, {{}}
"""


def define_env_in_notebook(reward=1, factor=1, cell_name="cell"):
    namespace = {"__name__": "__main__"}
    exec(compile(NOTEBOOK_CELL.format(reward=reward, factor=factor), cell_name, "exec"), namespace)
    return namespace["ConstantEnv"]


def create_results(returns_by_label):
    """A comparison in which each run's curve rises linearly from 0 to its final return."""
    record = {"steps": 10, "seconds": 1.0, "error": None}
    return summarize_records(
        {
            ("Env", label): [
                record | {"seed": seed, "return": value, "curve": {"steps": [0, 10], "returns": [0, value]}}
                for seed, value in enumerate(returns)
            ]
            for label, returns in returns_by_label.items()
        }
    )


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def test_summary_has_interquartile_mean_and_worst_seed():
    results = create_results({"a": [1000, 10, 20, 30, -40, 50, 60, 40]})
    assert results.loc[0, ["mean", "iqm", "worst"]].tolist() == [146.25, 35, -40]
    assert [cell.strip() for cell in format_results(results).splitlines()[2].split("|")[4:6]] == ["35.0", "-40.0"]


def test_every_form_of_method_and_env_gives_the_same_run():
    registered_ids = set(gym.registry)
    methods = {
        "name": {"algo": "reinforce", "gamma": 0.5},
        "dict": {"gamma": np.float64(0.5)},
        "partial": partial(Reinforce, "MlpPolicy", gamma=0.5),
    }
    results = compare_briefly(["Target-v0", lambda: gym.make("Target-v0")], methods)
    assert results["env"].tolist() == ["Target-v0"] * 3 + ["TargetMatchingEnv"] * 3
    assert results["mean"].nunique() == 1
    assert set(gym.registry) == registered_ids
    assert os.listdir() == ["conf.yml"]


def test_class_uses_constructor_defaults_and_accepts_python_values():
    models = []

    class RecordedReinforce(Reinforce):
        def __init__(self, *args, tag=None, **kwargs):
            super().__init__(*args, **kwargs)
            models.append((self, tag))

    method = {"algo": RecordedReinforce, "tag": "x", "target_kl": lambda _: 0.01}
    compare_briefly("CartPole-v1", [method], seeds=[3], hyperparameters={"n_envs": 1})
    expected = Reinforce("MlpPolicy", "CartPole-v1", target_kl=0.01, seed=3).learn(20)
    model, tag = models[-1]
    assert tag == "x"
    np.testing.assert_array_equal(model.policy.parameters_to_vector(), expected.policy.parameters_to_vector())


def test_reference_function_plays_the_evaluation_episodes_of_trained_policies():
    models = zoo_helpers.ModelRecorderCallback.models
    trained = compare_briefly("Target-v0", {"agent": {"callback": "zoo_helpers.ModelRecorderCallback"}}, seeds=[4])
    references = {
        "agent": lambda observation: models[-1].predict(observation, deterministic=True)[0],
        "oracle": lambda _, env: [env.target],
    }
    results = compare_briefly("Target-v0", references, seeds=[4])
    assert results["mean"].tolist() == pytest.approx([trained["mean"][0], 0], abs=1e-5)
    assert results["steps"].tolist() == [0, 0]
    assert plot_learning_curve(results).axes[0].lines[0].get_ydata() == [results["mean"][0]] * 2


def test_maskable_ppo_and_reference_obey_masks(cli):
    method = {"algo": MaskablePPO, "n_steps": 20, "batch_size": 20, "n_epochs": 1, "clip_range": lambda _: 0.1}
    assert compare_briefly("SingleLegal-v0", [method])["mean"][0] == 5
    Path("heuristics.py").write_text("def select_legal(observation, action_masks): return action_masks.argmax()")
    method_flags = "-m maskable_ppo n_steps:20 batch_size:20 n_epochs:1 -m heuristics.select_legal"
    output = cli(f"compare --env SingleLegal-v0 -n 20 --seeds 1 --eval-episodes 2 {method_flags}")
    assert [line.split("|")[3].strip() for line in output.splitlines() if "SingleLegal" in line] == ["5.000"] * 2
    assert len(plot_learning_curve("logs/compare").axes[0].lines) == 2


def test_saved_runs_follow_the_code_of_a_notebook_env():
    cases = [({}, 1, 1), ({"cell_name": "after_restart"}, 1, 1), ({"reward": 2}, 2, 2), ({"factor": 3}, 3, 3)]
    for definition, expected_return, expected_record_count in cases:
        env_class = define_env_in_notebook(**definition)
        results = compare_briefly(env_class, lambda _: 0, output_directory="out")
        assert (results["mean"][0], len(os.listdir("out/runs"))) == (expected_return, expected_record_count)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"env": zoo_helpers.TargetMatchingEnv()}, "pass a function"),
        ({"env": lambda env=zoo_helpers.TargetMatchingEnv(): env}, "same instance"),  # noqa: B008
        ({"env": dict}, "must return a single gymnasium.Env"),
        ({"env": [zoo_helpers.TargetMatchingEnv] * 2}, "Two envs have the label"),
        ({"methods": [(Reinforce, {})]}, "A method must be"),
        ({"methods": [lambda observation, time: 0]}, "takes an observation"),
        ({"methods": [lambda env, seed=0: Reinforce("MlpPolicy", env, seed=seed)]}, "To train a model, pass"),
        ({"methods": [lambda observation, action_masks: 0]}, "has no such method"),
        ({"methods": [{"algo": lambda _: 0, "gamma": 1}]}, r"got \['gamma'\]"),
        ({"methods": [{"gama": 1}]}, "Did you mean 'gamma'"),
        ({"seeds": [1, 1]}, "none twice"),
    ],
)
def test_compare_rejects_invalid_arguments(arguments, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        compare_briefly(**{"env": "Target-v0"} | arguments)


def test_tuned_method_reproduces_its_score():
    def sample_gamma(trial):
        return {"gamma": trial.suggest_float("gamma", 0, 1), "target_kl": "lin_0.1"}

    options = {"total_timesteps": 20, "eval_episodes": 2, "pruner": "none", "save_plots": False}
    study = tune_hyperparameters(
        lambda: gym.make("Target-v0"),
        {"n_episodes": 2},
        n_trials=1,
        trial_seeds=2,
        search_space=sample_gamma,
        **options,
    )
    assert isinstance(study, optuna.Study)
    results = compare_briefly("Target-v0", [study.best_method], seeds=study.best_trial.user_attrs["seeds"])
    assert results["mean"][0] == study.best_value
    model = study.train_best_model(30)
    assert (model.gamma, model.n_episodes, model.target_kl(0.5)) == (study.best_params["gamma"], 2, 0.05)
    assert model.num_timesteps == 30


@pytest.mark.parametrize(
    ("untuned_scores", "expected_seed_counts", "expected_best_number"),
    [([5] * 5, [5, 1, 3, 5, 1], 3), ([20] * 5, [5, 1, 1, 1, 1], 0)],
)
def test_best_trial_has_the_highest_mean_over_five_seeds(
    monkeypatch, untuned_scores, expected_seed_counts, expected_best_number
):
    scores = [untuned_scores, [4], [10, 10, -20], [6, 7, 6, 7, 9], [7]]  # trial 2 is lucky, and trial 4 ties

    def get_next_score(_config, trial, _run, is_first_seed):
        return scores[trial.number][len(trial.user_attrs["seeds"]) - 1]

    monkeypatch.setattr(trials_module, "_train_and_evaluate", get_next_score)
    study = tune_hyperparameters("Target-v0", n_trials=5, storage="study.log", save_plots=False)
    assert [len(set(trial.user_attrs["seeds"])) for trial in study.trials] == expected_seed_counts
    assert study.best_trial.number == expected_best_number
    assert [bool(trial.params) for trial in study.trials] == [False, True, True, True, True]
    assert study.trials[0].user_attrs["entry"] == {"policy": "MlpPolicy", "n_timesteps": 100_000}


@given(st.lists(st.lists(st.floats(-100, 100), min_size=1, max_size=3), min_size=1, max_size=5), st.integers(1, 500))
def test_episode_history_is_bounded_and_preserves_totals(batches, repeat_count):
    history, batches = [], batches * repeat_count
    for index, returns in enumerate(batches):
        record_episodes(history, index + 1, [None, *({"r": value} for value in returns)])
    assert len(history) <= 1024
    expected_returns = np.concatenate(batches)
    ((_, mean_return, episode_count),) = average_segments(history, 1)
    assert (mean_return, episode_count) == (pytest.approx(expected_returns.mean(), abs=1e-9), len(expected_returns))


def test_model_curve_spans_all_calls_and_survives_saving():
    model = Reinforce("MlpPolicy", "Target-v0", n_episodes=2, seed=0)
    with pytest.raises(ValueError, match="no episodes"):
        plot_learning_curve(model)
    model.learn(20).learn(10).learn(10, reset_num_timesteps=False).save("agent")
    batch_returns = np.reshape(model.env.envs[0].get_episode_rewards(), (4, 2)).mean(axis=1)
    for source in (model, Reinforce.load("agent")):
        (line,) = plot_learning_curve(source).axes[0].lines
        assert line.get_xdata().tolist() == [10, 20, 30, 40]
        assert line.get_ydata() == pytest.approx(batch_returns, abs=1e-5)


def test_run_directories_are_averaged_as_seeds(cli):
    for seed in (1, 2):
        cli.train(f"-n 10 --eval-freq -1 --seed {seed} -params n_episodes:2")
    directories = sorted(Path("logs/reinforce").iterdir())
    (line,) = plot_learning_curve({"label": directories}).axes[0].lines
    expected_returns = np.mean([load_results(directory).r for directory in directories], axis=0)
    assert line.get_xydata()[[0, -1]] == pytest.approx(np.column_stack([[5, 10], expected_returns]))


def test_plot_of_env_runs_a_comparison():
    figure = plot_learning_curve("Target-v0", [Reinforce], total_timesteps=10, seeds=1, progress_bar=False)
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["Reinforce"]


@pytest.mark.parametrize(
    ("create_source", "expected_message"),
    [
        (lambda: A2C("MlpPolicy", "Target-v0"), "keeps no learning curve"),
        (lambda: "absent", "monitor.csv"),
        (list, "empty"),
    ],
)
def test_plot_rejects_source_without_curve(create_source, expected_message):
    with pytest.raises((ValueError, FileNotFoundError), match=expected_message):
        plot_learning_curve(create_source())


def test_plot_fits_long_labels_and_keeps_bands_within_returns():
    labels = [f"method {index} " + "learning_rate:0.001 $W$ " * (index % 6) for index in range(14)]
    figure = plot_learning_curve(create_results({label: [0, 10, 100] for label in labels}))
    figure.draw_without_rendering()
    (axes,), legend_box = figure.axes, figure.legends[0].get_window_extent()
    assert all(figure.bbox.contains(*corner) for corner in legend_box.corners())
    assert not legend_box.overlaps(axes.get_tightbbox())
    assert axes.bbox.height > 3 * figure.dpi
    assert len({(line.get_color(), line.get_linestyle()) for line in axes.lines} - {None}) == 14
    assert 0 <= axes.dataLim.y0 < axes.dataLim.y1 < 100


def test_composite_spaces_work_in_every_function_and_command(cli):
    def select_action(observation):
        return {"choice": observation[1]["time"], "amount": np.zeros(1, dtype=np.float32)}  # illegal at time 2

    assert compare_briefly(zoo_helpers.CompositeEnv, [Reinforce, select_action])["mean"].tolist() == [3, 2]
    options = {"total_timesteps": 6, "n_trials": 1, "trial_seeds": 1, "eval_episodes": 1, "storage": "study.log"}
    assert tune_hyperparameters(zoo_helpers.CompositeEnv, **options, save_plots=False).best_value == 3
    assert cli.parse_score(cli("train --env Composite-v0 -n 6")) == 3
    assert "Mean reward: 3.00" in cli("enjoy --env Composite-v0 -n 6 --no-render")


@pytest.mark.parametrize("env_id", ["Target-v0", "SingleLegal-v0"], ids=["unmasked", "masked"])
def test_evaluation_and_playback_pass_hidden_state(cli, monkeypatch, env_id):
    calls, predict = [], Reinforce.predict

    def record_call(self, observation, state=None, episode_start=None, deterministic=False, action_masks=None):
        action, next_state = predict(self, observation, state, episode_start, deterministic, action_masks)
        calls.append((state, bool(episode_start[0]), next_state))
        return action, next_state

    monkeypatch.setattr(Reinforce, "predict", record_call)
    cli.write_config(policy="MlpLstmPolicy", policy_kwargs={"lstm_hidden_size": 4}, n_timesteps=5)
    commands = [f"{cli.train_command} --eval-episodes 2", "enjoy --no-render -n 10"]
    for command in [*commands, "compare --seeds 1 --eval-episodes 2 -m reinforce conf_file:conf.yml"]:
        calls.clear()
        cli(f"{command} --env {env_id}")
        states, episode_starts, next_states = zip(*calls, strict=True)
        assert episode_starts == (True, False, False, False, False) * 2
        assert all(state is not None and state is next_states[index] for index, state in enumerate(states[1:]))


def test_course_exercise_plots_three_methods(monkeypatch):
    def compare_with_small_budget(env, methods, **_options):
        return compare_briefly(env, methods)

    monkeypatch.setattr("sb3_pg.compare_methods", compare_with_small_budget, raising=False)
    results = runpy.run_path(str(Path(__file__).parents[2] / "examples/course_exercise.py"))["results"]
    assert len(results.dropna(subset="mean")) == len(pyplot.gca().lines) == 3
    assert Path("curves.png").is_file()


def test_set_policy_is_compared_and_tuned_under_masks():
    def create_env():
        space = gym.spaces.Box(-1, 1, (20, 1))
        return gym.wrappers.TransformObservation(gym.make("SingleLegal-v0"), lambda _: space.low, space)

    method = {"policy": "SetPolicy"}
    assert compare_briefly(create_env, [method], total_timesteps=5)["mean"][0] == 5
    options = {"total_timesteps": 5, "n_trials": 1, "trial_seeds": 1, "eval_episodes": 1, "storage": "study.log"}
    assert tune_hyperparameters(create_env, method, **options, save_plots=False).best_value == 5
