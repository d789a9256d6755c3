"""``sb3-pg train -optimize``: what is sampled, what is scored, and whether it replays."""

import multiprocessing
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import optuna
import pytest
import torch as th
import yaml
import zoo_helpers
from hypothesis import given
from hypothesis import strategies as st
from optuna.trial import TrialState

from sb3_pg.utils.parallel import map_unordered
from sb3_pg.zoo.config.algorithms import PLUGIN_ALGORITHMS
from sb3_pg.zoo.config.hyperparameters import merge_configs, validate_config
from sb3_pg.zoo.training.session import resolve_device
from sb3_pg.zoo.tuning import search_spaces
from sb3_pg.zoo.tuning import trials as trials_module
from sb3_pg.zoo.tuning.importance import compute_importances
from sb3_pg.zoo.tuning.study import create_study

_FIXED = [
    {},
    {"n_episodes": 1},
    {"n_steps": 3, "gamma": 1.0},
    {"learning_rate": 0.1},
    {"target_kl": 0.1},
    {"natural_gradient": True, "ent_coef": 0.0},
    {"policy_kwargs": {"optimizer_class": th.optim.SGD, "log_std_init": -7.0}},
]


@pytest.mark.parametrize("name", PLUGIN_ALGORITHMS)
@given(
    seed=st.integers(0, 999), budget=st.integers(300, 10**7), n_envs=st.integers(1, 256), fixed=st.sampled_from(_FIXED)
)
def test_sampled_configs_are_valid_and_within_budget(name, seed, budget, n_envs, fixed):
    trial = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed)).ask()
    sampled = search_spaces.SAMPLERS[name](trial, 1, n_envs, {"n_timesteps": budget, "entry": fixed, "fixed": fixed})
    assert not (sampled.keys() - {"natural_gradient"}) & fixed.keys()
    config = validate_config(merge_configs(sampled, fixed), name)
    assert ("target_kl" in config, "learning_rate" in config) == (
        config["natural_gradient"],
        not config["natural_gradient"],
    )
    assert sampled.get("n_steps", 1) * n_envs <= max(budget / 16, n_envs)
    PLUGIN_ALGORITHMS[name](
        "MlpPolicy", "Target-v0", **{k: 0.1 if str(v).startswith("lin_") else v for k, v in config.items()}
    )


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("reinforce", "--trial-seeds 2 --env-kwargs bonus:3"),
        ("actor_critic", "--stochastic-eval --eval-episodes 3 --n-eval-envs 2 --vec-env gymnasium -params n_steps:10"),
        ("a2c", "--stochastic-eval -params n_steps:20"),
        ("td3", "-n 104 -params batch_size:8 buffer_size:200 policy_kwargs:dict(net_arch=[8])"),
    ],
)
def test_replay_reproduces_recorded_score(cli, name, flags):
    cli.write_config(normalize=True, n_envs=2, policy_kwargs="dict(activation_fn=nn.ELU)")
    trial = cli.tune(f"--algo {name} {flags}").trials[0]
    replay = f"train --algo {name} --env Target-v0 --study-name s --trial-id 0 --eval-freq 70 --seed"
    scores = [cli.parse_score(cli(f"{replay} {seed}")) for seed in trial.user_attrs["seeds"]]
    assert scores == trial.user_attrs["scores"]
    assert np.mean(scores) == trial.value
    assert len(set(scores)) == 1 + ("--trial-seeds" in flags)


def test_best_config_reproduces_best_trial(cli, algo):
    output = cli.train(f"--algo {algo} -optimize --n-trials 2 -n 40 -params n_steps:20")
    directory = Path(f"logs/studies/{algo}_Target-v0_1")
    assert {path.name for path in directory.iterdir()} == {"best.yml", "trials.csv", "history.png", "importance.png"}
    best = optuna.load_study(study_name=directory.name, storage="sqlite:///logs/studies/studies.db").best_trial
    assert yaml.safe_load((directory / "best.yml").read_text()) == {"Target-v0": best.user_attrs["entry"]}
    by_file = cli.train(f"--algo {algo} --conf-file {directory}/best.yml --seed {best.user_attrs['seeds'][0]}")
    assert cli.parse_score(by_file) == cli.parse_score(cli(output.split("with: sb3-pg")[1]))
    assert cli.parse_score(by_file) == best.user_attrs["scores"][0]


