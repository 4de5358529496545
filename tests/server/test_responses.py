"""/v1/responses, through OpenAI's own client."""

import itertools
import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.server.test_chat import ADD as CHAT_ADD
from tests.server.test_chat import FLAG, TWO_CALLS, user
from tests.server.test_messages import EVERY_KIND, SALTS, events_of, is_prompt
from tests.support.puppet import say
from tests.support.serving import MODEL

ADD = {"type": "function", **CHAT_ADD["function"]}
NOW = {"type": "function", "name": "now", "parameters": None, "strict": False}
AS_FLAG = {"format": {"type": "json_schema", "name": "flag", "schema": FLAG}}
SCORED = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
EVENTS = pydantic.TypeAdapter(list[ResponseStreamEvent])


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    """The response to an input. A stream passes through the client's own accumulator."""

    def ask(given, **options):
        options = {"model": MODEL, "input": given, "temperature": 0, **options}
        if request.param == "whole":
            return client.responses.create(**options)
        with client.responses.stream(**options) as stream:
            *_, last = stream
        assert last.type == f"response.{last.response.status}"
        return last.response

    return ask


def items_of(response):
    return [
        (item.name, item.arguments)
        if item.type == "function_call"
        else (item.type, *(part.text for part in item.content))
        for item in response.output
    ]


def test_thoughts_text_and_calls_are_items_in_order(ask):
    response = ask(EVERY_KIND, tools=[ADD, NOW])
    assert items_of(response) == [
        ("reasoning", "hm"),
        ("message", "naïve 🙂"),
        ("add", '{"a": 42}'),
        ("now", "{}"),
    ]
    assert {each.status for each in (response, *response.output)} == {"completed"}
    assert len({item.id for item in response.output}) == 4
    assert response.output[2].call_id != response.output[3].call_id
    assert response.usage.output_tokens_details.reasoning_tokens == 4


def test_the_stream_has_the_apis_events_and_ends_in_the_whole_response(server):
    body = {"input": "<slow>" + EVERY_KIND, "tools": [ADD, NOW], "request_id": "same"}
    whole = server.http.post("/v1/responses", json=body | {"cache_salt": "1st"}).json()
    Response.model_validate(whole, strict=True)
    body |= {"stream": True, "cache_salt": "2nd"}
    events = events_of(server.http.post("/v1/responses", json=body))
    EVENTS.validate_python(events, strict=True)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))

    def item(index, stem):
        inner = [f"{stem}.delta", f"{stem}.done"]
        if index < 2:
            inner = ["content_part.added", *inner, "content_part.done"]
        return [(kind, index) for kind in ("output_item.added", *inner, "output_item.done")]

    stems = "reasoning_text", "output_text", *["function_call_arguments"] * 2
    items = [step for index, stem in enumerate(stems) for step in item(index, stem)]
    steps = ((e["type"].removeprefix("response."), e.get("output_index")) for e in events)
    expected = [("created", None), ("in_progress", None), *items, ("completed", None)]
    assert [step for step, _ in itertools.groupby(steps)] == expected

    streamed = events[-1]["response"]
    assert [e["item"] for e in events if e["type"].endswith("item.done")] == streamed["output"]
    for index, each in enumerate(streamed["output"]):
        deltas = [e for e in events if "delta" in e and e["output_index"] == index]
        assert {delta["item_id"] for delta in deltas} == {each["id"]}
        text = each.get("arguments") or each["content"][0]["text"]
        assert "".join(delta["delta"] for delta in deltas) == text
    for each in whole, streamed, *whole["output"], *streamed["output"]:
        each.update(call_id=None, created_at=None)
    assert streamed == whole


def test_the_response_repeats_the_settings_and_is_not_stored(ask):
    settings = {
        "instructions": "be brief",
        "max_output_tokens": 200,
        "metadata": {"run": "7"},
        "parallel_tool_calls": False,
        "reasoning": {"effort": "low"},
        "text": AS_FLAG,
        "tool_choice": {"type": "function", "name": "add"},
        "tools": [ADD],
        "top_p": 0.5,
    }
    response = ask(say(TWO_CALLS), **settings, store=True, prompt_cache_key="k", truncation="auto")
    assert settings.items() <= response.to_dict(exclude_none=True, warnings=False).items()
    assert (response.store, response.truncation, response.temperature) == (False, "disabled", 0)


def test_the_token_limit_leaves_it_incomplete(ask):
    response = ask(say("<think>hm</think>xyz"), max_output_tokens=6)
    assert (response.status, response.output_text) == ("incomplete", "xy")
    assert response.incomplete_details.reason == "max_output_tokens"
    assert [item.status for item in response.output] == ["completed", "incomplete"]


