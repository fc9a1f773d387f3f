"""An agent's configuration, its built-in actions, the graph of agents that a run can reach, and a run's budget."""

import os
from collections.abc import Awaitable, Callable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import lru_cache
from time import monotonic
from typing import Any

from duly.actions import Action, OutputAction, Parameter, TypedAction
from duly.agent.action_sets import HANDOFF_ACTION_PREFIX, ActionSet, ActionType
from duly.agent.state import RunState
from duly.agent.tool_results import get_handoff_target
from duly.agent.transcript import StopReason, Transcript
from duly.core import Principal
from duly.models import Message, Model, ModelSpec, Reply
from duly.models.errors import log_warning
from duly.models.pricing import RequestUsage
from duly.runtime import Runtime
from duly.runtime.executor import Executor
from duly.tools.signatures import Context, Hook

type Instructions = str | Callable[[Context[Any]], str | Awaitable[str]]

MAX_CACHED_ACTION_SETS = 256
MAX_REPEATED_REJECTIONS = 3

_TITLE = Parameter(str, "", "A few words that name this step.")
ASK_USER = TypedAction(
    "ask_user",
    "Ask the user for something that you need and do not have, and wait for the answer. Ask rather than guess.",
    {"question": Parameter(str, description="The question, in the user's language.")},
)
THINK = TypedAction(
    "think",
    "Work out what to do next, before you act. It changes nothing, and the user does not see it.",
    {"thought": Parameter(str, description="What you know, what is missing, and your plan."), "title": _TITLE},
)
ANALYZE = TypedAction(
    "analyze",
    "Weigh the results so far, before you go on or answer. It changes nothing, and the user does not see it.",
    {"analysis": Parameter(str, description="What the results show, and whether they suffice."), "title": _TITLE},
)


@lru_cache(maxsize=1024)
def _get_handoff_action(name: str, description: str) -> Action:
    text = f"Hand the conversation over to the agent {name}. Call this by itself. {description}"
    return TypedAction(HANDOFF_ACTION_PREFIX + name, text.strip(), {})


@lru_cache(maxsize=1024)
def _get_delegate_action(name: str, description: str) -> Action:
    task = Parameter(str, description="The task, with everything needed to do it: the agent sees nothing else.")
    return TypedAction(name, description or f"Give a task to the agent {name}, and get its answer.", {"task": task})


@dataclass(eq=False, repr=False, kw_only=True)
class AgentConfig:
    """The attributes of an `Agent`, which documents and validates them. Runs depend only on this base class."""

    model: ModelSpec
    name: str
    description: str
    instructions: Instructions
    runtime: Runtime
    has_explicit_runtime: bool
    delegates: list[AgentConfig]
    handoffs: list[AgentConfig]
    output_actions: list[OutputAction]
    allows_text_output: bool
    reasoning: bool
    ask_user: bool
    max_steps: int
    token_budget: int | None
    cost_budget: Decimal | None
    time_budget: float | None
    context_tokens: int | None
    summarize: bool
    longest_result: int
    verifiers: list[Hook] = field(default_factory=list)
    _action_sets: dict[object, ActionSet] = field(default_factory=dict)

    def get_action_set(self, principal: Principal) -> ActionSet:
        """Return the actions that the model is offered when it acts for `principal`."""
        cache_key = (principal.scopes, *self.handoffs)
        if (actions := self._action_sets.get(cache_key)) is None:
            if len(self._action_sets) >= MAX_CACHED_ACTION_SETS:
                self._action_sets.clear()
            withheld = [tool.action for tool in self.runtime.tools.values() if not tool.is_allowed_for(principal)]
            actions = self._action_sets[cache_key] = ActionSet(self._list_actions(), self.allows_text_output, withheld)
        return actions

    def _list_actions(self) -> list[tuple[Action, ActionType]]:
        for target in self.handoffs:
            if not isinstance(target, AgentConfig):
                raise TypeError(f"{self.name}: each item of `handoffs` must be an Agent, not {target!r:.80}.")
        entries: list[tuple[Action, ActionType]] = [
            (tool.action, "write" if tool.writes else "read") for tool in self.runtime.tools.values()
        ]
        entries += [(_get_delegate_action(agent.name, agent.description), "delegate") for agent in self.delegates]
        entries += [(_get_handoff_action(agent.name, agent.description), "handoff") for agent in self.handoffs]
        entries += [(ASK_USER, "question")] if self.ask_user else []
        entries += [(THINK, "thought"), (ANALYZE, "thought")] if self.reasoning else []
        entries += [(action, "output") for action in self.output_actions]
        names = [action.name for action, _ in entries]
        if len(set(names)) < len(names):
            duplicate = next(name for name in names if names.count(name) > 1)
            raise ValueError(f"{self.name}: two actions are named {duplicate}. Give each tool and agent a unique name.")
        return entries


