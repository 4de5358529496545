"""/v1/chat/completions, through OpenAI's own client."""

import json
from collections import defaultdict

import openai
import pydantic
import pytest
from transformers import AutoTokenizer

from ferrule import FerruleError
from ferrule.server.config import ServiceConfig
from ferrule.server.conversations import Conversations
from ferrule.server.job import Chat
from tests.support import BOS, greedy, internals, start
from tests.support.puppet import say
from tests.support.serving import MODEL

ADD = {
    "type": "function",
    "function": {
        "name": "add",
        "parameters": {
            "type": "object",
            "properties": {"a": {"type": "integer", "minimum": 0, "maximum": 99}},
            "required": ["a"],
            "additionalProperties": False,
        },
    },
}
NOW = {"type": "function", "function": {"name": "now"}}
TWO_CALLS = (
    '<tool_call>\n{"name": "add", "arguments": {"a": 42}}\n</tool_call>\n'
    '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
)
FLAG = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
AS_FLAG = {"type": "json_schema", "json_schema": {"name": "flag", "schema": FLAG}}


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    """The completion for one message. A stream is put together by the client's own code."""

    def ask(text, **options):
        options = {"model": MODEL, "messages": user(text), "temperature": 0, **options}
        if request.param == "whole":
            return client.chat.completions.create(**options)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        usage = {"include_usage": True}
        for chunk in client.chat.completions.create(**options, stream=True, stream_options=usage):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    return ask


def calls_of(choice):
    calls = choice.message.tool_calls or []
    assert len({call.id for call in calls}) == len(calls)
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


def thought_and_answer(completion):
    (choice,) = completion.choices
    return getattr(choice.message, "reasoning", None), choice.message.content


def test_the_answer_and_its_scores_are_those_of_the_offline_engine(ask, assistant):
    (expected,) = start(assistant).chat(user("the cat"), greedy(12, logprobs=3), use_tqdm=False)
    options = {"max_tokens": 12, "logprobs": True, "top_logprobs": 3}
    completion = ask("the cat", **options, extra_body={"ignore_eos": True})
    (choice,), (sample,) = completion.choices, expected.outputs
    assert (choice.message.content, choice.finish_reason) == (sample.text, "length")
    assert completion.usage.prompt_tokens == len(expected.prompt_token_ids)
    for entry, row in zip(choice.logprobs.content, sample.logprobs, strict=True):
        values = [each.logprob for each in row.values()]
        assert [each.logprob for each in entry.top_logprobs] == pytest.approx(values, abs=1e-4)
        assert entry.logprob == entry.top_logprobs[0].logprob


def test_the_bytes_of_the_scored_tokens_spell_the_answer(ask):
    (choice,) = ask(say("naïve 鼠标 🙂"), logprobs=True).choices
    *entries, _end = choice.logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "naïve 鼠标 🙂"
    assert (choice.message.content, choice.finish_reason) == ("naïve 鼠标 🙂", "stop")


def test_a_stop_string_ends_the_answer(ask):
    (choice,) = ask(say("the cat sat on the mat"), stop=["at o", ""]).choices
    assert (choice.message.content, choice.finish_reason) == ("the cat s", "stop")


def test_f14_min_tokens_outlasts_a_stop_string_and_is_refused_beside_a_schema(ask):
    completion = ask(say("a." * 30), stop=".", extra_body={"min_tokens": 20})
    assert 20 <= completion.usage.completion_tokens < 24
    with pytest.raises(openai.BadRequestError) as refusal:
        ask("a", response_format=AS_FLAG, extra_body={"min_tokens": 20})
    assert refusal.value.param == "min_tokens"


def test_f15_each_of_several_choices_has_its_own_text_and_one_ending(client):
    options = {"model": MODEL, "messages": user("a"), "n": 3, "seed": 1, "max_tokens": 300}
    options["stop"] = list("abcdefgh")
    whole = client.chat.completions.create(**options).choices
    texts, endings = defaultdict(str), defaultdict(list)
    for chunk in client.chat.completions.create(**options, stream=True):
        (choice,) = chunk.choices
        assert not endings[choice.index]
        texts[choice.index] += choice.delta.content or ""
        endings[choice.index] += filter(None, [choice.finish_reason])
    assert len({len(choice.message.content) for choice in whole}) == 3
    assert texts == {choice.index: choice.message.content for choice in whole}
    assert endings == {choice.index: [choice.finish_reason] for choice in whole}


def test_f18_the_prompt_is_the_templates_with_one_bos(client, server, assistant):
    messages, extra = user("the cat"), {"return_token_ids": True}
    tokenizer = AutoTokenizer.from_pretrained(assistant)
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    reply = client.chat.completions.create(
        model=MODEL, messages=messages, max_tokens=1, extra_body=extra
    )
    counted = server.http.post("/tokenize", json={"messages": messages}).json()
    assert reply.prompt_token_ids == counted["tokens"] == expected
    assert expected.count(BOS) == 1


