"""The exceptions that stop or fail a call, and validation of the arguments that an application passes to duly."""

from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal
lazy from difflib import get_close_matches

MAX_IDENTIFIER_LENGTH = 500

Layer = Literal["syntax", "schema", "rules", "authorization", "effect"]


@dataclass(frozen=True, slots=True)
class Problem:
    """One error in a call.

    Attributes:
        code: A stable identifier for programs.
        message: An explanation from which a model can correct its call.
        path: The dotted path of the argument, if the error concerns one.
    """

    code: str
    message: str
    path: str = ""

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


class Rejected(Exception):
    """A layer rejected a reply, a call or a review action.

    Attributes:
        layer: The layer that rejected it.
        errors: Every problem that the layer found.
        attempts: From `extract`, every attempt that the model made.
    """

    def __init__(self, layer: Layer, errors: Iterable[Problem], attempts: Iterable[Any] = ()) -> None:
        self.layer = layer
        self.errors = list(errors)
        self.attempts = list(attempts)
        super().__init__(layer, self.errors)

    def __str__(self) -> str:
        return f"rejected at {self.layer}: " + " ".join(map(str, self.errors))


class CodedError(Exception):
    """An exception whose `code` and `message` are sent to the model."""

    def __init__(self, code: str, message: str = "") -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message or code

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


class Refuse(CodedError):
    """Raised by a rule to reject a call. The model reads `code` and `message`, which defaults to `code`."""


class Fail(CodedError):
    """Raised by a tool, or by its `verify`, that knows that the effect did not happen.

    Args:
        code: A stable identifier for programs.
        message: An explanation for the model. By default, `code`.
        retryable: Whether the same call may succeed if it is made again.
        partial: The part of the effect that did happen, if any.
    """

    def __init__(self, code: str, message: str = "", retryable: bool = False, partial: Any = None) -> None:
        super().__init__(code, message)
        self.retryable = retryable
        self.partial = partial


class Doubt(CodedError):
    """Raised by a write whose backend reported an error that does not prove that the effect did not happen."""


def check_type(name: str, value: object, expected_type: Any, description: str) -> None:
    """Raise `TypeError` unless the argument `name` is an instance of `expected_type`, which `description` names.

    The message has the type of `value` and not the value, which may be sensitive.
    """
    if not isinstance(value, expected_type):
        raise TypeError(f"`{name}` is {description}, not of the type {type(value).__name__}.")


def check_positive(name: str, value: object, description: str = "a positive number") -> None:
    """Raise `ValueError` unless the argument `name` is a finite number above zero."""
    if not (is_finite_number(value) and value > 0):  # type: ignore[operator]
        raise ValueError(f"`{name}` must be {description}, not {value!r:.80}.")


def validate_identifier(subject: str, value: object) -> str:
    """Return `value` if the ledger can index it. Otherwise raise a `ValueError` that starts with `subject`."""
    if not isinstance(value, str) or not 0 < len(value) <= MAX_IDENTIFIER_LENGTH or "\0" in value:
        raise ValueError(
            f"{subject} must be a string of 1 to {MAX_IDENTIFIER_LENGTH} characters without NUL, not {value!r:.80}."
        )
    return value


def is_finite_number(value: object) -> bool:
    """Whether `value` is a finite int, float or Decimal. A bool is not a number here."""
    return isinstance(value, int | float | Decimal) and not isinstance(value, bool) and Decimal(value).is_finite()


def suggest_name(name: str, candidates: Iterable[str]) -> str:
    """Return a sentence to append to an error message if one of `candidates` resembles `name`, else ""."""
    return "".join(f" Did you mean `{match}`?" for match in get_close_matches(name, list(candidates), 1))
