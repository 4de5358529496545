"""/v1/completions and the small routes, through OpenAI's own client where it has them."""

import openai
import pytest

import ferrule
from tests.support import BOS, greedy, start
from tests.support.puppet import say
from tests.support.serving import MODEL

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's view of this route


@pytest.fixture(scope="module")
def offline(assistant):
    return start(assistant)


def test_several_prompts_with_several_samples_come_in_order(client, offline):
    prompts, options = ["the cat", "a dog sat"], {"n": 2, "seed": 3, "top_p": 0.9, "max_tokens": 9}
    extras = {"top_k": 20, "min_p": 0.01, "repetition_penalty": 1.2, "bad_words": ["cat"]}
    outputs = offline.generate(prompts, ferrule.SamplingParams(**options, **extras))
    expected = [sample.text for output in outputs for sample in output.outputs]
    for given in prompts, [output.prompt_token_ids for output in outputs]:
        request = {"model": MODEL, "prompt": given, "extra_body": extras, **options}
        reply = client.completions.create(**request)
        assert [choice.text for choice in reply.choices] == expected
        assert reply.usage.prompt_tokens == sum(len(each.prompt_token_ids) for each in outputs)
        streamed = [""] * 4
        for chunk in client.completions.create(**request, stream=True):
            streamed[chunk.choices[0].index] += chunk.choices[0].text
        assert streamed == expected


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 5])
def test_echo_scores_the_prompt(client, offline, stream, max_tokens):
    (expected,) = offline.generate("the cat sat", greedy(5, prompt_logprobs=2))
    rows = expected.prompt_logprobs[1:] + expected.outputs[0].logprobs[:max_tokens]
    options = {"max_tokens": max_tokens, "temperature": 0, "logprobs": 2, "echo": True}
    reply = client.completions.create(model=MODEL, prompt="the cat sat", stream=stream, **options)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    first, *scores = (score for choice in choices for score in choice.logprobs.token_logprobs)
    assert first is None
    assert scores == pytest.approx([next(iter(row.values())).logprob for row in rows], abs=1e-4)
    assert choices[0].logprobs.tokens[:4] == ["<s>", "the", " cat", " sat"]
    assert choices[0].logprobs.text_offset[:4] == [0, 3, 6, 10]
    assert choices[0].text.startswith("the cat sat")
    assert stream or reply.usage.completion_tokens == max_tokens


def test_vllms_extras_come_back(client):
    extras = {"return_token_ids": True, "return_tokens_as_token_ids": True, "prompt_logprobs": 0}
    extras |= {"stop_token_ids": [7], "allowed_token_ids": [7], "request_id": "mine"}
    reply = client.completions.create(model=MODEL, prompt=[BOS, 9], logprobs=0, extra_body=extras)
    (choice,) = reply.choices
    assert (reply.id, choice.finish_reason, choice.stop_reason) == ("cmpl-mine", "stop", 7)
    assert (choice.prompt_token_ids, choice.token_ids) == ([BOS, 9], [7])
    assert choice.logprobs.tokens == ["token_id:7"]
    assert choice.prompt_logprobs[0] is None and choice.prompt_logprobs[1]["9"]["logprob"] < 0


def test_a_completion_is_not_parsed_and_its_grammar_binds_from_the_start(client):
    def text(**extras):
        options = {"prompt": say("<think>a</think>b"), "extra_body": extras}
        return client.completions.create(model=MODEL, **options).choices[0].text

    assert text() == "<think>a</think>b"
    assert text(structured_outputs={"choice": ["x", "y"]}) in ("x", "y")


@pytest.mark.parametrize(
    ("fields", "status", "field"),
    [
        ({"model": "other"}, 404, "model"),
        ({"prompt": []}, 400, "prompt"),
        ({"prompt": [5, 320]}, 400, "prompt"),
        ({"prompt": [5, "a"]}, 400, "prompt"),
        ({"prompt": ["a", 5]}, 400, "prompt"),
        ({"temperature": -1}, 400, "temperature"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"logit_bias": {"-1": 5}}, 400, "logit_bias"),
        ({"seed": 2**70}, 400, "seed"),
        ({"suffix": "x"}, 400, "suffix"),
        ({"guided_json": {"type": "object"}}, 400, "guided_json"),
        ({"priority": 1}, 400, "priority"),
        ({"truncate_prompt_tokens": -2}, 400, "truncate_prompt_tokens"),
        ({"structured_outputs": {"regex": "("}}, 400, "structured_outputs"),
        ({"structured_outputs": {"regex": "a", "json_object": True}}, 400, "structured_outputs"),
        ({"response_format": {"type": "json_schema"}}, 400, "response_format"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}},
            400,
            "response_format",
        ),
        (
            {"structured_outputs": {"regex": "a"}, "allowed_token_ids": [2]},
            400,
            "structured_outputs",
        ),
    ],
)
def test_f23_a_refusal_names_its_field(client, fields, status, field):
    with pytest.raises(openai.APIStatusError) as refusal:
        client.completions.create(model=MODEL, prompt="a", extra_body=fields)
    assert (refusal.value.status_code, refusal.value.param) == (status, field)
    assert field in refusal.value.body["message"]


def test_the_small_routes(server, client):
    (model,) = client.models.list()
    assert (model.id, model.max_model_len) == (MODEL, 4096)
    assert client.models.retrieve(MODEL) == model
    assert server.http.get("/version").json() == {"version": ferrule.__version__}
    body = {"prompt": "the 鼠", "return_token_strs": True}
    counted = server.http.post("/tokenize", json=body).json()
    assert (counted["count"], counted["token_strs"][:2]) == (6, ["<s>", "the"])
    assert server.http.post("/detokenize", json=counted).json() == {"prompt": "<s>the 鼠"}
