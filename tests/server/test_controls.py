"""Adapters, sleep and new weights over HTTP, with PEFT and transformers as the judges."""

import asyncio
import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from ferrule.server.resolver import FolderResolver
from tests.support import Oracle, editing, random_prompts, trained
from tests.support.adapters import adapted_oracle, adapter
from tests.support.on_disk import install
from tests.support.serving import GENERATING, MODEL, PUPPET, Server, body_for, error_of, until

KEY, (PROMPT,) = "key-1", random_prompts(21)
ROUTES = "/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/sleep", "/wake_up", "/update_weights"
RESOLVER = """
    from pathlib import Path
    from ferrule import FerruleError, LoRARequest
    from ferrule.hooks import hookimpl

    HERE = Path(__file__).parent

    class Store:
        async def resolve_lora(self, base_model_name, lora_name):
            if lora_name == "store:locked":
                raise FerruleError("that one is locked")
            if lora_name == "store:third":
                with (HERE / "asked").open("a") as log:
                    print(base_model_name, file=log)
                return LoRARequest(lora_name, 1, HERE / "third")

    @hookimpl
    def ferrule_lora_resolvers():
        return [Store()]
"""


@pytest.fixture(scope="module")
def loras(assistant, tmp_path_factory):
    return [adapter(tmp_path_factory.mktemp("lora"), assistant, seed) for seed in range(3)]


@pytest.fixture(scope="module")
def judges(assistant, loras):
    """For each adapter, and last for the model alone."""
    return [adapted_oracle(assistant, lora) for lora in (*loras, None)]


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    return tmp_path_factory.mktemp("shelf")


@pytest.fixture(scope="module")
def plugin(loras, tmp_path_factory):
    folder = install(tmp_path_factory.mktemp("site"), "store", RESOLVER)
    shutil.copytree(loras[2].path, folder / "third")
    return folder


@pytest.fixture(scope="module")
def host(assistant, loras, shelf, plugin):
    second = json.dumps({"name": "org/second", "path": loras[1].path, "base_model_name": "base"})
    flags = [
        *("--enable-lora", "--lora-modules", f"first={loras[0].path}", second),
        *("--max-loras", 2, "--max-cpu-loras", 1, "--max-served-loras", 3),
        *("--allow-runtime-lora-updating", "--lora-resolver-cache-dir", shelf),
        *("--enable-sleep-mode", "--api-key", KEY, *PUPPET),
    ]
    env = {"PYTHONPATH": os.pathsep.join([str(plugin), *sys.path])}
    with Server(assistant, *flags, api_key=KEY, env=env) as server:
        yield server
        assert "Traceback" not in server.log and server.is_idle()


@pytest.fixture(scope="module")
def client(host):
    return host.openai(KEY)


def check_choice(choice, judge):
    answer = choice["token_ids"]
    rows = judge.logits(PROMPT + answer[:-1])[len(PROMPT) - 1 :].log_softmax(-1)
    assert len(answer) == 5
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(rows.amax(-1).tolist(), abs=1e-3)


def asking(name):
    return {"model": name, "prompt": PROMPT, "max_tokens": 5, "temperature": 0, "logprobs": 0}


EXTRA = {"ignore_eos": True, "return_token_ids": True}


def check(client, name, judge):
    reply = client.completions.create(**asking(name), extra_body=EXTRA)
    assert reply.model == name
    check_choice(reply.choices[0].model_dump(), judge)


def load(host, name, path, **more):
    body = {"lora_name": name, "lora_path": str(path), **more}
    return host.http.post("/v1/load_lora_adapter", json=body)


def unload(host, name):
    return host.http.post("/v1/unload_lora_adapter", json={"lora_name": name})


def names(client):
    return [model.id for model in client.models.list()]


def test_the_model_s_name_picks_the_adapter(client, judges, loras):
    each = [("first", judges[0]), ("org/second", judges[1]), (MODEL, judges[-1])] * 2
    with ThreadPoolExecutor(len(each)) as threads:
        list(threads.map(lambda pair: check(client, *pair), each))
    cards = [(card.id, card.parent, card.root) for card in client.models.list()]
    assert cards[1:3] == [("first", MODEL, loras[0].path), ("org/second", "base", loras[1].path)]
    assert client.models.retrieve("org/second").parent == "base"
    with pytest.raises(openai.NotFoundError, match="'third' does not exist"):
        check(client, "third", None)