def test_trial_value_is_final_return_on_separate_seeds(cli, models):
    cli.write_config(callback="zoo_helpers.ModelRecorderCallback")
    zoo_helpers.TargetMatchingEnv.seeds.clear()
    trial = cli.tune("--algo actor_critic --n-trials 1 --eval-episodes 1 -params n_steps:200").trials[0]
    seed = zoo_helpers.TargetMatchingEnv.seeds[-1]
    assert abs(seed - trial.user_attrs["seeds"][0]) >= 10**9
    env = zoo_helpers.TargetMatchingEnv()
    observation, total = env.reset(seed=seed)[0], 0
    for _ in range(5):
        observation, reward, *_ = env.step(models[0].predict(observation, deterministic=True)[0])
        total += reward
    assert trial.value == pytest.approx(total, abs=1e-5)


def test_overrides_and_samples_reach_model_and_normalizer(cli, models):
    cli.write_config(
        normalize=True,
        rescale_action=False,
        gamma=0.5,
        policy_kwargs={"net_arch": [7]},
        callback="zoo_helpers.ModelRecorderCallback",
    )
    trials = cli.tune("-params learning_rate:0.0123 n_episodes:3").trials
    for trial, model in zip(trials, models, strict=True):
        assert (model.learning_rate, model.n_episodes, model.natural_gradient) == (0.0123, 3, False)
        assert model.policy_kwargs == {"net_arch": [7], "log_std_init": trial.params["log_std_init"]}
        assert model.gamma == model.get_vec_normalize_env().gamma == 1 - trial.params["one_minus_gamma"]


def test_pruner_stops_trials_on_short_budget(cli, models):
    cli.write_config(callback="zoo_helpers.ModelRecorderCallback")
    trials = cli.tune("--n-trials 8 --n-startup-trials 2 -n 200").trials
    pruned = [model for trial, model in zip(trials, models, strict=True) if trial.state == TrialState.PRUNED]
    assert pruned
    assert all(0 < model.num_timesteps < 200 for model in pruned)
    assert sorted(trials[0].intermediate_values) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(("storage", "sampler"), [("new/s.db", "tpe"), ("new/s.log", "random")])
def test_resumed_study_samples_new_parameters_and_seeds(cli, storage, sampler):
    tune = f"-optimize --study-name s --storage {storage} --sampler {sampler} --no-optim-plots"
    tune += " --trial-seeds 1 -params n_episodes:20"
    cli.train(f"{tune} --n-trials 1")
    cli.train(f"{tune} --max-total-trials 3")
    cli.train(f"{tune} --max-total-trials 3")
    trials = cli.load_study(storage).trials
    assert len({t.params["ent_coef"] for t in trials}) == len({t.user_attrs["seeds"][0] for t in trials}) == 3
    assert len(trials) == 3
    assert "n_timesteps=200, not 100" in cli.get_error(f"train --env Target-v0 --conf-file conf.yml {tune} -n 100")


def test_replay_rejects_unknown_trial(cli):
    cli.tune("--n-trials 1")
    assert "no record of a trial -1" in cli.get_error("train --env Target-v0 --study-name s --trial-id -1")
    assert "Did you mean 's'?" in cli.get_error("train --env Target-v0 --study-name ss --trial-id 0")
    assert "--env Target-v0" in cli.get_error("train --env CartPole-v1 --study-name s --trial-id 0")


def test_diverged_trials_are_pruned(cli):
    study = cli.tune("--algo a2c -params learning_rate:1e25 n_steps:8")
    assert [trial.state for trial in study.trials] == [TrialState.PRUNED] * 2
    assert "2 pruned" in cli.output
    assert "no best one" in cli.output
    assert "invalid values" in study.trials[0].user_attrs["error"]


