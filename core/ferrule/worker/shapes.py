"""The bounded set of shapes to which steps are padded, so that they can share graphs."""

from collections.abc import Iterator

from ferrule.backend import Shape

_FIRST_CONTEXT = 1024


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
        self.max_tokens = max_tokens
        self._max_requests = max_requests
        self.max_context = max(max_model_len, max_tokens)

    def largest(self, step_tokens: int) -> Shape:
        """Holds every step of up to so many tokens, padded or not."""
        requests = round_up(round_up(self._max_requests) + 1)
        return Shape(max(step_tokens, self.max_tokens, requests), requests, self.max_context, False)

    def pad(self, shape: Shape) -> Shape | None:
        """The shape in the set that holds this one, if there is any."""
        if shape.tokens > self.max_tokens:
            return None
        requests = round_up(shape.requests)
        if requests == shape.requests and round_up(shape.tokens) > shape.tokens:
            requests = round_up(requests + 1)  # the spare tokens need a request to belong to
        tokens = round_up(shape.tokens + requests - shape.requests)
        if tokens > self.max_tokens:
            return None
        context = _FIRST_CONTEXT
        while context < max(shape.context, tokens):
            context *= 4
        context = min(context, self.max_context)
        return Shape(tokens, requests, context, shape.decode, shape.shared_prefix)

    def sample(self) -> Iterator[Shape]:
        """Enough of the set to meet every size of each dimension, the largest first."""
        sizes = sorted({round_up(n) for n in range(1, self.max_tokens + 1)}, reverse=True)
        batches = [size for size in sizes if size <= round_up(self._max_requests)]
        contexts = {min(_FIRST_CONTEXT * 4**i, self.max_context) for i in range(6)}
        shapes = [Shape(size, min(size, batches[0]), 1, False) for size in sizes]
        shapes += [Shape(size, 1, 1, False) for size in sizes]
        for context in contexts:
            for size in batches:
                shapes.append(Shape(sizes[0], size, context, False))
                shapes.append(Shape(size, size, context, True))
                if size > 1:
                    shapes.append(Shape(size, size, context, True, shared_prefix=True))
        yield from filter(None, map(self.pad, shapes))
