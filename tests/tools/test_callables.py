"""Methods, partials, instances and JSON definitions as tools, and what a model is shown of each."""

import asyncio
import enum
import functools
import gc
import json
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

import pytest
from pydantic import BaseModel, Field

import duly
from duly.actions import OutputAction
from duly.actions.dialects import DIALECTS, translate
from tests.support.outcomes import get_error_codes

if TYPE_CHECKING:
    from typing import Any as Database

    from duly import Context


def execute(tool, **arguments):
    with duly.Runtime([tool], deps="deps") as runtime:
        return runtime.execute(duly.Proposal(tool.name, arguments), request="r1")


def format_definition(tool):
    return json.dumps([tool.action.name, tool.action.description, tool.action.schema], ensure_ascii=False)


class Shop:
    def __init__(self):
        self.refunds = []

    @duly.write(resource="order:{order_id}")
    def refund(self, order_id: str) -> None:
        self.refunds.append(order_id)

    @refund.rule
    def check_not_refunded(self, order_id):
        if order_id in self.refunds:
            raise duly.Refuse("already_refunded")

    @refund.verify
    def find_refund(self, order_id):
        return order_id in self.refunds


def test_method_and_its_hooks_are_bound_to_each_instance():
    first, second = Shop(), Shop()
    second.refund("B")

    assert get_error_codes(execute(second.refund, order_id="B")) == ["already_refunded"]
    assert execute(first.refund, order_id="A").status == "success"
    assert (first.refunds, second.refunds, first.refund.action.fields) == (["A"], ["B"], ("order_id",))


def test_hook_added_to_a_bound_method_stays_with_that_instance():
    guarded, other = Shop(), Shop()
    guarded.refund.approval(lambda: True)
    gc.collect()

    assert execute(guarded.refund, order_id="A").status == "pending"
    assert execute(other.refund, order_id="B").status == "success"


def test_hook_added_to_the_class_reaches_tools_that_are_already_bound():
    class Door:
        @duly.write
        def unlock(self): ...

    tool = Door().unlock
    Door.unlock.approval(lambda self: isinstance(self, Door))

    assert execute(tool).status == "pending"


def test_binding_does_not_keep_the_instance_alive():
    shop = Shop()
    shop.refund("A")
    reference = weakref.ref(shop)
    del shop

    assert reference() is None


def test_runtime_rejects_a_method_that_is_not_bound():
    with pytest.raises(TypeError, match=r"refund is a method\. Take the tool from an instance"):
        duly.Runtime([Shop.refund])


def get_weather(api_key: str, city: str, unit: str = "C") -> str:
    """Get the weather.

    Args:
        api_key: The provider's key.
        city: Its English name.
    """
    return f"{api_key} {city} {unit}"


