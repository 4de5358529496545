"""The APIs. Each is a thin translation: its body into a `Job`, and an `Answer` into its replies."""

from ferrule.server.protocols.base import Generative, Query
from ferrule.server.protocols.chat import ChatRequest
from ferrule.server.protocols.completions import CompletionRequest
from ferrule.server.protocols.messages import CountTokensRequest, MessagesRequest
from ferrule.server.protocols.responses import ResponsesRequest
from ferrule.server.protocols.tokens import DetokenizeRequest, TokenizeRequest

BODIES: list[type[Generative | Query]] = [
    ChatRequest,
    CompletionRequest,
    ResponsesRequest,
    MessagesRequest,
    CountTokensRequest,
    TokenizeRequest,
    DetokenizeRequest,
]
