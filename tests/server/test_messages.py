"""/v1/messages and its count of tokens, through Anthropic's own client."""

import itertools
import json

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from tests.server.test_chat import ADD as CHAT_ADD
from tests.server.test_chat import FLAG, TWO_CALLS, user
from tests.support.puppet import say
from tests.support.serving import MODEL, PUPPET, Server

ADD = {"name": "add", "input_schema": CHAT_ADD["function"]["parameters"]}
NOW = {"name": "now", "description": "The time.", "input_schema": {"type": "object"}}
AS_FLAG = {"format": {"type": "json_schema", "schema": FLAG}}
EVERY_KIND = say(f"<think>hm</think>naïve 🙂\n{TWO_CALLS}")
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
SALTS = map(str, itertools.count())


@pytest.fixture(scope="module")
def client(server):
    return server.anthropic()


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    """The message for a text or a history. A stream is put together by the client's own code."""

    def ask(given, **options):
        messages = user(given) if isinstance(given, str) else given
        options = {"model": MODEL, "messages": messages, "max_tokens": 300, **options}
        if request.param == "whole":
            return client.messages.create(**options)
        with client.messages.stream(**options) as stream:
            return stream.get_final_message()

    return ask


def blocks_of(message):
    fields = {"text": ["text"], "thinking": ["thinking"], "tool_use": ["name", "input"]}
    return [(b.type, *(getattr(b, name) for name in fields[b.type])) for b in message.content]


def events_of(response):
    """Each is named as its type."""
    events = []
    for chunk in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = chunk.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def is_prompt(server, path, body, chat):
    """Whether `body` has the prompt of the chat completion `chat`: its length, and its cache."""
    salt = {"cache_salt": f"prompt {next(SALTS)}", "max_tokens": 1, "max_output_tokens": 1}
    server.http.post("/v1/chat/completions", json=chat | salt).raise_for_status()
    expected = server.http.post("/v1/chat/completions", json=chat | salt).json()["usage"]
    usage = server.http.post(path, json=body | salt).raise_for_status().json()["usage"]
    read = usage.get("cache_read_input_tokens", 0)
    cached = read or usage.get("input_tokens_details", {}).get("cached_tokens")
    return (usage["input_tokens"] + read, cached) == (
        expected["prompt_tokens"],
        expected["prompt_tokens_details"]["cached_tokens"],
    )


def test_thoughts_text_and_calls_are_blocks_in_order(ask):
    message = ask(EVERY_KIND, tools=[ADD, NOW])
    assert blocks_of(message) == [
        ("thinking", "hm"),
        ("text", "naïve 🙂"),
        ("tool_use", "add", {"a": 42}),
        ("tool_use", "now", {}),
    ]
    assert message.stop_reason == "tool_use"
    assert message.content[0].signature and message.content[2].id != message.content[3].id
    assert message.usage.output_tokens_details.thinking_tokens == 4


def test_the_stream_has_the_apis_events_and_adds_up_to_the_whole_message(server, client):
    body = {"model": MODEL, "messages": user("<slow>" + EVERY_KIND), "max_tokens": 300}
    body["tools"] = [ADD, NOW]
    raw = server.http.post("/v1/messages", json=body | {"cache_salt": "raw"}).json()
    whole = Message.model_validate(raw, strict=True).model_dump(exclude_none=True)
    with client.messages.stream(**body, extra_body={"cache_salt": "helper"}) as stream:
        streamed = stream.get_final_message().model_dump(exclude_none=True)
    for each in whole, streamed, *whole["content"], *streamed["content"]:
        each.pop("id", None)
    assert streamed == whole

    events = events_of(server.http.post("/v1/messages", json=body | {"stream": True}))
    pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(events, strict=True)
    steps = [key for key, _ in itertools.groupby((e["type"], e.get("index")) for e in events)]
    blocks = [(f"content_block_{s}", i) for i in range(4) for s in ("start", "delta", "stop")]
    ends = [("message_delta", None), ("message_stop", None)]
    assert steps == [("message_start", None), *blocks, *ends]
    assert events[0]["message"]["content"] == []
    assert events[0]["message"]["usage"]["cache_read_input_tokens"] > 0


@pytest.mark.parametrize(
    ("options", "text", "reason", "sequence"),
    [
        ({}, "xyz.zy", "end_turn", None),
        ({"max_tokens": 2}, "xy", "max_tokens", None),
        ({"stop_sequences": ["q", "z.", ""]}, "xy", "stop_sequence", "z."),
    ],
)
def test_the_stop_reason_says_what_ended_the_answer(ask, options, text, reason, sequence):
    message = ask(say("xyz.zy"), **options)
    assert blocks_of(message) == [("text", text)]
    assert (message.stop_reason, message.stop_sequence) == (reason, sequence)


