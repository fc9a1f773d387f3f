"""The table of providers, and the resolution of a model's URL, API key, headers and proxy."""

import os
import re
from collections.abc import Mapping
from typing import Any, Literal
lazy from urllib.parse import SplitResult, urlsplit
lazy from urllib.request import getproxies, proxy_bypass

import msgspec
from msgspec.structs import replace

from duly.models.errors import NotConfigured
from duly.models.types import ModelOptions
lazy from duly.models.clouds import Cloud, create_cloud
lazy from duly.models.transport.base import RequestConfig

DEFAULT_TIMEOUT = 600.0
MIN_SECRET_LENGTH = 6  # a shorter value is a placeholder, and redacting it would damage ordinary words
PROXY_VARIABLES = ("https_proxy", "HTTPS_PROXY", "http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY")


class Provider(msgspec.Struct, frozen=True):
    """A provider's defaults, and its deviations from the API that it implements."""

    url: str  # https for a hosted service, which requires a key and is the only host that receives it
    url_variable: str
    key_variables: tuple[str, ...]
    api: Literal["chat", "responses", "anthropic", "gemini"] = "chat"
    host_variable: str = ""  # used if `url_variable` is unset; its value may lack the scheme and the port
    base_path: str = ""  # appended to a URL that does not end with an API version
    key_header: str = "Authorization"
    supports_strict: bool = True
    supports_forced_call: bool = True  # accepts and obeys a `tool_choice` that requires a call
    supports_stream_options: bool = True
    may_ignore_tools: bool = False  # silently, if the chat template has none; `response_format` still applies
    call_id_pattern: str = ".+"
    max_tokens_field: str = "max_tokens"
    requires_reasoning_content: bool = False  # on every message with calls, even if empty
    requires_assistant_after_tool: bool = False  # a user message must not directly follow a tool message
    uses_document_url: bool = False  # for a PDF, instead of a `file` part
    cloud: Literal["azure", "vertex", "bedrock"] | None = None  # whose credentials are used if there is no key
    extra_variables: tuple[str, ...] = ()  # those that select the cloud's project, region or credentials

    @property
    def environment_variables(self) -> tuple[str, ...]:
        """The variables that `ConnectionSettings` reads for this provider."""
        variables = filter(None, (self.url_variable, self.host_variable, *self.key_variables, *self.extra_variables))
        return (*variables, *PROXY_VARIABLES, "no_proxy", "NO_PROXY", "SSL_CERT_FILE")


def _define_provider(url: str, variable_prefix: str) -> Provider:
    return Provider(url, f"{variable_prefix}_BASE_URL", (f"{variable_prefix}_API_KEY",))


_OPENAI = replace(_define_provider("https://api.openai.com/v1", "OPENAI"), call_id_pattern=".{1,40}")
_CHAT = replace(_OPENAI, max_tokens_field="max_completion_tokens")
_RESPONSES = replace(_OPENAI, api="responses", call_id_pattern=".{1,64}")
_AZURE = replace(
    _CHAT,
    url="",
    url_variable="AZURE_OPENAI_ENDPOINT",
    key_variables=("AZURE_OPENAI_API_KEY",),
    base_path="/openai/v1",
    key_header="api-key",
    cloud="azure",
    extra_variables=("AZURE_TENANT_ID", "AZURE_CLIENT_ID", "AZURE_CLIENT_SECRET", "AZURE_TOKEN_CREDENTIALS"),
)
_ANTHROPIC = replace(
    _define_provider("https://api.anthropic.com", "ANTHROPIC"),
    api="anthropic",
    base_path="/v1",
    key_header="x-api-key",
    supports_forced_call=False,
    call_id_pattern="[A-Za-z0-9_-]+",
)
_VERTEX = Provider(
    "",
    "GOOGLE_VERTEX_BASE_URL",
    ("VERTEX_API_KEY",),
    api="gemini",
    base_path="/v1beta1",
    key_header="x-goog-api-key",
    cloud="vertex",
    extra_variables=("GOOGLE_CLOUD_PROJECT", "GOOGLE_CLOUD_LOCATION", "GOOGLE_APPLICATION_CREDENTIALS"),
)
_BEDROCK = Provider(
    "",
    "AWS_BEDROCK_BASE_URL",
    ("AWS_BEARER_TOKEN_BEDROCK",),
    base_path="/v1",
    cloud="bedrock",
    extra_variables=(
        *("AWS_REGION", "AWS_DEFAULT_REGION", "AWS_PROFILE"),
        *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
    ),
)
_CLAUDE_FIELDS: Mapping[str, Any] = frozendict(
    api="anthropic", supports_forced_call=False, call_id_pattern=_ANTHROPIC.call_id_pattern
)