@pytest.mark.parametrize("path", GENERATING)
def test_every_generating_route_takes_an_adapter(host, path):
    def said(name):
        reply = host.http.post(path, json=body_for(path, "the cat", 8, model=name, temperature=0))
        assert reply.json()["model"] == name
        parts = reply.json().get("choices") or reply.json().get("content")
        return json.dumps(parts or reply.json()["output"][0]["content"])

    assert said("first") == said("first") != said(MODEL)
    assert host.http.post("/tokenize", json={"model": "first", "prompt": "a"}).status_code == 200


def test_a_name_keeps_its_weights_until_it_is_loaded_again(host, client, loras, judges, tmp_path):
    own = shutil.copytree(loras[2].path, tmp_path / "own")
    assert load(host, "own", own).text == "Success: LoRA adapter 'own' added successfully."
    shutil.copytree(loras[1].path, own, dirs_exist_ok=True)
    check(client, "first", judges[0])
    check(client, "own", judges[2])
    assert "already been loaded" in error_of(load(host, "own", own), 400)["message"]
    assert "max_served_loras=3" in error_of(load(host, "more", own), 400)["message"]

    assert load(host, "own", own, load_inplace=True).status_code == 200
    (own / "adapter_model.safetensors").write_text("cut")
    assert "damaged" in error_of(load(host, "own", own, load_inplace=True), 400)["message"]
    shutil.rmtree(own)
    check(client, "first", judges[0])
    check(client, "own", judges[1])

    stream = client.completions.create(
        model="own", prompt="<slow>", max_tokens=10, stream=True, extra_body=EXTRA
    )
    assert unload(host, "own").status_code == 200 and "own" not in names(client)
    assert list(stream)[-1].choices[0].finish_reason == "length"
    error_of(unload(host, "own"), 404)
    error_of(load(host, "own", own), 404)


def test_a_load_that_fails_names_the_cause(host, client, assistant, loras, tmp_path):
    before, good = names(client), loras[0].path
    for response, status, cause in [
        (load(host, "x", adapter(tmp_path, assistant, r=32).path), 400, "raise max_lora_rank"),
        (load(host, "x", assistant), 404, "must be a folder with adapter_config.json"),
        (load(host, MODEL, good), 400, "the model's own name"),
        (load(host, "", good), 400, "lora_name"),
        (load(host, "x", ""), 400, "lora_path"),
        (load(host, "x", "~\0"), 400, "lora_path"),
        (load(host, "x", good, is_3d_lora_weight=True), 400, "is_3d_lora_weight"),
        (unload(host, MODEL), 404, "no adapter"),
        (host.http.post("/v1/load_lora_adapter", content="{}"), 415, "Content-Type"),
    ]:
        assert cause in error_of(response, status)["message"]
    assert names(client) == before


def test_resolvers_find_unknown_names_and_keep_the_latest(
    host, client, assistant, loras, judges, shelf, plugin
):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: check(client, "store:third", judges[2]), range(4)))
    assert (plugin / "asked").read_text() == f"{assistant}\n"
    with pytest.raises(openai.BadRequestError, match="that one is locked"):
        check(client, "store:locked", None)

    shutil.copytree(loras[0].path, shelf / "team/a")
    check(client, "team/a", judges[0])
    assert "team/a" in names(client) and "store:third" not in names(client)
    with editing(shelf / "team/a/adapter_config.json") as config:
        config["use_dora"] = True
    check(client, "first", judges[0])
    check(client, "team/a", judges[0])
    assert unload(host, "team/a").status_code == 200
    with pytest.raises(openai.BadRequestError, match="use_dora"):
        check(client, "team/a", None)


def test_the_folder_resolver_stays_in_its_folder(assistant, loras, tmp_path):
    root, outside = tmp_path / "shelf", shutil.copytree(loras[0].path, tmp_path / "shelf-private")
    for name in ".", "inside", "half", "foreign":
        shutil.copytree(outside, root / name, dirs_exist_ok=True)
    (root / "half/adapter_model.safetensors").unlink()
    links = {"alias": "inside", "out": outside, "up": "..", "loop": "loop"}
    links["half/adapter_model.safetensors"] = outside / "adapter_model.safetensors"
    for name, target in links.items():
        (root / name).symlink_to(target)
    with editing(root / "foreign/adapter_config.json") as config:
        config["base_model_name_or_path"] = "another"
    (tmp_path / "link").symlink_to(root)

    def resolve(name, served=()):
        resolver = FolderResolver(str(tmp_path / "link"), served)
        return asyncio.run(resolver.resolve_lora(str(assistant), name))

    assert resolve("inside").path == resolve("alias").path == str(root / "inside")
    assert resolve("foreign", served=["another"])
    refused = [
        *("../shelf-private", "inside/../../shelf-private", str(outside), str(root / "inside")),
        *("out", "up/shelf-private", "half", "loop", "foreign", "", ".", "./inside", "inside/"),
        *("~", "in\0side", "x" * 5000, "inside/adapter_config.json", "\ud800"),
    ]
    assert [name for name in refused if resolve(name)] == []


