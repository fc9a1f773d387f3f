"""A proxy that applies the five layers between any MCP client and its servers, configured by a TOML file."""