# The entry for the models of a cloud that have their vendor's own API: prefix, pattern of the model id, entry.
MODEL_FAMILIES = (
    ("vertex", "claude", replace(_VERTEX, base_path="/v1", key_header="Authorization", **_CLAUDE_FIELDS)),
    ("bedrock", r"anthropic\.", replace(_BEDROCK, base_path="/anthropic/v1", **_CLAUDE_FIELDS)),
    ("bedrock", r"openai\.gpt-\d", replace(_BEDROCK, api="responses", base_path="/openai/v1")),
)

# Applies to the `openai/` prefix when the host is not OpenAI's.
OPENAI_COMPATIBLE = _define_provider(_OPENAI.url, "OPENAI")

PROVIDERS = frozendict(
    {
        "openai": _RESPONSES,
        "openai-responses": _RESPONSES,
        "openai-chat": _CHAT,
        "azure": _AZURE,
        "azure-responses": replace(_AZURE, api="responses", call_id_pattern=_RESPONSES.call_id_pattern),
        "anthropic": _ANTHROPIC,
        "vertex": _VERTEX,
        "bedrock": _BEDROCK,
        "gemini": Provider(
            "https://generativelanguage.googleapis.com",
            "GOOGLE_GEMINI_BASE_URL",
            ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
            api="gemini",
            base_path="/v1beta",
            key_header="x-goog-api-key",
        ),
        # DeepSeek accepts strict schemas only at its beta URL. These three reject a forced call in thinking mode.
        "deepseek": replace(
            _define_provider("https://api.deepseek.com", "DEEPSEEK"),
            supports_strict=False,
            supports_forced_call=False,
            requires_reasoning_content=True,
        ),
        "dashscope": replace(
            _define_provider("https://dashscope.aliyuncs.com/compatible-mode/v1", "DASHSCOPE"),
            supports_strict=False,
            supports_forced_call=False,
        ),
        "moonshot": replace(
            _define_provider("https://api.moonshot.ai/v1", "MOONSHOT"),
            supports_forced_call=False,
            requires_reasoning_content=True,
        ),
        "zhipu": Provider(
            "https://open.bigmodel.cn/api/paas/v4",
            "ZHIPUAI_BASE_URL",
            ("ZHIPUAI_API_KEY", "ZHIPU_API_KEY"),
            supports_strict=False,
            supports_forced_call=False,
        ),
        "mistral": replace(
            _define_provider("https://api.mistral.ai/v1", "MISTRAL"),
            base_path="/v1",
            call_id_pattern="[A-Za-z0-9]{9}",
            supports_stream_options=False,
            requires_assistant_after_tool=True,
            uses_document_url=True,
        ),
        "groq": replace(
            _define_provider("https://api.groq.com", "GROQ"),
            base_path="/openai/v1",
            max_tokens_field="max_completion_tokens",
        ),
        "openrouter": _define_provider("https://openrouter.ai/api/v1", "OPENROUTER"),
        "ollama": replace(
            _define_provider("http://localhost:11434", "OLLAMA"),
            host_variable="OLLAMA_HOST",
            base_path="/v1",
            supports_strict=False,
            supports_forced_call=False,
        ),
        "vllm": replace(_define_provider("http://localhost:8000", "VLLM"), base_path="/v1"),
        # llama.cpp silently disables its grammar for some patterns that OpenAI's strict mode accepts.
        "llamacpp": replace(
            _define_provider("http://localhost:8080", "LLAMACPP"),
            base_path="/v1",
            supports_strict=False,
            may_ignore_tools=True,
        ),
    }
)
PROVIDER_ALIASES = frozendict(
    {"google": "gemini", "qwen": "dashscope", "llama.cpp": "llamacpp", "azure-openai": "azure"}
)


