"""lm-eval scores a model through /v1/completions as it does through transformers."""

import pytest

from tests.support import SMOL
from tests.support.serving import MODEL, Server

QUESTIONS = [
    ("The animal that says moo is", ["a cow", "a duck", "a small green frog"], 0),
    ("The capital of Italy is", ["Zürich", "Rome", "Oslo"], 1),
    ("Bees are kept for their", ["glass", "paper boats", "honey"], 2),
    ("1, 2, 3, 4,", ["2", "5", "100"], 1),
]
PASSAGE = (
    "The ferry left at dawn with nine passengers and a crate of lemons.\n\n"
    "By noon the fog had lifted, and the naïve young cook could see the café on the far shore 🙂"
)
OPENINGS = [
    ("The capital of France is", " Paris"),
    ("Monday, Tuesday, Wednesday,", " Thursday"),
    ("Once upon a time", " there was a fox"),
]


def task(name, documents, **config):
    import datasets

    splits = datasets.DatasetDict(test=datasets.Dataset.from_list(documents))
    return {"task": name, "custom_dataset": lambda **_: splits, "test_split": "test", **config}


def evaluate(backend, **arguments):
    import lm_eval
    from lm_eval.tasks import TaskManager

    tasks = [
        task(
            "choose",
            [dict(zip(("question", "options", "right"), each, strict=True)) for each in QUESTIONS],
            output_type="multiple_choice",
            doc_to_text="question",
            doc_to_choice="options",
            doc_to_target="right",
            metric_list=[{"metric": "acc"}, {"metric": "acc_norm"}],
        ),
        task(
            "read",
            [{"text": PASSAGE}],
            output_type="loglikelihood_rolling",
            doc_to_text="",
            doc_to_target="text",
            metric_list=[{"metric": "word_perplexity"}, {"metric": "bits_per_byte"}],
        ),
        task(
            "write",
            [{"opening": opening, "rest": rest} for opening, rest in OPENINGS],
            output_type="generate_until",
            doc_to_text="opening",
            doc_to_target="rest",
            generation_kwargs={"until": [".", ", F", "\n"], "max_gen_toks": 12, "do_sample": False},
            metric_list=[{"metric": "exact_match"}],
        ),
    ]
    manager = TaskManager(include_defaults=False)
    options = {"batch_size": 4, "bootstrap_iters": 0, "task_manager": manager}
    return lm_eval.simple_evaluate(backend, arguments, tasks, **options)


def responses(evaluation, name):
    return [each for item in evaluation["samples"][name] for each in item["filtered_resps"]]


def figures(evaluation):
    results = evaluation["results"].values()
    return {name: x for metrics in results for name, x in metrics.items() if isinstance(x, float)}


def test_local_completions_gives_the_scores_of_the_hf_backend():
    with Server(SMOL, "--max-model-len", 512) as server:
        url = f"{server.url}/v1/completions"
        how = {"tokenizer": SMOL, "max_length": 512, "max_retries": 1}
        ours = evaluate("local-completions", model=MODEL, base_url=url, **how)
    theirs = evaluate("hf", pretrained=SMOL, dtype="float32", device="cpu")

    (scores, are_greedy), (their_scores, theirs_are_greedy) = (
        zip(*responses(each, "choose"), strict=True) for each in (ours, theirs)
    )
    scores = [*scores, *responses(ours, "read")]
    their_scores = [*their_scores, *responses(theirs, "read")]
    gap = max(abs(a - b) for a, b in zip(scores, their_scores, strict=True))
    print(f"{len(scores)} log-likelihoods differ by at most {gap:.1e}", figures(ours))
    assert len(scores) == 13 and gap < 2e-3
    assert are_greedy == theirs_are_greedy and set(are_greedy) == {False, True}
    assert responses(ours, "write") == responses(theirs, "write")
    assert responses(ours, "write")[0] == " Paris"
    assert figures(ours) == pytest.approx(figures(theirs), rel=1e-4)
