"""An agent as an ASGI application that speaks AG-UI, the protocol between a chat in a browser and its agent."""

try:
    from duly.agui.app import create_app
except ModuleNotFoundError as error:
    raise ModuleNotFoundError('duly.agui requires the extra: pip install "duly[agui]"', name=error.name) from error

__all__ = ["create_app"]
