"""The console's ASGI application: routes, security headers, authentication and error pages."""

import asyncio
import hmac
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import Message, Receive, Scope, Send

from duly.console.auth import Authenticator, User
from duly.console.parameters import get_parameter, parse_form
from duly.console.rendering import render_template
from duly.console.views import Views
from duly.core import Principal
from duly.ledger import LedgerError, operations
from duly.runtime import Runtime
from duly.runtime.recovery import RecoveryLoop
from duly.web import AuthConfig, AuthenticationError, RequestValidationMiddleware

log = logging.getLogger("duly")

type Handler = Callable[[Request, User], Awaitable[Response]]

MAX_FORM_BYTES = 1 << 20
RECOVERY_INTERVAL_SECONDS = 3
DRAIN_TIMEOUT_SECONDS = 10
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
SECURITY_HEADERS = (
    (b"content-security-policy", CONTENT_SECURITY_POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),  # with no-referrer, a browser posts same-origin forms with `Origin: null`
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
)
FORM_DISCARDED = "Nothing was done, and anything that you typed must be entered again."
REVIEW_UNCERTAIN = (
    "If you had just submitted a decision, check that operation: the decision, and anything that you typed, "
    "may not have been recorded."
)


class Console:
    """The web console for a runtime's ledger, as an ASGI application.

    Args:
        runtime: The application's runtime, with which the console runs approved writes, or a runtime without tools.
        users: A team's `[auth]` table, or a single operator, who signs in at `sign_in_path`.
        host: The address that the server listens on.
        any_tenant: Whether the operator may switch to any tenant of the ledger. Ignored for a team.
    """

    def __init__(
        self, runtime: Runtime, users: AuthConfig | Principal, *, host: str = "127.0.0.1", any_tenant: bool = False
    ) -> None:
        self._runtime, self._authenticator = runtime, Authenticator(users, any_tenant)
        # Unknown writes are reconciled only on request, since that may send them again.
        self._approved_loop = RecoveryLoop(lambda: runtime.executor, reconcile=False)
        token, config = self._authenticator.operator_token, self._authenticator.config
        self.sign_in_path = f"/sign-in?token={token}" if token else "/sign-in"
        routes = self._build_routes()
        app = Starlette(routes=routes, lifespan=self._run_recovery, exception_handlers={500: _handle_server_error})
        self._app = RequestValidationMiddleware(
            app, host, hosts=config.hosts, origins=config.origins, max_body_bytes=MAX_FORM_BYTES
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                cache_control = b"no-cache" if scope["path"].startswith("/static/") else b"no-store"
                message["headers"] = [*message["headers"], *SECURITY_HEADERS, (b"cache-control", cache_control)]
            await send(message)

        await self._app(scope, receive, send_with_headers)

    def _build_routes(self) -> list[Route | Mount]:
        views = Views(self._runtime, self._approved_loop.reset_backoff)
        handlers: list[tuple[list[str], str, Handler]] = [
            (["GET"], "/", views.show_inbox),
            (["GET"], "/operations", views.list_operations),
            (["GET"], "/operations/{id}", views.show_operation),
            (["POST"], "/operations/{id}/{action}", views.review_operation),
            (["GET"], "/operations/{id}/{action}", _redirect_to_operation),
            (["GET"], "/outcomes", views.show_outcomes),
            (["GET"], "/decisions", views.list_decisions),
            (["GET"], "/pauses", views.list_pauses),
            (["POST"], "/pauses", views.change_pause),
            (["POST"], "/sign-out", self._sign_out),
        ]
        if self._authenticator.any_tenant:
            handlers += [(["GET"], "/tenants", views.list_tenants), (["POST"], "/tenants", self._switch_tenant)]
        handlers.append((["GET", "POST"], "/{path:path}", _raise_not_found))
        return [
            Mount("/static", StaticFiles(directory=Path(__file__).parent / "static")),
            Route("/sign-in", self._sign_in, methods=["GET", "POST"]),
            *(
                Route(path, partial(self._handle_request, handler), methods=methods)
                for methods, path, handler in handlers
            ),
        ]

    async def _handle_request(self, handler: Handler, request: Request) -> Response:
        """Authenticate the request, check its CSRF token, call `handler`, and render errors as pages."""
        try:
            user = await self._authenticator.authenticate_request(request)
            if request.method == "POST":
                csrf_token = (await parse_form(request)).get("csrf", "")
                if not hmac.compare_digest(csrf_token.encode(), user.csrf_token.encode()):
                    raise HTTPException(403, f"That form is not from this session. {FORM_DISCARDED}")
            # Each page names its tenant in its links, so that a switch in another tab does not affect it.
            return await handler(request, user.switch_tenant(get_parameter(request, "tenant")))
        except AuthenticationError as error:
            message = f"{error} {FORM_DISCARDED}" if request.method == "POST" else str(error)
            return self._render_sign_in(request, message)
        except operations.NoSuchOperation:
            return _render_error(404, "The operation does not exist, or you may not see it.")
        except HTTPException as error:
            return _render_error(error.status_code, error.detail)
        except LedgerError as error:
            log.warning("%s", error)
            return _render_error(503, f"Try again once the ledger is available. {REVIEW_UNCERTAIN}")

    def _render_sign_in(self, request: Request, error_message: str) -> Response:
        path = request.url.path if request.method == "GET" else request.query_params.get("next", "")
        response = render_template(
            "sign_in",
            401,
            error_message=error_message,
            is_team=self._authenticator.is_team,
            next_path=_sanitize_redirect(path),
        )
        response.headers["www-authenticate"] = "Bearer"
        return response

    async def _sign_in(self, request: Request) -> Response:
        response = RedirectResponse(_sanitize_redirect(request.query_params.get("next", "")) or "/", 303)
        try:
            # A team's tokens are long-lived, so they are not accepted in a URL, which browsers and proxies log.
            query = {} if self._authenticator.is_team else request.query_params
            token = (await parse_form(request) if request.method == "POST" else query).get("token")
            if token is None:
                return self._render_sign_in(request, "")
            await self._authenticator.create_session(request, response, token)
        except (AuthenticationError, HTTPException) as error:
            return self._render_sign_in(request, error.detail if isinstance(error, HTTPException) else str(error))
        return response

    async def _sign_out(self, request: Request, user: User) -> Response:
        has_bearer_token = "authorization" in request.headers  # the next request would be authenticated again
        response = render_template("sign_out") if has_bearer_token else RedirectResponse("/", 303)
        self._authenticator.delete_session(request, response)
        return response

    async def _switch_tenant(self, request: Request, user: User) -> Response:
        self._authenticator.set_tenant(request, get_parameter(request, "to") or user.tenant)
        return RedirectResponse("/", 303)

    @asynccontextmanager
    async def _run_recovery(self, app: Starlette) -> AsyncIterator[None]:
        """Run approved writes, and record expired leases and approvals, so that neither needs another process."""
        loops = RecoveryLoop(lambda: self._runtime.executor, advance=False), self._approved_loop
        tasks = [asyncio.create_task(loop.run(RECOVERY_INTERVAL_SECONDS)) for loop in loops]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await self._approved_loop.drain(DRAIN_TIMEOUT_SECONDS)


def _sanitize_redirect(path: str) -> str:
    """Return `path` if it is an operation's page, and otherwise "", to prevent an open redirect."""
    return path if path.startswith("/operations/op_") and path.removeprefix("/operations/op_").isalnum() else ""


async def _redirect_to_operation(request: Request, user: User) -> Response:
    return RedirectResponse(_sanitize_redirect(f"/operations/{request.path_params['id']}") or "/", 303)


async def _raise_not_found(request: Request, user: User) -> Response:
    raise HTTPException(404, "There is no page at this URL.")


def _render_error(status_code: int, detail: str) -> Response:
    return render_template("error", status_code, status_code=status_code, detail=detail)


def _handle_server_error(request: Request, error: Exception) -> Response:
    return _render_error(500, f"The console’s log has the cause. {REVIEW_UNCERTAIN}")
