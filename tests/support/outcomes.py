"""Reading outcomes in assertions."""


def get_error_codes(result):
    """Return the error codes of an `Outcome`, a `Check`, a `Rejected`, or a tool result as the model receives it."""
    if isinstance(result, dict):
        return [error["code"] for error in result["errors"]]
    return [error.code for error in result.errors]
