"""The server's settings, declared once for Python and for the command line."""

import os
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ferrule.checks import Count, Positive, check_fields
from ferrule.config import EngineConfig, described
from ferrule.errors import FerruleError
from ferrule.lora import LoRARequest

_Name = Annotated[str, Meta(min_length=1)]
_Seconds = Annotated[float, Meta(ge=0)]
_Strings = list[_Name] | None


class _LoraModule(msgspec.Struct, forbid_unknown_fields=True):
    name: _Name
    path: _Name
    base_model_name: str | None = None
    is_3d_lora_weight: bool = False


class ServiceConfig(msgspec.Struct, kw_only=True):
    """How requests are answered, whether they come over HTTP or in a batch file."""

    served_model_name: Annotated[_Strings, described("The model's names in the API.")] = None
    lora_modules: Annotated[
        _Strings, described("Adapters to serve, each as NAME=PATH, or as JSON with name and path.")
    ] = None
    max_served_loras: Annotated[
        Positive, described("The most adapters that may be loaded by name.")
    ] = 64
    lora_resolver_cache_dir: Annotated[
        _Name | None, described("A folder of adapters, each loaded when a request names it.")
    ] = None
    chat_template: Annotated[
        str | None, described("A file, or the text, that replaces the model's own.")
    ] = None
    default_chat_template_kwargs: Annotated[
        dict[str, Any] | None, described("Variables for the template, under a request's own.")
    ] = None
    trust_request_chat_template: Annotated[
        bool, described("Let a request bring a chat template.")
    ] = False
    tool_call_parser: Annotated[
        str, described("How the model writes tool calls, if its template does not show it.")
    ] = "auto"
    return_tokens_as_token_ids: Annotated[
        bool, described("Name tokens as 'token_id:N' in log-probabilities.")
    ] = False
    max_queued_requests: Annotated[
        Count, described("Samples that may be open beyond max_num_seqs, before the answer is 429.")
    ] = 4096
    max_body_bytes: Annotated[Positive, described("The largest request.")] = 32 * 2**20
    enable_log_requests: Annotated[bool, described("Log each request, with its prompt.")] = False
    max_log_len: Annotated[Count | None, described("The most that is logged of a prompt.")] = None
    otlp_traces_endpoint: Annotated[
        str | None, described("Where to send an OpenTelemetry span for each request.")
    ] = None

    def __post_init__(self) -> None:
        check_fields(self)

    @property
    def lora_requests(self) -> list[LoRARequest]:
        modules = enumerate(map(_lora_module, self.lora_modules or ()), 1)
        return [LoRARequest(each.name, i, each.path, each.base_model_name) for i, each in modules]

    @property
    def resolver_folder(self) -> str | None:
        return self.lora_resolver_cache_dir or os.environ.get("VLLM_LORA_RESOLVER_CACHE_DIR")


class HttpConfig(msgspec.Struct, kw_only=True):
    host: Annotated[_Name, described("0.0.0.0 lets other machines connect.")] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535), described("0 takes any that is free.")] = 8000
    uds: Annotated[str | None, described("A Unix socket, in place of host and port.")] = None
    root_path: Annotated[str, described("The path under which a proxy shows the server.")] = ""

    api_key: Annotated[
        _Strings, described("Keys that clients must bring. Or set FERRULE_API_KEY.")
    ] = None
    ssl_certfile: Annotated[str | None, described("Serve TLS with this certificate.")] = None
    ssl_keyfile: Annotated[str | None, described("The certificate's private key.")] = None
    ssl_ca_certs: Annotated[str | None, described("Authorities for clients' certificates.")] = None
    ssl_cert_reqs: Annotated[
        int, Meta(ge=0, le=2), described("2 requires a client's certificate.")
    ] = 0

    allow_runtime_lora_updating: Annotated[
        bool | None,
        described("Let clients load and unload adapters. Or set VLLM_ALLOW_RUNTIME_LORA_UPDATING."),
    ] = None

    allowed_origins: Annotated[_Strings, described("Web pages that may call (CORS).")] = None
    allowed_methods: Annotated[_Strings, described("Methods that they may use, or any.")] = None
    allowed_headers: Annotated[_Strings, described("Headers that they may send, or any.")] = None
    allow_credentials: Annotated[bool, described("They may send cookies.")] = False
    middleware: Annotated[
        _Strings, described("An ASGI middleware class or an async function, as 'module.name'.")
    ] = None

    client_timeout: Annotated[
        float, Meta(gt=0), described("Seconds for which a client may stop sending or reading.")
    ] = 60
    shutdown_timeout: Annotated[
        _Seconds, described("Seconds for which open requests may go on after SIGTERM.")
    ] = 25

    uvicorn_log_level: Annotated[
        Literal["critical", "error", "warning", "info", "debug", "trace"],
        described("Of the HTTP server's own messages."),
    ] = "info"
    disable_uvicorn_access_log: Annotated[bool, described("Log no line for a request.")] = False
    disable_fastapi_docs: Annotated[bool, described("Serve no /openapi.json or /docs.")] = False

    def __post_init__(self) -> None:
        check_fields(self)

    @property
    def loads_adapters(self) -> bool:
        if self.allow_runtime_lora_updating is not None:
            return self.allow_runtime_lora_updating
        return os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").lower() in ("1", "true")


def check_lora_options(engine: EngineConfig, *configs: ServiceConfig | HttpConfig) -> None:
    for name in "lora_modules", "lora_resolver_cache_dir", "allow_runtime_lora_updating":
        if not engine.enable_lora and any(getattr(config, name, None) for config in configs):
            raise FerruleError(f"{name} needs enable_lora too", name)


def _lora_module(text: str) -> _LoraModule:
    try:
        if text.lstrip().startswith("{"):
            return msgspec.json.decode(text, type=_LoraModule)
        name, _, path = text.partition("=")
        return msgspec.convert({"name": name, "path": path}, _LoraModule)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise FerruleError(
            f"lora_modules takes NAME=PATH, or JSON with name and path, not {text!r} ({error})"
        ) from None
