"""A model that writes Harmony, through each API's own client."""

import functools
import json

import openai
import pytest

from ferrule import FerruleError
from ferrule.replies import choose_format
from ferrule.server.config import ServiceConfig
from ferrule.server.conversations import Conversations
from tests.server.test_chat import ADD, AS_FLAG, NOW, ask, calls_of, thought_and_answer, user
from tests.support import internals, start
from tests.support.harmony import FINAL, NEXT, PREAMBLE, THOUGHT, call
from tests.support.puppet import say
from tests.support.serving import MODEL, PUPPET, Server

__all__ = ["ask"]

HM = f"{THOUGHT}hm{NEXT}"
ADDS = call("add", '{"a": 42}')
AFTER_TWO_CALLS = (
    "<|start|>system<|message|>effort high<|end|>"
    "<|start|>developer<|message|>be brief<|end|>"
    "<|start|>developer<|message|>add:<|end|><|start|>developer<|message|>now:<|end|>"
    "<|start|>user<|message|>go<|end|>"
    f"<|start|>assistant{THOUGHT}hm\nso{NEXT}"
    ' to=functions.add<|channel|>commentary<|message|>{"a": 1}<|call|>'
    f"<|start|>functions.add<|message|>one{NEXT}"
    " to=functions.now<|channel|>commentary<|message|>{}<|call|>"
    f"<|start|>functions.now<|message|>noon{NEXT}"
)


@pytest.fixture(scope="module")
def server(harmonist):
    with Server(harmonist, *PUPPET, "--enable-log-requests") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def client(server):
    return server.openai()


def test_the_summary_names_the_format(server):
    assert "tool calls: Harmony format; reasoning: Harmony format" in server.log


@pytest.mark.parametrize("extra", [{}, {"skip_special_tokens": False}])
def test_channels_are_parted_and_only_return_stops(ask, extra):
    completion = ask(say(f"{HM}{FINAL}yes<|return|>more"), extra_body=extra)
    assert thought_and_answer(completion) == ("hm", "yes")
    assert completion.choices[0].finish_reason == "stop"
    assert completion.usage.completion_tokens_details.reasoning_tokens == 13


def test_a_preamble_is_content_and_a_call_stops(ask):
    completion = ask(say(f"{PREAMBLE}so{NEXT}{ADDS}<|call|>{FINAL}more"), tools=[ADD, NOW])
    (choice,) = completion.choices
    assert (choice.message.content, calls_of(choice)) == ("so", [("add", {"a": 42})])
    assert choice.finish_reason == "tool_calls"
    assert completion.usage.completion_tokens_details.reasoning_tokens == 0


@pytest.mark.parametrize(
    ("choice", "said", "names"),
    [
        ("required", f"{FINAL}no", ["add"]),
        ("required", f"{ADDS}<|call|>", ["add"]),
        ("none", ADDS, []),
    ],
)
def test_tool_choice_binds_after_the_thought(ask, choice, said, names):
    completion = ask(say(HM + said), tools=[ADD], tool_choice=choice, max_tokens=200)
    assert [name for name, _ in calls_of(completion.choices[0])] == names
    thought, answer = thought_and_answer(completion)
    assert thought == "hm" and bool(answer) == (not names)


def test_a_named_tool_is_the_one_called(ask):
    (choice,) = ask(say(HM + ADDS), tools=[ADD, NOW], tool_choice=NOW).choices
    assert (calls_of(choice), choice.finish_reason) == ([("now", {})], "tool_calls")


@pytest.mark.parametrize("tools", [openai.omit, [ADD]])
def test_a_schema_binds_only_the_final_answer(ask, tools):
    completion = ask(say(f"{HM}{FINAL}not JSON"), response_format=AS_FLAG, tools=tools)
    thought, answer = thought_and_answer(completion)
    assert thought == "hm" and json.loads(answer).keys() == {"ok"}


def test_a_budget_ends_the_thought_and_leaves_calls_free(ask):
    # The puppet's script runs on while it is overruled, one character to a token.
    said = f"{THOUGHT}0123{'x' * 11}{ADDS}"
    completion = ask(say(said), tools=[ADD], extra_body={"thinking_token_budget": 4})
    assert thought_and_answer(completion)[0] == "0123"
    assert calls_of(completion.choices[0]) == [("add", {"a": 42})]


def test_no_effort_means_no_thought(ask):
    said = say(f"{HM}{FINAL}yes")
    thought, answer = thought_and_answer(ask(said, reasoning_effort="none", max_tokens=60))
    assert thought is None and answer


