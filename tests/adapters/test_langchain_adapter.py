"""What is specific to LangChain and LangGraph: threads, resumed runs, and calls that arrive already parsed."""

import json
import threading
import uuid
from decimal import Decimal
from typing import TypedDict

import pytest
from langchain.agents import create_agent
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.tools import tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.runtime import get_runtime
from langgraph.types import Command, interrupt
from pydantic import BaseModel

import duly
from duly.adapters.langchain import RUN_TRACKER
from tests.adapters.frameworks import (
    ChatModel,
    LangChain,
    LangGraph,
    assign_call_ids,
    make_ai_message,
    parametrize_sync_and_async,
)
from tests.adapters.payments import make_raw_refund_call
from tests.support.outcomes import get_error_codes
from tests.support.payments import ALICE

GO = {"messages": ["Go"]}


@pytest.fixture(**parametrize_sync_and_async(LangChain, LangGraph))
def framework(request):
    return request.param


@pytest.fixture
def tools(payment_service):
    return duly.adapters.langchain.tools(payment_service.create_runtime(), principal=ALICE)


class Answered(BaseCallbackHandler):
    def __init__(self):
        self.event = threading.Event()

    def on_tool_end(self, output, **details):
        self.event.set()


def make_refund_agent():
    return make_ai_message([(*make_raw_refund_call(), "call_1")])


def test_each_turn_of_a_thread_is_a_request(framework, payment_service, tools):
    saver = InMemorySaver()
    for _ in range(2):
        graph = framework.graph(
            framework.model(assign_call_ids([[make_raw_refund_call()], [make_raw_refund_call()]])), tools, saver
        )
        framework.invoke(graph, GO, thread_id="1")
    assert payment_service.paid == [199, 199]


def test_two_runs_on_a_thread_are_two_requests_even_with_no_new_message(payment_service, tools):
    graph = StateGraph(MessagesState)
    graph.add_node("plan", lambda state: {"messages": [make_refund_agent()]}).add_node("tools", ToolNode(tools))
    graph = graph.add_edge(START, "plan").add_edge("plan", "tools").compile(InMemorySaver())
    for graph_input in (GO, {"messages": []}):
        graph.invoke(graph_input, {"configurable": {"thread_id": "1"}})
    assert payment_service.paid == [199, 199]


@pytest.mark.parametrize(
    ("script", "options"),
    [
        ([[make_raw_refund_call(), ("ask_user", "{}")]], {}),  # ToolNode runs the whole reply again
        ([[make_raw_refund_call(), ("ask_user", "{}")]], {"repeatable": True}),
        ([[make_raw_refund_call()], [("ask_user", "{}")], [make_raw_refund_call()]], {}),
    ],
)
def test_a_run_resumed_after_an_interrupt_does_not_pay_again(framework, payment_service, script, options):
    [refund_order], answered = (
        framework.create_tools(payment_service.create_runtime(**options), principal=ALICE),
        Answered(),
    )
    refund_order.callbacks = [answered]

    @tool
    def ask_user() -> str:
        """Stop the graph once the refund is through, until a person answers."""
        assert answered.event.wait(120)
        return interrupt("Sure?")

    graph = framework.graph(framework.model(assign_call_ids(script)), [refund_order, ask_user], InMemorySaver())
    assert "__interrupt__" in framework.invoke(graph, GO, thread_id="1")
    state = framework.invoke(graph, Command(resume="Yes"), thread_id="1")
    assert (state["messages"][-1].content, payment_service.paid) == ("Done.", [199])


def test_a_run_resumed_after_an_error_does_not_pay_again_whatever_its_run_id(payment_service, tools):
    errors = [ConnectionError()]

    @tool
    def notify() -> str:
        """Fails the first time."""
        if errors:
            raise errors.pop()
        return "Sent."

    model = LangGraph.model(assign_call_ids([[make_raw_refund_call(), ("notify", "{}")]]))
    graph = LangGraph().graph(model, [*tools, notify], InMemorySaver())
    with pytest.raises(ConnectionError):
        graph.invoke(GO, {"configurable": {"thread_id": "1"}, "run_id": uuid.uuid4()})
    state = graph.invoke(None, {"configurable": {"thread_id": "1"}, "run_id": uuid.uuid4()})
    assert (state["messages"][-1].content, payment_service.paid) == ("Done.", [199])


