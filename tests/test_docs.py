"""The docs and the help name only files, tests and commands that exist."""

import re
import shlex

import pytest

from tests.support.paths import ROOT

PAGE_TEXTS = {path: path.read_text(encoding="utf-8") for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))}
EXECUTOR_EXAMPLES = re.findall(r"(?m)\| `((?:execute|run) .*)` \|$", PAGE_TEXTS[ROOT / "docs/executor.md"])


@pytest.mark.parametrize("page_path", PAGE_TEXTS, ids=lambda path: path.name)
def test_links_and_named_tests_exist(page_path):
    test_source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "tests").rglob("test_*.py"))
    links = re.findall(r"\]\((?!http)([^)#]+)", PAGE_TEXTS[page_path])
    test_names = re.findall(r"\| `(test_\w+)` \|", PAGE_TEXTS[page_path])
    assert [link for link in links if not (page_path.parent / link).exists()] == []
    assert [name for name in test_names if f"def {name}(" not in test_source] == []


@pytest.mark.parametrize("command_line", EXECUTOR_EXAMPLES)
def test_executor_example_runs(command_line, stagescope, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert stagescope(*shlex.split(command_line)).status == 0


@pytest.mark.parametrize("command", ["compile", "run", "whatif", "accuracy", "execute", "diff"])
def test_help_examples_with_bundled_models_run(command, stagescope, capsys):
    with pytest.raises(SystemExit):
        stagescope(command, "--help")
    examples = re.findall(r"(?m)^  stagescope (.*)", capsys.readouterr().out)
    assert {stagescope(*shlex.split(example)).status for example in examples if ".onnx" not in example} == {0}
