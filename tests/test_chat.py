"""`LLM.chat`: from messages to the prompt that the model was trained on."""

import pytest

from ferrule import FerruleError
from tests.support import BOS, SMOL, greedy, start

HELLO = [{"role": "user", "content": "hello"}]
HISTORY = [
    {"role": "system", "content": "be brief"},
    *HELLO,
    {"role": "assistant", "content": "hi"},
]


def prompt_of(llm, messages, **options):
    (output,) = llm.chat(messages, greedy(1), **options)
    return output.prompt


def test_a_real_model_answers():
    question = [{"role": "user", "content": "What is the capital of France?"}]
    (output,) = start(SMOL).chat(question, greedy(40, ignore_eos=False))
    (answer,) = output.outputs
    assert (answer.text, answer.finish_reason) == ("The capital of France is Paris.", "stop")


def test_there_is_one_bos_though_template_and_tokenizer_both_add_it(llm):
    tokenizer = llm.get_tokenizer()
    assert tokenizer.encode("hello")[0] == BOS
    (output,) = llm.chat(HISTORY, greedy(1))
    assert output.prompt_token_ids.count(BOS) == 1
    expected = tokenizer.apply_chat_template(HISTORY, add_generation_prompt=True)["input_ids"]
    assert output.prompt_token_ids == expected == llm.render(HISTORY)["prompt_token_ids"]


def test_several_conversations_are_answered_in_order(llm, oracle):
    outputs = llm.chat([HISTORY, HELLO], [greedy(3), greedy(5)])
    assert [output.prompt for output in outputs] == [prompt_of(llm, HISTORY), prompt_of(llm, HELLO)]
    oracle.check(outputs, [greedy(3), greedy(5)])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "<s>[user]hello</s>[assistant]"),
        ({"add_generation_prompt": False}, "<s>[user]hello</s>"),
        ({"add_generation_prompt": False, "continue_final_message": True}, "<s>[user]hello"),
        ({"chat_template": "{{ mood }}", "chat_template_kwargs": {"mood": "calm"}}, "calm"),
        ({"chat_template": "{{ tools[0].name }}", "tools": [{"name": "clock"}]}, "clock"),
    ],
)
def test_options_reach_the_template(llm, options, expected):
    assert prompt_of(llm, HELLO, **options) == expected


def test_parts_of_text_are_joined(llm):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    assert "[user]one\ntwo</s>" in prompt_of(llm, [{"role": "user", "content": parts}])


def test_the_template_gets_a_tool_calls_arguments_as_an_object(llm):
    call = {"type": "function", "function": {"name": "add", "arguments": '{"x": 41}'}}
    messages = [{"role": "assistant", "content": None, "tool_calls": [call]}]
    template = "{{ messages[0].content }}{{ messages[0].tool_calls[0].function.arguments.x + 1 }}"
    assert prompt_of(llm, messages, chat_template=template) == "42"


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ([], {}, "one or more messages"),
        ("hello", {}, "list of"),
        ([{"content": "hello"}], {}, "role"),
        ([{"role": "user"}], {}, "needs a content"),
        ([{"role": "user", "content": 3}], {}, "text, not int"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "image_url"),
        (HELLO, {"chat_template": "{{ raise_exception('roles alternate') }}"}, "roles alternate"),
        (HELLO, {"chat_template": "{% if %}"}, "TemplateSyntaxError"),
        (HELLO, {"chat_template": "{{ messages.append(1) }}"}, "unsafe"),
    ],
)
def test_a_bad_conversation_is_refused_with_the_cause(llm, messages, options, message):
    with pytest.raises(FerruleError, match=message):
        llm.chat(messages, **options)


def test_a_model_without_a_template_says_what_to_do(folder):
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(FerruleError, match=r"no chat template.*pass chat_template"):
        start(folder).chat(HELLO)