def test_f19_the_template_gets_arguments_as_objects_and_its_errors_are_refusals(client, server):
    calls = [
        {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a":42}'}},
        {"id": "2", "type": "function", "function": {"name": "now", "arguments": ""}},
    ]
    history = [
        {"role": "developer", "content": [{"type": "text", "text": "be brief"}]},
        {"role": "assistant", "content": None, "reasoning": "hm", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": "43"},
    ]
    tokens = server.http.post("/tokenize", json={"messages": history}).json()["tokens"]
    text = server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    made = TWO_CALLS.replace(">\n<", "><")
    assert f"[system]be brief</s>[assistant]<think>hm</think>{made}</s>[tool]43" in text
    with pytest.raises(openai.BadRequestError, match="there is no role wizard") as refusal:
        client.chat.completions.create(model=MODEL, messages=[{"role": "wizard", "content": "a"}])
    assert refusal.value.param == "messages"


def test_f20_parallel_calls_are_parsed_with_no_flag(ask):
    (choice,) = ask(say(f"Let me see.\n{TWO_CALLS}"), tools=[ADD, NOW]).choices
    assert calls_of(choice) == [("add", {"a": 42}), ("now", {})]
    assert (choice.message.content, choice.finish_reason) == ("Let me see.", "tool_calls")
    (choice,) = ask(say(TWO_CALLS), tools=[ADD, NOW], parallel_tool_calls=False).choices
    assert calls_of(choice) == [("add", {"a": 42})]


def test_f21_tool_choice_none_gives_no_call(ask):
    (choice,) = ask(say(TWO_CALLS), tools=[ADD], tool_choice="none").choices
    assert (calls_of(choice), choice.finish_reason) == ([], "stop")
    assert '"arguments": {"a": 42}' in choice.message.content


@pytest.mark.parametrize("demand", ["required", {"type": "function", "function": {"name": "add"}}])
def test_f21_a_demanded_call_is_made_by_a_model_that_would_rather_talk(ask, demand):
    tools = [ADD] if demand == "required" else [NOW, ADD]
    (choice,) = ask(say("\nno"), tools=tools, tool_choice=demand).choices
    ((name, arguments),) = calls_of(choice)
    assert (name, choice.finish_reason) == ("add", "tool_calls")
    assert arguments.keys() == {"a"} and 0 <= arguments["a"] <= 99


def test_f21_only_a_whole_call_ends_as_tool_calls(ask):
    assert ask(say("no call"), tools=[ADD]).choices[0].finish_reason == "stop"
    (choice,) = ask(say(TWO_CALLS), tools=[ADD], max_tokens=35).choices
    assert (choice.message.tool_calls[0].function.name, choice.finish_reason) == ("add", "length")


def test_a_strict_tool_holds_the_arguments_and_leaves_text_free(ask):
    strict = {"type": "function", "function": ADD["function"] | {"strict": True}}
    assert ask(say("no call"), tools=[strict]).choices[0].message.content == "no call"
    (choice,) = ask(say(TWO_CALLS.replace("42", '"x"')), tools=[strict]).choices
    assert isinstance(calls_of(choice)[0][1]["a"], int)


def test_beside_a_schema_a_model_may_still_call_a_tool(ask):
    (choice,) = ask(say(TWO_CALLS), tools=[ADD, NOW], response_format=AS_FLAG).choices
    assert len(calls_of(choice)) == 2
    (choice,) = ask(say('{"ok": true}'), tools=[ADD, NOW], response_format=AS_FLAG).choices
    assert json.loads(choice.message.content) == {"ok": True}


@pytest.mark.parametrize(
    ("variables", "said", "expected"),
    [
        ({}, "<think>\nhm\n</think>\n\nyes", ("hm", "yes")),
        ({}, "yes", (None, "yes")),
        ({"opens_thought": True}, "hm</think>yes", ("hm", "yes")),
        ({"enable_thinking": False}, "yes </think> no", (None, "yes </think> no")),
    ],
)
def test_f22_the_parser_starts_where_the_prompt_left_off(ask, variables, said, expected):
    completion = ask(say(said), extra_body={"chat_template_kwargs": variables})
    assert thought_and_answer(completion) == expected


@pytest.mark.parametrize(
    ("variables", "said", "thought"),
    [
        ({}, "<think>not JSON</think>\nnor this", "not JSON"),
        ({}, "{not JSON", None),
        ({"opens_thought": True}, "not JSON</think>nor this", "not JSON"),
        ({"enable_thinking": False}, "<think>not JSON", None),
    ],
)
def test_f22_a_schema_binds_only_the_answer(ask, variables, said, thought):
    extra = {"chat_template_kwargs": variables}
    found, answer = thought_and_answer(ask(say(said), response_format=AS_FLAG, extra_body=extra))
    assert found == thought
    assert json.loads(answer).keys() == {"ok"}


def test_a_budget_ends_the_thought(ask):
    completion = ask(say("<think>0123456789"), extra_body={"thinking_token_budget": 4})
    assert thought_and_answer(completion) == ("0123", "56789")
    assert completion.usage.completion_tokens_details.reasoning_tokens == 6


def test_reasoning_can_be_turned_off_or_left_out(ask):
    said = say("<think>hm</think>yes")
    plain = ask(said, reasoning_effort="none", tools=[ADD])
    assert thought_and_answer(plain)[0] is None
    assert plain.usage.completion_tokens_details.reasoning_tokens == 0
    assert thought_and_answer(ask(said, extra_body={"include_reasoning": False})) == (None, "yes")


def test_the_clients_parse_gives_an_object(client):
    class Flag(pydantic.BaseModel):
        ok: bool

    reply = client.chat.completions.parse(
        model=MODEL, messages=user(say("{x")), response_format=Flag
    )
    assert isinstance(reply.choices[0].message.parsed, Flag)


def test_f25_a_long_prompt_is_refused_before_any_stream(client):
    with pytest.raises(openai.BadRequestError, match="max_model_len=4096") as refusal:
        client.chat.completions.create(model=MODEL, messages=user("x" * 5000), stream=True)
    assert refusal.value.param == "messages"


def test_f25_a_failure_in_a_stream_makes_the_client_raise(client):
    messages, pieces = user("<slow>" + say("abcde<fail>")), []
    with pytest.raises(openai.APIError, match="as the prompt asked"):
        for chunk in client.chat.completions.create(model=MODEL, messages=messages, stream=True):
            pieces.append(chunk.choices[0].delta.content)
    assert "".join(pieces).startswith("abc")


def test_f26_usage_comes_last_and_counts_tokens(server):
    body = {"messages": user("f26" + say("鼠标 🙂 " * 8)), "n": 2, "cache_salt": "whole"}
    whole = server.http.post("/v1/chat/completions", json=body).json()["usage"]
    body |= {"stream": True, "stream_options": {"include_usage": True}, "cache_salt": "streamed"}
    *chunks, last, done, _ = server.http.post("/v1/chat/completions", json=body).text.split("\n\n")
    assert done == "data: [DONE]"
    assert json.loads(last[6:])["choices"] == []
    assert json.loads(last[6:])["usage"] == whole
    assert not any("usage" in chunk for chunk in chunks)
    assert len(chunks) < whole["completion_tokens"] == 2 * (8 * 12 + 1)


def test_usage_reports_cached_tokens_within_one_salt(client):
    def cached(salt):
        reply = client.chat.completions.create(
            model=MODEL, messages=user("x" * 100), max_tokens=1, extra_body={"cache_salt": salt}
        )
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached("a"), cached("a"), cached("b")] == [0, 112, 0]


def test_a_template_that_ignores_tools_has_them_put_in_its_first_message(assistant):
    template = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
    intake = internals.intake(start(assistant))
    chats = Conversations(intake, ServiceConfig(), template, lambda _: None)

    def prompt(choice):
        chat = Chat(messages=user("add"), tools=[ADD["function"]], tool_choice=choice)
        return chats.prompt(chat, {})["prompt"]

    assert json.dumps(ADD["function"]) in prompt("required")
    assert prompt("required").endswith("</tool_call>\n\nadd]")
    assert prompt("none") == "[add]"
    with pytest.raises(FerruleError, match="--tool-call-parser"):
        prompt("auto")


def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(ask):
    parameters = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    function = {"name": "add", "parameters": parameters}
    said = say('<tool_call>\n{"name": "add", "arguments": {"a": [1]}}\n</tool_call>')
    tools = [NOW, {"type": "function", "function": function}]
    assert calls_of(ask(said, tools=tools, tool_choice="required").choices[0]) == [
        ("add", {"a": [1]})
    ]
    function["strict"] = True
    with pytest.raises(openai.BadRequestError, match=r"'add'.*uniqueItems") as refusal:
        ask(said, tools=tools, response_format=AS_FLAG)
    assert refusal.value.param == "tools" and "start:" not in refusal.value.message


def test_a_processors_fault_is_not_blamed_on_the_request(client):
    with pytest.raises(openai.InternalServerError):
        client.chat.completions.create(
            model=MODEL, messages=user(say("<fail>")), response_format=AS_FLAG
        )


@pytest.mark.parametrize("stream", [False, True])
def test_the_requests_id_comes_back_in_a_header_as_text(server, stream):
    body = {"messages": user(say("a")), "stream": stream, "request_id": "é\r\nx: y"}
    headers = server.http.post("/v1/chat/completions", json=body).headers
    assert headers["x-request-id"] == "%C3%A9%0D%0Ax:%20y"
