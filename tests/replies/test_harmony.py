"""Harmony's messages become thoughts, text and calls, and its grammars allow only good ones."""

import json
import random
import re
import time

import jsonschema
import pytest
from llguidance import LLMatcher

from ferrule import StructuredOutputsParams
from ferrule.errors import FerruleError
from ferrule.replies import Arguments, Call, Harmony, ReplyParser, Text, Thought, Tool
from ferrule.replies.harmony_grammar import of_calls, with_thought
from ferrule.tokens.structures import grammar_source
from tests.replies import samples
from tests.replies.samples import parse
from tests.replies.test_grammar import ANSWER, TOOLS, Model
from tests.replies.test_parser import cuts
from tests.support.harmony import FINAL, MARKS, NEXT, PREAMBLE, THOUGHT, call

HM = f"{THOUGHT}hm{NEXT}"
ADD = [Call("add"), Arguments('{"n":  12}')]
CALL_HEADERS = [
    "<|channel|>commentary to=functions.{} <|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.{}<|constrain|> json<|message|>",
    "<|channel|>commentary to=functions.{}<|message|>",
    " to=functions.{}<|channel|>commentary json<|message|>",
    " to=functions.{}<|channel|>commentary <|constrain|>json<|message|>",
]
ODD_HEADERS = [
    "<|channel|>analysis to=functions.{} code<|message|>",
    "<|channel|>commentary to=functions.{}<|channel|>commentary<|message|>",
    "<|channel|>commentary to={}<|message|>",
]
REPLIES = [
    (f"{HM}{FINAL} a\n<|return|>", [Thought("hm"), Text(" a\n")]),
    (f"<|start|>assistant{FINAL}a <|<|x|> <", [Text("a <|<|x|> <")]),
    ("<|channel|>final <|constrain|>json<|message|>{}", [Text("{}")]),
    (f"{HM}{HM}{PREAMBLE}a{NEXT}{FINAL}b", [Thought("hm\nhm"), Text("a\nb")]),
    (
        f"{HM}{PREAMBLE}a{NEXT}" + call("add", '{"n":  12}<|call|>'),
        [Thought("hm"), Text("a"), *ADD],
    ),
    (
        call("add", '{"n":  12}') + NEXT + call("now", "<|call|>"),
        [*ADD, Call("now"), Arguments("{}")],
    ),
    (call("add", '{"s": "<|end|>"} x'), [Call("add"), Arguments('{"s": "<|end|>"}')]),
    ("<|channel|>analysis to=browser.open code<|message|>{}<|call|>", [Thought("{}")]),
    ("<|channel|>commentary to=python<|message|>1 + 1", [Thought("1 + 1")]),
    ("<|channel|>commentary to=assistant<|message|>a", [Text("a")]),
    (f"{THOUGHT}hm{FINAL}a<|message|>b<|end|> c", [Thought("hm"), Text("ab c")]),
    (f"{HM}<|channel|>final a < b<|return|>", [Thought("hm"), Text("a < b")]),
    (" no header", [Text(" no header")]),
    (f"{HM}<|channel|>commentary to=functions.ad", [Thought("hm")]),
]


@pytest.mark.parametrize(("text", "parts"), REPLIES)
def test_every_cut_gives_the_same_parts(text, parts):
    for pieces in cuts(text):
        assert parse(pieces, Harmony(), "possible") == (parts, True)


@pytest.mark.parametrize("header", CALL_HEADERS + ODD_HEADERS)
@pytest.mark.parametrize(("before", "parts"), [("", []), (HM, [Thought("hm")])])
def test_a_call_is_found_under_any_header_and_streams(header, before, parts):
    text = before + header.format("add") + '{"n":  12}'
    for pieces in cuts(text):
        assert parse(pieces, Harmony(), "possible") == (parts + ADD, True)
    parser = ReplyParser(Harmony(), "possible", samples.TOOLS)
    assert parser.feed(text[:-2]) == [*parts, Call("add"), Arguments('{"n":  1')]


@pytest.mark.parametrize(("stage", "first"), [("open", [Thought("a"), Text("b")]), ("off", None)])
def test_the_parse_starts_where_the_prompt_left_off(stage, first):
    assert parse(f"a{NEXT}{FINAL}b", Harmony(), stage) == (first or [Text("a\nb")], True)


@pytest.mark.parametrize("arguments", ['{"n": 1', "n < 1", "<n>"])
@pytest.mark.parametrize("end", ["", "<|call|>"])
def test_broken_arguments_come_out_as_they_are_and_are_not_whole(arguments, end):
    parts = [Call("add"), Arguments(arguments)]
    assert parse(call("add", arguments + end), Harmony(), "possible") == (parts, False)


def test_a_call_with_no_tools_on_offer_is_not_for_the_user():
    assert parse(call("add", "{}"), Harmony(), "possible", ()) == ([Thought("{}")], True)


