"""From tokens to text, with each kind of tokenizer."""

import pytest
from transformers import LlamaTokenizer

from ferrule import FerruleError
from tests.support import BOS, SMOL, complete, greedy, scripted, start, tiny_checkpoint


def sentencepiece_tokenizer():
    """Llama 2's kind: it marks spaces, drops the first, and spells what it lacks in bytes."""
    merges = [("\u2581", "n"), ("\u2581n", "a"), ("v", "e"), ("\u2581", "a")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"\u2581naev", *map("".join, merges)]
    return LlamaTokenizer(vocab={piece: i for i, piece in enumerate(pieces)}, merges=merges)


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece", "smol"])
def speaker(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("speaker")
    if request.param == "smol":
        return start(tiny_checkpoint(folder, vocab_size=49152), tokenizer=SMOL)
    tiny_checkpoint(folder)
    if request.param == "sentencepiece":
        sentencepiece_tokenizer().save_pretrained(folder)
    return start(folder)


def continuation(llm, text):
    """The tokens of a text that follows the prompt "a"."""
    prompt, whole = (
        llm.get_tokenizer().encode(x, add_special_tokens=False) for x in ("a", "a" + text)
    )
    assert whole[: len(prompt)] == prompt
    return whole[len(prompt) :]


@pytest.mark.parametrize(
    "text", [" naïve 鼠标 🙂", "鼠标" * 10, "  a   na ,  ve .\n\n n't ", " a\ufffd a", "🙂 a 🙂"]
)
def test_deltas_join_to_the_exact_text(speaker, text):
    params = scripted(continuation(speaker, text))
    assert "".join(delta.outputs[0].text for delta in speaker.stream("a", params)) == text
    assert complete(speaker, params, "a").text == text


def test_a_character_cut_short_by_max_tokens_is_left_out(speaker):
    script = continuation(speaker, " na 鼠")
    assert complete(speaker, scripted(script[:-1]), "a").text == " na "


def test_a_stop_string_may_be_spelled_in_bytes(speaker):
    params = scripted(continuation(speaker, " naïve 鼠标 🙂"), stop="标")
    assert complete(speaker, params, "a").text == " naïve 鼠"


def test_text_resumes_after_a_long_run_of_stray_bytes(speaker):
    stray = continuation(speaker, "鼠")[-1]
    text = complete(speaker, scripted([stray] * 40 + continuation(speaker, " na")), "a").text
    assert text.lstrip("\ufffd") == " na"


@pytest.mark.parametrize(
    ("params", "text"),
    [
        ({}, "the cat"),
        ({"skip_special_tokens": False}, "the<s> cat"),
        ({"detokenize": False}, ""),
    ],
)
def test_special_tokens_and_detokenising_are_optional(llm, params, text):
    the, cat = llm.get_tokenizer().encode("the cat", add_special_tokens=False)
    completion = complete(llm, scripted([the, BOS, cat], **params))
    assert (completion.token_ids, completion.text) == ([the, BOS, cat], text)


def test_a_token_that_the_tokenizer_lacks_has_no_text(llm):
    unknown = len(llm.get_tokenizer()) + 1
    completion = complete(llm, scripted([unknown], logprobs=0), [unknown])
    assert (completion.token_ids, completion.text) == ([unknown], "")


def test_without_a_tokenizer_ids_go_in_and_out(folder, oracle):
    for path in folder.glob("tokenizer*"):
        path.unlink()
    llm = start(folder, skip_tokenizer_init=True)
    oracle.check(llm.generate([5, 6, 7], greedy()), greedy())
    for needs_text in (
        lambda: llm.generate("text"),
        lambda: llm.generate([5], greedy(stop="text")),
        lambda: llm.chat([{"role": "user", "content": "text"}]),
        llm.get_tokenizer,
    ):
        with pytest.raises(FerruleError, match="skip_tokenizer_init"):
            needs_text()
