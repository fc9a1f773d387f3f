"""The gateway's TOML file, with every check that needs no server."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, TypeAdapter, model_validator

from duly.core import Principal
from duly.mcp.client.address import ServerAddress
from duly.mcp.client.definitions import validate_key_argument
from duly.mcp.context import JsonObject
from duly.mcp.gateway.expressions import Expression
from duly.tools import Approval, Limit, Options, WriteOptions
from duly.tools.options import parse_options
from duly.tools.shared_policy import check_shared_limits
from duly.web.auth import AuthConfig, Identity
from duly.web.config import ConfigTable, KeyPath, StringList, load_config
lazy from duly.runtime.receivers import create_receivers

WRITE_ONLY_KEYS = ("approval", "preview", "verify", "accepted", "failed", "key_argument", "extra_arguments")


def _make_expression_validator(*variables: str) -> PlainValidator:
    def compile_expression(source: object) -> Expression:
        if not isinstance(source, str | bool) or source == "":
            raise ValueError('This must be a CEL expression in quotes, such as "args.amount > 500".')
        return Expression(source if isinstance(source, str) else str(source).lower(), variables)

    return PlainValidator(compile_expression)


CallExpression = Annotated[Expression, _make_expression_validator("args", "principal", "key", "tool")]
CallAndResultExpression = Annotated[
    Expression, _make_expression_validator("args", "principal", "key", "tool", "result")
]
ResultExpression = Annotated[Expression, _make_expression_validator("result")]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
WrapSingleTable = BeforeValidator(lambda value: [value] if isinstance(value, dict) else value)


def _make_table_validator(table_type: Any, scalar_type: Any) -> PlainValidator:
    """Validate a key that takes a table or a scalar. A union would report the errors of both alternatives."""

    def validate_value(value: object) -> Any:
        expected_type = table_type if isinstance(value, dict | list) else scalar_type
        return TypeAdapter(expected_type).validate_python(value, strict=True)

    return PlainValidator(validate_value)


class RuleConfig(ConfigTable):
    require: CallExpression
    code: str = Field(default="refused", min_length=1)
    message: str = "A rule does not allow this call."
    observe: bool = False


class VerifyConfig(ConfigTable):
    call: str
    arguments: dict[str, CallExpression] = Field(default_factory=dict)
    expect: CallAndResultExpression
    failed: CallAndResultExpression | None = None


class AcceptedConfig(ConfigTable):
    reference: CallAndResultExpression
    when: CallAndResultExpression | None = None


class PreviewConfig(ConfigTable):
    call: str
    arguments: dict[str, CallExpression] = Field(default_factory=dict)
    show: CallAndResultExpression | None = None


class QuorumConfig(ConfigTable):
    scopes: StringList = Field(default_factory=list)
    count: int = Field(default=1, ge=1)
    reason: str = ""

    def build_approval(self) -> Approval:
        return Approval(self.scopes, self.count, self.reason)


class ApprovalConfig(QuorumConfig):
    when: CallExpression | None = None


class AmountConfig(ConfigTable):
    expression: CallExpression


LimitAction = Literal["reject", "approval"]
ApprovalTables = Annotated[list[ApprovalConfig], WrapSingleTable, Field(min_length=1)]
type HookBuilder = Callable[[str, Expression], Callable[..., Any]]  # takes the option's name and its expression


class LimitConfig(ConfigTable):
    max: float
    of: Annotated[AmountConfig | str, _make_table_validator(AmountConfig, str)] | None = None
    per: Literal["resource", "request", "principal", "tenant"] = "resource"
    by: str | None = None
    within: Seconds | None = None
    then: Annotated[QuorumConfig | LimitAction, _make_table_validator(QuorumConfig, LimitAction)] = "reject"
    name: str | None = None

    def build_limit(self, build_hook: HookBuilder) -> Limit:
        of = build_hook("of", self.of.expression) if isinstance(self.of, AmountConfig) else self.of
        then = self.then.build_approval() if isinstance(self.then, QuorumConfig) else self.then
        return Limit(self.max, of, self.per, self.by, self.within, then, self.name)


class AnyArgumentNames(tuple[str, ...]):
    """Contains every name. It replaces a tool's argument names until its server has listed them."""

    def __contains__(self, name: object) -> bool:
        return True


