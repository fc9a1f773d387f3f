"""The MCP client: connections to upstream servers, and their tools as declared tools."""
