"""What is specific to Pydantic AI."""

import asyncio
import contextlib
import json

import pydantic_ai
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel

import duly
from tests.adapters.frameworks import PydanticAI, assign_call_ids
from tests.adapters.payments import make_raw_refund_call
from tests.support.payments import ALICE


def create_agent_for(runtime, script, **options):
    tools = duly.adapters.pydantic_ai.tools(runtime, principal=ALICE, **options)
    return pydantic_ai.Agent(PydanticAI.model(assign_call_ids(script)), tools=tools)


def test_the_request_is_the_id_of_the_run(payment_service):
    result = create_agent_for(payment_service.create_runtime(), [[make_raw_refund_call()]]).run_sync("Go")
    assert payment_service.requesters == [("alice", result.run_id)]


def test_any_status_but_success_is_marked_as_failed(payment_service):
    result = create_agent_for(
        payment_service.create_runtime(), [[make_raw_refund_call("true")], [make_raw_refund_call()]]
    ).run_sync("Go")
    parts = [part for message in result.all_messages() for part in message.parts]
    assert [part.outcome for part in parts if isinstance(part, ToolReturnPart)] == ["failed", "success"]


def test_arguments_that_a_provider_has_parsed_are_checked_too(payment_service):
    script = [[("refund_order", json.loads(make_raw_refund_call(amount)[1]))] for amount in ("true", "19.99")]
    create_agent_for(payment_service.create_runtime(), script).run_sync("Go")
    assert list(map(str, payment_service.paid)) == ["19.99"]


def test_a_reply_that_was_cut_off_runs_nothing(payment_service):
    cut = ModelResponse([ToolCallPart("refund_order", {"order_id": "order_1", "amount": 19})], finish_reason="length")
    replies = iter(
        [cut, ModelResponse([ToolCallPart(*make_raw_refund_call("199"))]), ModelResponse([TextPart("Done.")])]
    )
    tools = duly.adapters.pydantic_ai.tools(payment_service.create_runtime(), principal=ALICE)
    pydantic_ai.Agent(FunctionModel(lambda messages, info: next(replies)), tools=tools).run_sync("Go")
    assert payment_service.paid == [199]


def test_the_writes_of_one_reply_keep_their_order(payment_service):
    create_agent_for(
        payment_service.create_runtime(), [[make_raw_refund_call(str(amount)) for amount in range(1, 9)]]
    ).run_sync("Go")
    assert payment_service.paid == list(range(1, 9))


def test_second_run_of_a_request_replays_a_repeatable_write_once_and_runs_the_next(payment_service):
    runtime = payment_service.create_runtime(repeatable=True)
    for call_count in (1, 2):
        create_agent_for(runtime, [[make_raw_refund_call()]] * call_count, request="ticket-7").run_sync("Go")
    assert payment_service.paid == [199, 199]


def test_a_run_that_is_cancelled_in_a_write_and_started_again_pays_once(payment_service):
    paying, released = asyncio.Event(), asyncio.Event()

    @duly.write
    async def pay(amount: int) -> None:
        payment_service.pay(amount)
        paying.set()
        await released.wait()

    async def main():
        runtime, script = duly.Runtime([pay]), [[("pay", '{"amount": 5}')]]
        first = asyncio.create_task(create_agent_for(runtime, script).run("Go"))
        await paying.wait()
        first.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await first
        released.set()
        return (await create_agent_for(runtime, script).run("Go")).output

    assert (asyncio.run(main()), payment_service.paid) == ("Done.", [5])


def test_the_model_is_shown_the_declared_tool(payment_service):
    runtime, model = payment_service.create_runtime(), TestModel(call_tools=[])
    pydantic_ai.Agent(model, tools=duly.adapters.pydantic_ai.tools(runtime)).run_sync("Go")
    [definition] = model.last_model_request_parameters.function_tools
    assert (definition.name, definition.description) == ("refund_order", "Refund a paid order.")
    assert definition.parameters_json_schema == runtime.tools["refund_order"].action.schema
