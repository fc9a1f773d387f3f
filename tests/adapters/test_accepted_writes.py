"""Each framework gets an accepted write as an ordinary result."""

import pytest

import duly
from tests.adapters.frameworks import LangChain, OpenAIAgents, PydanticAI


@pytest.mark.parametrize("framework_type", [PydanticAI, OpenAIAgents, LangChain])
def test_accepted_write_has_its_value_and_runs_once(framework_type):
    framework, amounts = framework_type(), []

    @duly.write
    def refund(amount: int) -> duly.Accepted[str]:
        amounts.append(amount)
        return duly.Accepted("queued", reference="re_1")

    with duly.Runtime([refund]) as runtime:
        results = framework.run_and_parse(framework.create_tools(runtime), [[("refund", '{"amount": 5}')]] * 2)

    assert (results[-1]["status"], results[-1]["value"], amounts) == ("accepted", "queued", [5])
