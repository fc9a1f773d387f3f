import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx2
import jwt
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from starlette.requests import Request
from starlette.responses import Response

from duly import Principal
from duly.web import AuthConfig, AuthenticationError, RequestValidationMiddleware

pytestmark = pytest.mark.anyio

KEY = ec.generate_private_key(ec.SECP256R1())
PEM = KEY.public_key().public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)


def make_jwt(key=KEY, algorithm="ES256", **changes):
    claims = {"iss": "us", "aud": "shop", "exp": time.time() + 600, "sub": "al", "org": "acme", "scope": "a b"}
    present_claims = {name: value for name, value in (claims | changes).items() if value is not None}
    return jwt.encode(present_claims, key and jwt.Key.load(key, algorithm), algorithm, {"kid": "1"})


def make_auth_config(**key):
    return AuthConfig.model_validate({"jwt": {"issuer": "us", "audience": "shop", "tenant_claim": "org", **key}})


@pytest.mark.parametrize(
    "changes",
    [
        {"iss": "them"},
        {"iss": "u"},
        {"aud": "another"},
        {"exp": 1},
        {"exp": None},
        {"sub": None},
        {"org": None},
        {"org": 7},
        {"key": ec.generate_private_key(ec.SECP256R1())},
        {"key": None, "algorithm": "none"},
        {"key": "s" * 32, "algorithm": "HS256"},
    ],
)
async def test_invalid_jwt_is_rejected(changes):
    auth = make_auth_config(public_key=PEM.decode())
    assert await auth.authenticate_token(make_jwt()) == Principal("al", "acme", ["a", "b"])
    with pytest.raises(AuthenticationError):
        await auth.authenticate_token(make_jwt(**changes))


async def test_published_keys_are_fetched_once():
    fetched_paths = []

    class JwksHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            fetched_paths.append(self.path)
            self.send_response(200)
            self.end_headers()
            key = jwt.algorithms.ECAlgorithm.to_jwk(KEY.public_key(), as_dict=True)
            self.wfile.write(json.dumps({"keys": [key | {"kid": "1"}]}).encode())

    with HTTPServer(("127.0.0.1", 0), JwksHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        auth = make_auth_config(jwks_url=f"http://127.0.0.1:{server.server_port}/keys")
        assert [(await auth.authenticate_token(make_jwt(sub=name))).id for name in ("al", "bo")] == ["al", "bo"]
    assert fetched_paths == ["/keys"]


async def test_oversized_body_never_reaches_the_application():
    bodies = []

    async def app(scope, receive, send):
        bodies.append(await Request(scope, receive).body())
        await Response()(scope, receive, send)

    async def generate_chunks(count):
        for _ in range(count):
            yield b"12345"

    transport = httpx2.ASGITransport(RequestValidationMiddleware(app, "127.0.0.1", max_body_bytes=10))
    async with httpx2.AsyncClient(transport=transport, base_url="http://[::1]:8000") as client:
        statuses = [
            (await client.post("/", content=body)).status_code
            for body in (generate_chunks(2), generate_chunks(3), b"1" * 11)
        ]
    assert (statuses, bodies) == ([200, 413, 413], [b"1234512345"])