def test_a_template_may_open_the_thought(ask):
    extra = {"chat_template_kwargs": {"opening": THOUGHT}}
    completion = ask(
        say(f'hm{NEXT}{FINAL}{{"ok":true}}'), response_format=AS_FLAG, extra_body=extra
    )
    assert thought_and_answer(completion) == ("hm", '{"ok":true}')


def test_an_answer_is_continued_but_not_by_a_call(client):
    messages = [*user(say("ish<|return|>")), {"role": "assistant", "content": "fin"}]
    options = {"model": MODEL, "messages": messages, "extra_body": {"continue_final_message": True}}
    assert thought_and_answer(client.chat.completions.create(**options)) == (None, "ish")
    with pytest.raises(openai.BadRequestError, match="no call can follow"):
        client.chat.completions.create(**options, tools=[ADD], tool_choice="required")


def test_responses_and_messages_have_the_same_parts(server, client):
    said = say(f"{HM}{PREAMBLE}so{NEXT}{ADDS}<|call|>")
    tool = {"type": "function", **ADD["function"]}
    thought, text, called = client.responses.create(model=MODEL, input=said, tools=[tool]).output
    assert (thought.content[0].text, text.content[0].text) == ("hm", "so")
    assert (called.name, called.arguments) == ("add", '{"a": 42}')

    tools = [{"name": "add", "input_schema": tool["parameters"]}]
    options = {"model": MODEL, "messages": user(said), "tools": tools, "max_tokens": 200}
    with server.anthropic().messages.stream(**options) as stream:
        reply = stream.get_final_message()
    thought, text, called = reply.content
    assert (thought.thinking, text.text, called.input) == ("hm", "so", {"a": 42})
    assert reply.stop_reason == "tool_use"


CALLS = [("1", "add", '{"a": 1}', "one"), ("2", "now", "{}", "noon")]
HISTORIES = {
    "/v1/chat/completions": {
        "messages": [
            {"role": "system", "content": "be brief"},
            *user("go"),
            {
                "role": "assistant",
                "reasoning": "hm",
                "content": "so",
                "tool_calls": [
                    {"id": id_, "function": {"name": name, "arguments": arguments}}
                    for id_, name, arguments, _ in CALLS
                ],
            },
            *({"role": "tool", "tool_call_id": c[0], "content": c[3]} for c in reversed(CALLS)),
        ],
        "tools": [ADD, NOW],
        "reasoning_effort": "high",
        "max_tokens": 1,
    },
    "/v1/responses": {
        "instructions": "be brief",
        "input": [
            *user("go"),
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "hm"}]},
            {"role": "assistant", "content": "so"},
            *(
                {"type": "function_call", "call_id": id_, "name": name, "arguments": arguments}
                for id_, name, arguments, _ in CALLS
            ),
            *({"type": "function_call_output", "call_id": c[0], "output": c[3]} for c in CALLS),
        ],
        "tools": [{"type": "function", "name": c[1]} for c in CALLS],
        "reasoning": {"effort": "high"},
        "max_output_tokens": 1,
    },
    "/v1/messages": {
        "system": "be brief",
        "messages": [
            *user("go"),
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "hm"},
                    {"type": "text", "text": "so"},
                    *(
                        {"type": "tool_use", "id": id_, "name": name, "input": json.loads(given)}
                        for id_, name, given, _ in CALLS
                    ),
                ],
            },
            *user([{"type": "tool_result", "tool_use_id": c[0], "content": c[3]} for c in CALLS]),
        ],
        "tools": [{"name": c[1], "input_schema": {}} for c in CALLS],
        "output_config": {"effort": "high"},
        "max_tokens": 1,
    },
}


@pytest.mark.parametrize("path", HISTORIES)
def test_a_history_with_thoughts_and_calls_suits_the_template(server, path):
    response = server.http.post(path, json=HISTORIES[path] | {"request_id": path})
    assert response.status_code == 200, response.text
    assert f"Request {path!r}: {AFTER_TWO_CALLS!r}" in server.log


def test_vllms_parser_names_are_taken_where_they_are_true(harmonist, assistant):
    def conversations(intake, name):
        choose = functools.partial(choose_format, name)
        return Conversations(intake, ServiceConfig(tool_call_parser=name), None, choose)

    intake = internals.intake(start(harmonist, reasoning_parser="openai_gptoss"))
    assert conversations(intake, "openai").is_harmony
    with pytest.raises(FerruleError, match="'hermes' does not suit a model that is read as"):
        conversations(intake, "hermes")
    with pytest.raises(FerruleError, match="'openai' does not suit a model that is not read as"):
        conversations(internals.intake(start(assistant)), "openai")
    with pytest.raises(FerruleError, match=r"'openai_gptoss' needs <\|start\|>"):
        start(assistant, reasoning_parser="openai_gptoss")
