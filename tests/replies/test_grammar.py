"""Whatever llguidance lets a model write under a grammar parses into valid calls."""

import json
import random

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from ferrule.errors import FerruleError
from ferrule.replies import Arguments, Call, Text, Tool, calls_grammar
from tests.replies.samples import FORMATS, parse

EOS = 256


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def referring(definition):
    return record(x={"$ref": "#/$defs/X"}) | {"$defs": {"X": definition}}


FLAG = Tool("flag", record(on={"type": "boolean"}), strict=True)
TOOLS = [
    FLAG,
    Tool("now"),
    Tool("get", referring({"type": "integer", "minimum": 0, "maximum": 99}), strict=True),
    Tool("get_all", referring({"type": "string", "maxLength": 5}), strict=True),
    Tool("tree", record(next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}), strict=True),
]
ANSWER = record(note={"enum": ["a", "b"]})


class Model:
    """A token for each byte and a few for longer pieces, with the markers as special or not."""

    eos_token_id, bos_token_id = EOS, None

    def __init__(self, format, special):
        self.format = FORMATS.get(format, format)
        markers = self.format.markers if special else ()
        self.ids = {marker: EOS + 1 + i for i, marker in enumerate(markers)}
        self.special_token_ids = [EOS, *self.ids.values()]
        longer = ["</s>", *markers, '{"', '":', '"}', "}}", "}\n", "}]", ">\n", "\n\n"]
        self.tokens = [bytes([byte]) for byte in range(256)] + [text.encode() for text in longer]
        self.tokenizer = LLTokenizer(TokenizerWrapper(self))

    def __call__(self, text):
        return list(text.encode() if isinstance(text, str) else text)

    def matcher(self, tools, single=False, otherwise=None):
        grammar = calls_grammar(
            self.format, tools, single=single, otherwise=otherwise, token_id=self.ids.get
        )
        matcher = LLMatcher(self.tokenizer, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def write(self, matcher, seed, favourites=b'"}', lead=""):
        """Samples from the masks, mostly from the favourite bytes where they are allowed."""
        rng, matcher, written = random.Random(seed), matcher.deep_copy(), self.encode(lead)
        assert matcher.consume_tokens(written)
        for _ in range(3000):
            mask = matcher.compute_logit_bias()
            assert not matcher.is_error(), matcher.get_error()
            allowed = [token for token in range(len(self.tokens)) if mask[token]]
            liked = [token for token in (*favourites, EOS) if mask[token]]
            token = rng.choice(liked if liked and rng.random() < 0.5 else allowed)
            if token == EOS:
                return b"".join(self.tokens[token] for token in written).decode()
            assert matcher.consume_token(token)
            written.append(token)
        raise AssertionError("the reply does not end")

    def accepts(self, matcher, tokens):
        matcher = matcher.deep_copy()
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def encode(self, text):
        for marker, token in self.ids.items():
            if marker in text:
                before, _, after = text.partition(marker)
                return [*self.encode(before), token, *self.encode(after)]
        return self(text)

    def call(self, name, arguments):
        head, tail = self.format.spell(name)
        return self.format.opener + self.format.before + head + arguments + tail + self.format.after


@pytest.fixture(
    scope="module",
    params=[(format, special) for format in FORMATS for special in (True, False)],
    ids=lambda param: f"{param[0]}-{'special' if param[1] else 'plain'}",
)
def model(request):
    return Model(*request.param)


def valid_calls(text, model, tools):
    """The names called in a text that has nothing but calls, each valid under its schema."""
    parts, whole = parse([text], model.format, tools=tools)
    assert whole and [type(part) for part in parts] == [Call, Arguments] * (len(parts) // 2), text
    schemas = {tool.name: tool.parameters or {"const": {}} for tool in tools}
    for call, arguments in zip(parts[::2], parts[1::2], strict=True):
        jsonschema.validate(json.loads(arguments.text), schemas[call.name])
    return [call.name for call in parts[::2]]


@pytest.mark.parametrize("single", [True, False])
def test_required_calls_are_valid(model, single):
    matcher = model.matcher(TOOLS, single)
    replies = [valid_calls(model.write(matcher, seed), model, TOOLS) for seed in range(80)]
    assert {name for names in replies for name in names} == {tool.name for tool in TOOLS}
    assert min(map(len, replies)) == 1
    assert (max(map(len, replies)) == 1) == single


def test_a_reply_is_calls_or_an_answer_of_the_schema(model):
    matcher = model.matcher(TOOLS, otherwise=ANSWER)
    kinds = set()
    for seed in range(40):
        text = model.write(matcher, seed)
        if parse([text], model.format, tools=TOOLS)[0] == [Text(text)]:
            jsonschema.validate(json.loads(text), ANSWER)
            kinds.add(Text)
        else:
            assert valid_calls(text, model, TOOLS)
            kinds.add(Call)
    assert kinds == {Text, Call}


def test_free_text_may_lead_to_calls_and_only_strict_schemas_bind(model):
    matcher = model.matcher(TOOLS, otherwise="text")
    good, bad = model.call("flag", '{"on": true}'), model.call("flag", '{"on": 1}')
    for text in ("", "a < b\n[c]", '{"name": "Ada"}', good, f"So\n{good}"):
        assert model.accepts(matcher, model.encode(text)), text
    assert model.accepts(matcher, model.encode(model.call("now", '{"any": 1}')))
    for tokens in (model.encode(bad), model.encode(f"So\n{bad}"), model(bad)):
        assert not model.accepts(matcher, tokens)


def test_calls_after_free_text_are_valid(model):
    tools = [tool for tool in TOOLS if tool.strict]
    matcher = model.matcher(tools, otherwise="text")
    for seed in range(10):
        text = model.write(matcher, seed, lead=f"So {model.format.opener}")
        assert valid_calls(text.removeprefix("So "), model, tools)


@pytest.mark.parametrize("special", [True, False])
def test_a_bare_call_cannot_pass_for_free_text(special):
    model = Model("llama", special)
    matcher = model.matcher(TOOLS, otherwise="text")
    for start in ("{", "\n\n{", '{"type": "function", '):
        assert model.accepts(matcher, model(start + '"name":"flag", "parameters": {"on": true}}'))
    for text in (
        '{"name": "flag", "parameters": {"on": 1}}',
        ' { "name":"flag"}',
        '{"parameters": {}, "name": "flag"}',
        '{"type": "function", "name": "flag"}',
    ):
        assert not model.accepts(matcher, model(text))


@pytest.mark.parametrize("otherwise", [None, ANSWER])
def test_f24_a_model_that_prefers_newlines_still_closes_its_call(model, otherwise):
    loose = {"x-guidance": {"whitespace_pattern": r"\s+", "key_separator": r":\s*"}}
    tools = [Tool("flag", FLAG.parameters | loose)]
    matcher = model.matcher(tools, single=True, otherwise=otherwise and otherwise | loose)
    for _ in range(400):
        mask = matcher.compute_logit_bias()
        if (token := next(t for t in (10, *range(len(model.tokens))) if mask[t])) == EOS:
            return
        assert matcher.consume_token(token)
    raise AssertionError("the reply does not end")


@pytest.mark.parametrize("name", ['a" | "b', "a\\", "a/ // b # c", "%json x", "é\U0001f600\x7f"])
@pytest.mark.parametrize("otherwise", [None, "text"])
def test_names_and_schemas_cannot_alter_the_grammar(model, name, otherwise):
    tools = [Tool(name, record(s={"const": '"}\nstart: /.*/ <[1]>'}), strict=True)]
    text = model.write(model.matcher(tools, True, otherwise), 0, lead=model.format.opener)
    assert valid_calls(text, model, tools) == [name]


@pytest.mark.parametrize("draft", ["draft-04", "draft-07"])
@pytest.mark.parametrize("otherwise", [None, ANSWER])
def test_references_resolve_in_older_drafts(model, draft, otherwise):
    schema = {
        "$schema": f"http://json-schema.org/{draft}/schema#",
        "$ref": "#/definitions/Flag",
        "definitions": {"Flag": FLAG.parameters},
    }
    matcher = model.matcher([Tool("flag", schema)], otherwise=otherwise)
    assert model.accepts(matcher, model.encode(model.call("flag", '{"on": true}')))
    assert not model.accepts(matcher, model.encode(model.call("flag", '{"on": 1}')))


def test_a_schema_without_a_type_still_gives_an_object(model):
    matcher = model.matcher([Tool("add", {"required": []})])
    assert model.accepts(matcher, model.encode(model.call("add", '{"a": 1}')))
    assert not model.accepts(matcher, model.encode(model.call("add", "1")))


@pytest.mark.parametrize(
    ("format", "tools", "cause"),
    [
        ("hermes", [], "at least one tool"),
        ("hermes", [Tool("add", {"type": "string"})], "'add' must have the type 'object'"),
        ("mistral", [Tool("a[ARGS]")], "cannot write the tool name"),
        ("v3", [Tool("a\nb")], "cannot write the tool name"),
    ],
)
def test_tools_that_cannot_be_called_are_refused(format, tools, cause):
    with pytest.raises(FerruleError, match=cause):
        calls_grammar(FORMATS[format], tools, single=False, otherwise=None, token_id=lambda _: None)
