import time

import jwt
import pytest

import duly
from duly.web import AuthConfig
from tests.console.harness import propose_refund, serve_console
from tests.support.payments import APPROVER, BOB

PATHS = [
    "/",
    "/operations",
    "/operations/{id}",
    "/operations?q={id}",
    "/outcomes",
    "/decisions",
    "/pauses",
    "/tenants",
    "/nowhere",
    "/sign-in",
]
OTHER_TENANT_USER = duly.Principal("dana", "globex", "refund")


def test_every_page_returns_401_without_a_session(runtime, stack, make_client, payment_service):
    operation_id = propose_refund(runtime)
    url, sign_in_path = stack.enter_context(serve_console(runtime, APPROVER, any_tenant=True))
    anonymous = make_client(url)

    responses = [
        anonymous.get_page(page.format(id=operation_id)) for page in [*PATHS, sign_in_path + "x", "/sign-in?token="]
    ]
    responses.append(responses[0].post_form(f"/operations/{operation_id}/approve", {"version": 1}))

    assert {response.status for response in responses} == {401}
    assert not any("order_1024" in response.html for response in responses)
    assert payment_service.list_amounts() == []
    assert anonymous.get_page(sign_in_path).operation_ids == [operation_id]


def test_session_cookie_differs_from_the_token_and_is_revoked_on_sign_out(runtime, stack, make_client):
    url, sign_in_path = stack.enter_context(serve_console(runtime, APPROVER))
    client = make_client(url)
    cookie = client.http.get(sign_in_path, follow_redirects=False).headers["set-cookie"]
    assert "HttpOnly" in cookie
    assert "SameSite=lax" in cookie
    assert sign_in_path.partition("=")[2] not in cookie

    client.get_page().submit_form("sign-out")

    assert make_client(url).http.get("/", headers={"cookie": cookie.partition(";")[0]}).status_code == 401


def test_review_requires_the_csrf_token_of_its_session(runtime, sign_in, payment_service):
    propose_refund(runtime)
    inbox, other = sign_in(runtime).get_page(), sign_in(runtime).get_page()

    statuses = {
        inbox.submit_form("approve", csrf=csrf).status for csrf in ("", "é", other.forms["approve"][0][1]["csrf"])
    }
    inbox.http.get(inbox.forms["approve"][0][0], params=inbox.forms["approve"][0][1])

    assert (statuses, payment_service.list_amounts()) == ({403}, [])


@pytest.mark.parametrize(("header", "status"), [({"origin": "http://other.test"}, 403), ({"host": "other.test"}, 421)])
def test_foreign_origin_or_host_is_rejected(runtime, sign_in, payment_service, header, status):
    propose_refund(runtime)
    inbox = sign_in(runtime).get_page()
    action, fields = inbox.forms["approve"][0]

    assert (inbox.http.post(action, data=fields, headers=header).status_code, payment_service.list_amounts()) == (
        status,
        [],
    )


def test_responses_have_a_strict_csp_and_no_store(runtime, sign_in):
    approver, anonymous = sign_in(runtime), sign_in(runtime, None)

    for response in (approver.http.get("/"), approver.http.get("/nowhere"), anonymous.http.get("/")):
        assert "default-src 'none'" in response.headers["content-security-policy"]
        assert "frame-ancestors 'none'" in response.headers["content-security-policy"]
        assert "unsafe" not in response.headers["content-security-policy"]
        assert response.headers["cache-control"] == "no-store"


def test_other_tenants_are_invisible_on_every_page(ledger, open_runtime, sign_in, payment_service):
    runtime, payment_service.faults = open_runtime(verify=False), ["error_before_commit"]
    client = sign_in(open_runtime([]))
    lists = [
        "/",
        "/operations",
        "/outcomes",
        "/outcomes?period=month",
        "/decisions",
        "/pauses",
        "/operations?q=order",
        "/?tenant=globex",
    ]
    lists += [f"/operations?status={status}" for status in ("pending", "unknown", "success")]
    before = [client.get_page(page).text for page in lists]

    other_ids = [
        propose_refund(runtime, amount, OTHER_TENANT_USER, order_id=f"order_{amount}") for amount in (5, 6, 899)
    ]
    propose_refund(runtime, 5000, OTHER_TENANT_USER)
    runtime.pause_writes(tenant="globex")

    assert [client.get_page(page).text for page in lists] == before
    assert client.get_page("/operations", q=other_ids[2]).operation_ids == []
    absent = client.get_operation("op_0")
    for response in (
        client.get_operation(other_ids[2]),
        client.get_page("/operations", request_of=other_ids[2]),
        client.get_page().post_review(other_ids[2], "approve"),
        client.get_page().post_review(other_ids[0], "applied", 2),
    ):
        assert (response.status, response.html) == (404, absent.html)
    assert [runtime.outcome(each).status for each in other_ids] == ["unknown", "success", "pending"]
    assert sign_in(runtime, "other_approver").get_page().operation_ids == [other_ids[0], other_ids[2]]


