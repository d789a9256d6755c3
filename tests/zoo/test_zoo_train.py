"""``sb3-pg train``: overrides, continuing, back ends and usage errors."""

import pickle
import re
import shutil
import sys
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
import rl_zoo3.enjoy
import rl_zoo3.train
import zoo_helpers
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import DummyVecEnv

import sb3_pg
from sb3_pg.zoo.training import experiment

MODEL_PATH = "logs/reinforce/Target-v0_1/Target-v0.zip"


def load_statistics(run):
    return pickle.loads(Path(f"logs/reinforce/Target-v0_{run}/Target-v0/vecnormalize.pkl").read_bytes())


@pytest.mark.parametrize("name", ["reinforce", "actor_critic", "a2c"])
def test_register_enables_zoo_entry_points(cli, monkeypatch, capsys, name):
    sb3_pg.zoo.register()
    sb3_pg.zoo.register()
    flags = ["--algo", name, "--env", "Target-v0", "-f", "logs", "-n", "20"]
    monkeypatch.setattr(sys, "argv", ["train", *flags, "-params", "vec_env:dummy", "n_steps:10", "n_envs:1"])
    rl_zoo3.train.train()
    monkeypatch.setattr(sys, "argv", ["enjoy", *flags, "--no-render"])
    rl_zoo3.enjoy.enjoy()
    assert "4 Episodes" in capsys.readouterr().out


def test_overrides_and_schedules_reach_the_model(cli, models):
    cli.write_config(
        n_steps=50, callback="zoo_helpers.ModelRecorderCallback", ent_coef="lin_0.02", target_kl="lin_0.04"
    )
    cli.train("-params baseline:leave_one_out n_episodes:4 -params learning_rate:lin_1e-2")
    (model,) = models
    assert (model.baseline, model.n_episodes, model.num_timesteps) == ("leave_one_out", 4, 200)
    assert [schedule(0.5) for schedule in (model.learning_rate, model.ent_coef, model.target_kl)] == [5e-3, 0.01, 0.02]


def test_evaluation_uses_configured_env_kwargs_and_separate_seeds(cli):
    cli.write_config(env_kwargs={"bonus": 100}, n_envs=2)
    zoo_helpers.TargetMatchingEnv.seeds.clear()
    assert cli.parse_score(cli.train("--eval-freq 100")) > 480
    assert np.load("logs/reinforce/Target-v0_1/evaluations.npz")["results"].min() > 480
    assert set(zoo_helpers.TargetMatchingEnv.seeds) == {1, 2, 1_000_000_001, 2_000_000_001}


def test_evaluation_ends_without_a_time_limit(cli, monkeypatch):
    monkeypatch.setattr(experiment, "MAX_EVALUATION_EPISODE_STEPS", 30)
    output = cli.train("--algo actor_critic --env EndlessTarget-v0 --env-kwargs bonus:1000 -params n_steps:50")
    assert cli.parse_score(output) == pytest.approx(30_000, abs=90)


def test_continued_agent_merges_saved_config_and_overrides(cli, models):
    cli.write_config(normalize=True, gamma=0.9, n_steps=50, ent_coef=0.01, callback="zoo_helpers.ModelRecorderCallback")
    cli.train()
    cli(f"train --env Target-v0 -i {MODEL_PATH} -params gamma:0.5 n_episodes:4 baseline:none learning_rate:1e-5")
    first, second = models
    assert (second.gamma, second.n_episodes, second.baseline, second.ent_coef) == (0.5, 4, "none", 0.01)
    assert second.policy.optimizer.param_groups[0]["lr"] == 1e-5
    np.testing.assert_allclose(second.policy.parameters_to_vector(), first.policy.parameters_to_vector(), atol=1e-3)
    assert load_statistics(2).gamma == 0.5
    assert load_statistics(2).obs_rms.count > load_statistics(1).obs_rms.count + 190


def test_continued_agent_keeps_statistics_in_another_env(cli, models):
    cli.write_config(normalize={}, n_steps=50, callback="zoo_helpers.ModelRecorderCallback")
    cli.train("--algo actor_critic")
    cli(
        "train --algo actor_critic --env EndlessTarget-v0 -i logs/actor_critic/Target-v0_1/Target-v0.zip --eval-freq -1"
    )
    assert models[1].get_vec_normalize_env().obs_rms.count == pytest.approx(400, abs=5)


def test_external_agent_continues_with_saved_arguments(cli):
    sb3_pg.Reinforce("MlpPolicy", "Target-v0", gamma=0.42, n_episodes=2).save("mine.zip")
    cli("train --env Target-v0 -i mine.zip -n 20 -params vec_env:dummy n_envs:1")
    assert sb3_pg.Reinforce.load(MODEL_PATH).gamma == 0.42


