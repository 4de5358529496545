"""A tiny random checkpoint that writes Harmony, and the pieces of its replies."""

from tests.support.assistant import chatting_checkpoint

MARKS = [f"<|{word}|>" for word in "start channel constrain message end call return".split()]  # noqa: SIM905
NEXT = "<|end|><|start|>assistant"
THOUGHT = "<|channel|>analysis<|message|>"
PREAMBLE = "<|channel|>commentary<|message|>"
FINAL = "<|channel|>final<|message|>"

# It is as particular as gpt-oss's: instructions come only first, a tool needs a description, and
# a turn has one call, with a thought or content beside it but not both.
TEMPLATE = """\
{%- macro says(header, text, end="<|end|>") %}<|start|>{{ header }}<|message|>{{ text + end }}
{%- endmacro %}
{{- says("system", "effort " + reasoning_effort | default("usual")) }}
{%- if messages[0].role in ("system", "developer") %}{{ says("developer", messages[0].content) }}
{%- endif %}
{%- for each in tools or () %}
  {{- says("developer", each.function.name + ":" + each.function.description) }}
{%- endfor %}
{%- set last = namespace() %}
{%- for m in messages %}
  {%- if "tool_calls" in m %}
    {%- if m.thinking and m.content %}{{ raise_exception("one or the other") }}{% endif %}
    {%- if m.thinking or m.content %}
      {{- says("assistant<|channel|>analysis", m.thinking or m.content) }}
    {%- endif %}
    {%- set last.call = m.tool_calls[0].function %}
    {%- set header = "assistant to=functions." + last.call.name + "<|channel|>commentary" %}
    {{- says(header, last.call.arguments | tojson, "<|call|>") }}
  {%- elif m.role == "tool" %}{{ says("functions." + last.call.name, m.content) }}
  {%- elif m.role == "assistant" %}{{ says("assistant<|channel|>final", m.content) }}
  {%- elif m.role == "user" %}{{ says("user", m.content) }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{{ opening }}{% endif %}"""


def call(name, arguments):
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}"


def harmony_checkpoint(folder):
    """Its configs name no mark as an end. The template's `opening` begins the reply."""
    return chatting_checkpoint(folder, TEMPLATE, [], MARKS)
