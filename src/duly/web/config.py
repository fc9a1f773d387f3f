"""Loading TOML configuration files. Errors name the key path but never the value, which may be a secret."""

import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from io import BytesIO, TextIOWrapper
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from duly.core.errors import suggest_name

MAX_FILE_BYTES = 4 << 20
VARIABLE_PATTERN = re.compile(r"\$\$\{|\$\{([A-Za-z_]\w*)(?::-([^{}]*))?\}|\$\{")

type KeyPath = tuple[str | int, ...]
StringList = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]

_PASTE_ARTIFACTS = frozendict(
    {
        "```": "a Markdown fence (```), which must be removed",
        "\xa0": "a no-break space, which must be an ASCII space",
        "\u201c": "curly quotes, which must be straight",
        "\u2018": "curly quotes, which must be straight",
    }
)
_EXPECTED_TYPES = frozendict(
    string_type="a string in quotes",
    bool_type="true or false, without quotes",
    int_type="an integer, without quotes",
    float_type="a number, without quotes",
    list_type="a list in [brackets]",
    dict_type="a table",
    model_type="a table",
)


class ConfigError(ValueError):
    """A configuration file is invalid.

    Args:
        path: The file.
        messages: One message for each error in it.
    """

    def __init__(self, path: Path, messages: Iterable[str]) -> None:
        self.messages = list(messages)
        super().__init__("\n".join(f"{path}: {message}" for message in self.messages))


class ConfigTable(BaseModel):
    """Base class of TOML tables. An unknown key is an error, because it may be a misspelt safety option."""

    model_config = ConfigDict(strict=True, frozen=True, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, table: Any) -> Any:
        known_keys = cls.model_fields
        if isinstance(table, dict) and (unknown_keys := [key for key in table if key not in known_keys]):
            key_list = f" The valid keys are: {', '.join(known_keys)}."
            raise ValueError(
                " ".join(
                    f"`{key}` is no key here.{suggest_name(key.lower(), known_keys) or key_list}"
                    for key in unknown_keys
                )
            )
        return table


def load_config[T: BaseModel](path: Path, model: type[T], *, table_name: str | None = None) -> T:
    """Parse a TOML file, expand the environment variables in it, and validate it.

    Args:
        path: The file.
        model: The model to validate against.
        table_name: Validate only this top-level table, and ignore the rest of the file.

    Returns:
        An instance of `model`.

    Raises:
        ConfigError: The file is not TOML, names an unset variable, or does not match `model`.
    """
    text = read_config_text(path)
    try:
        document: Any = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        is_escape_error = re.search(r"Unescaped|hex", str(error))
        hint = " A path with backslashes goes in 'single quotes'." if is_escape_error else get_paste_hint(text)
        raise ConfigError(path, [f"Invalid TOML: {error}.{hint}"]) from None
    if table_name and table_name not in document:
        raise ConfigError(path, [f"The [{table_name}] table is missing."])
    document, root = (document[table_name], (table_name,)) if table_name else (document, ())
    errors: list[str] = []
    document = expand_variables(document, root, errors, os.environ)
    if errors:
        raise ConfigError(path, errors)
    try:
        return model.model_validate(document)
    except ValidationError as error:
        raise ConfigError(path, format_validation_errors(root, error)) from None


def read_config_text(path: Path) -> str:
    """Return the text of `path`. Raises `ConfigError` if it is empty, not UTF-8 or larger than `MAX_FILE_BYTES`."""
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise ConfigError(path, [f"The file exceeds the limit of {MAX_FILE_BYTES >> 20} MB. Check the path."])
    try:
        text = TextIOWrapper(BytesIO(content), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        line_number = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(path, [f"Line {line_number} is not UTF-8. Save the file with the encoding UTF-8."]) from None
    if not text.strip():
        raise ConfigError(path, ["It is empty."])
    return text


def expand_variables(value: Any, key_path: KeyPath, errors: list[str], variables: Mapping[str, str]) -> Any:
    """Return `value` with each `${NAME}` in its strings replaced from `variables`. Failures go to `errors`."""
    if isinstance(value, Mapping):
        return {key: expand_variables(item, (*key_path, key), errors, variables) for key, item in value.items()}
    if isinstance(value, list):
        return [expand_variables(item, (*key_path, index), errors, variables) for index, item in enumerate(value)]

    def expand_match(match: re.Match[str]) -> str:
        name, default = match.groups()
        if match[0] == "$${":
            return "${"
        if name is None:
            errors.append(format_error(key_path, "Write a variable as ${NAME} or ${NAME:-default}, and ${ as $${."))
        elif default is None and name not in variables:
            errors.append(format_error(key_path, f"The environment variable {name} is not set."))
        return variables.get(name or "") or default or ""

    return VARIABLE_PATTERN.sub(expand_match, value) if isinstance(value, str) else value


def get_paste_hint(text: str) -> str:
    """Return a sentence to append to a syntax error if `text` has an artifact of copying from a web page."""
    return next((f" It has {hint}." for artifact, hint in _PASTE_ARTIFACTS.items() if artifact in text), "")


def format_error(key_path: KeyPath, message: str) -> str:
    """Prefix `message` with its key path, as in `servers.shop.tools.refund.rules[1]: ...`."""
    parts = (f"[{part}]" if isinstance(part, int) else f".{format_toml_key(part)}" for part in key_path)
    return f"{''.join(parts)[1:]}: {message}" if key_path else message


def format_validation_errors(root: KeyPath, error: ValidationError) -> list[str]:
    """Return one message for each entry of `error`, with its key path under `root`."""
    return [format_error((*root, *details["loc"]), _describe_error(details)) for details in error.errors()]


def _describe_error(details: ErrorDetails) -> str:
    if expected := _EXPECTED_TYPES.get(details["type"]):
        return f"This must be {expected}."
    if details["type"] == "missing":
        return "This key is missing."
    message = details["msg"].removeprefix("Value error, ").replace("Input should", "This must")
    return message if message.endswith((".", "?")) else f"{message}."


def format_toml_key(key: str) -> str:
    """Return `key` as a bare TOML key, or as a quoted one if it needs quotes."""
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else format_toml_string(key)


def format_toml_string(text: str) -> str:
    """Return `text` as a TOML basic string, with non-printable characters escaped."""
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    return '"' + "".join(char if char.isprintable() else f"\\U{ord(char):08X}" for char in escaped) + '"'
