"""Python types as schemas: strict validation, JSON Schema generation and lossless serialization."""