def test_user_without_scopes_sees_only_own_operations(ledger, runtime, sign_in):
    alice_id, bob_id = propose_refund(runtime), propose_refund(runtime, 700, BOB, order_id="order_2")
    bob = sign_in(runtime, "bob")

    assert bob.get_page().operation_ids == bob.get_page("/operations").operation_ids == [bob_id]
    assert "1 write waits" in bob.get_page().text
    assert (bob.get_operation(alice_id).status, bob.get_page().post_review(alice_id, "deny").status) == (404, 404)
    assert bob.get_page("/outcomes").status == 403


def test_switching_tenants_requires_any_tenant(runtime, stack, make_client, sign_in):
    other_id = propose_refund(runtime, principal=OTHER_TENANT_USER)
    for any_tenant, expected in ((True, [other_id]), (False, [])):
        url, sign_in_path = stack.enter_context(serve_console(runtime, APPROVER, any_tenant=any_tenant))
        operator = make_client(url)
        inbox = operator.get_page(sign_in_path)
        assert (inbox.operation_ids, "other tenants" in inbox.text) == ([], any_tenant)
        assert ("globex" in operator.get_page("/tenants").text) == any_tenant

        inbox.post_form("/tenants?to=globex", inbox.forms["sign-out"][0][1])

        assert operator.get_page().operation_ids == expected
    url, _ = stack.enter_context(serve_console(runtime, any_tenant=True))
    assert make_client(url, "boss").get_page("/tenants").status == 404


def test_jwt_works_as_cookie_or_bearer_until_it_expires(runtime, stack, make_client, payment_service, monkeypatch):
    settings = {"issuer": "idp", "audience": "duly", "secret": "s" * 32}
    url, _ = stack.enter_context(serve_console(runtime, AuthConfig.model_validate({"jwt": settings})))
    claims = {"iss": "idp", "aud": "duly", "sub": "erin", "scope": "approve", "exp": time.time() + 600}
    token, operation_id = jwt.encode(claims, jwt.Key.load(settings["secret"], "HS256")), propose_refund(runtime)
    person, proxied = make_client(url), make_client(url)
    proxied.http.headers["authorization"] = f"Bearer {token}"

    assert person.get_page("/sign-in", token=token).status == 401
    sign_in_page = person.get_operation(operation_id)
    [[(action, _)]] = sign_in_page.forms.values()
    assert "order_1024" in sign_in_page.post_form(action, {"token": token}).text
    assert "Approved by erin" in proxied.get_page().submit_form("approve").text
    assert payment_service.list_amounts() == [899]

    monkeypatch.setattr("duly.web.auth.MAX_CLOCK_SKEW_SECONDS", -1200)
    assert person.get_page().status == 401


def test_sign_in_has_no_open_redirect(runtime, stack, make_client):
    url, sign_in_path = stack.enter_context(serve_console(runtime, APPROVER))

    for target in ("//other.test", "http://other.test", "/operations/op_1/../..//other.test"):
        assert (
            make_client(url).http.get(f"{sign_in_path}&next={target}", follow_redirects=False).headers["location"]
            == "/"
        )


def test_invalid_query_parameters_return_400(ledger, runtime, sign_in):
    approver = sign_in(runtime)
    invalid_queries = [
        "status=done",
        "at=nan",
        "at=x",
        "start=x",
        "end=inf",
        "until=31.01.2027",
        "since=x",
        "match=fuzzy",
        "q=%00",
        "tool=%00",
        "at=1&id=%00",
        "q=" + "x" * 501,
    ]

    assert {approver.get_page(f"/operations?{query}").status for query in invalid_queries} == {400}
    assert {approver.get_page(f"/operations?q={q}").status for q in ("%25", "%5C", "%27", "%ff", "op_%20%0A")} == {200}
    assert approver.get_page("/operations/%00").status == 404


def test_unreadable_ledger_returns_503_without_its_location(tmp_path, stack, make_client):
    (tmp_path / "broken.db").write_text("not a database" * 100)
    url, sign_in_path = stack.enter_context(
        serve_console(stack.enter_context(duly.Runtime(ledger=tmp_path / "broken.db")), APPROVER)
    )

    response = make_client(url).get_page(sign_in_path)

    assert (response.status, "The ledger is unavailable" in response.text, "broken.db" in response.html) == (
        503,
        True,
        False,
    )
