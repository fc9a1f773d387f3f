import pytest
from pydantic import SecretStr

import duly
from duly.console import views
from duly.testing import ScriptedModel
from tests.console.harness import serve_console
from tests.support.payments import ALICE, APPROVER

IBAN, NEW_IBAN = "DE02120300000000202051", "FR7630006000011234567890189"


@pytest.fixture
def bank_runtime(open_runtime):
    """A runtime whose tool repeats the IBAN in every field that it can. `transfers` lists what the bank received."""

    @duly.write(resource="account:{iban}", sensitive=["iban", "pin"], editable=["iban", "memo", "amount"])
    def pay(iban: str, pin: int, amount: int, memo: str) -> dict:
        """Pay."""
        runtime.transfers.append((iban, amount, memo))
        if amount == 2:
            raise duly.Fail(f"no_{iban}", f"{iban} is closed.", partial={"fee": [f"taken from {iban}"]})
        if amount == 3:
            raise ConnectionError(iban)
        return {"to": {iban: f"paid {iban}"}}

    @pay.rule
    def check_amount(iban, amount):
        if amount > 5000:
            raise duly.Refuse("too_much", f"{iban} cannot take that.")
        return {"holder": f"owner of {iban}"} if amount != 600 else None

    pay.approval(lambda amount: amount > 500)
    pay.verify(lambda iban, amount: amount == 1 and {"statement": iban})
    runtime = open_runtime([pay])
    runtime.transfers = []
    runtime.pay = lambda amount, memo=f"rent for {IBAN}", request=f"pay {IBAN}": (
        runtime.execute(
            duly.Proposal("pay", {"iban": IBAN, "pin": 42, "amount": amount, "memo": memo}),
            request=request,
            principal=ALICE,
        ).operation_id
    )
    return runtime


def test_sensitive_value_is_never_rendered_or_searchable(ledger, bank_runtime, sign_in):
    ids = [bank_runtime.pay(amount) for amount in (1, 2, 900, 901, 3)]
    bank_runtime.deny(ids[3], by=APPROVER, reason=f"{IBAN} looks wrong")
    approver = sign_in(bank_runtime)

    pages = [*map(approver.get_page, ["/", "/operations", "/outcomes"]), *map(approver.get_operation, ids)]
    pages += [
        approver.get_page("/operations", request_of=ids[0]),
        approver.get_operation(ids[2]).submit_edits(amount="9000"),
    ]

    assert [page.status for page in pages] == [200] * 9 + [422]
    assert [page.text for page in pages if IBAN[4:14] in page.html] == []
    assert "cannot take that" in pages[-1].text
    assert len(approver.get_page("/operations", q="rent for").operation_ids) == 5
    for guess in (IBAN, IBAN.lower(), IBAN[:6]):
        wrong = "Z" * len(guess)
        assert (
            approver.get_page("/operations", q=guess).html.replace(guess, wrong)
            == approver.get_page("/operations", q=wrong).html
        )


def crawl_pages(client):
    """Return every page that is reachable from the inbox, by URL."""
    visited, queue = {}, {"/"}
    while queue:
        path = queue.pop()
        page = visited[path] = client.get_page(path)
        queue |= {link.partition("#")[0] for link in page.links if link.startswith("/")} - visited.keys()
    return visited


def test_secrets_in_deps_arguments_and_exceptions_are_never_rendered(ledger, stack, make_client, monkeypatch):
    def fail_if(condition, ctx):
        if condition:
            raise ConnectionError(f"CANARY-in-exception, with {ctx.deps}")

    @duly.write(resource="card:{card}:{amount}", sensitive="card", editable="amount")
    def charge(card: str, amount: int, ctx: duly.Context[dict]) -> dict[str, SecretStr]:
        """Charge a card."""
        fail_if(amount in (2, 902), ctx)
        return {"signed_with": SecretStr(ctx.deps["key"])}

    charge.rule(lambda amount, ctx: fail_if(amount == 666, ctx))
    charge.verify(lambda amount, ctx: fail_if(amount in (2, 902), ctx) or {"charged": amount})
    charge.approval(lambda amount: amount > 500)
    runtime = stack.enter_context(duly.Runtime([charge], ledger, deps={"key": "CANARY-in-deps"}))
    calls = [duly.Proposal("charge", {"card": "CANARY-in-argument", "amount": each}) for each in (1, 2, 901, 902)]
    run = duly.Agent(ScriptedModel([calls]), runtime=runtime).run("Charge CANARY-in-argument", principal=ALICE)
    _, unknown, pending, approved = ids = [each.operation_id for each in run.outcomes]
    url, sign_in_path = stack.enter_context(serve_console(runtime, APPROVER, any_tenant=True))
    approver = make_client(url)
    approver.get_page(sign_in_path)

    responses = [
        approver.get_operation(pending).submit_edits(amount="666"),
        approver.get_operation(approved).submit_form("approve"),
        approver.get_operation(unknown).submit_form("advance"),
        approver.get_page("/operations", q="charge"),
    ]
    crawled = crawl_pages(approver)
    monkeypatch.setattr(views, "build_timeline", lambda *_: int("CANARY-in-a-crash-of-the-console"))
    responses.append(approver.get_operation(pending))

    assert [runtime.outcome(each).status for each in ids] == ["success", "unknown", "pending", "unknown"]
    assert [each.status for each in responses] == [422, 200, 200, 200, 500]
    assert {url.partition("?")[0] for url in crawled} > {
        "/decisions",
        "/pauses",
        "/operations",
        "/outcomes",
        "/tenants",
        *(f"/operations/{each}" for each in ids),
    }
    assert {each.status for each in crawled.values()} == {200}
    assert [each.text for each in (*responses, *crawled.values()) if "CANARY" in each.html] == []


