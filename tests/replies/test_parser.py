"""Replies become thoughts, text and calls, wherever they are cut."""

import json
import random
import time

import pytest

from ferrule.replies import Arguments, Call, ReplyParser, Tagged, Text, Thought
from tests.replies.samples import CALL, CALLS, END_CALL, END_CALLS, FORMATS, SEP, TOOLS, parse

ADD = [Call("add"), Arguments('{"n":  12}')]
NOW = [Call("now"), Arguments("{}")]
ADD_JSON, NOW_JSON = '{"name": "add", "arguments": {"n":  12}}', '{"name": "now"}'
LLAMA_ADD = ADD_JSON.replace("arguments", "parameters")


def tagged(call):
    return f"<tool_call>\n{call}\n</tool_call>"


def fenced(name, arguments):
    return f"{CALL}function{SEP}{name}\n```json\n{arguments}\n```{END_CALL}"


def cuts(text):
    yield from ([text[:at], text[at:]] for at in range(len(text) + 1))
    yield list(text)


TWO_CALLS = [
    ("hermes", f"{tagged(ADD_JSON)}\n{tagged(NOW_JSON)}\n"),
    ("hermes", f"<tool_call>{ADD_JSON}<tool_call>{NOW_JSON}"),
    ("llama", f"{LLAMA_ADD}; {NOW_JSON}"),
    ("llama", f"\n<|python_tag|>{ADD_JSON}\n{NOW_JSON};"),
    ("llama", f'{LLAMA_ADD}<|python_tag|>{{"type": "function", "name": "now"}}'),
    ("mistral", f'[TOOL_CALLS] [{ADD_JSON}, {{"name": "now", "id": "a1b2c3d4e"}}]'),
    ("mistral", '[TOOL_CALLS]add[ARGS]{"n":  12}[TOOL_CALLS]now[ARGS]{}'),
    ("mistral", '[TOOL_CALLS]add[CALL_ID]a1b2c3d4e[ARGS]{"n":  12}[TOOL_CALLS]now{}'),
    ("v3", CALLS + fenced("add", '{"n":  12}') + "\n" + fenced("now", "") + END_CALLS),
    ("v31", f'{CALLS}{CALL}add{SEP}{{"n":  12}}{END_CALL}{CALL}now{SEP}{END_CALL}{END_CALLS}'),
]


@pytest.mark.parametrize(("format", "text"), TWO_CALLS)
def test_f20_every_cut_gives_the_same_two_calls(format, text):
    for pieces in cuts(text):
        assert parse(pieces, format) == (ADD + NOW, True)


@pytest.mark.parametrize(("format", "text"), TWO_CALLS)
def test_single_reports_only_the_first_call(format, text):
    assert parse(text, format, single=True) == (ADD, True)


@pytest.mark.parametrize(("format", "text"), TWO_CALLS)
def test_calls_follow_a_thought_and_are_only_thought_inside_one(format, text):
    reply = f"<think>{text.strip()}</think>\n\n{text}"
    assert parse(reply, format, "possible") == ([Thought(text.strip()), *ADD, *NOW], True)


@pytest.mark.parametrize(("format", "text"), TWO_CALLS)
def test_a_reply_that_stops_anywhere_is_whole_only_with_valid_arguments(format, text):
    for end in range(len(text)):
        parts, whole = parse([text[:end]], format)
        arguments = [part.text for part in parts if isinstance(part, Arguments)]
        if whole:
            assert len(arguments) == sum(isinstance(part, Call) for part in parts)
            assert all(isinstance(json.loads(each), dict) for each in arguments)


@pytest.mark.parametrize(("format", "text"), TWO_CALLS)
def test_names_and_arguments_come_out_as_soon_as_they_are_written(format, text):
    parser = ReplyParser(Tagged(FORMATS[format]), "off", TOOLS)
    assert parser.feed(text[: text.index("12")]) == [Call("add"), Arguments('{"n":  ')]
    assert parser.feed("1") == [Arguments("1")]


@pytest.mark.parametrize(
    ("thinking", "text", "parts"),
    [
        ("possible", " \n<think>\na\n\nb\n</think>\n\n c\n", [Thought("a\n\nb"), Text(" c\n")]),
        ("possible", "<think>\n\n</think>\n\nc", [Text("c")]),
        ("possible", " \n<thin c", [Text(" \n<thin c")]),
        ("possible", "c <think>a</think>", [Text("c <think>a</think>")]),
        ("possible", "<think>a\n</thi", [Thought("a\n</thi")]),
        ("possible", "\n", [Text("\n")]),
        ("open", "\na </think>b</think>", [Thought("a "), Text("b</think>")]),
        ("open", "a", [Thought("a")]),
        ("open", "", []),
        ("off", "<think>a</think>", [Text("<think>a</think>")]),
    ],
)
@pytest.mark.parametrize("format", [None, "hermes", "llama"])
def test_a_thought_is_parted_from_the_answer(format, thinking, text, parts):
    for pieces in cuts(text):
        assert parse(pieces, format, thinking) == (parts, True)


