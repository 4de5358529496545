"""A history is cut to fit a template that would refuse it, or lose part of it."""

import pytest

from tests.support import start

CALLS = [
    {"id": f"call_number_{n}", "function": {"name": "f", "arguments": f'{{"a": {n}}}'}}
    for n in (1, 2)
]
HISTORY = [
    {"role": "system", "content": "s1"},
    {"role": "user", "content": "u1"},
    {"role": "assistant", "content": "so", "tool_calls": CALLS},
    {"role": "tool", "content": "r2", "tool_call_id": "call_number_2"},
    {"role": "tool", "content": "r1", "tool_call_id": "call_number_1"},
    {"role": "developer", "content": "s2"},
]
AS_GIVEN = 's1;u1;so{"a": 1}{"a": 2};r2;r1;s2;'


def template(guard="false", shown="true", arguments="c.function.arguments | tojson", more=""):
    return (
        "{% for m in messages %}"
        f"{{% if {guard} %}}{{{{ raise_exception('no') }}}}{{% endif %}}"
        "{{ m.content or '' }}"
        f"{{% for c in m.tool_calls if {shown} %}}{{{{ {arguments} }}}}{{% endfor %}}{more};"
        "{% endfor %}"
    )


@pytest.fixture(scope="module")
def render(tiny):
    llm = start(tiny)
    return lambda text, history=HISTORY: llm.render(history, chat_template=text)["prompt"]


@pytest.mark.parametrize(
    ("habit", "expected"),
    [
        ({}, AS_GIVEN),
        ({"guard": "m.role == 'system' and not loop.first"}, 's1\ns2;u1;so{"a": 1}{"a": 2};r2;r1;'),
        ({"arguments": "'' + c.function.arguments"}, AS_GIVEN),
        ({"shown": "m.content is none"}, 's1;u1;so;{"a": 1}{"a": 2};r2;r1;s2;'),
        ({"guard": "m.tool_calls | length > 1"}, 's1;u1;so{"a": 1};r1;{"a": 2};r2;s2;'),
    ],
)
def test_the_whole_history_reaches_the_prompt(render, habit, expected):
    assert render(template(**habit)) == expected


def test_shortened_ids_still_pair_each_call_with_its_result(render):
    guard = "m.role == 'tool' and m.tool_call_id | length != 9"
    ids = "{% for c in m.tool_calls %} {{ c.id }}{% endfor %} {{ m.tool_call_id }} "
    words = render(template(guard, more=ids)).split()
    first, second, *results = (word for word in words if word.isalnum() and len(word) == 9)
    assert results == [second, first] and first != second


@pytest.mark.parametrize("broken", ['{"a": "\\d"}', '{"a": 1', "[1]"])
def test_arguments_that_a_model_left_broken_do_not_end_the_conversation(render, broken):
    call = {"function": {"name": "f", "arguments": broken}}
    history = [{"role": "assistant", "tool_calls": [call]}]
    assert render(template(arguments="c.function.arguments.INVALID_JSON"), history) == f"{broken};"
