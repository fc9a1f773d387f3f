"""The address of an MCP server."""

from typing import Self
from urllib.parse import urlsplit

from pydantic import Field, model_validator

from duly.web.config import ConfigTable


class ServerAddress(ConfigTable):
    """A `command` to start and connect to over stdio, or the `url` of a Streamable HTTP endpoint."""

    command: str | None = Field(default=None, min_length=1)
    args: list[str] = Field(default_factory=list, repr=False)
    env: dict[str, str] = Field(default_factory=dict, repr=False)
    cwd: str | None = None
    url: str | None = Field(default=None, repr=False)
    headers: dict[str, str] = Field(default_factory=dict, repr=False)

    @model_validator(mode="after")
    def _validate_transport(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("Set exactly one of `command` and `url`.")
        for key in ("headers",) if self.command else ("args", "env", "cwd"):
            if getattr(self, key):
                raise ValueError(f"`{key}` cannot be used with `{'command' if self.command else 'url'}`. Remove it.")
        if self.url is not None and "${" not in self.url and urlsplit(self.url).scheme not in ("http", "https"):
            raise ValueError("`url` must start with http:// or https://.")
        return self
