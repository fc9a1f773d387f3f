"""The console in real Chromium. A script error, or anything that the policy blocks, fails the test."""

from decimal import Decimal

import pytest
from playwright.sync_api import expect

import duly
from benchmarks.console import generate_operations, insert_operations
from duly.console import search
from tests.console.harness import propose_refund, run_timers_until
from tests.support.payments import ALICE, APPROVER

MARKUP_TEXT = "<img src=x onerror=alert(1)><script>alert(1)</script>{{7*7}} \"'>pay\u202egnp.exe\u200b\U000e0041\ufe0f"
OLD_IBAN, NEW_IBAN = "DE02120300000000202051", "FR7630006000011234567890189"


def test_double_click_approves_only_one_refund(runtime, open_page, payment_service):
    propose_refund(runtime), propose_refund(runtime, 700, order_id="order_2")
    page = open_page(runtime)

    page.get_by_role("button", name="Approve and run").first.dblclick()

    expect(page.get_by_text("It was done")).to_be_visible()
    assert payment_service.list_amounts() == [899]


def test_edit_and_approve_by_keyboard(runtime, open_page, payment_service):
    operation_id = propose_refund(runtime, reason="two\nlines")
    page = open_page(runtime)

    for _ in range(20):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.textContent") == "Edit…":
            break
    page.keyboard.press("Enter")
    expect(page.get_by_label("amount")).to_be_focused()
    assert page.locator(".review-actions > form").evaluate("form => form.inert"), "the plain button would pay all 899"
    page.keyboard.press("Control+A")
    page.keyboard.type("450.50")
    page.keyboard.press("Enter")

    expect(page.get_by_text("It was done")).to_be_visible()
    assert (payment_service.list_amounts(), runtime.outcome(operation_id).arguments["reason"]) == (
        [Decimal("450.50")],
        "two\nlines",
    )


@pytest.fixture
def transfer(open_runtime):
    """A runtime with one pending transfer to OLD_IBAN, its page's path, and the transfers that were generated."""
    transfers = []

    @duly.write(sensitive="iban", editable=["iban", "amount"])
    def pay(iban: str, amount: int) -> None:
        """Pay."""
        transfers.append((iban, amount))

    pay.approval(lambda: True)
    runtime = open_runtime([pay])
    outcome = runtime.execute(duly.Proposal("pay", {"iban": OLD_IBAN, "amount": 600}), request="r1", principal=ALICE)
    return runtime, f"/operations/{outcome.operation_id}", transfers


@pytest.mark.parametrize("scripts", [True, False])
def test_refused_edit_never_pays_the_old_iban(transfer, open_page, scripts):
    runtime, path, transfers = transfer
    page = open_page(runtime, java_script_enabled=scripts)
    page.goto(path)
    page.get_by_text("Edit…", exact=True).click()
    page.get_by_label("iban").fill(NEW_IBAN)
    page.get_by_label("amount").fill("6oo")
    submit = page.get_by_role("button", name="with these changes")
    submit.click()
    expect(page.get_by_text("Enter it again")).to_be_visible()
    assert OLD_IBAN not in page.content()
    assert NEW_IBAN not in page.content()

    page.get_by_label("amount").fill("550")
    submit.click()
    expect(page.get_by_label("iban")).to_be_focused()
    assert (transfers, page.get_by_role("button", name="Approve and run").count()) == ([], 0)

    page.get_by_label("iban").fill(NEW_IBAN)
    submit.click()
    expect(page.get_by_text("It was done")).to_be_visible()
    assert transfers == [(NEW_IBAN, 550)]


@pytest.mark.parametrize("scripts", [True, False])
def test_closing_the_editor_does_not_drop_typed_changes(transfer, open_page, scripts):
    runtime, path, transfers = transfer
    page = open_page(runtime, java_script_enabled=scripts)
    page.goto(path)
    toggle, approve = page.get_by_text("Edit…", exact=True), page.get_by_role("button", name="Approve and run")
    toggle.click()
    page.get_by_label("iban").press_sequentially(NEW_IBAN)

    page.keyboard.press("Escape") if scripts else toggle.click()

    expect(page.get_by_text("You have typed changes")).to_be_visible()
    expect(approve).to_be_hidden()
    toggle.click()
    page.get_by_role("link", name="Discard the changes").click()
    approve.click()
    expect(page.get_by_text("It was done")).to_be_visible()
    assert transfers == [(OLD_IBAN, 600)]


def test_expired_session_keeps_typed_text_and_reports_its_loss_on_submit(transfer, open_page):
    runtime, path, transfers = transfer
    page = open_page(runtime)
    page.goto(f"{path}#edit")
    page.get_by_label("iban").fill(NEW_IBAN)

    page.context.clear_cookies()
    run_timers_until(page, page.get_by_text("stopped updating").is_visible)

    expect(page.get_by_label("iban")).to_have_value(NEW_IBAN)
    page.get_by_role("button", name="with these changes").click()
    expect(page.get_by_text("must be entered again")).to_be_visible()
    assert transfers == []