class ToolConfig(ConfigTable):
    """`[servers.NAME.tools.TOOL]`. With no `effect` and no `approval`, the tool is a write that requires approval."""

    effect: Literal["read", "write"] | None = None
    hidden: bool = False
    name: str | None = Field(default=None, min_length=1)
    rules: Annotated[list[RuleConfig], WrapSingleTable] = Field(default_factory=list)
    approval: (
        Annotated[Expression | list[ApprovalConfig], _make_table_validator(ApprovalTables, CallExpression)] | None
    ) = None
    preview: Annotated[Expression | PreviewConfig, _make_table_validator(PreviewConfig, CallExpression)] | None = None
    verify: VerifyConfig | None = None
    accepted: AcceptedConfig | None = None
    failed: CallAndResultExpression | None = None
    is_error: ResultExpression | None = None
    key_argument: str | None = Field(default=None, min_length=1)
    extra_arguments: bool = False

    scopes: StringList | None = None
    resource: StringList | None = None
    after: StringList | None = None
    timeout: Seconds | None = None
    sensitive: StringList | None = None
    grounded: bool | dict[str, str] | StringList | None = None
    trust: Literal["none", "fields", "all"] | None = None
    once_per: StringList | None = None
    ignore: StringList | None = None
    repeatable: bool | None = None
    idempotent: bool | None = None
    confirm: CallExpression | None = None
    editable: StringList | None = None
    dedupes: Seconds | None = None
    settles: float | None = None
    waive: StringList | None = None
    limits: Annotated[list[LimitConfig], WrapSingleTable] | None = None

    @property
    def is_write(self) -> bool:
        return self.effect != "read"

    @property
    def approval_condition(self) -> str:
        """The CEL source of the condition under which a call requires approval."""
        if isinstance(self.approval, list):
            conditions = [table.when.source if table.when else "true" for table in self.approval]
            return "true" if "true" in conditions else " || ".join(conditions)
        return self.approval.source if self.approval else str(self.effect is None).lower()

    @property
    def confirm_condition(self) -> str:
        """The CEL source of the condition under which a call requires confirmation."""
        return self.confirm.source if self.confirm else "false"

    def get_reads(self) -> dict[str, VerifyConfig | PreviewConfig]:
        """Return the tables that call another tool, by their key."""
        tables = {"verify": self.verify, "preview": self.preview}
        return {key: table for key, table in tables.items() if isinstance(table, VerifyConfig | PreviewConfig)}

    def build_tool_options(self, build_hook: HookBuilder) -> dict[str, Any]:
        """Return the keyword arguments for `Tool`. `build_hook` converts those that are expressions.

        The catalog applies `name` and `is_error`. `after` orders a batch, and MCP has no batches.
        """
        keys = WriteOptions.__annotations__.keys() - {"name", "is_error", "after"}
        options = {key: value for key, value in self if key in keys and value is not None}
        if self.confirm:
            constants = {"true": True, "false": False}
            options["confirm"] = constants.get(self.confirm.source, build_hook("confirm", self.confirm))
        if self.limits:
            options["limits"] = [limit.build_limit(build_hook) for limit in self.limits]
        return options

    def parse_options(self) -> Options:
        """Validate the options as far as is possible without the tool's schema. Raises `TypeError` or `ValueError`."""
        options = self.build_tool_options(lambda _, expression: expression.evaluate)
        parsed = parse_options("", self.is_write, AnyArgumentNames(), options)
        validate_key_argument("", self.key_argument, options)
        return parsed

    def iter_expressions(self) -> Iterator[tuple[KeyPath, Expression]]:
        """Yield each expression with its key path in this table."""
        return _iter_expressions(self, ())

    @model_validator(mode="after")
    def _validate_options(self) -> Self:
        for key in () if self.is_write else WRITE_ONLY_KEYS:
            if getattr(self, key):
                raise ValueError(f'`{key}` applies only to a write. Remove it, or set effect = "write".')
        if self.settles is not None and not self.verify:
            raise ValueError("`settles` requires `verify`, to establish that the write had no effect.")
        try:
            self.parse_options()
        except (TypeError, ValueError) as error:
            raise ValueError(str(error).removeprefix(": ")) from None
        return self


