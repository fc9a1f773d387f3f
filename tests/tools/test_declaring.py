"""Declaring a function as a tool: its schema, and the errors that are raised at declaration."""

import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import BaseModel, Field, SecretBytes, SecretStr

import duly


def refund(order_id: str, amount: Annotated[Decimal, Field(gt=0)], ctx: duly.Context, reason: str = "") -> str:
    """Refund a paid order.

    Args:
        order_id: As on the receipt.
    """
    return f"{amount} for {order_id}"


def execute(tool, **arguments):
    with duly.Runtime([tool], deps="the deps") as runtime:
        return runtime.execute(duly.Proposal(tool.name, arguments), request="r1")


@pytest.mark.parametrize("declare", [duly.read, duly.write, duly.read(timeout=5), duly.write(timeout=5)])
def test_tool_has_the_schema_of_its_function_and_stays_callable(declare):
    tool = declare(refund)
    schema = tool.action.schema

    assert (tool.name, tool.action.description) == ("refund", "Refund a paid order.")
    assert (list(schema["properties"]), schema["required"]) == (
        ["order_id", "amount", "reason"],
        ["order_id", "amount"],
    )
    assert schema["properties"]["order_id"]["description"] == "As on the receipt."
    assert tool("a", 5, None) == execute(tool, order_id="a", amount=5).value == "5 for a"


@pytest.mark.parametrize(
    "annotation",
    [
        duly.Context,
        duly.Context[str],
        duly.Context | None,
        Annotated[duly.Context, "note"],
        "duly.Context[ImportedOnlyForTypeCheckers]",
        "None | duly.Context",
    ],
)
def test_context_is_injected_and_cannot_be_passed_by_a_model(annotation):
    def get_deps(given) -> str:
        return given.deps

    get_deps.__annotations__["given"] = annotation
    tool = duly.read(get_deps)

    assert execute(tool).value == "the deps"
    assert [error.code for error in execute(tool, given={"deps": "mine"}).errors] == ["unexpected_given"]


def test_bound_method_is_accepted_and_unbound_method_is_rejected():
    class Shop:
        def stock(self, item: str) -> int:
            return len(item)

    assert execute(duly.read(Shop().stock), item="tea").value == 3
    with pytest.raises(TypeError, match=r"stock is a method.*duly\.write\(shop\.stock\)"):
        duly.read(Shop.stock)


def test_string_annotation_may_name_a_local_class():
    class Parcel(BaseModel):
        grams: int

    @duly.read
    def get_weight(parcel: "Parcel") -> int:  # noqa: UP037
        return parcel.grams

    assert execute(get_weight, parcel={"grams": "7"}).value == 7


def test_undeclared_function_is_rejected_with_the_fix():
    with pytest.raises(TypeError, match=r"refund is not a declared tool\. Put @duly\.read above it, or @duly\.write"):
        duly.Runtime([refund])


def test_duplicate_tool_name_is_rejected():
    with pytest.raises(ValueError, match="Two tools are named refund"):
        duly.Runtime([duly.read(refund), duly.write(refund)])


def var_positional(*names: str): ...
def var_keyword(**fields: str): ...
def positional_only(name: str, /): ...
def undefined_annotation(order: Missing): ...  # noqa: F821
def principal_parameter(who: list[duly.Principal]): ...
def media_parameter(image: duly.Media): ...
def generator_function():
    yield


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (var_positional, "var_positional: `*names: str` has no schema"),
        (var_keyword, "var_keyword: `**fields: str` has no schema"),
        (positional_only, "takes `name` by position"),
        (
            undefined_annotation,
            "undefined_annotation: the annotation of `order` cannot be read: name 'Missing' is not defined",
        ),
        (principal_parameter, "`who` holds a Principal, and the model would choose it"),
        (media_parameter, "`image` holds a Media"),
        (generator_function, "is a generator, so calling it would run nothing"),
        ("order:{order_id}", "Options are passed by keyword"),
    ],
)
def test_unsupported_signature_is_rejected(function, message):
    with pytest.raises(TypeError, match=re.escape(message)):
        duly.write(function)


class Login(BaseModel):
    password: SecretStr


@dataclass
class Logins:
    each: list[Login]


@pytest.mark.parametrize(
    "annotation", [SecretStr, SecretBytes, SecretStr | None, Annotated[SecretStr, Field()], dict[str, Login], Logins]
)
def test_secret_parameter_is_rejected_at_any_depth(annotation):
    def sign_in(secret): ...

    sign_in.__annotations__["secret"] = annotation
    with pytest.raises(TypeError, match=r"sign_in: `secret` holds a SecretStr.*`deps`"):
        duly.write(sign_in)
