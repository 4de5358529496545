"""`ferrule bench serve`."""

import contextlib
import json
import math
import os
import resource
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Option
from typer.core import TyperCommand

from ferrule.cli.bench import report, timing, traffic
from ferrule.errors import FerruleError

Sampling = Annotated[float | None, Option(help="By default, the server's.")]


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """As in vLLM, `--header a=1 b=2` is short for `--header a=1 --header b=2`."""
        spelled: list[str] = []
        for arg in args:
            if spelled[-2:-1] in (["--header"], ["--metadata"]) and not arg.startswith("-"):
                spelled.append(spelled[-2])
            spelled.append(arg)
        return super().parse_args(ctx, spelled)


def serve(
    backend: Annotated[
        Literal["vllm", "openai", "openai-chat"], Option(help="Completions, the same, or chat.")
    ] = "openai",
    base_url: Annotated[str | None, Option(help="In place of --host and --port.")] = None,
    host: Annotated[str, Option(help="The server's name or address.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535, help="The server's port.")] = 8000,
    endpoint: Annotated[str | None, Option(help="The path. By default, the backend's.")] = None,
    header: Annotated[list[str] | None, Option(help="NAME=VALUE, for each request.")] = None,
    insecure: Annotated[bool, Option("--insecure", help="Trust any certificate.")] = False,
    model: Annotated[str | None, Option(help="By default, the server's first.")] = None,
    served_model_name: Annotated[str | None, Option(help="The name to send, if another.")] = None,
    tokenizer: Annotated[str | None, Option(help="Send text made of its words.")] = None,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run the tokenizer's own code.")
    ] = False,
    dataset_name: Annotated[str, Option(hidden=True)] = "random",
    dataset_path: Annotated[str | None, Option(hidden=True)] = None,
    input_len: timing.InputLen = 1024,
    output_len: timing.OutputLen = 128,
    prefix_len: timing.PrefixLen = 0,
    random_range_ratio: Annotated[float, Option(help="Lengths vary by up to this share.")] = 0.0,
    num_prompts: Annotated[int, Option(min=1, help="Requests in all.")] = 1000,
    num_warmups: Annotated[int, Option(min=0, help="Requests that do not count.")] = 0,
    request_rate: Annotated[float, Option(help="Requests a second.")] = math.inf,
    burstiness: Annotated[float, Option(help="1 is Poisson, and less is burstier.")] = 1.0,
    max_concurrency: Annotated[int | None, Option(min=1, help="Most requests in flight.")] = None,
    seed: Annotated[int, Option(help="Of the prompts and their arrivals.")] = 0,
    ignore_eos: Annotated[bool, Option(help="Run each answer to its full length.")] = True,
    temperature: Sampling = None,
    top_p: Sampling = None,
    top_k: Annotated[int | None, Option(help="By default, the server's.")] = None,
    min_p: Sampling = None,
    extra_body: Annotated[str, Option(help="A JSON object, laid over each request.")] = "{}",
    percentile_metrics: Annotated[str, Option(help="Latencies to report.")] = "ttft,tpot,itl,e2el",
    metric_percentiles: Annotated[str, Option(help="Percentiles, with commas.")] = "99",
    disable_tqdm: Annotated[bool, Option("--disable-tqdm", help="Show no progress.")] = False,
    output_json: timing.OutputJson = None,
    save_result: Annotated[bool, Option("--save-result", help="Write a result file.")] = False,
    result_dir: Annotated[Path, Option(file_okay=False, help="Its folder.")] = Path(),
    result_filename: Annotated[str | None, Option(help="Its name.")] = None,
    label: Annotated[str | None, Option(help="The start of its default name.")] = None,
    metadata: Annotated[list[str] | None, Option(help="KEY=VALUE, to be saved in it.")] = None,
) -> None:
    """Load an OpenAI-compatible server, and report its throughput and latencies."""
    if dataset_name != "random" or dataset_path:
        dataset = dataset_path if dataset_name == "random" else dataset_name
        raise FerruleError(f"ferrule has no dataset {dataset!r}: pass --dataset-name random alone")
    if not 0 <= random_range_ratio < 1:
        raise FerruleError(f"--random-range-ratio is {random_range_ratio}: give one in [0, 1)")
    for flag, value in ("--request-rate", request_rate), ("--burstiness", burstiness):
        if not value > 0:
            raise FerruleError(f"{flag} is {value}: give a number above 0, or inf")
    metrics, percentiles = _metrics(percentile_metrics), _percentiles(metric_percentiles)
    sampling = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "min_p": min_p}
    fields = {"ignore_eos": True} if ignore_eos else {}
    extras = fields | {k: v for k, v in sampling.items() if v is not None} | _object(extra_body)
    notes = _pairs("--metadata", metadata)
    is_chat = backend == "openai-chat"
    root = _root(base_url, host, port)
    url = _join(root, _path(endpoint, is_chat))
    reach: dict[str, Any] = {"headers": _headers(header), "verify": not insecure}

    import uvloop

    from ferrule.cli.bench.client import first_model, load, summarise
    from ferrule.progress import Progress

    model = (
        model or served_model_name or uvloop.run(first_model(_join(root, "/v1/models"), **reach))
    )
    words = traffic.WORDS.split() if is_chat else None
    if tokenizer:
        words = traffic.single_token_words(tokenizer, trust_remote_code)
    mix = traffic.Traffic(
        input_len, output_len, prefix_len, random_range_ratio, is_chat, words, seed
    )
    name = {"model": served_model_name or model}
    bodies = [name | body | extras for body in mix.bodies(num_prompts + num_warmups)]
    bodies, warmups = bodies[:num_prompts], bodies[num_prompts:]
    arrivals = traffic.arrivals(num_prompts, request_rate, burstiness, seed)

    _allow_many_sockets()
    if warmups:
        for outcome in uvloop.run(load(url, warmups, concurrency=max_concurrency, **reach)):
            if outcome.error:
                raise FerruleError(f"a warm-up request failed, so none was timed: {outcome.error}")
    with Progress(total=num_prompts, disable=disable_tqdm or None, leave=False) as bar:
        pace: dict[str, Any] = {"concurrency": max_concurrency, "arrivals": arrivals}
        outcomes = uvloop.run(load(url, bodies, on_reply=bar.update, **pace, **reach))
    figures = summarise(outcomes, percentiles=percentiles, metrics=metrics)
    report.show(figures, metrics, percentiles)
    report.show_causes(outcome.error for outcome in outcomes)

    settings = {
        "date": datetime.now().strftime("%Y%m%d-%H%M%S"),
        "endpoint_type": backend,
        "backend": backend,
        "label": label,
        "model_id": model,
        "tokenizer_id": tokenizer,
        "num_prompts": num_prompts,
        "request_rate": "inf" if math.isinf(request_rate) else request_rate,
        "burstiness": "inf" if math.isinf(burstiness) else burstiness,
        "max_concurrency": max_concurrency,
    }
    timing.save(notes | settings | figures, output_json)
    if save_result:
        with contextlib.suppress(OSError):  # saving names the cause
            result_dir.mkdir(parents=True, exist_ok=True)
        path = result_dir / (result_filename or _filename(settings))
        timing.save(notes | settings | figures, path)
    raise typer.Exit(figures["failed"] > 0)