def test_editing_another_argument_preserves_masked_ones(bank_runtime, sign_in):
    sign_in(bank_runtime).get_operation(bank_runtime.pay(900)).submit_edits(amount="800")

    assert bank_runtime.transfers == [(IBAN, 800, f"rent for {IBAN}")]


def test_sensitive_argument_can_be_replaced_and_neither_value_is_shown(bank_runtime, sign_in):
    page = sign_in(bank_runtime).get_operation(bank_runtime.pay(600, "rent", "r1"))

    refused = page.submit_edits(iban=NEW_IBAN, amount="9000")
    done = page.submit_edits(iban=NEW_IBAN)

    assert (refused.status, bank_runtime.transfers) == (422, [(NEW_IBAN, 600, "rent")])
    assert not any(secret in each.html for secret in (IBAN, NEW_IBAN) for each in (page, refused, done))


@pytest.mark.parametrize("conflict", [{"edit.amount": "9000"}, {"version": "0"}], ids=["refused", "stale_version"])
def test_replaced_sensitive_value_is_required_again_after_a_failed_submit(bank_runtime, sign_in, conflict):
    page = sign_in(bank_runtime).get_operation(bank_runtime.pay(600, "rent", "r1"))
    action, fields = page.forms["approve"][-1]

    failed = page.post_form(action, fields | {"edit.iban": NEW_IBAN, "edit.memo": f"to {NEW_IBAN}"} | conflict)
    incomplete = failed.submit_edits(amount="600").submit_edits(iban=NEW_IBAN)

    assert (incomplete.status, bank_runtime.transfers, len(failed.forms["approve"])) == (422, [], 1)
    assert NEW_IBAN not in failed.html + incomplete.html
    incomplete.submit_edits(iban=NEW_IBAN, memo="new rent")
    assert bank_runtime.transfers == [(NEW_IBAN, 600, "new rent")]


def test_typed_text_with_an_invisible_character_is_not_resubmitted_in_its_escaped_form(bank_runtime, sign_in):
    failed = (
        sign_in(bank_runtime)
        .get_operation(bank_runtime.pay(600, "rent", "r1"))
        .submit_edits(memo="a\u200db", amount="9000")
    )

    assert (failed.submit_edits(amount="600").status, bank_runtime.transfers) == (422, [])


def test_denial_reason_is_restored_with_sensitive_values_masked(bank_runtime, sign_in):
    failed = (
        sign_in(bank_runtime)
        .get_operation(bank_runtime.pay(600))
        .submit_form("deny", reason=f"{IBAN} is closed", version="0")
    )

    assert failed.forms["deny"][0][1]["reason"] == "******** is closed"


def test_sensitive_value_that_recurs_cannot_be_unmasked_by_replacing_it(bank_runtime, sign_in):
    done = sign_in(bank_runtime).get_operation(bank_runtime.pay(600)).submit_edits(iban=NEW_IBAN)

    assert (done.status, bank_runtime.transfers, IBAN in done.html) == (422, [], False)
    assert "iban cannot be changed here" in done.text


def test_short_sensitive_value_is_not_in_a_resource_name(open_runtime, sign_in):
    @duly.write(resource="locker:{code}", sensitive="code")
    def open_locker(code: str) -> None:
        """Open a locker."""

    runtime = open_runtime([open_locker])
    outcome = runtime.execute(duly.Proposal("open_locker", {"code": "Q7"}), request="r1")

    assert "Q7" not in sign_in(runtime).get_operation(outcome.operation_id).html
