"""`ferrule chat`: a conversation in the terminal, or one answer."""

import contextlib
import importlib
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ferrule.cli.flags import MODEL_HELP, engine_flags, load
from ferrule.cli.terminal import complain, note, printable
from ferrule.config import EngineConfig, ReasoningParser
from ferrule.errors import FerruleError
from ferrule.replies import Harmony, Part, ReplyParser, Text, Thought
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
    config = EngineConfig.from_options(model=model, **options)
    llm = load(config)
    conversation = Conversation(llm, _params(llm, given), system_prompt, config.reasoning_parser)
    if prompt is None:
        _converse(conversation)
    else:
        conversation.answer(prompt)


class Conversation:
    def __init__(
        self, llm: "LLM", params: SamplingParams, system_prompt: str | None, parser: ReasoningParser
    ) -> None:
        from ferrule.frontend.thoughts import Channels, thoughts_of  # --help needs no numpy

        self._llm, self._params = llm, params
        self._opening = [_message("system", system_prompt)] if system_prompt is not None else []
        self.turns: list[dict[str, str]] = []
        llm.render([*self._opening, _message("user", "Hello")])  # can this model chat at all?
        thoughts = thoughts_of(llm.get_tokenizer(), parser, llm.limits.vocab_size)
        self._channels = thoughts if isinstance(thoughts, Channels) else None
        """Unlike tags, Harmony's headers can be neither read by a person nor sent back."""
        params.skip_special_tokens = not self._channels

    def answer(self, text: str) -> None:
        """Prints the answer as it comes. A turn is remembered as far as it got, if it began."""
        question = _message("user", text)
        prompt = self._llm.render([*self._opening, *self.turns, question])
        parser, screen = None, _Screen()
        if self._channels:
            parser = ReplyParser(Harmony(), self._channels.stage_after(prompt["prompt_token_ids"]))
        news = None
        try:
            for output in self._llm.stream(prompt, self._params):
                (news,) = output.outputs
                screen.show(parser.feed(news.text) if parser else [Text(news.text)])
            screen.show(parser.finish() if parser else [])
        finally:
            screen.end_thought()
            if news:
                self.turns += [question, _message("assistant", "".join(screen.answer))]
                print(flush=True)
        assert news
        if news.finish_reason == "error":
            raise FerruleError(f"the answer ended early: {news.stop_reason}")
        if news.finish_reason == "length":
            note("The answer was cut off by max_tokens or max_model_len.")


class _Screen:
    """Prints an answer, and a thought apart from the results."""

    def __init__(self) -> None:
        self.answer: list[str] = []
        self._is_in_thought = False

    def show(self, parts: Iterable[Part]) -> None:
        for part in parts:
            if isinstance(part, Thought):
                self._is_in_thought = True
                print(printable(part.text), end="", file=sys.stderr, flush=True)
            elif isinstance(part, Text):
                self.end_thought()
                self.answer.append(part.text)
                print(printable(part.text), end="", flush=True)

    def end_thought(self) -> None:
        if self._is_in_thought:
            self._is_in_thought = False
            note("\n")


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