def test_an_empty_answer_has_no_block(ask):
    assert ask(say("")).content == []


def test_a_tool_loop_feeds_the_reply_back(ask, client):
    first = ask(EVERY_KIND, tools=[ADD, NOW])
    results = [
        {"type": "tool_result", "tool_use_id": block.id, "content": say("43")}
        for block in first.content[2:]
    ]
    history = [*user(EVERY_KIND), {"role": "assistant", "content": first.content}, *user(results)]
    second = ask(history, tools=[ADD, NOW])
    assert (blocks_of(second), second.stop_reason) == ([("text", "43")], "end_turn")
    count = client.messages.count_tokens(model=MODEL, messages=history, tools=[ADD, NOW])
    assert count.input_tokens == second.usage.input_tokens + second.usage.cache_read_input_tokens


def test_an_agents_history_makes_the_prompt_of_the_same_chat(server):
    def text(text):
        return {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}

    made = [
        {"type": "redacted_thinking", "data": "?"},
        {"type": "thinking", "thinking": "hm", "signature": "theirs"},
        text("so"),
        {"type": "tool_use", "id": "1", "name": "add", "input": {"a": 42}},
        {"type": "tool_use", "id": "2", "name": "add", "input": {}},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "1", "content": [text("4"), text("3")]},
        {"type": "tool_result", "tool_use_id": "2", "content": "no a", "is_error": True},
        text("go on"),
    ]
    reminder = {"role": "system", "content": "a reminder, long enough to fill the last block"}
    body = {
        "system": [text("x-anthropic-billing-header: cch=1f2e;"), text("be"), text("brief")],
        "messages": [
            *user("a"),
            *user([text("b")]),
            {"role": "assistant", "content": made},
            *user(results),
            reminder,
        ],
        "tools": [ADD | {"cache_control": {"type": "ephemeral"}}],
        "metadata": {"user_id": "u"},
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    calls = [{"function": {"name": "add", "arguments": each}} for each in ({"a": 42}, {})]
    messages = [
        {"role": "system", "content": "be\nbrief"},
        *user("a\nb"),
        {"role": "assistant", "content": "so", "reasoning": "hm", "tool_calls": calls},
        {"role": "tool", "content": "4\n3"},
        {"role": "tool", "content": "Error: no a"},
        *user("go on"),
        reminder,
    ]
    chat = {"messages": messages, "tools": [CHAT_ADD]}
    assert is_prompt(server, "/v1/messages?beta=true", body, chat)


def test_a_last_assistant_message_is_continued(ask, server):
    history = [*user(say(" sat")), {"role": "assistant", "content": "the cat"}]
    assert blocks_of(ask(history)) == [("text", " sat")]
    chat = {"messages": history, "continue_final_message": True}
    assert is_prompt(server, "/v1/messages", {"messages": history}, chat)
    empty = [*user("x" * 40), {"role": "assistant", "content": ""}]
    assert is_prompt(server, "/v1/messages", {"messages": empty}, {"messages": empty[:1]})


@pytest.mark.parametrize(
    ("choice", "said", "names"),
    [
        ({"type": "auto", "disable_parallel_tool_use": True}, TWO_CALLS, ["add"]),
        ({"type": "none"}, TWO_CALLS, []),
        ({"type": "any"}, "\nno", ["add"]),
        ({"type": "tool", "name": "add"}, "\nno", ["add"]),
    ],
)
def test_tool_choice_decides_the_calls(ask, choice, said, names):
    tools = [ADD] if choice["type"] == "any" else [NOW, ADD]
    message = ask(say(said), tools=tools, tool_choice=choice, extra_body={"temperature": 0})
    assert [block.name for block in message.content if block.type == "tool_use"] == names
    assert message.stop_reason == ("tool_use" if names else "end_turn")


def test_a_strict_tool_holds_the_input(ask):
    said, greedy = say(TWO_CALLS.replace("42", '"x"')), {"temperature": 0}
    message = ask(said, tools=[ADD | {"strict": True}], extra_body=greedy)
    assert isinstance(message.content[0].input["a"], int)


def test_the_input_of_a_call_that_is_cut_short_is_an_object(ask):
    message = ask(say(TWO_CALLS), tools=[ADD], max_tokens=35)
    assert (blocks_of(message), message.stop_reason) == (
        [("tool_use", "add", {"INVALID_JSON": '{"a"'})],
        "max_tokens",
    )


@pytest.mark.parametrize("arguments", ["{a: 42}", "[42]", '{"a": 1e999}', '{"a": "\\ud800"}'])
def test_the_input_of_a_garbled_call_is_an_object(ask, arguments):
    message = ask(say(TWO_CALLS.replace('{"a": 42}', arguments)), tools=[ADD, NOW])
    assert blocks_of(message) == [
        ("tool_use", "add", {"INVALID_JSON": arguments}),
        ("tool_use", "now", {}),
    ]


def test_thinking_has_a_budget_or_is_turned_off(ask):
    message = ask(say("<think>0123456789"), thinking={"type": "enabled", "budget_tokens": 4})
    assert blocks_of(message) == [("thinking", "0123"), ("text", "56789")]
    message = ask(say("<think>hm</think>yes"), thinking={"type": "disabled"})
    assert [block.type for block in message.content] == ["text"]


def test_a_model_that_does_not_think_may_be_asked_to(assistant):
    with Server(assistant, *PUPPET, "--reasoning-parser", "none") as server:
        message = server.anthropic().messages.create(
            model=MODEL,
            messages=user(say("yes")),
            max_tokens=2048,
            thinking={"type": "enabled", "budget_tokens": 1024},
        )
    assert blocks_of(message) == [("text", "yes")]


def test_a_schema_binds_the_answer(ask):
    message = ask(say("{x"), output_config=AS_FLAG, extra_body={"temperature": 0})
    assert json.loads(message.content[0].text).keys() == {"ok"}


def test_top_k_of_one_is_greedy(ask):
    greedy, narrow = (
        blocks_of(ask("a", max_tokens=8, extra_body=extra))
        for extra in ({"temperature": 0}, {"top_k": 1})
    )
    assert greedy == narrow


def test_input_tokens_leave_out_those_read_from_the_cache(ask):
    salt = {"cache_salt": f"usage {next(SALTS)}"}
    cold, warm = (ask("x" * 100, max_tokens=1, extra_body=salt).usage for _ in range(2))
    assert (cold.cache_read_input_tokens, warm.cache_read_input_tokens) == (0, 112)
    assert (warm.input_tokens, warm.output_tokens) == (cold.input_tokens - 112, 1)


def test_a_failure_in_a_stream_makes_the_client_raise(client):
    messages, pieces = user("<slow>" + say("abcde<fail>")), []
    with (
        pytest.raises(anthropic.APIStatusError, match="as the prompt asked") as failure,
        client.messages.stream(model=MODEL, messages=messages, max_tokens=9) as stream,
    ):
        for piece in stream.text_stream:
            pieces.append(piece)
    assert "".join(pieces).startswith("abc")
    assert failure.value.body["error"]["type"] == "api_error"


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "assistant", "content": []}]}, "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": user([IMAGE])}, "messages[0].content[0].type"),
        (
            {"messages": user([{"type": "tool_result", "tool_use_id": "1", "content": [IMAGE]}])},
            "messages[0].content[0].content[0].type",
        ),
        ({"messages": user("x" * 5000)}, "messages"),
        ({"system": [IMAGE]}, "system[0].type"),
        ({"max_tokens": None}, "max_tokens"),
        ({"n": 2}, "n"),
        ({"top_k": -2}, "top_k"),
        ({"stop_sequences": ["a"] * 65}, "stop_sequences"),
        ({"tools": [{"name": "web_search", "type": "web_search_20250305"}]}, "tools[0].type"),
        ({"tools": [ADD | {"name": "x" * 257}]}, "tools[0].name"),
        ({"tools": [NOW] * 1025}, "tools"),
        ({"tools": [ADD], "tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"tool_choice": {"type": "tool", "name": "add"}}, "tool_choice"),
        ({"thinking": {"type": "enabled", "budget_tokens": -1}}, "thinking.budget_tokens"),
        ({"output_format": {"type": "json_schema", "schema": {"type": 1}}}, "output_config.format"),
        (
            {"output_config": AS_FLAG, "messages": [{"role": "assistant", "content": "{"}]},
            "output_config.format",
        ),
        ({"mcp_servers": [{"name": "a"}]}, "ferrule does not support mcp_servers"),
        ({"container": "a"}, "ferrule does not support container"),
    ],
)
def test_a_refusal_names_the_field(server, fields, named):
    body = {"messages": user("a"), "max_tokens": 1, "stream": True} | fields
    response = server.http.post("/v1/messages", json=body)
    assert response.status_code == 400
    error = anthropic.types.ErrorResponse.model_validate(response.json()).error
    assert error.type == "invalid_request_error" and error.message.startswith(named)


def test_a_count_is_refused_in_the_same_form(client):
    with pytest.raises(anthropic.BadRequestError, match="'image'"):
        client.messages.count_tokens(model=MODEL, messages=user([IMAGE]))
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        client.beta.messages.count_tokens(model="other", messages=user("a"))


def test_a_count_may_be_over_the_context(client):
    assert client.messages.count_tokens(model=MODEL, messages=user("x" * 5000)).input_tokens > 5000
