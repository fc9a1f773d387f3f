"""The `local/` provider: a model in this process, whose decoding is constrained to the action space."""
