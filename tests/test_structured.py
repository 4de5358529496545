"""Structured output and thinking budgets, offline."""

import json
import re
from pathlib import Path
from typing import Annotated

import jsonschema
import llguidance
import pydantic
import pytest

from ferrule import FerruleError, SamplingParams, StructuredOutputsParams
from tests.support import (
    SMOL,
    cache_bytes,
    complete,
    greedy,
    internals,
    random_prompts,
    scripted,
    start,
)
from tests.support.schemas import random_schema

FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


def held_to(max_tokens=400, seed=0, params=None, **form):
    form = StructuredOutputsParams(**form)
    return SamplingParams(max_tokens=max_tokens, seed=seed, structured_outputs=form, **params or {})


def check_schemas(llm, seeds, prompt):
    schemas = [random_schema(seed) for seed in seeds]
    params = [held_to(None, seed, json=schema) for seed, schema in enumerate(schemas)]
    for schema, output in zip(schemas, llm.generate([prompt] * len(seeds), params), strict=True):
        (sample,) = output.outputs
        assert sample.finish_reason == "stop"
        checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
        jsonschema.validate(json.loads(sample.text), schema, format_checker=checker)


def test_200_random_schemas_each_give_output_that_validates(assistant):
    check_schemas(start(assistant), range(200), "the cat")


@pytest.mark.parametrize("count", [4, pytest.param(200, marks=pytest.mark.long)])
def test_a_real_model_follows_random_schemas(count):
    llm = start(SMOL)
    check_schemas(llm, range(count), llm.render([{"role": "user", "content": "Write some JSON."}]))


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"regex": r"[0-9]{2}/(cat|鼠标)"}, r"[0-9]{2}/(cat|鼠标)"),
        ({"regex": r"\d{9}\w{9}"}, "[0-9]{9}[0-9A-Za-z_]{9}"),
        ({"choice": ["the cat", 'a "dog"', "🙂"]}, 'the cat|a "dog"|🙂'),
        ({"grammar": 'root ::= "(" root ")" | "x"'}, r"\(*x\)*"),
        ({"grammar": 'start: WORD ("," WORD)~1..2\nWORD: /[ab]{2}/'}, "[ab]{2}(,[ab]{2}){1,2}"),
        ({"json": json.dumps({"type": "boolean"})}, "true|false"),
        (
            {"json": FLAG, "disable_any_whitespace": True, "disable_additional_properties": True},
            r'\{"ok":(true|false)\}',
        ),
        ({"json": {"const": [1, 2]}, "whitespace_pattern": "\t"}, r"\[\t?1\t?,\t?2\t?\]"),
    ],
)
def test_each_form_binds_every_sample(llm, form, pattern):
    (output,) = llm.generate("the", held_to(params={"n": 8, "ignore_eos": True}, **form))
    for sample in output.outputs:
        assert re.fullmatch(pattern, sample.text)
        assert sample.finish_reason == "stop"


def test_json_object_lets_any_object_through_and_nothing_else(llm):
    def said(text):
        token_ids = [*llm.get_tokenizer().encode(text, add_special_tokens=False), 2]
        form = StructuredOutputsParams(json_object=True)
        return complete(llm, scripted(token_ids, structured_outputs=form)).text

    assert said('{"a": [1, {"b": null}]}') == '{"a": [1, {"b": null}]}'
    assert said("[1]").startswith("{")


@pytest.mark.parametrize("overlap", [False, True])
def test_masks_survive_graphs_preemption_and_company(tiny, oracle, any_platform, overlap):
    """A constrained request gives what it gives alone, and leaves its neighbours free."""
    options = {"kv_cache_memory_bytes": cache_bytes(tiny, 192), "max_num_batched_tokens": 24}
    llm = start(tiny, platform=any_platform, async_scheduling=overlap, **options)
    prompts = random_prompts(*range(5, 45, 5))
    params = [held_to(seed=i, regex="([a-z] ){25}") if i % 2 else greedy(50) for i in range(8)]
    outputs = llm.generate(prompts, params)
    assert internals.num_preemptions(llm) > 0
    oracle.check(outputs[::2], params[0])
    for prompt, each, output in list(zip(prompts, params, outputs, strict=True))[1::2]:
        assert re.fullmatch("([a-z] ){25}", output.outputs[0].text)
        assert output.outputs[0].token_ids == complete(llm, each, prompt).token_ids


@pytest.mark.parametrize(
    ("day", "is_real"),
    [
        *[(day, True) for day in ("2024-02-29", "2000-02-29", "2023-02-28", "0001-12-31")],
        *[(day, False) for day in ("2023-02-29", "1900-02-29", "0000-01-01", "2024-04-31")],
    ],
)
def test_a_date_is_one_that_the_calendar_has(llm, day, is_real):
    for kind, text in ("date", f'"{day}"'), ("date-time", f'"{day}T10:00:00Z"'):
        form = StructuredOutputsParams(json={"type": "string", "format": kind})
        assert (following(llm, text, structured_outputs=form) == text) == is_real


def test_pydantics_own_formats_and_wide_integers_are_taken(llm):
    class Record(pydantic.BaseModel, extra="forbid"):
        id: pydantic.UUID4
        where: Annotated[
            Path, pydantic.WithJsonSchema({"type": "string", "format": "path", "maxLength": 5})
        ]
        count: Annotated[int, pydantic.Field(ge=-(2**63), le=2**63 - 1)]

    (output,) = llm.generate("the", held_to(params={"n": 8}, json=Record.model_json_schema()))
    assert len({Record.model_validate_json(sample.text).id for sample in output.outputs}) == 8


