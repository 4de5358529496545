"""A tiny random checkpoint whose tokenizer and template have thoughts and Hermes' tool calls."""

import copy

from tests.support import puppet
from tests.support.checkpoints import byte_level_tokenizer, tiny_checkpoint

TEMPLATE = """\
{{- bos_token }}
{%- if tools %}[tools]{% for tool in tools %}{{ tool | tojson }}{% endfor %}{% endif %}
{%- for m in messages %}
  {%- if m.role not in ("system", "user", "assistant", "tool") %}
    {{- raise_exception("there is no role " + m.role) }}
  {%- endif %}
  {{- "[" + m.role + "]" }}
  {%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
  {{- m.content }}
  {%- for call in m.tool_calls %}
    {{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' }}
    {{- call.function.arguments | tojson + '}\\n</tool_call>' }}
  {%- endfor %}
  {{- eos_token }}
{%- endfor %}
{%- if add_generation_prompt %}[assistant]
  {%- if enable_thinking is false %}{{ "<think>\\n\\n</think>\\n\\n" }}
  {%- elif opens_thought %}{{ "<think>\\n" }}
  {%- endif %}
{%- endif %}"""


def assistant_checkpoint(folder, **config_overrides):
    """Its template takes `enable_thinking` as Qwen3's does, and `opens_thought` to act as R1's."""
    return chatting_checkpoint(
        folder,
        TEMPLATE,
        ["<think>", "</think>", "<tool_call>"],
        ["</tool_call>"],
        **config_overrides,
    )


def chatting_checkpoint(folder, template, added, special, **config_overrides):
    """Its tokenizer has these tokens more, and the puppet's."""
    tiny_checkpoint(folder, **{"max_position_embeddings": 4096} | config_overrides)
    tokenizer = copy.deepcopy(byte_level_tokenizer())
    tokenizer.add_tokens(added)
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.add_tokens([f"<unused{i}>" for i in range(len(tokenizer), puppet.SAY)])
    tokenizer.add_tokens(puppet.MARKS)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder
