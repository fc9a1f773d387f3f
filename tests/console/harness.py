"""A console on a loopback port, and a client that uses it only through its pages and forms."""

import ssl
import threading
from contextlib import contextmanager
from html.parser import HTMLParser

import httpx
import uvicorn

import duly
from duly.console import Console
from duly.web import AuthConfig, get_listener_url, open_listener
from tests.support.payments import ALICE, make_refund_call
from tests.support.polling import wait_until

USERS = {
    "boss": {"id": "boss", "scopes": ["approve"]},
    "second_approver": {"id": "second_approver", "scopes": ["approve"]},
    "alice": {"id": "alice", "scopes": ["refund", "approve"]},
    "bob": {"id": "bob", "scopes": ["refund"]},
    "unscoped": {"id": "unscoped"},
    "auditor": {"id": "auditor", "scopes": ["audit"]},
    "other_approver": {"id": "boss", "tenant": "globex", "scopes": ["approve"]},
}
TEAM = AuthConfig.model_validate(
    {"tokens": [user | {"token": f"token-of-{name:_<16}"} for name, user in USERS.items()]}
)
EMPTY_SSL_CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading the CA bundle takes longer than most tests
PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}
APPROVAL_OVER_500 = [duly.Limit(500, of="amount", per="resource", then="approval")]


def propose_refund(runtime, amount=899, principal=ALICE, request="r1", **changes):
    return runtime.execute(make_refund_call(amount, **changes), request=request, principal=principal).operation_id


def run_timers_until(page, predicate):
    """Advance a browser page's timers by a second at a time until `predicate` is true."""
    wait_until(lambda: predicate() or page.clock.run_for(1000), interval=0.03)


@contextmanager
def serve_console(runtime, users=TEAM, **options):
    """Yield the console's URL and its sign-in path."""
    console = Console(runtime, users, **options)
    server = uvicorn.Server(uvicorn.Config(console, log_config=None))
    listener = open_listener("127.0.0.1", 0)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield get_listener_url(listener), console.sign_in_path
    finally:
        server.should_exit = True
        thread.join(60)  # its recovery loop would otherwise reopen the ledger after the test has closed it


class Page(HTMLParser):
    """A parsed response. `forms` maps the last segment of each form's action to a list of (action, fields)."""

    def __init__(self, http, response):
        super().__init__()
        self.http, self.status, self.html = http, response.status_code, response.text
        self._text_parts, self.links, self.forms, self.next_url = [], [], {}, None
        self.feed(self.html)
        self.text = " ".join("".join(self._text_parts).split())

    def handle_starttag(self, tag, attrs):
        attributes = dict(attrs)
        if tag == "form":
            self._fields, action = {}, attributes.get("action", "")
            self.forms.setdefault(action.partition("?")[0].rpartition("/")[2], []).append((action, self._fields))
        elif tag == "input":
            self._fields[attributes["name"]] = attributes.get("value", "")
        elif tag == "a":
            self.links.append(attributes["href"])
            if attributes.get("rel") == "next":
                self.next_url = attributes["href"]
        if tag in ("td", "dd", "span", "strong", "small"):
            self._text_parts.append(" ")

    def handle_data(self, data):
        self._text_parts.append(data)

    @property
    def operation_ids(self):
        paths = (link.partition("#")[0] for link in self.links if link.startswith("/operations/"))
        return [path.removeprefix("/operations/") for path in dict.fromkeys(paths)]

    def submit_form(self, name, **values):
        action, fields = self.forms[name][0]
        return self.post_form(action, fields | values)

    def submit_edits(self, **values):
        action, fields = self.forms["approve"][-1]
        return self.post_form(action, fields | {f"edit.{name}": text for name, text in values.items()})

    def post_review(self, operation_id, action, version=1):
        """Post a review action that the page has no button for, with the session's CSRF token."""
        _, csrf_fields = self.forms["sign-out"][0]
        return self.post_form(f"/operations/{operation_id}/{action}", csrf_fields | {"version": version})

    def post_form(self, action, fields):
        return Page(self.http, self.http.post(action, data=fields))


class ConsoleClient:
    def __init__(self, url, username=None):
        self.http = httpx.Client(
            base_url=url, follow_redirects=True, trust_env=False, verify=EMPTY_SSL_CONTEXT, timeout=30
        )
        if username:
            self.http.post("/sign-in", data={"token": f"token-of-{username:_<16}"}).raise_for_status()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()

    def get_page(self, path="/", **query):
        return Page(self.http, self.http.get(path, params=query or None))

    def get_operation(self, operation_id):
        return self.get_page(f"/operations/{operation_id}")

    def list_all_ids(self, path, **query):
        """Return the operation ids on a list page and on all the pages after it."""
        page = self.get_page(path, **query)
        ids = page.operation_ids
        while page.next_url:
            page = self.get_page(page.next_url)
            ids += page.operation_ids
        return ids
