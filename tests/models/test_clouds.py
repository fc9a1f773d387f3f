"""Vertex, Bedrock and Azure, with fixed credentials and loopback token servers.

The libraries' default chains end at a metadata address, so each test supplies an earlier source.
"""

import hashlib
import hmac
import json
import os
import socket
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from itertools import count
from pathlib import Path

import pytest
from azure.core.credentials import AccessToken
from botocore.credentials import RefreshableCredentials
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from duly.models import BadKey, Model, ModelError, NotConfigured, clouds
from tests.models.fake_apis import FAKE_APIS, ReplySpec
from tests.models.helpers import make_completion
from tests.support.provider_server import MockResponse, ProviderServer


@pytest.fixture(autouse=True)
def isolate_from_clouds(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "AZURE_")):
            monkeypatch.delenv(name)
    for name in "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "GOOGLE_APPLICATION_CREDENTIALS":
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr("azure.identity.DefaultAzureCredential", AzureCredential)
    resolve = socket.getaddrinfo

    def resolve_loopback(host, *arguments, **options):
        assert host == "127.0.0.1"
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)
    clouds._call_once.cache_clear()


class AzureCredential:
    """Its first token is about to expire."""

    def __init__(self):
        self.token_count = 0

    def get_token(self, scope, **options):
        assert scope == "https://cognitiveservices.azure.com/.default"
        self.token_count += 1
        return AccessToken(f"token-{self.token_count}", int(time.time()) + (1 if self.token_count == 1 else 3600))


@pytest.fixture(scope="module")
def private_key():
    encoding = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return rsa.generate_private_key(65537, 2048).private_bytes(*encoding).decode()


@pytest.fixture
def token_server(private_key):
    """The token server of a Google service account. Its first token is about to expire."""
    with ProviderServer() as started:
        started.set_responses(*({"access_token": f"token-{n}", "expires_in": ttl} for n, ttl in [(1, 1), (2, 3600)]))
        account = {"type": "service_account", "project_id": "shop", "client_email": "app@example.com"}
        account |= {"private_key": private_key, "token_uri": started.url}
        Path(os.environ["GOOGLE_APPLICATION_CREDENTIALS"]).write_text(json.dumps(account))
        yield started


def get_authorizations(server):
    return [request.headers["Authorization"] for request in server.received]


def test_vertex_token_is_refreshed_and_shared_between_models(server, token_server, call_sync_or_async):
    server.set_responses(FAKE_APIS["gemini"].make_handler(ReplySpec("Hello.")))
    for _ in range(3):
        assert call_sync_or_async(Model("vertex/gemini-3.8-flash", base_url=server.url)).message.text == "Hello."
    assert get_authorizations(server) == ["Bearer token-1", "Bearer token-2", "Bearer token-2"]
    assert len(token_server.received) == 2
    assert server.received[0].path == "/v1beta1/projects/shop/locations/global/interactions"


def test_claude_on_vertex_has_model_in_url(server, token_server, call_model):
    server.set_responses(FAKE_APIS["anthropic"].build_response(ReplySpec("Hello.")))
    model = Model("vertex/claude-haiku-4-5@20251001", base_url=server.url, project="other", region="us-east5")
    for stream in False, True:
        call_model(model, stream=stream)
    path = "/v1/projects/other/locations/us-east5/publishers/anthropic/models/claude-haiku-4-5@20251001"
    assert [request.path for request in server.received] == [f"{path}:rawPredict", f"{path}:streamRawPredict"]
    assert "model" not in server.received[0].body and server.received[0].body["anthropic_version"] == "2026-10-21"


def test_rejected_google_credentials_send_no_model_request(server, token_server, call_sync_or_async):
    token_server.set_responses(MockResponse({"error": "invalid_grant", "error_description": "Disabled."}, 400))
    with pytest.raises(BadKey, match=r"invalid_grant.*default chain of google-auth"):
        call_sync_or_async(Model("vertex/gemini-3.8-flash", base_url=server.url))
    assert server.received == []


@pytest.mark.parametrize(
    ("name", "region", "url"),
    [
        ("vertex/gemini-x", None, "aiplatform.googleapis.com/v1beta1/projects/p/locations/global/interactions"),
        ("vertex/gemini-x", "eu", "aiplatform.eu.rep.googleapis.com/v1beta1/projects/p/locations/eu/interactions"),
        ("vertex/gemini-x", "r-1", "r-1-aiplatform.googleapis.com/v1beta1/projects/p/locations/r-1/interactions"),
        ("bedrock/anthropic.claude-opus-5-5", "r-1", "bedrock-mantle.r-1.api.aws/anthropic/v1/messages"),
        ("bedrock/openai.gpt-5.6-luna", "r-1", "bedrock-mantle.r-1.api.aws/openai/v1/responses"),
        ("bedrock/openai.gpt-oss-120b", "r-1", "bedrock-mantle.r-1.api.aws/v1/chat/completions"),
    ],
)
def test_model_and_region_determine_url(name, region, url):
    model = Model(name, api_key="key-of-the-test", region=region, project="p")
    assert model._responder.get_endpoint().config.url == f"https://{url}"


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("bedrock/m", {}, "requires a region. Set AWS_REGION"),
        ("bedrock/m", {"region": "example.com/"}, "invalid region 'example.com/'"),
        ("vertex/m", {"project": "../x", "api_key": "key"}, "invalid project"),
        ("vertex/claude-opus-5-5", {"api_key": "token"}, "requires a project. Set GOOGLE_CLOUD_PROJECT"),
    ],
)
def test_missing_or_invalid_setting_is_named(name, options, message):
    with pytest.raises(NotConfigured, match=message):
        Model(name, **options)._responder.get_endpoint()


