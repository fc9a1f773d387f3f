"""The MCP server, which serves the tools of a runtime over stdio and Streamable HTTP."""
