"""The receivers that `notify=` names: Standard Webhooks for HTTP URLs, and Apprise's services for all others."""

import base64
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from importlib.util import find_spec
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

lazy import apprise
lazy import standardwebhooks
lazy import urllib3

from duly.concurrency import IOBackend
from duly.core import Outcome
from duly.core.errors import check_type
from duly.core.serialization import encode_json, format_json
from duly.ledger.outbox import Notification
from duly.runtime.decisions import truncate_arguments
from duly.runtime.fingerprints import compute_digest
from duly.runtime.notifications import SEND_TIMEOUT_SECONDS, DeliveryError, Receiver

NOTIFIED_STATES = ("pending", "unknown")
MIN_SECRET_BYTES = 24  # the minimum of the Standard Webhooks specification
MAX_CHAT_ARGUMENT_LENGTH = 1000

# What a chat service or a mail client would turn into markup, a mention or a link, and invisible characters.
MARKUP = re.compile(
    r"""[<>&*`~|\[\]]|(?<![^\W_])_|_(?![^\W_])|(?<!\w)@|@(?=everyone|here|channel|all|room)|(?<=:)/|(?<=www)\."""
    r"|[\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u206f\ufeff]",
    re.IGNORECASE,
)
JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"?')


def create_receivers(urls: Iterable[str], secret: str | None, console_url: str | None) -> list[Receiver]:
    """Return a receiver for each of `urls`. An error never quotes one, since it usually holds a token.

    Raises:
        ValueError: A URL or `secret` is malformed.
        ModuleNotFoundError: The extra `notify` is not installed.
    """
    console_url = console_url or os.environ.get("DULY_CONSOLE_URL", "")
    if console_url and not _is_http_url(console_url):
        raise ValueError(f"`console_url` must start with http:// or https://, not {console_url!r:.80}.")
    for package in ("apprise", "standardwebhooks"):
        if find_spec(package) is None:
            raise ModuleNotFoundError('`notify` requires the extra: pip install "duly[notify]"', name=package)
    receivers = {}
    for index, url in enumerate(urls):
        check_type(f"notify[{index}]", url, str, "a URL")
        if _is_http_url(url):
            send = partial(_post_webhook, url, _create_signer(secret), console_url)
        elif not url.lower().startswith("http") and (service := apprise.Apprise.instantiate(url)):
            send = partial(_send_by_apprise, service, console_url)
        else:
            raise ValueError(f"`notify[{index}]` is neither an HTTP URL nor a valid Apprise URL, such as slack://…")
        receivers[url] = Receiver(compute_digest(url), f"notify[{index}]", NOTIFIED_STATES, send)
    return list(receivers.values())


def _is_http_url(url: str) -> bool:
    with suppress(ValueError):
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    return False


def _create_signer(secret: str | None) -> standardwebhooks.Webhook | None:
    if not (secret := secret or os.environ.get("DULY_NOTIFY_SECRET")):
        return None
    encoded = secret.removeprefix("whsec_").rstrip("=")
    with suppress(ValueError):
        if len(key := base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)) >= MIN_SECRET_BYTES:
            return standardwebhooks.Webhook(key)
    raise ValueError(f"`notify_secret` must be whsec_ and at least {MIN_SECRET_BYTES} random bytes in base64.")


def _describe_operation(notification: Notification, console_url: str) -> dict[str, Any]:
    """Return masked JSON values. A result, evidence and facts are left out, since a receiver is outside the ledger."""
    operation = notification.operation
    outcome = operation.to_outcome().to_json()
    return {
        "operation_id": operation.id,
        "status": operation.state,
        "action": operation.action,
        "arguments": truncate_arguments(outcome["arguments"]),
        "errors": outcome["errors"],
        "tenant": operation.tenant,
        "principal": operation.principal,
        "request": operation.request,
        "url": f"{console_url.rstrip('/')}/operations/{operation.id}",
    }


async def _post_webhook(
    url: str,
    signer: standardwebhooks.Webhook | None,
    console_url: str,
    io: IOBackend,
    notification: Notification,
    outcome: Outcome,
) -> None:
    data, now = _describe_operation(notification, console_url), datetime.now(UTC)
    timestamp = datetime.fromtimestamp(notification.at, UTC).isoformat()
    body = encode_json({"type": f"operation.{data['status']}", "timestamp": timestamp, "data": data})
    headers = {
        "content-type": "application/json",
        "webhook-id": notification.id,
        "webhook-timestamp": str(int(now.timestamp())),
    }
    if signer:
        headers["webhook-signature"] = signer.sign(notification.id, now, body)
    if not 200 <= (status := await io.offload(partial(_send_request, url, body, headers))) < 300:
        raise DeliveryError(f"answered with HTTP {status}")


def _send_request(url: str, body: bytes, headers: dict[str, str]) -> int:
    parts = urllib3.util.parse_url(url)
    if parts.auth:
        headers |= urllib3.make_headers(basic_auth=unquote(parts.auth))
    proxy = None if proxy_bypass(parts.host or "") else getproxies().get(parts.scheme or "")
    timeout = urllib3.Timeout(total=SEND_TIMEOUT_SECONDS)
    with urllib3.ProxyManager(proxy) if proxy else urllib3.PoolManager() as pool:
        response = pool.request(
            "POST", url, body=body, headers=headers, timeout=timeout, retries=False, preload_content=False
        )
        response.close()
        return response.status


async def _send_by_apprise(
    service: Any, console_url: str, io: IOBackend, notification: Notification, outcome: Outcome
) -> None:
    data = _describe_operation(notification, console_url)
    summary = "waits for a person" if data["status"] == "pending" else "may or may not have taken effect"
    lines = [
        f"Arguments: {_format_as_text(data['arguments'])}",
        f"Requester: {_format_as_text(data['principal'])} of {_format_as_text(data['tenant'])}",
        f"Codes: {_format_as_text([error['code'] for error in data['errors']])}",
        data["url"] if console_url else f"duly show {data['operation_id']}",
        f"Notification: {notification.id}",
    ]
    notify = partial(
        apprise.Apprise(service).notify,
        "\n".join(lines),
        f"duly: {data['action']} {summary}",
        body_format=apprise.NotifyFormat.TEXT,
        timeout=SEND_TIMEOUT_SECONDS,
    )
    if not await io.offload(notify):
        raise DeliveryError("did not accept the notification")


def _format_as_text(value: Any) -> str:
    """Return `value` as one line of JSON, with a `\\u` escape for each character of its strings that is markup."""
    text = format_json(value)
    text = text if len(text) <= MAX_CHAT_ARGUMENT_LENGTH else f"{text[:MAX_CHAT_ARGUMENT_LENGTH]}…"
    return JSON_STRING.sub(lambda string: MARKUP.sub(lambda match: f"\\u{ord(match[0]):04x}", string[0]), text)