@pytest.mark.parametrize("name", ["reinforce", "a2c"])
def test_study_stops_when_env_output_is_never_finite(cli, name):
    _, output = cli.get_failure(f"{cli.tune_command} --algo {name} --n-trials 9 --env-kwargs \"bonus:float('nan')\"")
    trials = cli.load_study().trials
    assert [trial.state for trial in trials] == [TrialState.FAIL] * 5
    assert "5 fail" in output
    assert "reward" in trials[0].user_attrs["error"]


def test_env_error_fails_trial_and_next_command_replaces_it(cli):
    command = f"{cli.tune_command} --max-total-trials 2 --env Faulty-v0 --env-kwargs fault:raise step:3 marker:marker"
    _, output = cli.get_failure(command)
    assert "Trial 0 failed (ValueError: sensor offline)" in output
    cli(command)
    assert [trial.state.name for trial in cli.load_study().trials] == ["FAIL", "COMPLETE", "COMPLETE"]


@pytest.mark.parametrize("method_name", ["_train_and_evaluate", "_compute_objective"], ids=["during", "at_end"])
def test_trial_with_expired_heartbeat_is_replaced(cli, monkeypatch, method_name):
    original = getattr(trials_module, method_name)

    def expire_first_trial(study_config, trial, *args, **kwargs):
        score = original(study_config, trial, *args, **kwargs)
        if trial.number == 0:
            cli.load_study().tell(0, state=TrialState.FAIL)  # as another worker does after the grace period
        return score

    monkeypatch.setattr(trials_module, method_name, expire_first_trial)
    assert [trial.state.name for trial in cli.tune("--n-trials 1").trials] == ["FAIL", "COMPLETE"]


@pytest.mark.parametrize("sampler_class", [optuna.samplers.RandomSampler, optuna.samplers.TPESampler])
def test_decisive_choice_has_highest_importance(sampler_class):
    def compute_score(trial):
        is_natural = trial.suggest_categorical("natural_gradient", [False, True])
        step_size = trial.suggest_float("target_kl" if is_natural else "learning_rate", 0, 1)
        trial.suggest_float("unused", 0, 1)
        return 300 * is_natural + 50 * step_size + 50 * trial.suggest_float("gamma", 0, 1)

    study = optuna.create_study(direction="maximize", sampler=sampler_class(seed=0))
    study.optimize(compute_score, 40)
    importances = compute_importances(study.trials)
    assert next(iter(importances)) == "natural_gradient"
    assert importances["natural_gradient"] > 0.8


def test_ray_tasks_use_no_gpu_by_default():
    assert [resolve_device(*pair) for pair in (("auto", "auto"), ("cuda", "auto"), ("auto", None))] == [
        "cpu",
        "cuda",
        "auto",
    ]


def test_interrupted_study_reports_finished_trials(cli):
    cli.write_config(
        callback={"zoo_helpers.FaultInjectionCallback": {"log_path": "starts", "run_number": 2, "fault": "interrupt"}}
    )
    assert cli.get_failure(f"{cli.tune_command} --n-trials 5")[0] == 130
    assert [trial.state for trial in cli.load_study().trials] == [TrialState.COMPLETE, TrialState.FAIL]
    assert Path("logs/studies/s/best.yml").exists()


def test_optimization_log_path_stores_best_models(cli):
    cli.tune("--optimization-log-path kept -params normalize:true")
    names = {path.name for path in Path("kept/trial_1").iterdir()}
    assert names == {"best_model.zip", "best_model_vecnormalize.pkl", "evaluations.npz"}


def test_stale_trial_is_failed_and_replaced(cli):
    cli.tune("--n-trials 1").ask().set_user_attr("task_id", "of another command")
    with closing(sqlite3.connect("logs/studies/studies.db")) as database, database:
        database.execute("INSERT INTO trial_heartbeats (trial_id, heartbeat) VALUES (2, '2020-01-01 00:00:00')")
    states = [trial.state for trial in cli.tune("--max-total-trials 2").trials]
    assert states == [TrialState.COMPLETE, TrialState.FAIL, TrialState.COMPLETE]


