"""Each framework, running its own loop over a model that says what the test wrote.

A script is a list of replies, and a reply is a list of calls: a tool's name and the text of its arguments.
"""

import asyncio
import itertools
import json

import agents
import pydantic_ai
from agents import testing as agents_testing
from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import FakeMessagesListChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import tool as langchain_tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel

import duly

agents.set_tracing_disabled(True)  # or the SDK would send each run to OpenAI


def assign_call_ids(script):
    """Ids count from one in every run, as some servers' do."""
    numbers = itertools.count(1)
    return [[(name, text, f"call_{next(numbers)}") for name, text in reply] for reply in script]


class Framework:
    def __init__(self, asynchronous=False):
        self.asynchronous = asynchronous

    def run(self, tools, script, user=None):
        """Return the tool result of each call. `user` goes where the framework keeps an application's data."""
        return self.collect_results(tools, assign_call_ids(script), user)

    def run_and_parse(self, tools, script, user=None):
        return [json.loads(text) for text in self.run(tools, script, user)]

    def call(self, sync_form, async_form, *args, **kwargs):
        return asyncio.run(async_form(*args, **kwargs)) if self.asynchronous else sync_form(*args, **kwargs)


class PydanticAI(Framework):
    create_tools = staticmethod(duly.adapters.pydantic_ai.tools)
    native = staticmethod(pydantic_ai.Tool)
    get_user = staticmethod(lambda ctx: ctx.deps)

    @staticmethod
    def model(script):
        replies = iter([[ToolCallPart(*call) for call in reply] for reply in script])
        return FunctionModel(lambda messages, info: ModelResponse(next(replies, [TextPart("Done.")])))

    def collect_results(self, tools, script, user):
        agent = pydantic_ai.Agent(self.model(script), tools=tools)
        result = self.call(agent.run_sync, agent.run, "Go", deps=user)
        parts = [part for message in result.all_messages() for part in message.parts]
        return [part.content for part in parts if isinstance(part, ToolReturnPart)]


class OpenAIAgents(Framework):
    create_tools = staticmethod(duly.adapters.openai_agents.tools)
    native = staticmethod(agents.function_tool)
    get_user = staticmethod(lambda ctx: ctx.context)

    @staticmethod
    def model(script):
        steps = [[agents_testing.function_call(name, text, call_id=id) for name, text, id in reply] for reply in script]
        return agents_testing.ScriptedModel([*steps, [agents_testing.assistant_message("Done.")]])

    def collect_results(self, tools, script, user):
        agent = agents.Agent("support", model=self.model(script), tools=tools)
        result = self.call(agents.Runner.run_sync, agents.Runner.run, agent, "Go", context=user)
        return [item.output for item in result.new_items if isinstance(item, agents.ToolCallOutputItem)]


class ChatModel(FakeMessagesListChatModel):
    def bind_tools(self, tools, **options):
        return self


def make_ai_message(reply):
    """Parsed as LangChain parses a provider's reply."""
    calls = [{"id": id, "function": {"name": name, "arguments": text}} for name, text, id in reply]
    return AIMessage("", additional_kwargs={"tool_calls": calls})


class LangChain(Framework):
    create_tools = staticmethod(duly.adapters.langchain.tools)
    native = staticmethod(langchain_tool)
    get_user = staticmethod(lambda config: config["configurable"]["user"])

    @staticmethod
    def model(script):
        return ChatModel(responses=[*map(make_ai_message, script), AIMessage("Done.")])

    def graph(self, model, tools, checkpointer=None):
        return create_agent(model, tools, checkpointer=checkpointer)

    def invoke(self, graph, graph_input, **configurable):
        return self.call(graph.invoke, graph.ainvoke, graph_input, {"configurable": configurable})

    def collect_results(self, tools, script, user):
        state = self.invoke(self.graph(self.model(script), tools), {"messages": ["Go"]}, user=user)
        return [message.content for message in state["messages"] if isinstance(message, ToolMessage)]


class LangGraph(LangChain):
    def graph(self, model, tools, checkpointer=None):
        graph = StateGraph(MessagesState)
        graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
        graph.add_node("tools", ToolNode(tools))
        graph.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
        return graph.compile(checkpointer)


def parametrize_sync_and_async(*kinds):
    forms = [kind(asynchronous) for kind in kinds for asynchronous in (False, True)]
    return {"params": forms, "ids": [f"{type(form).__name__}-{'a' * form.asynchronous}sync" for form in forms]}
