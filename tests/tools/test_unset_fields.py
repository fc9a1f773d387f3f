"""A field that a call omits stays unset, however the call reaches the tool."""

from dataclasses import dataclass
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field

import duly

APPROVER = duly.Principal("manager", scopes="approve")


class Address(BaseModel):
    city: str | None = None
    post_code: str | None = Field(None, alias="postCode")


class Patch(BaseModel):
    name: str | None = None
    email: str | None = None
    active: bool = True
    tags: list[str] = Field(default_factory=list)
    addresses: dict[str, list[Address | int]] = {}
    parent: Patch | None = None


@dataclass
class Change:
    patch: Patch


class Note(BaseModel):
    text: str
    id: UUID = Field(default_factory=uuid4)


def approve_after_restart(tool, ledger, **arguments):
    tool.approval(lambda: True)
    with duly.Runtime([tool], ledger) as runtime:
        pending = runtime.execute(duly.Proposal(tool.name, arguments), request="r1")
    with duly.Runtime([tool], ledger) as runtime:
        assert runtime.approve(pending.operation_id, by=APPROVER).status == "success"
    return pending


@pytest.mark.parametrize(
    "patch",
    [
        {},
        {"name": "Bo", "email": None},
        {"active": True, "tags": []},
        {"addresses": {"home": [{"city": "Oslo"}, 7, {"postCode": None}]}, "parent": {"parent": {"name": None}}},
    ],
)
def test_approved_patch_sets_only_the_proposed_fields(patch, ledger):
    received = []

    @duly.write
    def update(change: Change):
        received.append(change.patch.model_dump(exclude_unset=True, by_alias=True))

    approve_after_restart(update, ledger, change={"patch": patch})

    assert received == [patch]


def test_generated_value_is_kept_and_stays_unset():
    def add_notes(notes: list[Note]): ...

    action, proposed = duly.write(add_notes).action, {"notes": [{"text": "a"}]}
    first = action.validate(proposed)
    reread = action.validate(action.dump_arguments(first))
    action.restore_unset(reread, proposed)

    assert (reread["notes"][0].id, reread["notes"][0].model_fields_set) == (first["notes"][0].id, {"text"})


def test_generated_value_stays_unset_after_approval(ledger):
    received = []

    @duly.write
    def add_note(note: Note):
        received.append((note.id, note.model_fields_set))

    pending = approve_after_restart(add_note, ledger, note={"text": "a"})

    assert received == [(pending.arguments["note"].id, {"text"})]


def nested_nullable(patch: Address): ...
def nullable_with_other_default(email: str | None = "unchanged"): ...
def null_default(email: str | None = None, count: int = 1): ...
def nested_not_nullable(note: Note): ...


@pytest.mark.parametrize(
    ("function", "expected"),
    [(nested_nullable, True), (nullable_with_other_default, True), (null_default, False), (nested_not_nullable, False)],
)
def test_strict_mode_is_avoided_only_for_a_write_that_tells_null_from_omitted(function, expected):
    assert duly.write(function).action.strict_erases_unset is expected
    assert duly.read(function).action.strict_erases_unset is False
