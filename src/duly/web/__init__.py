"""HTTP support shared by the MCP server and the console: configuration files, bearer tokens and request checks."""

from duly.web.auth import AuthConfig, AuthenticationError, Identity, load_auth_config
from duly.web.config import ConfigError, ConfigTable, load_config
from duly.web.server import RequestValidationMiddleware, get_listener_url, is_loopback, open_listener, serve_http

__all__ = [
    "AuthConfig",
    "AuthenticationError",
    "ConfigError",
    "ConfigTable",
    "Identity",
    "RequestValidationMiddleware",
    "get_listener_url",
    "is_loopback",
    "load_auth_config",
    "load_config",
    "open_listener",
    "serve_http",
]