@pytest.mark.parametrize(
    ("call", "arguments"),
    [
        ('{"arguments": {"name": "now"}, "name": "add"}', '{"name": "now"}'),
        ('{"id": [1, {"a": "}"}], "name": "add", "x": -1.5, "parameters": {}}', "{}"),
        ('{"name": "\\u0061dd", "arguments": null}', "{}"),
        ('{"name": "add", "arguments": " "}', "{}"),
        (r'{"name": "add", "arguments": "{\"s\": \"\\n\ud83d\ude00\"}"}', '{"s": "\\n\U0001f600"}'),
        (r'{"arguments": "{\"s\": \"\ud83d \q\"}", "name": "add"}', '{"s": "\ufffd \\q"}'),
        (r'{"name":"add","arguments":{"s":"</tool_call>\"}\\"}}', r'{"s":"</tool_call>\"}\\"}'),
        ('{"name": "add", "arguments": {"a": {"b": [1]}}', '{"a": {"b": [1]}}'),
    ],
)
def test_arguments_are_found_however_a_call_is_written(call, arguments):
    for pieces in cuts(tagged(call)):
        assert parse(pieces, "hermes") == ([Call("add"), Arguments(arguments)], True)


@pytest.mark.parametrize(
    ("format", "text"),
    [
        (None, tagged(ADD_JSON)),
        ("hermes", " a < b \n\n<tool_ca"),
        ("hermes", "Write \n<tool_call> and then\n</tool_call> "),
        ("hermes", tagged('{"arguments": {"n": 1}}')),
        ("hermes", tagged('{"name": 3}')),
        ("hermes", '<tool_call>{"name": "ad'),
        ("llama", ' {"name": "Ada", "parameters": {}}\n'),
        ("llama", '{"age": 3, "name": "add"}'),
        ("llama", f"For example {LLAMA_ADD}"),
        ("llama", "<|python_tag|>print(1)"),
        ("mistral", "[TOOL_CALLS] is what comes before {"),
        ("mistral", "[TOOL_CALLS][]"),
        ("mistral", "[TOOL_CALLS]add\nlater"),
        ("v3", f"{CALLS}{CALL}function{SEP}ad"),
        ("v31", f"{CALLS} nothing {END_CALLS}"),
    ],
)
def test_what_is_no_call_passes_through_unchanged(format, text):
    for pieces in cuts(text):
        assert parse(pieces, format, "possible") == ([Text(text)], True)


@pytest.mark.parametrize(
    ("text", "parts", "whole"),
    [
        (f"One. \n{tagged(ADD_JSON)}\n Two. ", [Text("One."), *ADD, Text("Two. ")], True),
        (f"<tool_call>\n{tagged(ADD_JSON)}", [Text("<tool_call>"), *ADD], True),
        (f"<tool_call>{ADD_JSON}\n</tool_c", ADD, True),
        ('<tool_call>{"name": "add", "argu', [Call("add")], False),
        ('<tool_call>{"name": "add", "arguments": {"\\', [Call("add"), Arguments('{"\\')], False),
        (f'{tagged(ADD_JSON)}<tool_call>{{"na', [*ADD, Text('<tool_call>{"na')], False),
        (
            tagged('{"name": "add", "arguments": {"n": 1') + tagged(NOW_JSON),
            [Call("add"), Arguments('{"n": 1\n'), *NOW],
            False,
        ),
    ],
)
def test_text_and_broken_calls_leave_the_calls_beside_them_alone(text, parts, whole):
    for pieces in cuts(text):
        assert parse(pieces, "hermes") == (parts, whole)


def test_a_json_answer_streams_once_it_cannot_be_a_call():
    parser = ReplyParser(Tagged(FORMATS["llama"]), "off", TOOLS)
    assert parser.feed('{"age": 3') == [Text('{"age": 3')]


@pytest.mark.parametrize(("format", "text"), TWO_CALLS)
def test_f20_damaged_replies_parse_alike_however_they_are_cut(format, text):
    rng = random.Random(0)
    scraps = [*'{}[]",:;\\ \n<`x', "\\ud83d", "null", "<think>", "</think>", '"name"']
    scraps += FORMATS[format].markers
    for _ in range(400):
        reply = text
        for _ in range(rng.randint(1, 4)):
            at = rng.randint(0, len(reply))
            reply = reply[:at] + rng.choice(scraps) + reply[at + rng.choice([0, 0, 1, 9, 99]) :]
        options = (format, rng.choice(["off", "possible", "open"]), TOOLS, rng.random() < 0.3)
        ends = sorted(rng.choices(range(len(reply) + 1), k=12))
        pieces = [reply[a:b] for a, b in zip([0, *ends], [*ends, None], strict=True)]
        parts, whole = parse([reply], *options)
        assert parse(pieces, *options) == parse(reply, *options) == (parts, whole)
        if options[1] == "off" and not any(isinstance(part, Call) for part in parts):
            assert parts == [Text(reply)]


@pytest.mark.parametrize(
    ("head", "unit"),
    [
        ('<tool_call>{"name": "add", "arguments": {"s": "', 'ab\\"c'),
        ('<tool_call>{"name": "add", "arguments": "', "a\\n"),
        ('<tool_call>{"arguments": ', '{"a":['),
        ("a", " \n"),
        ("", "<tool_call>{ "),
        ("", tagged(NOW_JSON)),
    ],
)
@pytest.mark.parametrize("piece_size", [5, 10**6])
@pytest.mark.usefixtures("uncollected")
def test_time_is_linear_in_the_reply(head, unit, piece_size):
    def seconds(size):
        text = head + unit * (size // len(unit))
        start = time.process_time()
        parse([text[at : at + piece_size] for at in range(0, len(text), piece_size)], "hermes")
        return time.process_time() - start

    assert seconds(160_000) < 50 * seconds(10_000) + 0.3