def test_an_incomplete_message_that_comes_back_last_is_continued(server):
    history = [*user("x" * 40), {"role": "assistant", "content": "the", "status": "incomplete"}]
    chat = {"messages": history, "continue_final_message": True}
    assert is_prompt(server, "/v1/responses", {"input": history}, chat)
    history[-1]["status"] = "completed"
    assert is_prompt(server, "/v1/responses", {"input": history}, {"messages": history})


def test_a_call_that_is_cut_short_is_incomplete_and_can_be_fed_back(ask, client):
    (call,) = ask(say(TWO_CALLS), tools=[ADD], max_output_tokens=35).output
    assert (call.name, call.status) == ("add", "incomplete")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": say("sorry")}
    assert ask([*user("a"), call.to_dict(), result], tools=[ADD]).output_text == "sorry"


def test_a_tool_loop_feeds_the_output_back(ask):
    first = ask(EVERY_KIND, tools=[ADD, NOW])
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": say("43")}
        for call in first.output[2:]
    ]
    second = ask([*user(EVERY_KIND), *first.output, *results], tools=[ADD, NOW])
    assert items_of(second) == [("message", "43")]


def test_an_agents_history_makes_the_prompt_of_the_same_chat(server):
    def parts(kind, *texts):
        return [{"type": kind, "text": text} for text in texts]

    last = "a result, long enough to fill the last block"
    body = {
        "instructions": "be",
        "input": [
            {"type": "message", "role": "developer", "content": parts("input_text", "brief")},
            *user(parts("input_text", "a", "b")),
            {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "?"},
            {"type": "reasoning", "summary": parts("summary_text", "oh")},
            {"type": "reasoning", "summary": [], "content": parts("reasoning_text", "hm")},
            {"type": "message", "role": "assistant", "content": parts("output_text", "so")},
            {"type": "function_call", "call_id": "1", "name": "add", "arguments": '{"a":42}'},
            {"type": "function_call", "call_id": "2", "name": "add", "arguments": ""},
            {"type": "function_call_output", "call_id": "1", "output": []},
            {"type": "function_call_output", "call_id": "2", "output": parts("input_text", last)},
        ],
        "tools": [ADD | {"strict": False}],
        "reasoning": {"effort": "medium", "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "text": {"verbosity": "low"},
        "previous_response_id": None,
    }
    calls = [{"function": {"name": "add", "arguments": each}} for each in ({"a": 42}, {})]
    messages = [
        {"role": "system", "content": "be\nbrief"},
        *user("a\nb"),
        {"role": "assistant", "content": "so", "reasoning": "oh\nhm", "tool_calls": calls},
        {"role": "tool", "content": ""},
        {"role": "tool", "content": last},
    ]
    assert is_prompt(server, "/v1/responses", body, {"messages": messages, "tools": [CHAT_ADD]})


@pytest.mark.parametrize(
    ("options", "said", "names"),
    [
        ({"parallel_tool_calls": False}, TWO_CALLS, ["add"]),
        ({"tool_choice": "none"}, TWO_CALLS, ["message"]),
        ({"tool_choice": "required", "tools": [ADD]}, "\nno", ["add"]),
        ({"tool_choice": {"type": "function", "name": "add"}}, "\nno", ["add"]),
    ],
)
def test_tool_choice_decides_the_calls(ask, options, said, names):
    response = ask(say(said), **{"tools": [NOW, ADD]} | options)
    assert [name for name, _ in items_of(response)] == names


def test_a_strict_tool_holds_the_arguments(ask):
    response = ask(say(TWO_CALLS.replace("42", '"x"')), tools=[ADD | {"strict": True}])
    assert isinstance(json.loads(response.output[0].arguments)["a"], int)


def test_a_format_binds_the_answer(ask):
    assert json.loads(ask(say("{x"), text=AS_FLAG).output_text).keys() == {"ok"}
    as_object = {"format": {"type": "json_object"}}
    assert ask(say("x}"), text=as_object, max_output_tokens=2).output_text.startswith("{")


def test_the_clients_helpers_give_an_object(client):
    class Flag(pydantic.BaseModel):
        ok: bool

    options = {"model": MODEL, "input": say("{x"), "text_format": Flag, "temperature": 0}
    with client.responses.stream(**options) as stream:
        streamed = stream.get_final_response().output_parsed
    assert isinstance(streamed, Flag)
    assert client.responses.parse(**options).output_parsed == streamed


def test_reasoning_can_be_turned_off_or_left_out(ask):
    said = say("<think>hm</think>yes")
    assert [item.type for item in ask(said, reasoning={"effort": "none"}).output] == ["message"]
    assert items_of(ask(said, extra_body={"include_reasoning": False})) == [("message", "yes")]


@pytest.mark.parametrize(
    ("said", "texts"),
    [
        (" naïve 🙂", [" naïve 🙂"]),
        ("<think>\nhm\n</think>\n\nyes \n<to no", ["yes \n<to no"]),
        (f"so\n{TWO_CALLS}then", ["so", ""]),
    ],
)
def test_the_scored_tokens_spell_the_text_before_any_call(ask, said, texts):
    response = ask("<slow>" + say(said), tools=[ADD, NOW], **SCORED)
    scores = [item.content[0].logprobs for item in response.output if item.type == "message"]
    assert [bytes(b for e in entries for b in e.bytes).decode() for entries in scores] == texts
    assert {len(entry.top_logprobs) for entry in scores[0]} == {2}


def test_each_delta_has_its_own_scores(server):
    body = {"input": "<slow>" + say("naïve 🙂"), "stream": True, **SCORED}
    events = EVENTS.validate_python(events_of(server.http.post("/v1/responses", json=body)))
    deltas = [event for event in events if event.type == "response.output_text.delta"]
    assert len(deltas) > 1
    for delta in deltas:
        assert bytes(b for entry in delta.logprobs for b in entry.bytes).decode() == delta.delta


def test_vllms_sampling_fields_apply(ask):
    assert ask(say("xyz.zy"), extra_body={"stop": "z."}).output_text == "xy"
    response = ask(say("x"), max_output_tokens=5, extra_body={"ignore_eos": True})
    assert response.usage.output_tokens == 5


def test_usage_reports_cached_tokens(ask):
    salt = {"cache_salt": f"usage {next(SALTS)}"}
    cold, warm = (ask("x" * 100, max_output_tokens=1, extra_body=salt).usage for _ in range(2))
    assert [each.input_tokens_details.cached_tokens for each in (cold, warm)] == [0, 112]
    assert cold.input_tokens == warm.input_tokens == warm.total_tokens - 1


@pytest.mark.parametrize("said", ["<fail>", "abcde<fail>"])
def test_a_failure_in_a_stream_fails_the_response_and_makes_the_client_raise(server, client, said):
    body = {"model": MODEL, "input": "<slow>" + say(said)}
    with (
        pytest.raises(openai.APIError, match="as the prompt asked"),
        client.responses.stream(**body) as stream,
    ):
        stream.until_done()
    raw = events_of(server.http.post("/v1/responses", json=body | {"stream": True}))
    *_, failed, error = events = EVENTS.validate_python(raw, strict=True)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (failed.response.status, error.code) == ("failed", "server_error")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": {"id": "1"}}, "conversation"),
        ({"background": True}, "background"),
        ({"prompt": {"id": "1"}}, "prompt"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"input": []}, "input"),
        ({"input": "x" * 5000}, "input"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input[0].type"),
        ({"input": [{"id": "1"}]}, "input[0].role"),
        ({"input": [{"type": "function_call", "arguments": ""}]}, "input[0].call_id"),
        ({"input": user([{"type": "input_image", "file_id": "1"}])}, "input[0].content[0].type"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": [NOW, NOW]}, "tools"),
        ({"tools": [ADD | {"parameters": {"$ref": "#/none"}, "strict": True}]}, "tools"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice.type"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}}, "text.format"),
        ({"text": AS_FLAG, "structured_outputs": {"regex": "a"}}, "text.format"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"top_logprobs": 100}, "top_logprobs"),
        ({"stop": ["a"] * 65}, "stop"),
        ({"n": 2}, "n"),
    ],
)
def test_a_refusal_names_the_field(client, fields, named):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.responses.create(model=MODEL, input="a", stream=True, extra_body=fields)
    assert refusal.value.param == named


def test_a_deep_schema_is_refused_even_where_a_forced_call_leaves_it_unused(client):
    deep = json.loads('{"not":' * 200 + "{}" + "}" * 200)
    fields = {"text": {"format": AS_FLAG["format"] | {"schema": deep}}, "tool_choice": "required"}
    with pytest.raises(openai.BadRequestError, match="nested") as refusal:
        client.responses.create(model=MODEL, input="a", tools=[ADD], extra_body=fields)
    assert refusal.value.param == "text.format"
