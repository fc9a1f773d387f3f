"""Azure, Vertex AI and Bedrock: their default URLs, and credentials that the vendors' libraries refresh.

Every method may block, on a file or on a token server.
"""

import os
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from importlib.util import find_spec
from typing import Any, ClassVar

lazy import azure.identity as azure_identity
lazy import botocore.auth as aws_auth
lazy import botocore.awsrequest as aws_request
lazy import botocore.session as aws_session
lazy import google.auth as google_auth
lazy import google.auth.credentials as google_credentials
lazy import google.auth.transport.requests as google_transport

from duly.models.errors import BadKey, ModelError, NotConfigured, sanitize_message
from duly.models.types import ModelOptions

AZURE_SCOPE = "https://cognitiveservices.azure.com/.default"
GOOGLE_SCOPES = ("https://www.googleapis.com/auth/cloud-platform",)
BEDROCK_SERVICE = "bedrock-mantle"
MULTI_REGION_LOCATIONS = ("us", "eu")
# A region becomes part of a host name, and a project part of a path.
SETTING_PATTERNS = frozendict(region=r"[a-z0-9-]+", project=r"\w[\w.:-]*")


class Cloud(ABC):
    """The cloud account of one model. Without the `credentials` option, the library's default chain is used."""

    EXTRA: ClassVar[str]
    LIBRARY: ClassVar[str]

    def __init__(self, model_name: str, options: ModelOptions, variables: tuple[str, ...]) -> None:
        self.model_name, self.options = model_name, options
        self._environment = tuple(map(os.environ.get, variables))

    def get_default_url(self) -> str:
        return ""

    def get_project_path(self, uses_credentials: bool) -> str:
        """Return the part of the path between the API's version and its method."""
        return ""

    def should_authorize(self) -> bool:
        """Whether a request without a key needs `authorize`."""
        return True

    def describe_credentials(self) -> str:
        source = f"the default chain of {self.LIBRARY}" if self.options.get("credentials") is None else "credentials="
        return f"The credentials came from {source}."

    def authorize(self, url: str, body: bytes) -> dict[str, str]:
        """Return the headers that authorize a POST, after refreshing the credentials if they are about to expire."""
        with self._convert_errors():
            return self._build_auth_headers(url, body)

    @abstractmethod
    def _build_auth_headers(self, url: str, body: bytes) -> dict[str, str]: ...

    def _get_default[T](self, load: Callable[[], T]) -> T:
        """Return the result of `load`, which all models share while the environment is unchanged."""
        result: T = _call_once(load, self._environment)
        return result

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        """Raise only `ModelError`, so that a fallback chain continues. The libraries' errors have no common base."""
        try:
            yield
        except ModelError:
            raise
        except ImportError:
            raise NotConfigured(
                f"{self.model_name} requires {self.LIBRARY}. Install duly with the extra `{self.EXTRA}`."
            ) from None
        except Exception as error:
            reason = sanitize_message(f"{type(error).__name__}: {error}").rstrip(".")
            raise BadKey(
                f"{self.model_name} has no valid credentials: {reason}. {self.describe_credentials()}"
            ) from None

    def _validate_setting(self, name: str, value: str | None, variable: str) -> str:
        if not value or not re.fullmatch(SETTING_PATTERNS[name], value, re.ASCII):
            problem = f"has the invalid {name} {value!r}" if value else f"requires a {name}"
            raise NotConfigured(f"{self.model_name} {problem}. Set {variable}, or pass {name}= to Model.")
        return value


@lru_cache(maxsize=16)
def _call_once(load: Callable[[], Any], environment: tuple[str | None, ...]) -> Any:
    return load()


class Azure(Cloud):
    EXTRA, LIBRARY = "azure", "azure-identity"

    def should_authorize(self) -> bool:
        """Without the library, no credentials are sent: a gateway may need none."""
        return self.options.get("credentials") is not None or bool(find_spec("azure") and find_spec("azure.identity"))

    @cached_property
    def _get_token(self) -> Callable[[], str]:
        if (credentials := self.options.get("credentials")) is None:
            return self._get_default(_create_default_azure_token_provider)
        return azure_identity.get_bearer_token_provider(credentials, AZURE_SCOPE)

    def _build_auth_headers(self, url: str, body: bytes) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._get_token()}"}


