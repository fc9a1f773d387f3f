"""A dotted path in `grounded` selects its field in every type of argument."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import pytest
from pydantic import BaseModel, ConfigDict, Field, RootModel

import duly
from tests.grounding.helpers import ALICE, list_codes, make_user_message


class Contact(BaseModel):
    model_config = ConfigDict(frozen=True)
    label: str = ""
    user_name: str = Field(alias="userName")


@dataclass
class ContactRecord:
    label: str
    user_name: Annotated[str, Field(alias="userName")]


class ContactTuple(NamedTuple):
    label: str
    user_name: str


CONTACT = {"label": "unchecked", "userName": "bob"}


@pytest.mark.parametrize(
    ("annotation", "path", "argument"),
    [
        (Contact, "to.user_name", CONTACT),
        (list[Contact], "to.user_name", [CONTACT]),
        (frozenset[Contact], "to.user_name", [CONTACT]),
        (ContactRecord, "to.user_name", CONTACT),
        (ContactTuple, "to.user_name", ["unchecked", "bob"]),
        (dict[str, Contact], "to.user_name", {"work": CONTACT}),
        (dict[int, Contact], "to.user_name", {"1": CONTACT}),
        (dict[str, Contact], "to.work.user_name", {"work": CONTACT, "home": {"userName": "unchecked"}}),
        (RootModel[list[Contact]], "to.user_name", [CONTACT]),
        (RootModel[list[Contact]], "to.root.user_name", [CONTACT]),
        (RootModel[str], "to.root", "bob"),
    ],
)
def test_only_the_declared_field_must_be_grounded(annotation, path, argument):
    invitations = []

    @duly.write(grounded=[path])
    def invite_user(to: annotation):
        invitations.append(to)

    call = duly.Proposal("invite_user", {"to": argument})
    with duly.Runtime([invite_user]) as runtime:
        rejected = runtime.execute(call, request="r1", principal=ALICE, messages=[make_user_message("Invite Ana.")])
        assert (list_codes(rejected), invitations) == (["ungrounded_to"], [])
        runtime.execute(call, request="r2", principal=ALICE, messages=[make_user_message("Invite Bob.")])
    assert len(invitations) == 1