def test_asleep_it_refuses_requests_and_says_so(host, client, judges):
    stream = client.completions.create(
        model=MODEL, prompt="<slow>", max_tokens=4000, stream=True, extra_body=EXTRA
    )
    assert host.http.post("/sleep?level=2").json() == {"status": "sleeping", "level": 2}
    with pytest.raises(openai.APIError, match="put to sleep"):
        list(stream)
    assert host.http.get("/is_sleeping").json() == {"is_sleeping": True}
    for path in GENERATING:
        response = host.http.post(path, json=body_for(path, "a", stream=True))
        assert "asleep" in error_of(response, 503)["message"]
    health = host.http.get("/health")
    assert health.status_code == 200 and "asleep" in health.text and host.is_idle()

    assert host.http.post("/wake_up?tags=weights").json()["status"] == "sleeping"
    assert host.http.post("/wake_up?tags=kv_cache&tags=weights").json()["status"] == "awake"
    assert host.http.get("/is_sleeping").json() == {"is_sleeping": False}
    assert not host.http.get("/health").text
    check(client, "first", judges[0])


def test_new_weights_from_a_folder(host, client, assistant, judges, tmp_path):
    def update(**body):
        return host.http.post("/update_weights", json=body)

    newer = trained(assistant, tmp_path / "newer")
    assert update(weights_path=str(newer)).status_code == 200
    (newer / "model.safetensors").unlink()
    for response, cause in [
        (update(weights_path=None), "safetensors"),
        (update(weights_path=str(tmp_path / "absent")), "not a folder"),
        (update(path=str(assistant)), "weights_path"),
        (host.http.post("/sleep?level=0"), "level"),
        (host.http.post("/sleep?mode=nap"), "mode"),
        (host.http.post("/wake_up?tags=all"), "tags"),
    ]:
        assert cause in error_of(response, 400)["message"]
    check(client, MODEL, Oracle(trained(assistant, tmp_path / "same")))
    assert update(weights_path=str(assistant)).status_code == 200
    check(client, "first", judges[0])


def test_the_routes_need_the_key_and_are_not_for_web_pages(host):
    with httpx.Client(base_url=host.url, trust_env=False) as stranger:
        for path in ROUTES:
            error_of(stranger.post(path, json={}), 401)
        error_of(stranger.get("/is_sleeping"), 401)
    for path in "/sleep", "/wake_up":
        error_of(host.http.post(path, headers={"origin": "null"}), 403)
    assert host.http.post("/wake_up", headers={"origin": host.url}).status_code == 200
    assert host.http.get("/openapi.json").json()["paths"].keys() >= set(ROUTES)


def test_the_routes_exist_only_if_asked_for(server):
    for path in ROUTES:
        error_of(server.http.post(path, json={}), 404)
    error_of(server.http.get("/is_sleeping"), 404)


@pytest.mark.long
@pytest.mark.parametrize("allowed", ["", "True"])
def test_vllm_s_variables(assistant, loras, judges, allowed):
    folder = loras[0].lora_path
    env = {
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": allowed,
        "VLLM_LORA_RESOLVER_CACHE_DIR": str(folder.parent),
    }
    with Server(assistant, "--enable-lora", env=env) as server:
        check(server.openai(), folder.name, judges[0])
        assert load(server, "x", folder).status_code == (200 if allowed else 404)
        assert ("clients may load" in server.log) == bool(allowed)


@pytest.mark.long
def test_a_bad_adapter_stops_the_start(assistant, loras):
    flags = "--enable-lora", "--max-lora-rank", 4, "--lora-modules", f"a={loras[0].path}"
    with Server(assistant, *flags, wait=False) as server:
        assert server.process.wait(120) == 1
        assert "raise max_lora_rank" in server.log and "Traceback" not in server.log


@pytest.mark.long
def test_an_engine_that_dies_in_its_sleep_is_seen(assistant):
    with Server(assistant, "--enable-sleep-mode") as server:
        assert server.http.post("/sleep").status_code == 200
        server.engine.kill()
        assert until(server.process.poll) == 1 and "killed by SIGKILL" in server.log