def _create_default_azure_token_provider() -> Callable[[], str]:
    return azure_identity.get_bearer_token_provider(azure_identity.DefaultAzureCredential(), AZURE_SCOPE)


class Vertex(Cloud):
    EXTRA, LIBRARY = "vertex", "google-auth"
    _refresh_lock = threading.Lock()  # concurrent requests would each fetch a token

    @cached_property
    def _location(self) -> str:
        location = self.options.get("region") or os.environ.get("GOOGLE_CLOUD_LOCATION") or "global"
        return self._validate_setting("region", location, "GOOGLE_CLOUD_LOCATION")

    @cached_property
    def _credentials_and_project(self) -> tuple[Any, str | None]:
        if (credentials := self.options.get("credentials")) is None:
            return self._get_default(_load_default_google_credentials)
        scoped = google_credentials.with_scopes_if_required(credentials, GOOGLE_SCOPES)  # type: ignore[no-untyped-call]
        return scoped, getattr(credentials, "project_id", None)

    def get_default_url(self) -> str:
        if self._location in MULTI_REGION_LOCATIONS:
            return f"https://aiplatform.{self._location}.rep.googleapis.com"
        return f"https://{'' if self._location == 'global' else f'{self._location}-'}aiplatform.googleapis.com"

    def get_project_path(self, uses_credentials: bool) -> str:
        project = self.options.get("project") or os.environ.get("GOOGLE_CLOUD_PROJECT")
        if not project and "/projects/" in (self.options.get("base_url") or ""):
            return ""
        if not project and uses_credentials:
            with self._convert_errors():
                _, project = self._credentials_and_project
        elif not project and "claude" not in self.model_name:
            return ""  # an API key for Gemini identifies its project
        project = self._validate_setting("project", project, "GOOGLE_CLOUD_PROJECT")
        return f"/projects/{project}/locations/{self._location}"

    def _build_auth_headers(self, url: str, body: bytes) -> dict[str, str]:
        credentials, _ = self._credentials_and_project
        headers: dict[str, str] = {}
        with self._refresh_lock:
            if not credentials.valid:
                credentials.refresh(google_transport.Request())
            credentials.apply(headers)
        return headers


def _load_default_google_credentials() -> tuple[Any, str | None]:
    return google_auth.default(scopes=GOOGLE_SCOPES)


class Bedrock(Cloud):
    EXTRA, LIBRARY = "bedrock", "botocore"

    @cached_property
    def _region(self) -> str:
        region = self.options.get("region") or os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        if not region:
            with self._convert_errors():
                region = self._get_default(aws_session.Session).get_config_variable("region")
        return self._validate_setting("region", region, "AWS_REGION")

    def get_default_url(self) -> str:
        return f"https://{BEDROCK_SERVICE}.{self._region}.api.aws"

    def _build_auth_headers(self, url: str, body: bytes) -> dict[str, str]:
        region = self._region
        credentials = self.options.get("credentials") or self._get_default(aws_session.Session).get_credentials()
        if credentials is None:
            raise NotConfigured(
                f"{self.model_name} requires AWS credentials, and botocore found none. Set AWS_PROFILE or "
                "AWS_BEARER_TOKEN_BEDROCK, or pass credentials= to Model."
            )
        request = aws_request.AWSRequest("POST", url, data=body)
        aws_auth.SigV4Auth(credentials.get_frozen_credentials(), BEDROCK_SERVICE, region).add_auth(request)
        return dict(request.headers)


def create_cloud(name: str, model_name: str, options: ModelOptions, variables: tuple[str, ...]) -> Cloud:
    cloud_types: dict[str, type[Cloud]] = {"azure": Azure, "vertex": Vertex, "bedrock": Bedrock}
    return cloud_types[name](model_name, options, variables)