def test_continuation_rejects_incompatible_config(cli):
    cli.train("-params normalize:true")
    continuing = f"train --env Target-v0 -i {MODEL_PATH}"
    assert "policy_kwargs cannot change" in cli.get_error(f"{continuing} -params policy_kwargs:dict(net_arch=[3])")
    assert "normalize:True" in cli.get_error(f"{continuing} -params normalize:false")
    assert "norm_obs=False differs from the saved norm_obs=True" in cli.get_error(
        f"{continuing} -params normalize:dict(norm_obs=False)"
    )
    assert "trained with --algo reinforce" in cli.get_error(f"{continuing} --algo a2c")
    assert "neither -i" in cli.get_error(f"{continuing} -optimize")
    shutil.copy(MODEL_PATH, "alone.zip")
    cli.write_config(normalize=True)
    assert "no VecNormalize statistics" in cli.get_error("train --env Target-v0 -i alone.zip --conf-file conf.yml")


def test_masks_apply_in_every_evaluation(cli, algo):
    flags = f"--algo {algo} --env SingleLegal-v0"
    assert cli.parse_score(cli.train(f"{flags} --eval-freq 100")) == 5
    assert np.load(f"logs/{algo}/SingleLegal-v0_1/evaluations.npz")["results"].min() == 5
    assert "Mean reward: 5.00" in cli(f"enjoy {flags} --no-render -n 20")
    assert cli.tune(f"{flags} --n-trials 1").best_value == 5


@pytest.mark.parametrize(
    ("backend", "name", "class_name"),
    [
        ("gymnasium", "reinforce", "CartPoleVectorEnv"),
        ("gymnasium", "a2c", "SyncVectorEnv"),  # A2C would train on the native env's autoreset steps
        ("envpool", "actor_critic", "EnvPool"),
    ],
)
def test_vector_backends_train_and_play(cli, models, backend, name, class_name):
    if backend == "envpool":
        pytest.importorskip("envpool")
    cli.write_config(
        vec_env=backend, n_envs=4, n_steps=25, normalize=True, callback="zoo_helpers.ModelRecorderCallback"
    )
    flags = f"--algo {name} --env CartPole-v1"
    cli.train(f"{flags} --seed {2**32 - 2} --eval-freq 100 --eval-episodes 1")
    assert class_name in type(models[0].env.unwrapped.vector_env).__name__
    episodes = load_results(f"logs/{name}/CartPole-v1_1")
    assert len(episodes) > 2
    assert (episodes.r == episodes.l).all()
    cli(f"record_video {flags} -n 3 --no-render -o videos")
    assert next(Path("videos").glob("*.mp4")).stat().st_size > 1000
    cli.train(f"{flags} --vec-env dummy --eval-freq -1 -i logs/{name}/CartPole-v1_1/CartPole-v1.zip")
    assert type(models[1].env.unwrapped).__name__ == "DummyVecEnv"


def test_envpool_agent_has_gymnasium_spaces(cli):
    pytest.importorskip("envpool")
    pytest.importorskip("Box2D")  # LunarLander's bounds differ between the two
    cli.train("--env LunarLander-v3 --vec-env envpool --eval-freq -1 -params n_episodes:1")
    cli("record_video --env LunarLander-v3 -n 2 --no-render")
    assert list(Path("logs").rglob("*.mp4"))


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("--algo reinforse", "invalid choice: 'reinforse'"),
        ("--env CartPol-v1", "CartPole-v1"),
        ("--nope", "unrecognized arguments: --nope"),
        ("-n 0", "at least 1"),
        ("--conf-file missing.yml", "missing.yml"),
        ("-i missing.zip", "valid path"),
        ("-params gama:0.5", "Did you mean 'gamma'?"),
        ("-optimize --storage sqlite:///s.db?timeout=3", "takes no options"),
        ("-params gamma=0.5", "KEY:VALUE"),
        ("-params gamma:1.5", "gamma must be"),
        ("-params baseline:linaer", "Did you mean 'linear'?"),
        ("-params policy_kwargs:dict(net_arc=[3])", "net_arc"),
        ("-params env_wrapper:gymnasium.wrappers.Nope", "Nope"),
        ("-params vec_env:envpol", "Did you mean 'envpool'?"),
        ("-params env_wrapper:gymnasium.wrappers.ClipAction --vec-env gymnasium", "--vec-env dummy"),
        ("--vec-env envpool", "--vec-env dummy"),
        ("--env-kwargs bonsu:1", "bonsu"),
        ("--trial-id 0", "needs --study-name"),
        ("--trial-id 0 --study-name s", "does not exist"),
        ("--workers 2", "needs -optimize"),
        ("-optimize -params gamma:1.5", "gamma must be"),
        ("-optimize --storage nope://me:secret@/db", "me:***@"),
        ("-optimize --ray auto", "needs a database"),
    ],
)
def test_usage_error_prints_one_line_and_creates_no_run(cli, flags, expected_message):
    assert expected_message in cli.get_error(f"train --env Target-v0 --conf-file conf.yml {flags}")
    assert not list(Path().glob("logs/*/*Target-v0*"))