def test_raw_log_probabilities_are_the_models_own(llm):
    free = complete(llm, greedy(1, logprobs=3)).logprobs[0]
    bound = complete(llm, held_to(1, params={"logprobs": 3}, choice=["x"])).logprobs[0]
    assert all(bound[token].logprob == each.logprob for token, each in free.items())


def chain(length):
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "null"}


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ({"regex": "("}, "unclosed group"),
        ({"json": {"type": "banana"}}, "banana"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"not": {}, "x-guidance": {"lenient": True}}}, "not"),
        ({"json": {"type": "integer", "minimum": 3, "maximum": 1}}, "Unsatisfiable"),
        ({"json": {"$ref": "elsewhere.json"}}, "elsewhere.json"),
        ({"json": "{"}, "not JSON"),
        ({"json": "[]"}, "JSON object"),
        ({"json": {"const": {1, 2}}}, "serializable"),
        ({"json": nested(70)}, "nested more than 64"),
        ({"json": {"description": "x" * 2**20}}, "longer than"),
        ({"json": chain(5000)}, "too deeply"),
        (
            {
                "grammar": "start: </s> <[300]> r0\n"
                + "".join(f'r{i}: "a" r{i + 1}?\n' for i in range(5000))
                + 'r5000: "b"'
            },
            "too deeply",
        ),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": "start: <no-such-token>"}, "no-such-token"),
        ({"regex": "\ud800"}, "surrogate"),
    ],
)
def test_f23_a_bad_grammar_is_refused_and_the_engine_goes_on(llm, form, cause):
    with pytest.raises(FerruleError, match=f"structured_outputs: .*{cause}"):
        llm.generate("the", held_to(**form))
    assert complete(llm, held_to(json=chain(200))).text == "null"


def test_a_grammar_that_takes_too_long_is_refused(llm, monkeypatch):
    monkeypatch.setattr("ferrule.tokens.grammars._TRIAL_SECONDS", 0.5)
    with pytest.raises(FerruleError, match="to compile"):
        llm.generate("the", held_to(regex="a?b?" * 20_000))


def test_a_request_that_forbids_all_that_its_grammar_allows_fails_alone(llm, oracle):
    doomed = held_to(params={"allowed_token_ids": [2]}, choice=["x"])
    failed, other = llm.generate(random_prompts(4, 5), [doomed, greedy()])
    assert failed.outputs[0].finish_reason == "error"
    oracle.check([other], greedy())
    assert internals.holds_nothing(llm)


@pytest.mark.parametrize("forms", [{}, {"regex": "a", "choice": ["a"]}, {"json_object": False}])
def test_exactly_one_form_is_given(forms):
    with pytest.raises(FerruleError, match="exactly one"):
        StructuredOutputsParams(**forms)


def test_f24_a_model_that_loves_line_breaks_still_closes_its_object(llm):
    (newline,) = llm.get_tokenizer().encode("\n", add_special_tokens=False)
    schema = FLAG | {"additionalProperties": False}
    sample = complete(llm, held_to(params={"logit_bias": {newline: 100}}, json=schema))
    assert sample.text.count("\n") > 50
    jsonschema.validate(json.loads(sample.text), schema)


def following(llm, text, prompt="the", **params):
    token_ids = llm.get_tokenizer().encode(text, add_special_tokens=False)
    return complete(llm, scripted(token_ids, **params), prompt).text


@pytest.mark.parametrize(
    ("prompt", "said", "budget", "expected"),
    [
        ("the", "<think>012345", 3, "<think>012</think>45"),
        ("the", "\n<think>012", 0, "\n<think></think>12"),
        ("the<think>\n", "012345", 3, "012</think>45"),
        ("the", "<think>0</think>12345", 3, "<think>0</think>12345"),
        ("the", "012345", 3, "012345"),
        ("the", "<think>012345", -1, "<think>012345"),
    ],
)
def test_a_budget_counts_only_the_thought(assistant, prompt, said, budget, expected):
    assert following(start(assistant), said, prompt, thinking_token_budget=budget) == expected


def test_a_grammar_waits_for_the_thought_only_if_a_reasoning_parser_is_named(assistant):
    said, form = "<think>hm</think>\nab", StructuredOutputsParams(regex="[ab]{2}")
    assert re.fullmatch("[ab]{2}", following(start(assistant), said, structured_outputs=form))
    assert (
        following(start(assistant, reasoning_parser="qwen3"), said, structured_outputs=form) == said
    )


def test_a_model_that_cannot_think_refuses_a_budget_and_a_parser(llm, tiny):
    with pytest.raises(FerruleError, match="thinking_token_budget needs"):
        llm.generate("the", SamplingParams(thinking_token_budget=5))
    with pytest.raises(FerruleError, match="reasoning_parser='qwen3' needs <think>"):
        start(tiny, reasoning_parser="qwen3")


def test_requests_with_one_grammar_wear_out_no_lexer(llm, monkeypatch):
    """Nearly every token of this pattern takes its lexer to a state that it has never been in."""
    few_states = llguidance.LLParserLimits(max_lexer_states=300)
    monkeypatch.setattr("ferrule.tokens.grammars._QUIET", few_states)
    monkeypatch.setattr("ferrule.tokens.grammars._LEXERS_LIFE", 32)
    params = [held_to(40, seed, regex="[xy]*x[xy]{40}z") for seed in range(400)]
    outputs = llm.generate(["the"] * 400, params)
    assert {output.outputs[0].finish_reason for output in outputs} == {"length"}
