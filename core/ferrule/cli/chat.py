"""`ferrule chat`: a conversation in the terminal, or one answer."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ferrule.cli.flags import MODEL_HELP, engine_flags, load
from ferrule.cli.terminal import complain, note, printable
from ferrule.config import EngineConfig
from ferrule.errors import FerruleError
from ferrule.sampling_params import SamplingParams

if TYPE_CHECKING:
    from ferrule.llm import LLM


@engine_flags()
def chat(
    model: Annotated[str, Argument(help=MODEL_HELP)],
    prompt: Annotated[
        str | None, Option("--prompt", "--quick", "-q", help="Answer this, and leave.")
    ] = None,
    system_prompt: Annotated[str | None, Option(help="Opens the conversation.")] = None,
    max_tokens: Annotated[int | None, Option(help="The most tokens in an answer.")] = None,
    temperature: Annotated[float | None, Option(help="0 takes the likeliest token.")] = None,
    top_k: Annotated[int | None, Option(help="Keep this many tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Keep this much of the probability.")] = None,
    min_p: Annotated[float | None, Option(help="Keep down to this share of the top.")] = None,
    repetition_penalty: Annotated[float | None, Option(help="Above 1, repeat less.")] = None,
    **options: Any,
) -> None:
    """Talk to a model. Sampling follows its checkpoint unless a flag says otherwise."""
    flags = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
    }
    given: dict[str, Any] = {name: value for name, value in flags.items() if value is not None}
    SamplingParams(**given)  # refuses a bad value before the model loads
    llm = load(EngineConfig.from_options(model=model, **options))
    conversation = Conversation(llm, _params(llm, given), system_prompt)
    if prompt is None:
        _converse(conversation)
    else:
        conversation.answer(prompt)


class Conversation:
    def __init__(self, llm: "LLM", params: SamplingParams, system_prompt: str | None) -> None:
        self._llm, self._params = llm, params
        self._opening = [_message("system", system_prompt)] if system_prompt is not None else []
        self.turns: list[dict[str, str]] = []
        llm.render([*self._opening, _message("user", "Hello")])  # can this model chat at all?

    def answer(self, text: str) -> None:
        """Prints the answer as it comes. A turn is remembered as far as it got, if it began."""
        question = _message("user", text)
        prompt = self._llm.render([*self._opening, *self.turns, question])
        pieces = []
        try:
            for output in self._llm.stream(prompt, self._params):
                (news,) = output.outputs
                pieces.append(news.text)
                print(printable(news.text), end="", flush=True)
        finally:
            if pieces:
                self.turns += [question, _message("assistant", "".join(pieces))]
                print(flush=True)
        if news.finish_reason == "error":
            raise FerruleError(f"the answer ended early: {news.stop_reason}")
        if news.finish_reason == "length":
            note("The answer was cut off by max_tokens or max_model_len.")


def _converse(conversation: Conversation) -> None:
    for line in _typed_lines() if sys.stdin.isatty() else sys.stdin:
        if (text := line.strip()) == "/clear":
            conversation.turns.clear()
        elif text:
            try:
                with contextlib.suppress(KeyboardInterrupt):
                    conversation.answer(text)
            except FerruleError as error:
                complain(error)
                if conversation.turns:
                    note("To forget the conversation so far, type /clear.")


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # gives `input` line editing and recall
    note("Ctrl-C stops an answer, /clear forgets the conversation, and Ctrl-D leaves.")
    while True:
        try:
            yield input("> ")
        except KeyboardInterrupt:
            print()
        except EOFError:
            print()
            return


def _params(llm: "LLM", given: dict[str, Any]) -> SamplingParams:
    params = llm.get_default_sampling_params()
    if params.max_tokens == SamplingParams().max_tokens:  # the API's cut-off, not the checkpoint's
        params.max_tokens = None
    for name, value in given.items():
        setattr(params, name, value)
    return params


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}
