"""Which calls are the same write, also across a change of the tool's declaration."""

import dataclasses
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

import duly
from duly.concurrency import BLOCKING_IO, run_sync
from duly.ledger.operations import lock_operation, update_operation
from tests.support.outcomes import get_error_codes
from tests.support.payments import APPROVER


def execute(tool, ledger, request="r1", **arguments):
    with duly.Runtime([tool], ledger) as runtime:
        return runtime.execute(duly.Proposal(tool.name, arguments), request=request)


def declare_versions(effects, error=None, before=None, after=None):
    """Declare `refund` as it is before and after a deploy that adds optional parameters and fields."""

    def record(order):
        effects.append(order)
        if error:
            raise error

    class Item(BaseModel):
        sku: str

    class NewItem(Item):
        quantity: int = 1

    @dataclasses.dataclass
    class Note:
        text: str

    @dataclasses.dataclass
    class NewNote(Note):
        tags: list[str] = dataclasses.field(default_factory=list)
        language: str = "en"

    def old(order: str, items: list[Item], note: Note, urgent: bool = False):
        record(order)

    def new(
        order: str,
        items: list[NewItem],
        note: NewNote,
        days: Annotated[int, Field(default=3)],
        urgent: bool = False,
        channel: str | None = None,
        fee: float = Field(default=0.5),
    ):
        record(order)

    return duly.write(old, name="refund", **before or {}), duly.write(new, name="refund", **after or {})


ARGUMENTS = {"order": "A-1", "items": [{"sku": "s1"}], "note": {"text": "broken"}}
DEPLOYS = [
    ({}, {}),
    ({}, {"resource": "order:{order}"}),
    ({"resource": "order:{order}"}, {"resource": "orders/{order}"}),
    ({"resource": "order:{order}"}, {}),
]


@pytest.mark.parametrize(("before", "after"), [*DEPLOYS, ({"once_per": "order"}, {"once_per": "order"})])
def test_a_retry_after_a_deploy_is_a_replay(ledger, before, after):
    effects = []
    old, new = declare_versions(effects, before=before, after=after)
    execute(old, ledger, **ARGUMENTS)
    assert execute(new, ledger, **ARGUMENTS).replayed
    assert execute(new, ledger, **ARGUMENTS, urgent=False, fee="0.50").replayed
    assert effects == ["A-1"]


@pytest.mark.parametrize(("before", "after"), DEPLOYS)
def test_an_unknown_write_stops_its_retries_after_a_deploy(ledger, before, after):
    effects = []
    old, new = declare_versions(effects, TimeoutError(), before, after)
    unknown = execute(old, ledger, **ARGUMENTS)
    assert execute(new, ledger, "r2", **ARGUMENTS).operation_id == unknown.operation_id
    reworded = ARGUMENTS | {"note": {"text": "it arrived damaged"}}
    assert get_error_codes(execute(new, ledger, "r3", **reworded)) == ["resource_unsettled"]
    assert effects == ["A-1"]


@pytest.mark.parametrize("spelling", ["INV-1", " inv-1\n", "\uff49\uff4e\uff56-\uff11"])
@pytest.mark.parametrize(
    ("options", "code"), [({"once_per": "invoice"}, "conflict"), ({"resource": "bill:{invoice}"}, "resource_unsettled")]
)
def test_identities_and_resources_are_normalised(ledger, spelling, options, code):
    effects = []

    @duly.write(**options)
    def pay(invoice: str, amount: int):
        effects.append(invoice)
        raise TimeoutError

    execute(pay, ledger, invoice="inv-1", amount=1)
    assert get_error_codes(execute(pay, ledger, "r2", invoice=spelling, amount=2)) == [code]
    assert effects == ["inv-1"]


class Patch(BaseModel):
    name: str | None = None
    email: str | None = None
    active: bool = True


def declare_update(patches):
    @duly.write
    def update(patch: Patch):
        patches.append(patch.model_dump(exclude_unset=True))

    return update


@pytest.mark.parametrize("step", [1, -1])
def test_an_explicit_null_is_not_a_duplicate_of_an_omitted_field(ledger, step):
    patches, expected = [], [{"name": "Bo"}, {"name": "Bo", "email": None}][::step]
    for patch in expected:
        execute(declare_update(patches), ledger, patch=patch)
    assert patches == expected


def test_an_explicit_default_may_be_a_duplicate_and_is_rejected_once(ledger):
    patches = []
    update = declare_update(patches)
    execute(update, ledger, patch={"name": "Bo"})
    assert get_error_codes(execute(update, ledger, patch={"name": "Bo", "active": True})) == ["prior_outcome"]
    for _ in range(2):
        execute(update, ledger, patch={"name": "Bo", "active": True})
    assert patches == [{"name": "Bo"}, {"name": "Bo", "active": True}]


@pytest.mark.parametrize("patch", [{"name": "Bo"}, {"email": None}, {"active": True}])
def test_an_approved_write_gets_the_fields_that_were_set(ledger, patch):
    patches = []
    update = declare_update(patches)
    update.approval(lambda: True)
    pending = execute(update, ledger, patch=patch)
    with duly.Runtime([update], ledger) as runtime:
        runtime.approve(pending.operation_id, by=APPROVER)
    assert execute(update, ledger, patch=patch).replayed
    assert patches == [patch]


def test_a_call_that_spells_out_every_null_is_not_taken_for_a_format_5_record(ledger):
    class Contact(BaseModel):
        email: str | None = None

    patches = []

    @duly.write
    def update(contact: Contact):
        patches.append(contact.model_dump(exclude_unset=True))

    for contact in ({"email": None}, {}):
        execute(update, ledger, contact=contact)
    assert patches == [{"email": None}, {}]


def test_an_unknown_write_of_format_5_still_blocks_after_a_distinct_write(ledger):
    effects = []

    @duly.write
    def send(to: str, text: str):
        effects.append(to)
        raise TimeoutError

    def remove_from_index(transaction):
        update_operation(transaction, lock_operation(transaction, unknown.operation_id), similarity_key="")

    unknown = execute(send, ledger, to="a@x", text="hello")
    with duly.Runtime([], ledger) as runtime:
        run_sync(runtime.ledger.write(BLOCKING_IO, remove_from_index))
    execute(send, ledger, "r2", to="b@x", text="hello")
    execute(send, ledger, "r3", to="a@x", text="hi")
    assert effects == ["a@x", "b@x"]
