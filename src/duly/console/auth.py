"""Console authentication and authorization: sessions, CSRF tokens, and the operations that a user may see."""

import hmac
import secrets
from dataclasses import dataclass, replace
from time import monotonic

from starlette.requests import Request
from starlette.responses import Response

from duly.core import Principal
from duly.core.serialization import encode_json
from duly.ledger import Transaction, operations
from duly.ledger.operations import Operation
from duly.runtime.approvals import APPROVE_SCOPE
from duly.web import AuthConfig, AuthenticationError

AUDIT_SCOPE = "audit"
SESSION_TTL_SECONDS = 12 * 3_600
MAX_SESSIONS_PER_TOKEN = 20


@dataclass(frozen=True)
class User:
    """An authenticated principal, and the CSRF token that its forms must return.

    Attributes:
        any_tenant: Whether the user may see and decide for every tenant.
    """

    principal: Principal
    csrf_token: str
    any_tenant: bool = False

    @property
    def tenant(self) -> str:
        return self.principal.tenant

    @property
    def requester_filter(self) -> str | None:
        """The only requester whose operations this user may see, or None for the whole tenant."""
        return None if self.principal.scopes & {APPROVE_SCOPE, AUDIT_SCOPE} else self.principal.id

    def switch_tenant(self, tenant: str | None) -> User:
        """Return this user in `tenant`, or unchanged without `any_tenant` or a `tenant`."""
        if not (self.any_tenant and tenant):
            return self
        return replace(self, principal=Principal(self.principal.id, tenant, self.principal.scopes))

    def may_see(self, operation: Operation) -> bool:
        return operation.tenant == self.tenant and self.requester_filter in (None, operation.principal)

    def get_operation(self, transaction: Transaction, operation_id: str) -> Operation:
        """Read an operation. Raises `NoSuchOperation` if it does not exist, and also if this user may not see it."""
        operation = operations.get_operation(transaction, operation_id)
        if not self.may_see(operation):
            raise operations.NoSuchOperation(operation_id)
        return operation


@dataclass
class Session:
    token: str
    principal: Principal
    expires_at: float


class Authenticator:
    """Exchanges tokens for cookie sessions, and authenticates requests.

    Args:
        users: A team's `[auth]` table, or a single operator, for whom `operator_token` is generated.
        any_tenant: Whether the operator may switch to any tenant. Ignored for a team.
    """

    def __init__(self, users: AuthConfig | Principal, any_tenant: bool) -> None:
        self._csrf_key = secrets.token_bytes(32)
        self._sessions: dict[str, Session] = {}
        self.is_team = isinstance(users, AuthConfig)
        self.any_tenant = any_tenant and not self.is_team
        self.operator_token: str | None = None
        if isinstance(users, Principal):
            self.operator_token = secrets.token_urlsafe(32)
            entry = {"token": self.operator_token, "id": users.id, "tenant": users.tenant, "scopes": list(users.scopes)}
            users = AuthConfig.model_validate({"tokens": [entry]})
        self.config = users

    async def authenticate_request(self, request: Request) -> User:
        """Return the user of the session cookie, or else of the bearer token. Raises `AuthenticationError`."""
        session_id = _get_session_id(request)
        if (session := self._sessions.get(session_id)) and session.expires_at > monotonic():
            await self.config.authenticate_token(session.token)  # a session must not outlive its JWT
            return self._make_user(session.principal, session_id)
        if header := request.headers.get("authorization"):
            return self._make_user(await self.config.authenticate_header(header), "")
        raise AuthenticationError("Your session has ended." if session_id else "")

    def _make_user(self, principal: Principal, session_id: str) -> User:
        csrf_token = hmac.digest(self._csrf_key, encode_json([principal.id, session_id]), "sha256").hex()
        return User(principal, csrf_token, self.any_tenant)

    async def create_session(self, request: Request, response: Response, token: str) -> None:
        """Start a session for `token`, and set its cookie on `response`. Raises `AuthenticationError`."""
        principal, now = await self.config.authenticate_token(token), monotonic()
        self._sessions = {key: session for key, session in self._sessions.items() if session.expires_at > now}
        token_session_ids = [key for key, session in self._sessions.items() if session.token == token]
        if len(token_session_ids) >= MAX_SESSIONS_PER_TOKEN:
            del self._sessions[token_session_ids[0]]
        session_id = secrets.token_urlsafe(32)
        self._sessions[session_id] = Session(token, principal, now + SESSION_TTL_SECONDS)
        # Behind a proxy that terminates TLS, only Origin has the browser's scheme.
        secure = request.headers.get("origin", str(request.url)).startswith("https:")
        # SameSite=Lax keeps the session when the user follows a link from a notification.
        response.set_cookie(_get_cookie_name(request), session_id, httponly=True, samesite="lax", secure=secure)

    def delete_session(self, request: Request, response: Response) -> None:
        """End the session of `request`, and clear its cookie on `response`."""
        self._sessions.pop(_get_session_id(request), None)
        response.delete_cookie(_get_cookie_name(request))

    def set_tenant(self, request: Request, tenant: str) -> None:
        """Make `tenant` the default of the session of `request`, for URLs that name none."""
        if session := self._sessions.get(_get_session_id(request)):
            session.principal = Principal(session.principal.id, tenant, session.principal.scopes)


def _get_session_id(request: Request) -> str:
    return request.cookies.get(_get_cookie_name(request), "")


def _get_cookie_name(request: Request) -> str:
    """Include the port: browsers scope cookies by host, and two consoles on one host need separate sessions."""
    return f"duly_{request.url.port or 'console'}"
