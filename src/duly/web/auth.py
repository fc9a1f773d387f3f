"""The `[auth]` table: mapping bearer tokens to principals."""

import logging
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from pydantic import Field, model_validator
lazy import jwt

from duly.concurrency import ASYNC_IO
from duly.core import Principal
from duly.web.config import ConfigTable, StringList, load_config
from duly.web.server import is_loopback

log = logging.getLogger("duly")

PUBLIC_KEY_ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA")
MAX_CLOCK_SKEW_SECONDS = 5


class AuthenticationError(Exception):
    """The token is missing or invalid. The message is safe to send to the client."""


class Identity(ConfigTable):
    """A principal, as a configuration file declares it."""

    id: str = Field(min_length=1, max_length=500)
    tenant: str = Field(default="default", min_length=1, max_length=500)
    scopes: StringList = Field(default_factory=list)

    @property
    def principal(self) -> Principal:
        return Principal(self.id, self.tenant, self.scopes)


class StaticToken(Identity):
    """An entry of `[[auth.tokens]]`."""

    token: str = Field(min_length=16, repr=False)


class JwtConfig(ConfigTable):
    """The `[auth.jwt]` table: tokens signed by an identity provider. The claim `sub` is the principal's id."""

    issuer: str = Field(min_length=1)
    audience: str = Field(min_length=1)
    jwks_url: str | None = None
    public_key: str | None = None
    secret: str | None = Field(default=None, min_length=32, repr=False)
    tenant_claim: str | None = None
    scopes_claim: str = "scope"

    @model_validator(mode="after")
    def _check_key_source(self) -> Self:
        if [self.jwks_url, self.public_key, self.secret].count(None) != 2:
            raise ValueError("Set exactly one of `jwks_url`, `public_key` (PEM) and `secret` (HS256).")
        url = urlsplit(self.jwks_url or "https:")
        if url.scheme != "https" and not (url.scheme == "http" and is_loopback(url.hostname or "")):
            raise ValueError("`jwks_url` must begin with https://, so that the keys cannot be replaced in transit.")
        return self

    @cached_property
    def _jwks_client(self) -> jwt.PyJWKClient:
        return jwt.PyJWKClient(self.jwks_url or "", timeout=10)

    def verify_token(self, token: str) -> Principal:
        """Return the principal of `token`. Blocks while fetching the JWKS, which is cached for five minutes."""
        try:
            claims = jwt.decode(
                token,
                self._load_key(token),
                algorithms=["HS256"] if self.secret else PUBLIC_KEY_ALGORITHMS,
                issuer=self.issuer,
                audience=self.audience,
                leeway=MAX_CLOCK_SKEW_SECONDS,
                options={"require": ["exp", "iss", "aud", "sub"]},
            )
            return self._make_principal(claims)
        except (jwt.PyJWKClientConnectionError, jwt.InvalidKeyError) as error:
            log.warning("A token could not be verified against [auth.jwt]: %s", error)
            raise AuthenticationError("The token could not be verified.") from None
        except jwt.ExpiredSignatureError:
            raise AuthenticationError("The token has expired.") from None
        except (jwt.PyJWTError, ValueError, TypeError) as error:
            log.info("A token was rejected: %s", type(error).__name__)
            raise AuthenticationError("The token is invalid.") from None

    def _load_key(self, token: str) -> jwt.Key | jwt.PyJWK:
        if self.secret:
            return jwt.Key.load(self.secret, "HS256")
        if not self.public_key:
            return self._jwks_client.get_signing_key_from_jwt(token)
        # A PEM key does not name its algorithm, so the token's header selects one of the asymmetric ones.
        algorithm = jwt.get_unverified_header(token).get("alg")
        if algorithm not in PUBLIC_KEY_ALGORITHMS:
            raise jwt.InvalidAlgorithmError
        return jwt.Key.load(self.public_key, algorithm)

    def _make_principal(self, claims: dict[str, Any]) -> Principal:
        # A token without the claim is rejected: it must not fall back to the default tenant.
        tenant = claims.get(self.tenant_claim, "") if self.tenant_claim else "default"
        scopes = claims.get(self.scopes_claim, ())
        return Principal(claims["sub"], tenant, scopes.split() if isinstance(scopes, str) else map(str, scopes))


class AuthConfig(ConfigTable):
    """The `[auth]` table.

    Attributes:
        tokens: Static tokens and their principals.
        jwt: How to verify the tokens of an identity provider.
        hosts: The Host names under which the server is reached.
        origins: The other origins that may call the server.
    """

    tokens: list[StaticToken] = Field(default_factory=list)
    jwt: JwtConfig | None = None
    hosts: StringList = Field(default_factory=list)
    origins: StringList = Field(default_factory=list)

    @model_validator(mode="after")
    def _check_credentials(self) -> Self:
        if not self.tokens and not self.jwt:
            raise ValueError("No credentials are configured. Add [[auth.tokens]] or [auth.jwt].")
        if len(self._principals_by_digest) < len(self.tokens):
            raise ValueError("Two entries of `tokens` have the same token.")
        return self

    @cached_property
    def _principals_by_digest(self) -> dict[bytes, Principal]:
        return {_hash_token(entry.token): entry.principal for entry in self.tokens}

    async def authenticate_token(self, token: str) -> Principal:
        """Return the principal of `token`. Raises `AuthenticationError` if the token is invalid."""
        if principal := self._principals_by_digest.get(_hash_token(token)):
            return principal
        if self.jwt is None:
            raise AuthenticationError("The token is invalid.")
        return await ASYNC_IO.offload(partial(self.jwt.verify_token, token))

    async def authenticate_header(self, authorization: str | None) -> Principal:
        """Return the principal of an `Authorization: Bearer` header value. Raises `AuthenticationError`."""
        scheme, _, token = (authorization or "").partition(" ")
        if scheme.lower() != "bearer":
            raise AuthenticationError("Send a token in the header `Authorization: Bearer ...`.")
        return await self.authenticate_token(token)


def _hash_token(token: str) -> bytes:
    # Tokens are looked up by digest, so lookup time reveals nothing about them.
    return sha256(token.strip().encode(errors="replace")).digest()


def load_auth_config(path: Path) -> AuthConfig:
    """Load the `[auth]` table of the TOML file `path`, which may be a gateway's. Raises `ConfigError`."""
    return load_config(path, AuthConfig, table_name="auth")