def _iter_expressions(value: object, key_path: KeyPath) -> Iterator[tuple[KeyPath, Expression]]:
    if isinstance(value, Expression):
        yield key_path, value
    elif isinstance(value, ConfigTable | dict | list):
        for key, item in enumerate(value) if isinstance(value, list) else dict(value).items():
            yield from _iter_expressions(item, (*key_path, key))


UNLISTED_TOOL = ToolConfig()


class ServerConfig(ServerAddress):
    """`[servers.NAME]`."""

    resources: bool = True
    prompts: bool = True
    scopes: StringList | None = None
    tools: dict[str, ToolConfig] = Field(default_factory=dict)

    def get_tool_config(self, tool_name: str) -> ToolConfig:
        return self.tools.get(tool_name, UNLISTED_TOOL)

    def allows_relay(self, principal: Principal, is_authenticated: bool) -> bool:
        """Return whether `principal` may use the server's resources, prompts and completions.

        Resources often expose the data that the tools' scopes protect. So without `scopes`, a server that has a
        scoped tool withholds them from callers that `[auth]` has authenticated.
        """
        if self.scopes is not None:
            return principal.scopes.issuperset(self.scopes)
        return not (is_authenticated and any(tool.scopes for tool in self.tools.values()))

    @model_validator(mode="after")
    def _validate_read_calls(self) -> Self:
        for name, tool in self.tools.items():
            for key, read in tool.get_reads().items():
                if read.call == name or self.get_tool_config(read.call).effect == "write":
                    raise ValueError(f"The `{key}` of {name} calls {read.call}, which is a write. It must call a read.")
        return self


class GatewayConfig(ConfigTable):
    """The whole file."""

    servers: dict[str, ServerConfig] = Field(min_length=1)
    rules: Annotated[list[RuleConfig], WrapSingleTable] = Field(default_factory=list)
    principal: Identity | None = None
    auth: AuthConfig | None = None
    ledger: str | None = Field(default=None, repr=False)
    lease: Seconds = 30
    approval_ttl: Seconds = 86_400
    mode: Literal["enforce", "observe"] = "enforce"
    notify: StringList = Field(default_factory=list, repr=False)
    notify_secret: str | None = Field(default=None, repr=False)
    console_url: str | None = None

    @model_validator(mode="after")
    def _validate_receivers(self) -> Self:
        if self.notify:
            create_receivers(self.notify, self.notify_secret, self.console_url)
        return self

    @model_validator(mode="after")
    def _validate_shared_limits(self) -> Self:
        check_shared_limits(
            {
                f"{server_name}.{name}": tool.parse_options()
                for server_name, server in self.servers.items()
                for name, tool in server.tools.items()
                if tool.limits
            }
        )
        return self

    def select_rules(self, definition: JsonObject) -> dict[int, RuleConfig]:
        """Return, by index, the top-level rules for which the tool has every argument that they require."""
        fields = definition["inputSchema"].get("properties") or ()
        return {
            index: rule
            for index, rule in enumerate(self.rules)
            if rule.require.get_required_fields("args").issubset(fields)
        }


def load_gateway_config(path: Path) -> GatewayConfig:
    """Read and validate the file at `path`. Raises `ConfigError`, with the key path of each error."""
    return load_config(path, GatewayConfig)
