"""JSON Schema: reference resolution, validation, coercion and error reporting."""
