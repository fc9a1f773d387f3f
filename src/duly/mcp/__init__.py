"""MCP support: `client` calls another server's tools, `server` serves a runtime's tools, and `gateway` does both."""

# The SDK is slow to import, and validating a gateway's configuration does not need it.
lazy from duly.mcp.client.server import Server

__all__ = ["Server"]
