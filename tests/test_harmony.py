"""A model that writes Harmony, through `LLM.chat` and `ferrule chat`."""

import re

import pytest
from typer.testing import CliRunner

from ferrule import LLM, StructuredOutputsParams
from ferrule.cli import app
from tests.support import scripted, start
from tests.support.harmony import FINAL, NEXT, THOUGHT

HM = f"{THOUGHT}hm{NEXT}"


@pytest.fixture(scope="module")
def llm(harmonist):
    return start(harmonist)


def saying(llm, text, **params):
    return scripted(llm.get_tokenizer().encode(text, add_special_tokens=False), **params)


def reply(llm, text, **params):
    params = saying(llm, text, skip_special_tokens=False, **params)
    (output,) = llm.chat([{"role": "user", "content": "go"}], params, use_tqdm=False)
    return output.outputs[0].text


@pytest.mark.parametrize("mark", ["<|return|>", "<|call|>"])
def test_a_reply_stops_at_its_last_mark_unless_ends_are_ignored(llm, mark):
    said = f"{HM}{FINAL}a{mark}b"
    assert reply(llm, said) == f"{HM}{FINAL}a"
    assert reply(llm, said, ignore_eos=True) == said


def test_a_grammar_binds_the_final_answer_or_else_plain_text(llm):
    form = StructuredOutputsParams(regex="[ab]{2}")
    text = reply(llm, f"{HM}{FINAL}xxxx", structured_outputs=form)
    assert re.fullmatch(re.escape(HM + FINAL) + "[ab]{2}", text)
    (output,) = llm.generate("the", saying(llm, "xxxx", structured_outputs=form), use_tqdm=False)
    assert re.fullmatch("[ab]{2}", output.outputs[0].text)


def test_a_budget_ends_the_thought(llm):
    assert reply(llm, THOUGHT + "x" * 14, thinking_token_budget=3) == f"{THOUGHT}xxx{NEXT}"


def test_late_instructions_and_empty_calls_suit_the_template(llm):
    history = [
        {"role": "developer", "content": "s1"},
        {"role": "assistant", "content": "a", "tool_calls": None},
        {"role": "developer", "content": "s2"},
    ]
    ending = f"<|start|>developer<|message|>s1\ns2{NEXT}{FINAL}a{NEXT}"
    assert llm.render(history)["prompt"].endswith(ending)


def test_the_terminal_shows_the_thought_apart_and_remembers_the_answer(llm, harmonist, monkeypatch):
    params, prompts, stream = saying(llm, f"{HM}{FINAL}yes<|return|>"), [], LLM.stream
    monkeypatch.setattr(LLM, "get_default_sampling_params", lambda _: params)
    monkeypatch.setattr(LLM, "stream", lambda *args: prompts.append(args[1]) or stream(*args))
    flags = "--platform", "reference", "--logits-processors", "tests.support.driving:Script"
    result = CliRunner().invoke(app, ["chat", str(harmonist), *flags], input="one\ntwo\n")
    assert result.stdout == "yes\nyes\n" and result.stderr.count("hm\n") == 2
    assert f"one{NEXT}{FINAL}yes<|end|><|start|>user" in prompts[1]["prompt"]