class ConnectionSettings:
    """A model's URL and credentials, resolved from its options and the current environment.

    Attributes:
        provider: The provider entry that applies at `url`.
        key_source: A sentence for error messages that states where `api_key` came from.
        cloud: The provider's region, project and refreshing credentials, if it is Azure, Vertex or Bedrock.
        uses_credentials: Whether `cloud` authorizes each request, because there is no key.
    """

    def __init__(self, name: str, provider_name: str, options: ModelOptions) -> None:
        self.name, self.options = name, options
        self.model_id = name.partition("/")[2]
        provider = _find_provider(provider_name, self.model_id)
        self.cloud: Cloud | None = None
        default_url = _get_default_url(provider)
        if provider.cloud:
            self.cloud = create_cloud(provider.cloud, name, options, provider.extra_variables)
            default_url = options.get("base_url") or default_url or self.cloud.get_default_url()
        self.url = self._validate_url(options.get("base_url") or default_url, provider)
        is_provider_host = self.url.hostname == urlsplit(provider.url).hostname
        if provider_name in ("openai", "openai-chat") and not (is_provider_host or _is_regional_openai_url(self.url)):
            provider = OPENAI_COMPATIBLE
        self.provider = provider
        is_hosted = provider.url.startswith("https:")
        is_trusted_host = not is_hosted or self.url[:2] in (urlsplit(provider.url)[:2], urlsplit(default_url)[:2])
        self.api_key, self.key_source = self._find_api_key(is_trusted_host)
        if is_hosted and is_provider_host and not self.api_key and not options.get("headers"):
            raise NotConfigured(
                f"{name} requires an API key. Set {provider.key_variables[-1]}, or pass api_key= to Model."
            )
        header_names = {header.lower() for header in options.get("headers") or ()}
        has_key = self.api_key or options.get("api_key") is not None or header_names & {"authorization", "api-key"}
        self.uses_credentials = False
        if self.cloud and not has_key and self.cloud.should_authorize():
            self.uses_credentials, self.key_source = True, self.cloud.describe_credentials()
        self._project_path = self.cloud.get_project_path(self.uses_credentials) if self.cloud else ""

    def _validate_url(self, text: str, provider: Provider) -> SplitResult:
        url = _parse_http_url(text)
        if url is None:
            raise NotConfigured(
                f"{self.name} requires a URL with http:// or https:// and a host. "
                f"Set {provider.url_variable}, or pass base_url= to Model."
            )
        if url.username is not None:
            raise NotConfigured(
                f"The URL of {self.name} contains credentials. Pass them as an Authorization header in headers=."
            )
        return url

    def _find_api_key(self, is_trusted_host: bool) -> tuple[str, str]:
        """Return the API key and `key_source`."""
        if (api_key := self.options.get("api_key")) is not None:
            return api_key.strip(), "The key came from api_key=."
        variables = self.provider.key_variables
        if self.options.get("credentials") is not None:
            return "", "No key was sent."
        if not is_trusted_host:
            return "", f"No key was sent, because {variables[-1]} is not sent to another base_url: pass api_key=."
        for variable in variables:
            if api_key := os.environ.get(variable, "").strip():
                return api_key, f"The key came from {variable}."
        return "", f"No key was sent: set {variables[-1]}, or pass api_key=."

    def build_request_config(self, api_path: str, api_headers: Mapping[str, str]) -> RequestConfig:
        """Combine these settings with the path and headers that a codec requires."""
        base_path = self.url.path.rstrip("/").removesuffix(api_path)
        if "/projects/" not in base_path or not self._project_path:
            if not base_path.endswith(("/v1", "/v1beta", "/v1beta1")):
                base_path = base_path.removesuffix(self.provider.base_path.rpartition("/")[0]) + self.provider.base_path
            base_path += self._project_path
        ca_bundle = self.options.get("ca_bundle") or (self.url.scheme == "https" and os.environ.get("SSL_CERT_FILE"))
        return RequestConfig(
            self.url._replace(path=base_path + api_path, fragment=""),
            self._build_headers(api_headers),
            self.options.get("timeout") or DEFAULT_TIMEOUT,
            self._find_proxy(),
            os.fspath(ca_bundle) if ca_bundle else None,
        )

    def _build_headers(self, api_headers: Mapping[str, str]) -> dict[str, str]:
        headers = {"Content-Type": "application/json", "User-Agent": "duly", **api_headers}
        if self.api_key:
            header = self.provider.key_header
            headers[header] = f"Bearer {self.api_key}" if header == "Authorization" else self.api_key
        headers.update(self.options.get("headers") or {})
        for header, value in headers.items():
            # The HTTP library would reject it too, but its error would contain the value.
            if not (value.isascii() and value.isprintable()):
                raise NotConfigured(
                    f"The {header} header of {self.name} contains a line break or a non-ASCII character. Remove it."
                )
        # Header names are case-insensitive: the last spelling of each name wins.
        return dict({header.lower(): (header, value) for header, value in headers.items()}.values())

    def _find_proxy(self) -> str | None:
        proxy = self.options.get("proxy")
        if proxy is None and any(map(os.environ.get, PROXY_VARIABLES)):
            proxies = {} if proxy_bypass(self.url.netloc) else getproxies()
            proxy = proxies.get(self.url.scheme) or proxies.get("all")
        if not proxy:
            return None
        proxy = proxy if "://" in proxy else f"http://{proxy}"
        if _parse_http_url(proxy) is None:
            raise NotConfigured(
                f"The {proxy.partition(':')[0]} proxy of {self.name} does not have the form http://host:port. "
                'Use an HTTP proxy, or pass proxy="" to Model to disable it.'
            )
        return proxy

    def redact_secrets(self, text: str, auth_headers: Mapping[str, str]) -> str:
        """Remove credentials from `text`. Servers echo a rejected key, and connection errors contain the proxy URL."""
        secrets = [self.api_key, self.url.query, urlsplit(self._find_proxy() or "").password]
        for value in (*(self.options.get("headers") or {}).values(), *auth_headers.values()):
            secrets.append(value.rpartition(" ")[2])
        for secret in secrets:
            if secret and len(secret) >= MIN_SECRET_LENGTH:
                text = text.replace(secret, "[hidden]")
        return text


def _find_provider(provider_name: str, model_id: str) -> Provider:
    for prefix, pattern, provider in MODEL_FAMILIES:
        if prefix == provider_name and re.search(pattern, model_id):
            return provider
    return PROVIDERS[provider_name]


def _get_default_url(provider: Provider) -> str:
    url, host = (os.environ.get(name, "").strip() for name in (provider.url_variable, provider.host_variable))
    if url or not host or "://" in host:
        return url or host or provider.url
    has_port = ":" in host.rpartition("]")[2]
    return f"http://{host}" if has_port else provider.url.replace("localhost", host)


def _parse_http_url(text: str) -> SplitResult | None:
    try:
        url = urlsplit(text.strip())
        return url if url.scheme in ("http", "https") and url.hostname and url.port != 0 else None
    except ValueError:
        return None


def _is_regional_openai_url(url: SplitResult) -> bool:
    return (url.hostname or "").endswith(".api.openai.com")
