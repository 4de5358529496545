"""A logits processor by which a prompt dictates its answer, through any API.

It imports nothing of the tests', since an engine's own process loads it.
"""

import time

from ferrule import AdapterLogitsProcessor

EOS = 2
MARKS = ["<say>", "</say>", "<fail>", "<hang>", "<slow>"]
SAY, END_SAY, FAIL, HANG, SLOW = range(310, 315)


def say(text):
    """Part of a prompt. The model answers with this text and ends, as far as it is allowed to.

    In the text, `<fail>` raises an error and `<hang>` never returns. With `<slow>` anywhere in a
    prompt, each token takes 20 ms.
    """
    return f"<say>{text}</say>"


class Puppet(AdapterLogitsProcessor):
    def new_req_logits_processor(self, params):
        return _follow


def _follow(prompt_ids, output_ids, logits):
    if SLOW in prompt_ids:
        time.sleep(0.02)
    if SAY in prompt_ids:
        rest = prompt_ids[len(prompt_ids) - prompt_ids[::-1].index(SAY) :]
        script = rest[: rest.index(END_SAY)] if END_SAY in rest else []
        token_id = script[len(output_ids)] if len(output_ids) < len(script) else EOS
        if token_id == FAIL:
            raise RuntimeError("as the prompt asked")
        if token_id == HANG:
            time.sleep(3600)
        logits[token_id] += 1000
    return logits