def test_damaged_replies_parse_alike_however_they_are_cut_and_leak_no_mark():
    rng = random.Random(0)
    scraps = [*MARKS, *' \n<"{}', "<|", "to=", "functions.", "final", "analysis", FINAL, NEXT]
    for _ in range(2000):
        tokens = re.findall(r"(?s)<\|\w+\|>|.", rng.choice(REPLIES)[0])
        for _ in range(rng.randint(1, 4)):
            at = rng.randint(0, len(tokens))
            tokens[at : at + rng.choice([0, 0, 1, 9, 99])] = [rng.choice(scraps)]
        reply = "".join(tokens)
        options = Harmony(), rng.choice(["off", "possible", "open"])
        parts, whole = parse([reply], *options)
        assert parse(reply, *options) == (parts, whole), reply
        said = [part.text for part in parts if isinstance(part, Text | Thought)]
        assert not any(mark in text for mark in MARKS for text in said), reply


@pytest.mark.parametrize("head", [FINAL, "<|channel|>", call("add", "")])
@pytest.mark.parametrize("unit", ["a <|", "<|channel|>final "])
@pytest.mark.usefixtures("uncollected")
def test_time_is_linear_in_the_reply(head, unit):
    def seconds(count):
        start = time.process_time()
        parse([head, *[unit] * count], Harmony(), "possible")
        return time.process_time() - start

    assert seconds(16_000) < 50 * seconds(1000) + 0.3


@pytest.fixture(scope="module")
def model():
    return Model(Harmony(), special=True)


def matcher_for(model, source, stage="possible", budget=None):
    matcher = LLMatcher(model.tokenizer, with_thought(source, stage, budget), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def allows(model, source, text, **options):
    return model.accepts(matcher_for(model, source, **options), model.encode(text))


@pytest.mark.parametrize("otherwise", [None, ANSWER])
def test_whatever_is_allowed_is_a_valid_call_or_answer(model, otherwise):
    matcher, found = matcher_for(model, of_calls(TOOLS, otherwise)), set()
    schemas = {tool.name: tool.parameters or {"const": {}} for tool in TOOLS}
    for seed in range(60):
        text = model.write(matcher, seed, favourites=[*b'"}', model.ids["<|end|>"]])
        parts, whole = parse([text], Harmony(), "possible", TOOLS)
        *called, last = (part for part in parts if not isinstance(part, Thought))
        assert whole and [type(part) for part in called] == [Call] * isinstance(last, Arguments)
        jsonschema.validate(json.loads(last.text), schemas[called[0].name] if called else ANSWER)
        found.add(called[0].name if called else None)
    assert found == schemas.keys() | ({None} if otherwise else set())


@pytest.mark.parametrize("header", CALL_HEADERS)
@pytest.mark.parametrize("before", ["", HM, f"{HM}{PREAMBLE}so{NEXT}"])
def test_beside_free_text_only_strict_schemas_bind(model, header, before):
    source = of_calls(TOOLS, "text")
    assert allows(model, source, before + header.format("flag") + '{"on": true}')
    assert allows(model, source, before + header.format("now") + '{"any": 1}')
    assert allows(model, source, f"{before}{FINAL}any text")
    assert not allows(model, source, before + header.format("flag") + '{"on": 1}')


@pytest.mark.parametrize(
    ("form", "good"),
    [
        ({"json": ANSWER}, '{ "note": "a" }'),
        ({"regex": "[ab]*"}, ""),
        ({"choice": ["a", "ab"]}, "ab"),
        ({"grammar": 'root ::= "a" root?'}, "aa"),
        ({"grammar": 'start: final "b"\nfinal: "a"\n%ignore " "'}, "a b"),
    ],
)
def test_any_form_binds_the_final_answer_alone(model, form, good):
    source = grammar_source(StructuredOutputsParams(**form))
    assert allows(model, source, HM + FINAL + good) and allows(model, source, FINAL + good)
    assert allows(model, source, f"hm{NEXT}{FINAL}{good}", stage="open")
    for bad in good, HM, f"{HM}{FINAL}x", HM + PREAMBLE + good:
        assert not allows(model, source, bad)


@pytest.mark.parametrize("ending", [f"{FINAL}a", call("any", "{}")])
def test_a_budget_bounds_the_one_thought(model, ending):
    assert allows(model, None, HM + ending, budget=2)
    assert allows(model, None, HM + ending, budget=10**30)
    assert allows(model, None, NEXT + ending, stage="open", budget=0)
    for budget, thought in (1, HM), (0, HM), (9, HM + HM):
        assert not allows(model, None, thought + ending, budget=budget)


@pytest.mark.parametrize("name", ["a b", "a<b"])
def test_a_name_that_a_header_cannot_hold_is_refused(name):
    with pytest.raises(FerruleError, match="cannot write the tool name"):
        of_calls([Tool(name)], None)
