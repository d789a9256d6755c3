"""Checks that code samples and examples run, and that every argument and logger key is documented."""

import inspect
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def extract_code_samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if extract_code_samples(page)], ids=lambda page: page.name)
def test_code_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "sample"}
    for sample in extract_code_samples(page):
        exec(compile(sample, page.name, "exec"), namespace)


def test_links_and_named_tests_exist():
    tests = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("tests/**/test_*.py"))
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        assert not [link for link in re.findall(r"\]\((?!http)([^)#]+)", text) if not (page.parent / link).exists()]
        assert not [name for name in re.findall(r"`(test_\w+)`", text) if f"def {name}(" not in tests]


@pytest.mark.parametrize("name", ["knapsack_with_masks", "custom_baseline", "memory_corridor"])
def test_examples_learn(name):
    result = runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert result["final_return"] > 1.15 * result["initial_return"]


@pytest.mark.parametrize("natural_gradient", [False, True])
def test_all_arguments_and_logger_keys_are_documented(algorithm, natural_gradient):
    algorithm_page = "actor_critic" if algorithm.__name__ == "ActorCritic" else "reinforce"
    text = "".join((ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8") for page in (algorithm_page, "training"))
    model = algorithm("MlpPolicy", "Pendulum-v1", natural_gradient=natural_gradient).learn(1)
    names = [*inspect.signature(algorithm).parameters, *model.logger.name_to_value]
    assert not [name for name in names if f"`{name}`" not in text and not name.startswith("_")]