@pytest.mark.parametrize(
    ("config", "override", "expected_message"),
    [
        ({"learning_rate": 0.01}, "target_kl:0.1", "add natural_gradient:true"),
        ({"policy_kwargs": "dict(optimizer_class=th.optim.SGD)"}, "target_kl:0.1", "add natural_gradient:true"),
        ({"natural_gradient": True}, "learning_rate:0.1", "add natural_gradient:false"),
    ],
)
def test_step_size_of_unused_update_rule_is_rejected(cli, config, override, expected_message):
    cli.write_config(**config)
    assert expected_message in cli.get_error(f"{cli.train_command} -params {override}")


def test_concurrent_runs_get_separate_directories(cli, monkeypatch):
    cli.train()
    before = Path(MODEL_PATH).read_bytes()
    monkeypatch.setattr("sb3_pg.zoo.training.run_directory.list_run_directories", lambda *_: [])
    cli.train("--seed 2")
    assert Path(MODEL_PATH).read_bytes() == before
    assert Path("logs/reinforce/Target-v0_2/Target-v0.zip").exists()


def test_eval_env_kwargs_merge_with_env_kwargs(cli):
    output = cli.train("--env-kwargs bonus:1000 --eval-env-kwargs max_episode_steps:2")
    assert cli.parse_score(output) == pytest.approx(2000, abs=6)


def test_evaluation_preserves_global_rng_state(cli):
    flags = "--env GlobalRng-v0 --seed 4000000000 -params n_episodes:4 --eval-freq"
    assert cli.parse_score(cli.train(f"{flags} 50")) == cli.parse_score(cli.train(f"{flags} 1000"))


def test_model_is_saved_when_env_close_fails(cli, monkeypatch):
    def close(_):
        raise ConnectionResetError

    monkeypatch.setattr(DummyVecEnv, "close", close)
    cli.get_failure(f"{cli.train_command} --eval-freq -1")
    assert Path(MODEL_PATH).is_file()


def test_run_with_unserializable_hyperparameters_loads(cli, models):
    cli.write_config(policy_kwargs="dict(activation_fn=lambda: nn.LeakyReLU(0.2))", frame_stack=None, env_kwargs=None)
    cli.train("-params callback:zoo_helpers.ModelRecorderCallback")
    Path("logs/reinforce/Target-v0_2").mkdir()
    shutil.copy(MODEL_PATH, "logs/reinforce/Target-v0_2/best_model.zip")  # a run that is in progress
    assert "Mean reward" in cli("enjoy --env Target-v0 --no-render -n 10")
    cli(f"train --env Target-v0 -i {MODEL_PATH}")
    assert models[1].policy.mlp_extractor.policy_net[1].negative_slope == 0.2


@pytest.mark.parametrize("password", ["secret", "a secret"])
def test_saved_arguments_are_effective_and_redacted(cli, monkeypatch, password):
    storage = f"postgresql://me:{password}@localhost/db"
    monkeypatch.setitem(sys.modules, "wandb", MagicMock())
    monkeypatch.setattr(sys, "orig_argv", ["--storage", storage])
    cli.train(f"--track --vec-env gymnasium --storage '{storage}'")
    saved = Path("logs/reinforce/Target-v0_1/Target-v0/args.yml").read_text()
    assert "gymnasium" in saved
    assert "me:***@" in saved
    assert "secret" not in saved


def test_override_disables_action_noise(cli, models):
    cli.write_config(noise_type="normal", noise_std=0.1, n_timesteps=5, callback="zoo_helpers.ModelRecorderCallback")
    cli.train("--algo td3")
    cli.train("--algo td3 -params noise_type:None")
    assert [model.action_noise is None for model in models] == [False, True]


def test_piped_console_has_progress_and_one_line_for_each_evaluation(cli, monkeypatch):
    monkeypatch.setattr("sb3_pg.zoo.training.manager._MIN_EVALUATION_INTERVAL", 1)
    output = cli.train("--eval-episodes 1 -params n_episodes:4")
    lines = output.splitlines()
    assert len(lines) < 60
    evaluated_timesteps = np.load("logs/reinforce/Target-v0_1/evaluations.npz")["timesteps"].tolist()
    assert list(map(int, re.findall(r"^Eval num_timesteps=(\d+)", output, re.MULTILINE))) == evaluated_timesteps
    assert len(evaluated_timesteps) == 40
    progress_lines = [line for line in lines if "%|" in line]
    assert [int(line[:3]) for line in progress_lines] == list(range(10, 101, 10))
    assert progress_lines[-1].endswith(f"return {load_results('logs/reinforce/Target-v0_1').r[-10:].mean():.5g}]")


def test_terminal_console_redraws_one_progress_bar(cli, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    (line,) = [line for line in cli.train("-n 20 --eval-freq -1").split("\n") if "%|" in line]
    assert line.split("\r")[-1].startswith("100%|")


@pytest.mark.parametrize(("flag", "has_tables"), [("--verbose", True), ("--verbose 1", True), ("--verbose 0", False)])
def test_verbose_flag_replaces_progress_bar(cli, flag, has_tables):
    output = cli.train(f"-n 10 {flag}")
    assert ("ep_rew_mean" in output, "%|" in output) == (has_tables, False)
