"""A format is picked from the chat template or by name, and a package can add its own."""

import re

import pytest

from ferrule.errors import FerruleError
from ferrule.replies import Arguments, Call, Text, ToolFormat, choose_format
from tests.replies.samples import CALL, CALLS, FORMATS, SEP, parse

HERMES = '<tool_call>{"name": "{{ c.name }}", "arguments": {{ c.arguments }}}</tool_call>'


class Shouted(ToolFormat):
    names = ("shouted",)
    markers = ("<do>",)
    opener = between = "<do>"

    @classmethod
    def fits(cls, template):
        return "<do>" in template

    def read(self, reader):
        reader.begin_call((yield from reader.bare_name()).lower())
        yield from reader.json_arguments()

    def spell(self, name):
        return name.upper(), ""


@pytest.mark.parametrize(
    ("template", "name"),
    [
        (HERMES, "hermes"),
        ('{{ "' + HERMES.replace('"', '\\"') + '" }}', "hermes"),
        ('[ipython]{"name": "{{ c.name }}", "parameters": {{ c.arguments }}}', "llama3_json"),
        ("[TOOL_CALLS]{{ calls }}", "mistral"),
        (f"{CALLS}{CALL}function{SEP}{{{{ c.name }}}}\n```json", "deepseek_v3"),
        (f"{CALLS}{CALL}{{{{ c.name }}}}{SEP}", "deepseek_v31"),
        ('{% set c = {"arguments": a} %}<tool_call><function={{ c.name }}>', None),
        ("<tool_call>{{ c.name }}<arg_key>{{ key }}</arg_key>", None),
        ("<tool_call>{{ c.name }}({{ c.arguments }})</tool_call>", None),
        ("[ipython][{{ c.name }}({{ key }}={{ value }})]", None),
        ("{{ m.content }}", None),
    ],
)
def test_a_template_picks_the_format_that_it_writes(template, name):
    format = choose_format("auto", template)
    assert (format and format.names[0]) == name


def test_an_unknown_name_is_refused_with_the_known_ones():
    with pytest.raises(FerruleError, match=r"'pythonic'.*hermes.*shouted"):
        choose_format("pythonic", HERMES, [Shouted])


def test_another_packages_format_comes_first_and_parses():
    format = choose_format("auto", HERMES + "<do>", [Shouted])
    assert parse("So <do>NOW{}", format) == ([Text("So"), Call("now"), Arguments("{}")], True)


def test_call_ids_differ_and_suit_the_template():
    assert re.fullmatch("[A-Za-z0-9]{9}", FORMATS["mistral"].new_call_id())
    assert all(format.new_call_id() != format.new_call_id() for format in FORMATS.values())