def compute_aws_signature(request, secret):
    """Signature Version 4, over the request as the server received it."""
    fields = dict(field.split("=") for field in request.headers["Authorization"].partition(" ")[2].split(", "))
    scope, names = fields["Credential"].partition("/")[2], fields["SignedHeaders"]
    headers = "".join(f"{name}:{request.headers[name]}\n" for name in names.split(";"))
    canonical = "\n".join(["POST", request.path, "", headers, names, hashlib.sha256(request.raw).hexdigest()])
    lines = ["AWS4-HMAC-SHA256", request.headers["X-Amz-Date"], scope, hashlib.sha256(canonical.encode()).hexdigest()]
    key = f"AWS4{secret}".encode()
    for part in [*scope.split("/"), "\n".join(lines)]:
        key = hmac.digest(key, part.encode(), "sha256")
    return f"/r-1/bedrock-mantle/aws4_request, SignedHeaders={names}, Signature={key.hex()}"


def test_bedrock_signs_each_attempt_with_environment_credentials(server, call_sync_or_async, monkeypatch):
    for name, value in {"REGION": "r-1", "ACCESS_KEY_ID": "id", "SECRET_ACCESS_KEY": "secret"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    server.set_responses(MockResponse({"message": "`temperature` is deprecated"}, 400), make_completion())
    call_sync_or_async(Model("bedrock/m", base_url=server.url, temperature=0))
    first, second = server.received
    for request in first, second:
        assert request.headers["Authorization"].endswith(compute_aws_signature(request, "secret"))


def test_bedrock_credentials_refresh_and_token_is_hidden_in_errors(server, call_model):
    serial_numbers = count(1)

    def fetch_credentials():
        expiry_time = (datetime.now(UTC) + timedelta(minutes=1)).isoformat()
        token = f"session-{next(serial_numbers)}"
        return {"access_key": "id", "secret_key": "secret", "token": token, "expiry_time": expiry_time}

    credentials = RefreshableCredentials.create_from_metadata(fetch_credentials(), fetch_credentials, "test")
    model = Model("bedrock/m", base_url=server.url, region="r-1", credentials=credentials)
    server.set_responses(make_completion(), lambda request: MockResponse({"message": str(request.headers)}, 403))
    call_model(model)
    with pytest.raises(ModelError, match=r"Security-Token: \[hidden\]"):
        call_model(model)
    assert len({request.headers["X-Amz-Security-Token"] for request in server.received}) == 2


def test_bedrock_uses_bearer_token_or_names_missing_credentials(server, call_model, monkeypatch):
    server.set_responses(make_completion())
    model = Model("bedrock/m", base_url=server.url, region="r-1")
    with pytest.raises(NotConfigured, match="requires AWS credentials"):
        call_model(model)
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "key-of-the-test")
    call_model(model)
    assert get_authorizations(server) == ["Bearer key-of-the-test"]


@pytest.mark.parametrize("is_passed", [False, True])
def test_azure_token_is_refreshed(server, call_sync_or_async, is_passed):
    server.set_responses(make_completion())
    model = Model("azure/m", base_url=server.url, credentials=AzureCredential() if is_passed else None)
    for _ in range(3):
        call_sync_or_async(model)
    assert get_authorizations(server) == ["Bearer token-1", "Bearer token-2", "Bearer token-2"]


@pytest.mark.parametrize("options", [{"api_key": "key"}, {"api_key": ""}, {"headers": {"API-Key": "key"}}])
def test_azure_with_key_fetches_no_token(server, call_model, options):
    server.set_responses(make_completion())
    call_model(Model("azure/m", base_url=server.url, **options))
    assert get_authorizations(server) == [None]


def test_credentials_for_provider_without_cloud_are_rejected():
    with pytest.raises(TypeError, match="pass api_key="):
        Model("openai/m", credentials=AzureCredential())


def test_missing_library_names_its_extra():
    program = """
import sys, duly
sys.modules.update(botocore=None, google=None)
for name in "bedrock/m", "vertex/m":
    try:
        duly.extract(int, "25", model=name)
    except duly.ModelError as error:
        print(type(error).__name__, error)
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert output.count("NotConfigured") == 2 and "extra `bedrock`" in output and "extra `vertex`" in output