class AgentGraph:
    """The agents that a run of `root_agent` can reach by handoff or delegation, by name.

    `runtime` is the one whose ledger stores the run. It is the first explicit one, so that a run is stored with its
    writes even if `root_agent` has no tools. `deps` is the run's own, if it has any.
    """

    def __init__(self, root_agent: AgentConfig, deps: Any = None) -> None:
        self.root_agent, self._deps = root_agent, deps
        self._agents = _find_reachable(root_agent, lambda agent: (*agent.handoffs, *agent.delegates))
        self.runtime = next(
            (agent.runtime for agent in self._agents.values() if agent.has_explicit_runtime), root_agent.runtime
        )

    def get_agent(self, name: str) -> AgentConfig:
        if name not in self._agents:
            raise ValueError(
                f"This run involves the agent {name!r}, which is not reachable from {self.root_agent.name!r}. "
                "Resume it with the agent that started it."
            )
        return self._agents[name]

    def get_executor(self, agent: AgentConfig) -> Executor:
        """Return the executor of `agent`, with the run's `deps` unless it is another runtime's that has its own."""
        runtime = agent.runtime
        if self._deps is None:
            return runtime.executor
        if runtime is not self.root_agent.runtime and (runtime.deps is not None or runtime.deps_for):
            return runtime.executor
        executor = copy(runtime.executor)  # it shares the leases and the resource queue
        executor.config = replace(executor.config, deps=self._deps, deps_for=None)
        return executor

    def list_model_names(self) -> list[str]:
        """Return the `provider/name` of each model and fallback that has one."""
        specs = [agent.model or os.environ.get("DULY_MODEL") for agent in self._agents.values()]
        models = [model for spec in specs for model in (spec if isinstance(spec, list | tuple) else [spec])]
        return [each.name if isinstance(each, Model) else each for each in models if isinstance(each, Model | str)]

    def list_runtimes(self) -> list[Runtime]:
        """Return the distinct runtimes of all the agents."""
        return list(dict.fromkeys(agent.runtime for agent in self._agents.values()))

    def list_writing_runtimes(self) -> list[Runtime]:
        return [runtime for runtime in self.list_runtimes() if any(tool.writes for tool in runtime.tools.values())]

    def list_ledger_runtimes(self) -> list[Runtime]:
        """Return one runtime for each ledger that can hold a run's operations."""
        return list({runtime.ledger.location: runtime for runtime in self.list_writing_runtimes()}.values())

    def get_write_tool_names(self) -> set[str]:
        """Return the names of all the agents' write tools."""
        return {name for runtime in self.list_runtimes() for name, tool in runtime.tools.items() if tool.writes}

    def can_store_runs(self) -> bool:
        """Return whether a run can write or wait. No other run is stored, except in a conversation."""
        return any(agent.ask_user for agent in self._agents.values()) or bool(self.list_writing_runtimes())

    def get_context_tokens(self, agent: AgentConfig) -> int | None:
        return agent.context_tokens or self.root_agent.context_tokens

    def should_summarize(self, agent: AgentConfig) -> bool:
        return agent.summarize if agent.context_tokens else self.root_agent.summarize

    def get_max_result_length(self, agent: AgentConfig) -> int:
        """Return `longest_result`, capped at half of the context even at one token for each character."""
        context_tokens = self.get_context_tokens(agent)
        return min(agent.longest_result, context_tokens // 2) if context_tokens else agent.longest_result

    def find_active_agent(self, history: Sequence[Message]) -> str:
        """Return the name of the agent that is active after `history`. Only one that handoffs reach is accepted."""
        root = self.root_agent
        if root.handoffs and (name := next(filter(None, map(get_handoff_target, reversed(history))), None)):
            return name if name in _find_reachable(root, lambda agent: agent.handoffs) else root.name
        return root.name


def _find_reachable(
    root: AgentConfig, get_neighbors: Callable[[AgentConfig], Iterable[AgentConfig]]
) -> dict[str, AgentConfig]:
    agents, queue = {root.name: root}, [root]
    for agent in queue:
        for neighbor in get_neighbors(agent):
            if neighbor.name not in agents:
                agents[neighbor.name] = neighbor
                queue.append(neighbor)
            elif agents[neighbor.name] is not neighbor:
                raise ValueError(f"Two agents of one run are named {neighbor.name!r}. Give each its own `name=`.")
    return agents


class Budget:
    """Decides when a run must stop making requests.

    The root agent's budgets cover the whole graph. A delegate is also limited by its own `max_steps`.
    """

    def __init__(self, graph: AgentGraph, state: RunState) -> None:
        self._graph, self._counters, self._request_usages = graph, state.counters, state.request_usages
        self._cost, self._priced_count = Decimal(0), 0
        self._last_measured_at = monotonic()
        self._rejected_steps: dict[object, set[int]] = {}
        self._repeating_transcripts: set[str] = set()

    def get_stop_reason(self, transcript: Transcript) -> StopReason | None:
        root = self._graph.root_agent
        self.record_elapsed_time()
        if self.get_remaining_steps(transcript) <= 0:
            return "steps"
        if root.token_budget and self._counters.usage.total_tokens >= root.token_budget:
            return "tokens"
        if root.cost_budget and self._get_cost() >= root.cost_budget:
            return "cost"
        if root.time_budget and self._counters.elapsed_seconds >= root.time_budget:
            return "time"
        return "repetition" if transcript.key in self._repeating_transcripts else None

    def _get_cost(self) -> Decimal:
        """Return the run's cost so far. It is infinite after a reply with no known price, which no budget can bound."""
        for request in self._request_usages[self._priced_count :]:
            if (cost := request.compute_cost()) is None:
                log_warning(f"The run stops, because it has a `cost_budget` and {request.model!r} has no known price.")
            self._cost += Decimal("Infinity") if cost is None else cost
        self._priced_count = len(self._request_usages)
        return self._cost

    def get_remaining_steps(self, transcript: Transcript) -> int:
        return min(
            self._graph.root_agent.max_steps - self._counters.step_count,
            self._graph.get_agent(transcript.initial_agent).max_steps - transcript.step_count,
        )

    def record_request(self, reply: Reply) -> None:
        self._counters.step_count += 1
        self._counters.usage += reply.usage
        self._request_usages.append(RequestUsage.from_reply(reply))
        self.record_elapsed_time()

    def record_elapsed_time(self) -> None:
        """Each resume has a new `Budget`, so time spent waiting for a person is never counted."""
        previous, self._last_measured_at = self._last_measured_at, monotonic()
        self._counters.elapsed_seconds += self._last_measured_at - previous

    def record_rejection(self, transcript: Transcript, *signature: str) -> None:
        """Count the replies in which a call or a text with this `signature` was rejected."""
        steps = self._rejected_steps.setdefault((transcript.key, transcript.active_agent, *signature), set())
        steps.add(transcript.step_count)
        if len(steps) >= MAX_REPEATED_REJECTIONS:
            self._repeating_transcripts.add(transcript.key)

    def clear_rejections(self) -> None:
        """Call this after a successful write, which may have made a rejected call valid."""
        self._rejected_steps.clear()
        self._repeating_transcripts.clear()