def test_running_attempt_has_a_warning_and_no_not_applied_button(open_runtime, open_page, payment_service):
    runtime, payment_service.faults = open_runtime(verify=False, timeout=0.05, lease=600), ["hang_before_commit"]
    operation_id, page = propose_refund(runtime, 199), open_page(runtime)

    for path in ("/", f"/operations/{operation_id}"):
        page.goto(path)
        page.get_by_text("Resolve…").click()
        expect(page.get_by_text("An attempt is still under way")).to_be_visible()
        expect(page.get_by_role("button", name="It was applied")).to_be_visible()
        assert page.get_by_role("button", name="It was not applied").count() == 0


def test_inbox_polling_does_not_move_a_card_in_use(runtime, open_page, payment_service):
    page = open_page(runtime)
    cards = page.get_by_role("article")
    expect(page.get_by_text("Nothing is waiting")).to_be_visible()

    first, second = propose_refund(runtime), propose_refund(runtime, 700, order_id="order_2")
    run_timers_until(page, lambda: cards.count() == 2)
    cards.nth(1).get_by_text("Deny…").click()
    cards.nth(1).locator("[name=reason]").fill("Half typed")
    box = cards.nth(1).bounding_box()

    runtime.deny(first, by=APPROVER)
    run_timers_until(page, lambda: page.title().startswith("(1)"))

    expect(cards.first).to_contain_text("no longer waiting")
    assert cards.nth(1).bounding_box() == box
    page.keyboard.press("Enter")
    expect(page.get_by_text("A person denied it. Half typed")).to_be_visible()
    assert (runtime.outcome(second).status, payment_service.list_amounts()) == ("rejected", [])


def test_page_reports_a_changed_operation_and_a_lost_connection(runtime, open_page):
    operation_id, page = propose_refund(runtime), open_page(runtime)
    page.goto(f"/operations/{operation_id}")

    runtime.deny(operation_id, by=ALICE)
    run_timers_until(page, page.get_by_text("This operation has changed").is_visible)
    expect(page.get_by_role("button", name="Approve and run")).to_be_disabled()

    page.context.set_offline(True)
    run_timers_until(page, page.get_by_text("stopped updating").is_visible)


def test_model_text_is_escaped_and_invisible_characters_are_marked(runtime, open_page):
    operation_id, page = propose_refund(runtime, reason=MARKUP_TEXT, request=MARKUP_TEXT), open_page(runtime)

    for path in ("/", f"/operations/{operation_id}"):
        page.goto(path)
        assert page.locator("main :is(img, script)").count() == 0
        assert MARKUP_TEXT[:60] in page.inner_text(".arguments")
        assert page.locator(".arguments mark").all_inner_texts() == ["U+202E", "U+200B", "U+E0041", "U+FE0F"]
        assert not set(page.content()) & set("\u202e\u200b\U000e0041\ufe0f")
    page.goto("/operations")
    page.get_by_role("searchbox").fill(MARKUP_TEXT[:60])
    page.keyboard.press("Enter")
    expect(page.get_by_text("Clear the filters")).to_be_visible()
    assert (page.locator("tbody tr").count(), page.locator("main :is(img, script)").count()) == (1, 0)


def test_search_continues_automatically_to_the_oldest_operation(runtime, open_page, monkeypatch):
    monkeypatch.setattr(search, "FIRST_WINDOW_SIZE", 20)
    monkeypatch.setattr(search, "LATER_WINDOW_SIZE", 50)
    generated = [each for each in generate_operations(200) if each.tenant == "default"]
    insert_operations(runtime, iter(generated))
    oldest = generated[0].arguments["order_id"]
    page = open_page(runtime)

    page.goto(f"/operations?q={oldest}")
    expect(page.locator("tbody tr")).to_contain_text([oldest])
    page.goto("/operations?q=order_none")
    expect(page.get_by_role("heading", name="Nothing matches")).to_be_visible()


def test_mobile_dark_mode_without_javascript_fits_and_approves(runtime, open_page, payment_service):
    operation_id = propose_refund(runtime, reason="x" * 300)
    phone = {"viewport": {"width": 340, "height": 700}, "has_touch": True, "color_scheme": "dark"}
    page = open_page(runtime, java_script_enabled=False, **phone)

    for path in ("/operations", "/outcomes", "/decisions", "/pauses", f"/operations/{operation_id}", "/"):
        page.goto(path)
        assert page.evaluate("document.documentElement.scrollWidth") <= 340, path
    assert page.evaluate("getComputedStyle(document.documentElement).backgroundColor") == "rgb(14, 17, 22)"
    page.get_by_role("button", name="Approve and run").tap()

    expect(page.get_by_text("Done and verified")).to_be_visible()
    assert payment_service.list_amounts() == [899]
