"""/metrics, as a Prometheus server and vLLM's dashboard read it."""

from collections import Counter

import pytest
from prometheus_client.openmetrics import parser as openmetrics
from prometheus_client.parser import text_string_to_metric_families

from tests.support.puppet import say
from tests.support.serving import MODEL, PUPPET, Server, until

LONG = {"prompt": "<slow>", "max_tokens": 3000, "ignore_eos": True}
PHASES = "queue", "prefill", "decode", "inference"
DASHBOARD = [
    "num_requests_running",
    "num_requests_waiting",
    "kv_cache_usage_perc",
    "prompt_tokens_total",
    "generation_tokens_total",
    "request_success_total",
    "e2e_request_latency_seconds_bucket",
    "time_to_first_token_seconds_bucket",
    "inter_token_latency_seconds_bucket",
    "request_time_per_output_token_seconds_bucket",
    "request_prompt_tokens_bucket",
    "request_generation_tokens_bucket",
    "request_max_num_generation_tokens_sum",
    *(f"request_{phase}_time_seconds_sum" for phase in PHASES),
]


def samples(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return [sample for family in families for sample in family.samples]


def read(server):
    """Values by name, but ended requests by their reason."""
    values = Counter()
    for name, labels, value, *_ in samples(server):
        values[labels.get("finished_reason") or name.removeprefix("vllm:")] += value
    return values


def settled(server):
    until(lambda: not (now := read(server))["num_requests_running"] + now["num_requests_waiting"])
    return read(server)


def complete(server, **body):
    return server.http.post("/v1/completions", json={"temperature": 0} | body)


@pytest.fixture
def change(server):
    before = settled(server)
    return lambda: read(server) - before


def test_a_refusal_is_counted_by_its_status(server, change):
    assert complete(server, prompt="a", model="other").status_code == 404
    assert change()["ferrule:refusals_total"] == 1
    assert any(sample.labels.get("status") == "404" for sample in samples(server))


def test_all_that_the_dashboard_queries_has_the_model_and_engine_as_labels(server):
    labels = {sample.name: sample.labels for sample in samples(server)}
    for name in DASHBOARD:
        assert labels[f"vllm:{name}"].items() >= {"model_name": MODEL, "engine": "0"}.items()
    assert "python_info" in labels


def test_a_scraper_that_asks_for_openmetrics_gets_it(server):
    accept = "application/openmetrics-text;version=1.0.0,text/plain;version=0.0.4;q=0.5"
    response = server.http.get("/metrics", headers={"Accept": accept})
    assert response.headers["content-type"].startswith("application/openmetrics-text")
    names = {family.name for family in openmetrics.text_string_to_metric_families(response.text)}
    assert "vllm:time_to_first_token_seconds" in names


def test_lengths_fall_in_round_buckets_up_to_the_context(server):
    def buckets():
        name = "vllm:request_generation_tokens_bucket"
        return Counter({s.labels["le"]: s.value for s in samples(server) if s.name == name})

    complete(server, prompt="a", max_tokens=1)
    before = buckets()
    complete(server, prompt="a", max_tokens=20, ignore_eos=True)
    bounds = ["20.0", "50.0", "100.0", "200.0", "500.0", "1000.0", "2000.0", "+Inf"]
    assert buckets() - before == dict.fromkeys(bounds, 1)
    (info,) = (each for each in samples(server) if each.name == "vllm:cache_config_info")
    assert int(info.labels["block_size"]) * int(info.labels["num_gpu_blocks"]) >= 4096


def test_each_sample_counts_as_a_request(server, change):
    complete(server, prompt=[[5] * 7, [6] * 3], n=3, temperature=1, max_tokens=9, ignore_eos=True)
    new = change()
    assert new["length"] == new["time_to_first_token_seconds_count"] == 6
    assert new["prompt_tokens_total"] == new["request_prompt_tokens_sum"] == 30
    assert new["generation_tokens_total"] == new["request_generation_tokens_sum"] == 54
    assert new["inter_token_latency_seconds_count"] == 48
    assert new["request_max_num_generation_tokens_sum"] == 18
    assert (new["request_params_n_count"], new["request_params_n_sum"]) == (2, 6)


def test_the_phases_add_up(server, change):
    complete(server, **LONG | {"max_tokens": 5})
    new = change()
    queue, prefill, decode, inference = (new[f"request_{p}_time_seconds_sum"] for p in PHASES)
    first_token = new["time_to_first_token_seconds_sum"]
    assert min(queue, prefill, decode) > 0 and first_token >= queue + prefill
    assert inference == pytest.approx(prefill + decode)
    assert new["e2e_request_latency_seconds_sum"] == pytest.approx(first_token + decode)
    assert new["inter_token_latency_seconds_sum"] == pytest.approx(decode)
    assert new["request_time_per_output_token_seconds_sum"] == pytest.approx(decode / 4)


def test_prefix_hits_are_the_cached_tokens_of_usage(server, change):
    for _ in range(2):
        usage = complete(server, prompt=[9] * 100, cache_salt="hits", max_tokens=1).json()["usage"]
    new = change()
    assert new["prefix_cache_queries_total"] == new["prompt_tokens_total"] == 200
    assert new["prefix_cache_hits_total"] == usage["prompt_tokens_details"]["cached_tokens"] > 0


def test_tokens_that_the_engine_makes_after_a_stop_string_do_not_count(server, change):
    prompts = [say("one! two three four five"), say("one two three four five")]
    usage = complete(server, prompt=prompts, stop="!", max_tokens=99).json()["usage"]
    new = change()
    assert new["stop"] == 2
    assert new["generation_tokens_total"] == usage["completion_tokens"]
    assert new["request_generation_tokens_sum"] == usage["completion_tokens"]


def test_tokens_count_as_they_come_and_a_client_that_leaves_is_an_abort(server, change):
    with server.http.stream("POST", "/v1/completions", json=LONG | {"stream": True}):
        until(lambda: change()["generation_tokens_total"] > 2)
        new = change()
        assert new["num_requests_running"] == 1 and 0 < new["kv_cache_usage_perc"] <= 1
        assert new["prompt_tokens_total"] and not new["e2e_request_latency_seconds_count"]
    assert settled(server)["kv_cache_usage_perc"] == 0
    new = change()
    assert new["abort"] == 1
    assert new["generation_tokens_total"] == new["request_generation_tokens_sum"]


def test_a_refused_request_is_not_counted(server, change):
    assert complete(server, prompt="a", max_tokens=-1).status_code == 400
    assert not any(value for name, value in change().items() if name.startswith("request_"))


def test_preempted_and_failed_requests_count_once(assistant):
    flags = "--max-model-len", 256, "--kv-cache-memory-bytes", "256K"
    with Server(assistant, *PUPPET, *flags) as server:
        complete(server, prompt=[[5 + i] * 8 for i in range(8)], max_tokens=200, ignore_eos=True)
        now = settled(server)
        assert now["num_preemptions_total"] > 0
        assert now["prompt_tokens_total"] == now["prefix_cache_queries_total"] == 64
        assert now["generation_tokens_total"] == now["request_generation_tokens_sum"] == 1600
        assert now["inter_token_latency_seconds_count"] == 1592
        decoding = now["request_decode_time_seconds_sum"]
        assert now["inter_token_latency_seconds_sum"] == pytest.approx(decoding)

        assert complete(server, prompt=say("<fail>")).status_code == 500
        new = settled(server) - now
        assert (new["error"], new["request_decode_time_seconds_count"]) == (1, 0)
