"""Parsing, validating and serializing hyperparameter configurations."""

from pathlib import Path

import pytest
import torch as th
import yaml
from hypothesis import given
from hypothesis import strategies as st
from rl_zoo3 import ALGOS

from sb3_pg.zoo.config.algorithms import PLUGIN_ALGORITHMS, get_default_config_path
from sb3_pg.zoo.config.hyperparameters import check_required_keys, merge_configs, validate_config
from sb3_pg.zoo.config.parsing import load_config, load_configs, parse_overrides
from sb3_pg.zoo.config.serialization import format_config_as_yaml

CANONICAL_YAML = """\
Target-v0:
  policy: MlpPolicy
  n_timesteps: 2000
  learning_rate: 0.001
  n_steps: 100
  baseline: none
  max_grad_norm: null
  normalize: false
  policy_kwargs:
    optimizer_kwargs: {eps: 0.00001}
"""


def load_from_text(content):
    Path("conf.yml").write_bytes(content.encode() if isinstance(content, str) else content)
    return validate_config(load_config("conf.yml", "Target-v0"), "reinforce")


@pytest.mark.parametrize(
    "variant",
    [
        CANONICAL_YAML.replace("0.001", "1e-3").replace("2000", "2e3").replace("100", "1E2").replace("0.00001", "1e-5"),
        CANONICAL_YAML.replace("2000", "!!float 2e3"),
        CANONICAL_YAML.replace("2000", "2_000"),
        CANONICAL_YAML.replace("0.001", "'0.001'").replace("false", '"False"'),
        CANONICAL_YAML.replace("none", "None").replace("null", "None"),
        CANONICAL_YAML.replace("none", "null").replace("null\n  norm", "none\n  norm"),
        CANONICAL_YAML.replace("\n    optimizer_kwargs: {eps: 0.00001}", ' "dict(optimizer_kwargs=dict(eps=1e-5))"'),
        "base: &base {policy: MlpPolicy, n_steps: 7}\n" + CANONICAL_YAML.replace("policy: MlpPolicy", "<<: *base"),
        CANONICAL_YAML.replace("\n", "\r\n").encode("utf-8-sig"),
        CANONICAL_YAML.encode("utf-16"),
        f"# γ, für später\n---\n{CANONICAL_YAML}\n\n",
    ],
    ids=range(11),
)
def test_yaml_variants_parse_identically(cli, variant):
    expected = yaml.safe_load(CANONICAL_YAML)["Target-v0"]
    assert {key: repr(value) for key, value in load_from_text(variant).items()} == {
        k: repr(v) for k, v in expected.items()
    }


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (CANONICAL_YAML.replace("learning_rate", "lerning_rate"), "Did you mean 'learning_rate'"),
        (CANONICAL_YAML.replace("0.001", "0,001"), "learning_rate must be a number.*'0,001'"),
        (CANONICAL_YAML.replace("0.001", "linear_0.1"), "or lin_0.5; got 'linear_0.1'"),
        (CANONICAL_YAML.replace("2000", "2,000"), "n_timesteps must be a number"),
        (CANONICAL_YAML + "  n_steps: 5\n", "(?s)'n_steps' appears twice.*line 11"),
        (CANONICAL_YAML.replace("  policy:", "\tpolicy:"), "(?s)not valid YAML.*line 2"),
        (CANONICAL_YAML.replace("Target-v0", "target_v0") + "default: {}", "Spell it 'Target-v0'"),
        (CANONICAL_YAML.replace("Target-v0", "Target-v1"), "no configuration for Target-v0.*Did you mean 'Target-v1'"),
        (CANONICAL_YAML + "gamma: 0.9\n", "'gamma' must be a mapping; got float. Indent"),
        (CANONICAL_YAML + "  seed: 3\n", "Use the flag --seed"),
        (CANONICAL_YAML + "  baseline_kwargs: dict(a=nn.Nope)\n", "Cannot evaluate baseline_kwargs"),
        ("", "holds no hyperparameters"),
    ],
    ids=range(12),
)
def test_invalid_config_error_names_cause(cli, content, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        load_from_text(content)


def test_python_config_file_loads(cli):
    Path("conf.py").write_text("hyperparams = {'default': {'gamma': 0.5}}")
    assert load_config("conf.py", "Target-v0") == {"gamma": 0.5}


@pytest.mark.parametrize("name", sorted({*PLUGIN_ALGORITHMS, *ALGOS}))
def test_default_configs_are_valid(name):
    default_configs = load_configs(get_default_config_path(name))
    assert name not in PLUGIN_ALGORITHMS or "default" in default_configs
    for config in default_configs.values():
        check_required_keys(validate_config(config, name))


def test_overrides_accept_unquoted_strings():
    pairs = ["a:leave_one_out", "b:1e-3", "c:lin_0.02", "d:None", "e:true", "f:'x y'", "g:max", "h:dict(k=nn.ReLU)"]
    values = ["leave_one_out", 0.001, "lin_0.02", None, True, "x y", "max", {"k": th.nn.ReLU}]
    assert parse_overrides(pairs) == dict(zip("abcdefgh", values, strict=True))
    assert parse_overrides(["a:my.Wrapper", "b:2**3", "c:a/b.yml"]) == {"a": "my.Wrapper", "b": 8, "c": "a/b.yml"}


def test_merge_drops_superseded_keys():
    base = {"n_steps": 8, "baseline": "linear", "baseline_kwargs": {"a": 1}, "policy_kwargs": {"a": 1, "b": 1}}
    overrides = {"n_episodes": 2, "baseline": "none", "policy_kwargs": {"b": 2}}
    assert merge_configs(base, overrides) == overrides | {"policy_kwargs": {"a": 1, "b": 2}}


_leaves = st.floats(allow_nan=False, allow_infinity=False) | st.sampled_from(
    [th.nn.ReLU, th.optim.SGD, None, 3, "it's"]
)
_values = st.recursive(
    _leaves,
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner) | st.fixed_dictionaries({"k": inner}),
    max_leaves=10,
)


@given(_values, st.floats(1e-9, 1))
def test_config_round_trips_through_yaml(tmp_path_factory, value, rate):
    config = {"policy_kwargs": {"option": value}, "learning_rate": rate, "target_kl": f"lin_{rate!r}"}
    path = tmp_path_factory.getbasetemp() / "config.yml"
    path.write_text(format_config_as_yaml("Target-v0", config))
    assert validate_config(load_config(str(path), "Target-v0"), "reinforce") == config