def decorate(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


@pytest.mark.parametrize(
    "function",
    [
        functools.partial(get_weather, "k-123"),
        functools.partial(get_weather, api_key="k-123"),
        functools.update_wrapper(functools.partial(get_weather, "k-123"), get_weather),
        functools.partial(functools.update_wrapper(functools.partial(get_weather, api_key="k-123"), get_weather)),
        decorate(functools.update_wrapper(functools.partial(get_weather, api_key="k-123"), get_weather)),
        functools.partial(duly.read(get_weather), api_key="k-123"),
    ],
)
def test_bound_value_is_not_in_the_definition_and_cannot_be_overridden(function):
    tool = duly.read(function)

    assert (tool.name, tool.action.description) == ("get_weather", "Get the weather.")
    assert "k-123" not in format_definition(tool) and "api_key" not in format_definition(tool)
    assert execute(tool, city="Oslo").value == "k-123 Oslo C"
    assert get_error_codes(execute(tool, city="Oslo", api_key="other")) == ["unexpected_api_key"]


def test_callable_instance_is_named_for_its_class():
    class FindOrder:
        """Find an order."""

        async def __call__(self, order_id: str) -> str:
            """Not for invoices."""
            return order_id

    tool = duly.read(FindOrder())

    assert (tool.name, tool.action.description) == ("find_order", "Find an order.\n\nNot for invoices.")
    assert execute(tool, order_id="A").value == "A"
    assert (
        asyncio.run(duly.Runtime([tool]).aexecute(duly.Proposal("find_order", {"order_id": "B"}), request="r")).value
        == "B"
    )


def test_generator_function_is_a_read():
    def count(limit: int):
        yield from range(limit)

    assert execute(duly.read(count), limit=2).value == [0, 1]


def test_name_option_keeps_the_identity_when_the_function_is_renamed():
    payments = []

    def pay(amount: int):
        payments.append(amount)

    def send_payment(amount: int):
        payments.append(amount)

    outcomes = [execute(duly.write(function, name="pay"), amount=5) for function in (pay, send_payment)]

    assert (payments, outcomes[1].action, outcomes[1].replayed) == ([5], "pay", True)


DEFINITION = {
    "name": "book",
    "description": "Book a table.",
    "parameters": {"type": "object", "properties": {"seats": {"type": "integer"}, "note": {"type": "string"}}},
}


def test_schema_option_passes_the_arguments_by_keyword():
    def book_table(ctx, seats, note="none", client="default"):
        return [ctx.deps, seats, note, client]

    tool = duly.write(book_table, schema=DEFINITION)

    assert (tool.name, tool.action.schema) == ("book", DEFINITION["parameters"])
    assert execute(tool, seats="2").value == ["deps", 2, "none", "default"]
    assert get_error_codes(execute(tool, seats=2, client="other")) == ["unexpected_client"]


def test_open_schema_cannot_override_a_bound_keyword():
    tool = duly.read(functools.partial(lambda **arguments: arguments, key="bound"), schema=DEFINITION)

    assert execute(tool, seats=2, key="other").value == {"key": "bound", "seats": 2}


@pytest.mark.parametrize(
    ("function", "schema", "message"),
    [
        (lambda seats: None, DEFINITION, "`schema` has `note`, which `<lambda>` does not take"),
        (lambda seats, note, day: None, DEFINITION, "takes `day`, which the tool does not have"),
        (functools.partial(lambda seats, note: None, note=""), DEFINITION, "which the partial binds"),
        (lambda seats, note: None, DEFINITION["parameters"], '`schema` must be a dict with "name"'),
    ],
)
def test_schema_that_does_not_fit_the_function_is_an_error(function, schema, message):
    with pytest.raises(TypeError, match=message):
        duly.write(function, schema=schema)


def test_context_may_name_types_that_are_imported_only_for_type_checkers():
    @duly.write
    def count(limit: int, first: duly.Context[Database], second: Context[Database] | None):
        return [first.deps, second.deps]

    @count.verify
    def find(context: duly.Context[Database], limit: Database):
        return [context.deps, limit]

    outcome = execute(count, limit=3)

    assert (count.action.fields, outcome.value, outcome.evidence) == (("limit",), ["deps", "deps"], ["deps", 3])


@pytest.mark.parametrize(
    "parameters",
    [
        "Args:\n    query (str): What to find,\n        in English.\n\n"
        "Keyword Args:\n    limit: Rows per page.\n    ctx: Hidden.",
        "Parameters\n----------\nquery : str\n    What to find,\n    in English.\nlimit\n    Rows per page.",
        ":param str query: What to find,\n    in English.\n:type limit: int\n:keyword limit: Rows per page.",
    ],
    ids=["google", "numpy", "sphinx"],
)
@pytest.mark.parametrize("ending", ["Note:\n    Prices are in cents.", "Returns\n-------\nlimit : int\n    Echoed."])
def test_parameter_entries_move_to_the_schema_and_other_text_stays(parameters, ending):
    def search(query: str, ctx, limit: int = 10): ...

    search.__doc__ = f"Search.\n\n{parameters}\n\n{ending}"
    action = duly.read(search).action

    assert action.description == f"Search.\n\n{ending}"
    descriptions = [field["description"] for field in action.schema["properties"].values()]
    assert descriptions == ["What to find,\nin English.", "Rows per page."]


def test_entry_that_has_no_place_in_the_schema_stays_in_the_description():
    @duly.read
    def search(query: Annotated[str, Field(description="Own.")], limit: int):
        """Search.

        Args:
            limit: Rows.
            query: From the docstring.
            query.language: Two letters.
        """

    assert (
        search.action.description
        == "Search.\n\nArgs:\n    query: From the docstring.\n    query.language: Two letters."
    )


class Priority(enum.Enum):
    """How urgent it is."""

    LOW = 1
    HIGH = 2


class Size(enum.StrEnum):
    EXTRA_SMALL = "extra-small"
    LARGE = "L"


class Point(NamedTuple):
    latitude: float
    longitude: float


@dataclass
class Parcel:
    """Weighed in grams."""

    weight: int


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        (Priority, "How urgent it is. 1 = LOW, 2 = HIGH."),
        (Literal[Priority.HIGH], "2 = HIGH."),
        (list[Size], '"L" = LARGE.'),
        (dict[Priority, int], 'The allowed keys are "1", "2". 1 = LOW, 2 = HIGH.'),
        (dict[Size, Size], 'The allowed keys are "extra-small", "L".'),
        (Point, "The items are, in order: latitude, longitude."),
        (Parcel, "Weighed in grams."),
    ],
)
@pytest.mark.parametrize("provider", ["openai", "anthropic", "gemini"])
def test_names_in_a_type_reach_the_provider(annotation, expected, provider):
    def act(value):
        """Act.

        Args:
            value: The value.
        """

    act.__annotations__["value"] = annotation
    sent = json.dumps(translate(duly.read(act).action, DIALECTS[provider]).schema)

    assert json.dumps(expected)[1:-1] in sent and "The value." in sent


def test_non_ascii_name_is_in_the_description():
    class 退款(BaseModel):
        reason: str

    assert OutputAction("final_退款", 退款, "Answer.").description == "final_退款: Answer."
    assert duly.read(lambda: None, name="查询").action.description == "查询"


def test_subclass_overrides_a_rule_without_decorating_it():
    payments = []

    class Shop:
        @duly.write
        def pay(self, amount: int):
            payments.append(amount)

        @pay.rule
        def check_amount(self, amount):
            return amount <= 5

    class SmallShop(Shop):
        def check_amount(self, amount):
            return amount <= 1

    with duly.Runtime([SmallShop().pay]) as runtime:
        for amount in (3, 1):
            runtime.execute(duly.Proposal("pay", {"amount": amount}), request="r")

    assert payments == [1]
