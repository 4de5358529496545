"""The users' docs are true: their programs run, and their tables name every setting."""

import re
from pathlib import Path

import pytest

from ferrule import SamplingParams
from ferrule.config import EngineConfig
from ferrule.server.config import HttpConfig, ServiceConfig
from ferrule.server.protocols import BODIES
from tests import model_table
from tests.support import greedy, start

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page", ["README.md", "docs/llm.md", "docs/sampling.md", "docs/structured.md"]
)
def test_the_programs_on_a_page_run_as_written(page, monkeypatch, capsys):
    monkeypatch.setenv("FERRULE_PLATFORM", "reference")
    programs = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert programs
    for program in programs:
        exec(program, {})
        assert capsys.readouterr().out.strip()


@pytest.mark.parametrize(("page", "record"), [("llm", EngineConfig), ("sampling", SamplingParams)])
def test_a_page_names_every_setting(page, record):
    words = set(re.findall(r"\w+", (ROOT / f"docs/{page}.md").read_text()))
    assert words >= set(record.__struct_fields__)


def test_the_servers_pages_name_every_flag_and_route():
    text = "".join((ROOT / f"docs/{page}.md").read_text() for page in ("server", "api"))
    names = *HttpConfig.__struct_fields__, *ServiceConfig.__struct_fields__
    wanted = [f"--{name.replace('_', '-')}" for name in names] + [kind.path for kind in BODIES]
    assert [each for each in wanted if each not in text] == []


def test_the_table_of_models_is_what_the_code_gives():
    assert model_table.table() in model_table.PAGE.read_text(), "run `python -m tests.model_table`"


def test_the_pages_family_runs(folder, oracle, site):
    (source,) = re.findall(r"```python\n(.*?)```", model_table.PAGE.read_text(), re.DOTALL)
    exec(source, plugin := {})
    site.add("acme", ferrule_families=plugin["ferrule_families"])
    llm = start(folder, hf_overrides={"model_type": "acme", "attention_scale": 0.25})
    oracle.check(llm.generate([5, 6, 7], greedy(3)), greedy(3))


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