def test_running_trial_of_another_command_is_not_failed(cli):
    cli.tune("--n-trials 1").ask()
    states = [trial.state for trial in cli.tune("--n-trials 1").trials]
    assert states == [TrialState.COMPLETE, TrialState.RUNNING, TrialState.COMPLETE]


def test_local_study_replaces_trial_of_killed_worker(cli):
    cli.write_config(
        callback={
            "zoo_helpers.FaultInjectionCallback": {
                "log_path": str(Path("starts").absolute()),
                "run_number": 3,
                "fault": "kill",
            }
        }
    )
    study = cli.tune("--workers 2 --n-trials 4 --trial-seeds 1 -params n_episodes:20")
    complete = study.get_trials(states=[TrialState.COMPLETE])
    assert len({trial.params["ent_coef"] for trial in complete}) == len(complete) == 4
    # The pool's restart can kill the other worker before its trial has a task id; that one is left to the heartbeat.
    states = {trial.state for trial in study.trials if "task_id" in trial.user_attrs}
    assert states == {TrialState.COMPLETE, TrialState.FAIL}
    last = complete[-1]
    replay = cli(f"train --env Target-v0 --study-name s --trial-id {last.number} --seed {last.user_attrs['seeds'][0]}")
    assert cli.parse_score(replay) == last.value


@pytest.mark.parametrize("workers", [1, 2])
def test_task_can_modify_large_array_and_spawn_child_process(workers):
    def run_task(array):
        array += 1
        child = multiprocessing.get_context("spawn").Process(target=int)
        if workers > 1:
            child.start()
            child.join()
        return array[0], child.exitcode or 0

    array = np.zeros(500_000)
    assert list(map_unordered(run_task, [array, array], workers)) == [(1, 0)] * 2
    assert not array.any()


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_concurrent_commands_share_new_database(cli):
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(4)
    processes = [
        context.Process(target=lambda: (barrier.wait(), create_study(Path("new.db"), None, "s"))) for _ in range(4)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert sorted(optuna.get_all_study_names("sqlite:///new.db")) == ["s_1", "s_2", "s_3", "s_4"]


def test_replay_preserves_integer_keys_and_applies_evaluation_flags(cli):
    trial = cli.tune("--env GlobalRng-v0 --n-trials 1 --env-kwargs table:{1:100.0}").trials[0]
    replay = f"train --env GlobalRng-v0 --study-name s --trial-id 0 --seed {trial.user_attrs['seeds'][0]}"
    assert cli.parse_score(cli(replay)) == trial.value > 480
    assert "mean of 7 episodes" in cli(f"{replay} --eval-episodes 7")
    assert cli.load_study().user_attrs["settings"]["env_kwargs"] == {"table": {"1": 100}}  # as stored studies have it


def test_external_study_is_rejected_unmodified(cli):
    study = create_study(Path("logs/studies/studies.db"), "s", "")
    study.set_user_attr("command", "external")
    study.tell(study.ask(), 1.0)
    assert "not created by sb3-pg" in cli.get_error(
        "train --env Target-v0 --conf-file conf.yml -optimize --study-name s"
    )
    assert cli.load_study().user_attrs == {"command": "external"}


def test_trial_records_merged_eval_env_kwargs(cli):
    trial = cli.tune("--n-trials 1 --env-kwargs bonus:1000 --eval-env-kwargs max_episode_steps:2").trials[0]
    assert trial.user_attrs["scoring"]["env_kwargs"] == {"bonus": 1000, "max_episode_steps": 2}
    assert trial.value == pytest.approx(2000, abs=6)


def test_search_leaves_initial_noise_to_action_scaling(cli):
    cli.write_config()
    (trial,) = cli.tune("--n-trials 1 -params natural_gradient:true").trials
    assert trial.params.keys() & {"log_std_init", "cg_damping"} == {"cg_damping"}
