"""A password in a ledger's URL appears in no message, log or traceback, even if the URL is malformed."""

import traceback

import pytest

import duly
from tests.support.bank import make_pay_call
from tests.support.outcomes import get_error_codes


def test_refused_connection_names_its_cause_and_not_the_password(postgres, open_at, caplog):
    caplog.set_level("DEBUG")
    runtime = open_at(f"postgresql://nobody:hunter2@127.0.0.1:{postgres.port}/postgres")

    outcome = runtime.execute(make_pay_call(), request="r1")
    with pytest.raises(duly.LedgerError, match='role "nobody" does not exist') as caught:
        runtime.reconcile()

    assert get_error_codes(outcome) == ["ledger_unavailable"]
    assert "hunter2" not in f"{outcome} {runtime.ledger} {caplog.text} {traceback.format_exception(caught.value)}"


@pytest.mark.parametrize(
    "location",
    [
        "postgresql://duly:hunter%2@127.0.0.1/shop",
        "postgresql://duly:a@hunter@127.0.0.1/shop",
        "postgresql://duly:a/hunter@127.0.0.1/shop",
        "postgresql://duly:hunter@127.0.0.1/shop?nonsense",
        "postgresql:/duly:hunter@127.0.0.1/shop",
        " postgresql://duly:hunter@127.0.0.1/shop",
        '"postgresql://duly:hunter@127.0.0.1/shop"',
        "postgresql+psycopg://duly:hunter@127.0.0.1/shop",
        "jdbc:postgresql://127.0.0.1/shop?password=hunter",
        "host=127.0.0.1 dbname=shop password=hunter",
    ],
)
@pytest.mark.usefixtures("postgres")
def test_malformed_url_is_refused_without_being_quoted(location):
    with pytest.raises(ValueError, match="postgresql://") as caught:
        duly.Runtime([], location)

    assert "hunter" not in "".join(traceback.format_exception(caught.value))


def test_percent_encoded_password_and_at_sign_in_a_parameter_are_accepted(postgres, open_at):
    url = postgres.create_ledger().replace("duly@", "duly:a%40b%2Fc@") + "&application_name=shop@home"

    assert open_at(url).execute(make_pay_call(), request="r1").status == "success"
