"""vLLM's routes between text and token ids."""

from typing import Annotated, Any, ClassVar

from msgspec import Meta

from ferrule.errors import FerruleError
from ferrule.frontend.intake import Intake
from ferrule.frontend.prompts import Tokenization, check_token_ids
from ferrule.server.conversations import Conversations
from ferrule.server.job import Chat
from ferrule.server.protocols.base import Query
from ferrule.server.protocols.chat import ChatTools, Messages

_MAX_TOKENS = 2**21


class TokenizeRequest(Query, kw_only=True):
    """The tokens of a prompt, or of a conversation under the chat template."""

    path: ClassVar[str] = "/tokenize"

    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = False
    tools: ChatTools | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def reply(self, intake: Intake, conversations: Conversations) -> object:
        if (self.prompt is None) == (self.messages is None):
            raise FerruleError("give either prompt or messages", "prompt")
        special = self.add_special_tokens
        if self.messages:
            chat = Chat(
                messages=self.messages,
                tools=[tool.function for tool in self.tools or ()],
                continues_last_message=self.continue_final_message,
                adds_generation_prompt=self.add_generation_prompt,
                template=self.chat_template,
                template_kwargs=self.chat_template_kwargs or {},
            )
            prompt = conversations.prompt(chat, {"add_special_tokens": bool(special)})
            tokens = prompt["prompt_token_ids"]
        else:
            tokens = intake.prompts.encode(self.prompt or "", Tokenization(special is not False))
        name = intake.require_tokenizer().convert_ids_to_tokens
        return {
            "count": len(tokens),
            "max_model_len": intake.limits.max_model_len,
            "tokens": tokens,
            "token_strs": name(tokens) if self.return_token_strs else None,
        }


class DetokenizeRequest(Query, kw_only=True):
    """The text of some tokens, special ones included."""

    path: ClassVar[str] = "/detokenize"

    tokens: Annotated[list[int], Meta(max_length=_MAX_TOKENS)]

    def reply(self, intake: Intake, conversations: Conversations) -> object:
        check_token_ids("tokens", self.tokens, intake.limits.vocab_size)
        return {"prompt": intake.require_tokenizer().decode(self.tokens)}
