"""The implementation of `duly extract`."""