def _root(base_url: str | None, host: str, port: int) -> str:
    if base_url:
        return base_url.rstrip("/")
    return f"http://[{host.strip('[]')}]:{port}" if ":" in host else f"http://{host}:{port}"


def _path(endpoint: str | None, is_chat: bool) -> str:
    if not endpoint:
        return "/v1/chat/completions" if is_chat else "/v1/completions"
    if endpoint.endswith("chat/completions") and not is_chat:
        raise FerruleError(f"{endpoint} takes messages, not prompts: pass --backend openai-chat")
    return "/" + endpoint.lstrip("/")


def _join(root: str, path: str) -> str:
    """OpenAI's clients put /v1 in the base, and vLLM's benchmark puts it in the endpoint."""
    return (root.removesuffix("/v1") if path.startswith("/v1/") else root) + path


def _headers(pairs: list[str] | None) -> dict[str, str]:
    key = os.environ.get("OPENAI_API_KEY", "").strip()
    return ({"Authorization": f"Bearer {key}"} if key else {}) | _pairs("--header", pairs)


def _pairs(flag: str, pairs: list[str] | None) -> dict[str, Any]:
    parts = [pair.partition("=") for pair in pairs or ()]
    if not all(sign for _, sign, _ in parts):  # not quoted, since it may hold a key
        raise FerruleError(f"a value of {flag} has no '=': write NAME=VALUE")
    return {name.strip(): value.strip() for name, _, value in parts}


def _object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise FerruleError(f"""--extra-body is {text!r}: give a JSON object, like '{{"seed": 1}}'""")


def _metrics(text: str) -> list[str]:
    names = text.replace(",", " ").split()
    if unknown := [name for name in names if name not in report.METRICS]:
        raise FerruleError(f"there is no metric {unknown[0]!r}, only {', '.join(report.METRICS)}")
    return names


def _percentiles(text: str) -> list[float]:
    with contextlib.suppress(ValueError):
        ranks = [float(word) for word in text.replace(",", " ").split()]
        if all(0 <= rank <= 100 for rank in ranks):
            return ranks
    raise FerruleError(f"--metric-percentiles is {text!r}: give numbers to 100, like 50,99.9")


def _filename(settings: dict[str, Any]) -> str:
    """As vLLM names it."""
    parts = [settings["label"] or settings["backend"], f"{settings['request_rate']}qps"]
    if settings["max_concurrency"]:
        parts.append(f"concurrency{settings['max_concurrency']}")
    model = Path(settings["model_id"]).name
    return "-".join([*parts, "".join(filter(str.isprintable, model)), f"{settings['date']}.json"])


def _allow_many_sockets() -> None:
    """Each request in flight is an open file, and the usual soft limit is 1,024."""
    with contextlib.suppress(ValueError, OSError):
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
