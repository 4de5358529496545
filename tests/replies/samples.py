"""Each format in each of its spellings, and a way to parse a reply in pieces."""

from ferrule.replies import FALLBACK, Call, Layout, ReplyParser, Tagged, Tool, choose_format

CALLS, END_CALLS, CALL, END_CALL, SEP = (
    f"<\uff5ctool\u2581{words}\uff5c>".replace(" ", "\u2581")
    for words in ("calls begin", "calls end", "call begin", "call end", "sep")
)
FORMATS = {
    "hermes": choose_format("hermes", ""),
    "llama": choose_format("llama3_json", ""),
    "mistral": choose_format("mistral", "[TOOL_CALLS]{{ name }}[ARGS]"),
    "mistral-list": choose_format("mistral", "[TOOL_CALLS] [{{ calls }}]"),
    "v3": choose_format("deepseek_v3", ""),
    "v31": choose_format("deepseek_v31", ""),
}
TOOLS = (Tool("add"), Tool("now"))


def parse(pieces, format=None, thinking="off", tools=TOOLS, single=False):
    """The parts with neighbours of one kind merged, and whether the calls are whole."""
    layout = (
        format if isinstance(format, Layout) else Tagged(FORMATS.get(format, format or FALLBACK))
    )
    parser = ReplyParser(layout, thinking, tools if format else (), single)
    runs = []
    for part in [part for piece in pieces for part in parser.feed(piece)] + parser.finish():
        text = part.name if isinstance(part, Call) else part.text
        assert text
        if isinstance(part, Call) or not runs or runs[-1][0] is not type(part):
            runs.append((type(part), []))
        runs[-1][1].append(text)
    return [kind("".join(texts)) for kind, texts in runs], parser.calls_are_whole