def test_the_request_is_the_id_of_the_outermost_run(payment_service, tools):
    inner = create_agent(LangChain.model(assign_call_ids([[make_raw_refund_call()]])), tools)

    @tool
    def delegate() -> str:
        """Have another agent do it."""
        return inner.invoke(GO)["messages"][-1].content

    run_id = uuid.uuid4()
    outer = create_agent(
        LangChain.model(assign_call_ids([[("delegate", "{}")], [make_raw_refund_call()]])), [delegate, *tools]
    )
    outer.invoke(GO, {"run_id": run_id})
    assert payment_service.requesters == [("alice", str(run_id))]


def test_nothing_is_remembered_of_a_run_that_ended_or_was_abandoned(tools):
    graph = create_agent(LangChain.model(assign_call_ids([[make_raw_refund_call()]])), tools)
    graph.invoke(GO)
    stream = graph.stream(GO)
    next(stream)
    stream.close()
    assert RUN_TRACKER._root_runs == {}


def test_the_principal_can_come_from_the_context_of_a_graph(payment_service):
    tools = duly.adapters.langchain.tools(
        payment_service.create_runtime(), principal=lambda config: get_runtime().context
    )
    create_agent(LangChain.model(assign_call_ids([[make_raw_refund_call()]])), tools).invoke(GO, context=ALICE)
    assert payment_service.paid == [199]


def test_a_graph_may_keep_its_messages_under_another_key(payment_service, tools):
    class State(TypedDict):
        chat: list

    graph = StateGraph(State).add_node("tools", ToolNode(tools, messages_key="chat")).add_edge(START, "tools")
    graph.compile(InMemorySaver()).invoke({"chat": [make_refund_agent()]}, {"configurable": {"thread_id": "1"}})
    assert payment_service.paid == [199]


def test_a_tool_works_outside_any_graph(payment_service, tools):
    process = json.loads(tools[0].invoke({"order_id": "order_1", "amount": 5}))
    refused = tools[0].invoke({"type": "tool_call", "id": "call_1", "name": "refund_order", "args": {"amount": 5}})
    assert (process["status"], payment_service.paid) == ("success", [5])
    assert (refused.status, get_error_codes(json.loads(refused.content))) == ("error", ["missing_order_id"])


def test_the_model_is_shown_the_declared_tool(tools):
    definition = convert_to_openai_tool(tools[0])["function"]
    assert (definition["name"], definition["description"]) == ("refund_order", "Refund a paid order.")
    assert (
        definition["parameters"]["required"] == list(definition["parameters"]["properties"]) == ["order_id", "amount"]
    )


class CutOff(ChatModel):
    """Its first reply is streamed, and ends in the middle of 199."""

    ending: dict

    def _stream(self, messages, *args, **kwargs):
        call = {"name": "refund_order", "args": '{"order_id": "order_1", "amount": 19', "id": "call_1", "index": 0}
        chunk = AIMessageChunk("", tool_call_chunks=[call], response_metadata=self.ending)
        yield ChatGenerationChunk(message=chunk if len(messages) == 1 else AIMessageChunk("Done."))


@pytest.mark.parametrize(
    "ending",
    [
        {"finish_reason": "length"},
        {"finish_reason": "MAX_TOKENS"},
        {"stop_reason": "max_tokens"},
        {"status": "incomplete"},
    ],
)
@pytest.mark.parametrize("kind", [LangChain, LangGraph])
def test_a_streamed_call_that_langchain_completed_does_not_run(kind, payment_service, tools, ending):
    graph = kind().graph(CutOff(responses=[AIMessage("")], ending=ending), tools)
    *_, (_, state) = graph.stream(GO, stream_mode=["messages", "values"])
    _, asked, response, _ = state["messages"]
    assert asked.tool_calls[0]["args"]["amount"] == 19
    assert (payment_service.paid, get_error_codes(json.loads(response.content))) == ([], ["cut_off"])


def test_a_decimal_that_langchain_may_have_rounded_does_not_run(framework, payment_service, tools):
    [response] = framework.run_and_parse(tools, [[make_raw_refund_call("12345678901234567.89")]])
    assert (payment_service.paid, get_error_codes(response)) == ([], ["invalid_amount"])


def test_only_a_decimal_is_refused_for_its_length():
    class Line(BaseModel):
        prices: list[Decimal]
        weight: float

    @duly.read
    def record_weight(line: Line) -> float:
        return line.weight

    [adapted] = duly.adapters.langchain.tools(duly.Runtime([record_weight]))
    assert json.loads(adapted.invoke({"line": {"prices": [0.1], "weight": 1 / 3}}))["value"] == 1 / 3
    [error] = json.loads(adapted.invoke({"line": {"prices": [0.1, 1 / 3], "weight": 1}}))["errors"]
    assert (error["code"], error["path"]) == ("invalid_prices", "line.prices.1")
