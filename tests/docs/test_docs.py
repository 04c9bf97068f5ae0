"""The manual's examples run, its links resolve, and its references are complete."""

import re
import runpy
import shlex
import shutil

import pytest

import voxkin
from tests.support.environment import REPOSITORY_ROOT

DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"
PAGES = [*sorted(REPOSITORY_ROOT.glob("*.md")), *sorted(DOCS_DIRECTORY.glob("*.md"))]
CODE_BLOCK = re.compile(r"```(\w+)\n(.*?)```", re.DOTALL)


def read_page(name):
    return (DOCS_DIRECTORY / name).read_text()


def load_hook(name):
    return runpy.run_path(str(DOCS_DIRECTORY / "hooks" / f"{name}.py"))


def test_library_examples_score_target_above_impostor(corpus, tmp_path, monkeypatch):
    (tmp_path / "quickstart").symlink_to(corpus)
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for language, code in CODE_BLOCK.findall(read_page("library.md")):
        if language == "python":
            exec(code, namespace)
    assert namespace["target_llr"] > namespace["impostor_llr"]


def test_tutorial_commands_exit_with_documented_codes(run_cli, tmp_path, monkeypatch):
    setup_block, *blocks = CODE_BLOCK.findall(read_page("tutorial.md"))
    audio_pattern = re.search(r"cp (\S+)", setup_block[1])[1]
    for path in REPOSITORY_ROOT.glob(audio_pattern):
        shutil.copy(path, tmp_path)
    monkeypatch.chdir(tmp_path)

    for language, code in blocks:
        if language == "python":
            exec(code, {})
            continue
        for line in code.splitlines():
            _, *arguments = shlex.split(line, comments=True)
            comment = re.search(r"# exit code (\d)", line)
            expected_exit_code = int(comment[1]) if comment else 0
            exit_code, _, stderr = run_cli(*arguments)
            assert exit_code == expected_exit_code, f"{line}\n{stderr}"

    assert voxkin.Speakers("voices.db").all() == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_point_to_existing_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_recipe_reference_describes_every_key_once():
    hook = load_hook("recipe_reference")
    described_keys = hook["find_described_keys"](read_page("recipes.md"))
    # `ivector.vq` and `ivector.em` share the descriptions of `vq` and `em`.
    expected_keys = {re.sub(r"^ivector\.(?=vq\.|em\.)", "", key) for key in hook["collect_recipe_keys"]()}
    assert sorted(described_keys) == sorted(expected_keys)


def test_recipe_reference_shows_type_range_and_default():
    markdown = load_hook("recipe_reference")["on_page_markdown"](read_page("recipes.md"))
    assert "| `terms` | integer, ≥&nbsp;1, ≤&nbsp;16,384 | `512` |" in markdown
    assert '| `"none"` (gmm-ubm, embedding); `"s"` (prompted) |' in markdown


def test_cli_reference_includes_nested_commands():
    markdown = load_hook("cli_reference")["on_page_markdown"](read_page("cli.md"))
    assert "Usage: voxkin verify" in markdown
    assert "Usage: voxkin speakers purge" in markdown


def test_api_reference_lists_every_export():
    documented_names = re.findall(r"^::: voxkin\.(\w+)$", read_page("api.md"), re.MULTILINE)
    assert sorted(documented_names) == sorted(voxkin.__all__)
