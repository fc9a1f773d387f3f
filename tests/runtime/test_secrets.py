import pytest
from pydantic import BaseModel, SecretStr

import duly
from duly.testing import ScriptedModel
from tests.support.outcomes import get_error_codes
from tests.support.payments import ALICE, APPROVER

CARD = "4242424242424242"


class Login(BaseModel):
    user: str
    password: SecretStr


def read_all_files(directory):
    return b"".join(path.read_bytes() for path in directory.iterdir())


@pytest.mark.parametrize("returns", [Login, object])
def test_deps_and_a_secret_in_a_result_reach_neither_a_model_nor_the_ledger(tmp_path, returns):
    @duly.write
    def make_login(user: str, ctx: duly.Context[dict]) -> returns:
        return Login(user=user, password="hunter2")

    make_login.rule(lambda ctx: {"seen": str(ctx), "token": SecretStr("hunter2")})
    make_login.verify(lambda: {"token": SecretStr("hunter2")})
    runtime = duly.Runtime([make_login], tmp_path / "ledger.transaction", deps={"api_key": "hunter2"})

    first, replay = (runtime.execute(duly.Proposal("make_login", {"user": "carol"}), request="r1") for _ in range(2))

    assert first.value.password.get_secret_value() == "hunter2"
    assert "hunter2" not in f"{first} {first.to_json()} {replay} {replay.to_json()}"
    assert b"carol" in read_all_files(tmp_path) and b"hunter2" not in read_all_files(tmp_path)


def test_a_sensitive_argument_is_masked_in_the_log_and_in_a_prior_outcome(caplog):
    caplog.set_level("INFO", "duly")

    @duly.write(sensitive="card")
    def charge(card: str) -> None:
        raise ConnectionError(f"No answer about {card}")

    runtime = duly.Runtime([charge])
    unknown = runtime.execute(duly.Proposal("charge", {"card": CARD}), request="r1", principal=ALICE)
    runtime.resolve(unknown.operation_id, APPROVER)
    report = runtime.execute(duly.Proposal("charge", {"card": "the other card"}), request="r2", principal=ALICE)

    assert get_error_codes(report) == ["prior_outcome"] and "No answer about" in caplog.text
    assert CARD not in f"{caplog.text} {unknown.to_json()} {report.to_json()}"


def test_sensitive_value_under_a_misspelt_name_is_masked_in_events():
    @duly.write(sensitive="card")
    def charge_card(card: str, amount: int): ...

    model = ScriptedModel([duly.Proposal("charge_card", {"card_number": CARD, "amount": 5}), "It failed."])
    events = [event.to_json() for event in duly.Agent(model, tools=[charge_card]).stream("Pay.")]

    assert events[1]["outcome"]["arguments"] == {"card_number": "********", "amount": 5}
    assert CARD not in str(events[:2])


def test_sensitive_value_is_masked_where_a_refusal_quotes_its_repr():
    @duly.write(sensitive="address")
    def ship_order(address: str): ...

    @ship_order.rule
    def check_address(address):
        raise duly.Refuse("undeliverable", f"No carrier serves {address!r}.")

    with duly.Runtime([ship_order]) as runtime:
        runtime.execute(duly.Proposal("ship_order", {"address": "1 Main Street\nSpringfield"}), request="r1")
        assert next(runtime.list_decisions()).errors[0].message == "No carrier serves '********'."
