"""The bounded set of shapes to which steps are padded, so that they can share graphs."""

import itertools

from ferrule.backend import Shape
from ferrule.worker.batch import MIN_SHARING_TOKENS

_DECODE_CONTEXTS = [1024 * 4**i for i in range(4)]
# A step with prompts has a free number of tokens too, so it has few batches. It has the longest
# context, unless it is short enough to feel what attention does to be ready for that.
_SHORT_STEP, _SHORT_CONTEXT = 512, 4096
_MIXED_BATCHES = [1, 2, 8, 32, 64, 96, 128, 192, *range(256, 1024, 128), *range(1024, 8192, 512)]


def round_up(count: int) -> int:
    """1, 2, 4, then multiples of 8, then four sizes to each doubling, and eight from 512 on.

    Up to a few hundred rows a step is bound by reading the weights, and padding is nearly free.
    """
    power = 1 << (count - 1).bit_length()
    stride = min(power, max(8, power // (8 if power <= 512 else 16)))
    return -(-count // stride) * stride


class Shapes:
    def __init__(self, max_tokens: int, max_requests: int, max_model_len: int) -> None:
        """Steps of up to `max_tokens` are padded, and that many tokens of padding can be needed."""
        self.max_tokens, self._max_requests = max_tokens, max_requests
        self.max_context = max(max_model_len, max_tokens)
        self._mixed_batches = _up_to(round_up(max_requests + 1), _MIXED_BATCHES)

    def largest(self, step_tokens: int) -> Shape:
        """Holds every step of up to so many tokens, padded or not."""
        requests = self._mixed_batches[-1]
        return Shape(max(step_tokens, self.max_tokens, requests), requests, self.max_context, False)

    def pad(self, shape: Shape) -> Shape | None:
        """The shape in the set that holds this one, if there is any."""
        if shape.decode:
            tokens = requests = round_up(shape.requests)
        else:
            # Spare tokens need a spare request to belong to, and each spare request a token.
            fewest = shape.requests + (round_up(shape.tokens) > shape.tokens)
            requests = next((size for size in self._mixed_batches if size >= fewest), fewest)
            tokens = round_up(shape.tokens + requests - shape.requests)
        if tokens > self.max_tokens:
            return None
        longest = max(shape.context, tokens)
        context = next(size for size in self._contexts(tokens, shape.decode) if size >= longest)
        return Shape(tokens, requests, context, shape.decode, shape.shared_prefix)

    def every(self) -> list[Shape]:
        """The whole set, the largest first."""
        sizes = sorted({round_up(n) for n in range(1, self.max_tokens + 1)}, reverse=True)
        shapes = [
            Shape(size, requests, context, False)
            for size, requests in itertools.product(sizes, self._mixed_batches[::-1])
            for context in self._contexts(size, False)[::-1]
        ]
        for size in (size for size in sizes if size <= round_up(self._max_requests)):
            for context in self._contexts(size, True)[::-1]:
                shapes.append(Shape(size, size, context, True))
                if size > 1 and size * context >= MIN_SHARING_TOKENS:
                    shapes.append(Shape(size, size, context, True, shared_prefix=True))
        return [shape for shape in shapes if shape.requests <= shape.tokens <= shape.context]

    def _contexts(self, tokens: int, decode: bool) -> list[int]:
        mixed = [_SHORT_CONTEXT] if tokens <= _SHORT_STEP else []
        return _up_to(self.max_context, _DECODE_CONTEXTS if decode else mixed)


def _up_to(last: int, sizes: list[int]) -> list[int]:
    return [size for size in sizes if size < last] + [last]
