"""The Agents SDK gives a run no id, so the adapter must tell for itself where one begins and ends."""

import asyncio

import agents
import pytest
from agents.testing import ScriptedModel, assistant_message, function_call

import duly
from tests.adapters.frameworks import OpenAIAgents
from tests.adapters.payments import make_raw_refund_call
from tests.support.payments import ALICE

model = OpenAIAgents.model


@pytest.fixture
def tools(payment_service):
    return duly.adapters.openai_agents.tools(payment_service.create_runtime(), principal=ALICE)


@agents.function_tool(needs_approval=True)
def notify() -> str:
    return "Sent."


def make_interrupted_agent(tools):
    """An agent that pays, stops for the SDK's own approval, and then asks for the same payment."""
    script = [[(*make_raw_refund_call(), "a")], [("notify", "{}", "b")], [(*make_raw_refund_call(), "c")]]
    return agents.Agent("support", model=model(script), tools=[*tools, notify])


def test_a_handoff_and_a_nested_agent_serve_the_same_request(payment_service, tools):
    nested = agents.Agent("nested", model=model([[(*make_raw_refund_call(), "a")]]), tools=tools)
    second = agents.Agent("second", model=model([[(*make_raw_refund_call(), "b")]]), tools=tools)
    script = [[(*make_raw_refund_call(), "c")], [("ask", '{"input": "Go"}', "d")], [("transfer_to_second", "{}", "e")]]
    first = agents.Agent("first", model=model(script), tools=[*tools, nested.as_tool("ask", "Ask.")], handoffs=[second])
    assert agents.Runner.run_sync(first, "Go").last_agent is second
    assert (nested.model.remaining_steps, payment_service.paid) == (0, [199])


def test_runs_at_once_with_one_context_in_one_trace_are_separate_requests(payment_service, tools):
    async def main():
        context = {"user": "alice"}
        agents_under_test = [
            agents.Agent("support", model=model([[(*make_raw_refund_call(), "a")]]), tools=tools) for _ in range(2)
        ]
        with agents.trace("both"):
            await asyncio.gather(
                *(agents.Runner.run(agent_under_test, "Go", context=context) for agent_under_test in agents_under_test)
            )

    asyncio.run(main())
    assert payment_service.paid == [199, 199]


def test_a_streamed_run_is_one_request(payment_service, tools):
    async def main():
        agent = agents.Agent(
            "support", model=model([[(*make_raw_refund_call(), "a")], [(*make_raw_refund_call(), "b")]]), tools=tools
        )
        result = agents.Runner.run_streamed(agent, "Go")
        async for _ in result.stream_events():
            pass
        return result.final_output

    assert (asyncio.run(main()), payment_service.paid) == ("Done.", [199])


def test_a_run_resumed_from_its_state_does_not_pay_again(payment_service, tools):
    agent = make_interrupted_agent(tools)
    state = agents.Runner.run_sync(agent, "Go").to_state()
    state.approve(*state.get_interruptions())
    assert (agents.Runner.run_sync(agent, state).final_output, payment_service.paid) == ("Done.", [199])


def test_a_named_request_survives_a_state_that_was_saved_as_json(payment_service):
    agent = make_interrupted_agent(
        duly.adapters.openai_agents.tools(
            payment_service.create_runtime(), ALICE, request=lambda c: c.context["ticket"]
        )
    )
    saved = agents.Runner.run_sync(agent, "Go", context={"ticket": "ticket-7"}).to_state().to_string()
    state = asyncio.run(agents.RunState.from_string(agent, saved))
    state.approve(*state.get_interruptions())
    assert (agents.Runner.run_sync(agent, state).final_output, payment_service.paid) == ("Done.", [199])


def test_a_call_that_was_cut_off_before_its_arguments_does_not_run(payment_service):
    @duly.write
    def pay(amount: int = 100) -> None:
        payment_service.pay(amount)

    cut = function_call("pay", "", call_id="a").model_copy(update={"status": "incomplete"})
    script = [[cut], [function_call("pay", {"amount": 5}, call_id="b")], [assistant_message("Done.")]]
    tools = duly.adapters.openai_agents.tools(duly.Runtime([pay]))
    agents.Runner.run_sync(agents.Agent("support", model=ScriptedModel(script), tools=tools), "Go")
    assert payment_service.paid == [5]


def test_the_model_is_shown_the_declared_tool(payment_service, tools):
    declared = payment_service.create_runtime().tools["refund_order"].action
    agent = agents.Agent("support", model=model([]), tools=tools)
    agents.Runner.run_sync(agent, "Go")
    [definition] = agent.model.first_call.tools
    assert (definition.name, definition.description) == ("refund_order", "Refund a paid order.")
    assert definition.params_json_schema == declared.schema
