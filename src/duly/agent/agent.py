"""The public `Agent` class."""

import re
from annotationlib import Format
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from decimal import Decimal
from inspect import signature
from typing import Any, TypeForm

from duly.agent.action_sets import get_output_actions
from duly.agent.config import AgentConfig, AgentGraph, Instructions
from duly.agent.runner import Runner, check_principal
from duly.agent.state import Event, Run
from duly.agent.tool_results import DEFAULT_MAX_RESULT_LENGTH
from duly.agent.transcript import History, Prompt
from duly.concurrency import ASYNC_IO, BLOCKING_IO, IOBackend, iterate_sync, run_sync
from duly.core import ANONYMOUS, Principal
from duly.core.errors import check_type
from duly.models import ModelSpec
from duly.models.pricing import has_price
from duly.runtime import Runtime
from duly.tools.signatures import Hook
lazy from duly.agent.conversation import StoredConversation
lazy from duly.agent.worker import resume_ready_runs

VERIFIER_PARAMETERS = ("output", "outcomes")


class Agent[T = str](AgentConfig):
    """A model that calls tools through a runtime until it has an answer. It has no run state, so runs may share it.

    Args:
        model: `provider/name`, a model object, or a list of fallbacks. Default: `DULY_MODEL`.
        name: Identifies the agent to other agents and in stored runs.
        description: Tells other agents when to hand off or delegate to it.
        tools: Declared tools, and agents to delegate to.
        runtime: An alternative to declared tools in `tools`, for a ledger or `deps` of your own.
        instructions: The system message, or a function of `ctx` that returns it. The function may be async, and is
            called once each time that a run starts or resumes.
        output: The answer's type, a union of types, or a `type` alias of either. `str` is plain text.
        handoffs: Agents that may take the conversation over. Append to `agent.handoffs` to make a cycle.
        reasoning: Offer `think` and `analyze`.
        ask_user: Offer `ask_user`, which makes the run wait for an answer.
        max_steps: The maximum number of model requests in a run.
        token_budget: Make no further request once the run has used this many tokens.
        cost_budget: Make no further request once the run has cost this many US dollars.
        time_budget: Make no further request once the run has executed for this many seconds.
        context_tokens: Keep each request to about this many tokens, by dropping the oldest exchanges.
        summarize: Have the model summarise what `context_tokens` drops.
        longest_result: Truncate a tool's result at this many characters.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: A budget is not positive, two options conflict, two actions have the same name, or there is a
            `cost_budget` and a model has no known price.
    """

    def __init__(
        self,
        model: ModelSpec = None,
        *,
        name: str = "agent",
        description: str = "",
        tools: Iterable[Any] = (),
        runtime: Runtime | None = None,
        instructions: Instructions = "",
        output: TypeForm[T] = str,  # type: ignore[assignment]
        handoffs: Iterable[Agent[Any]] = (),
        reasoning: bool = False,
        ask_user: bool = False,
        max_steps: int = 25,
        token_budget: int | None = None,
        cost_budget: float | Decimal | None = None,
        time_budget: float | None = None,
        context_tokens: int | None = None,
        summarize: bool = False,
        longest_result: int = DEFAULT_MAX_RESULT_LENGTH,
    ) -> None:
        for option, text in (("name", name), ("description", description)):
            check_type(option, text, str, "a string")
        _check_instructions(instructions)
        if not re.fullmatch(r"[\w.-]+( [\w.-]+)*", name):
            raise ValueError(f"`name` must have only letters, digits, spaces, `_`, `.` and `-`, not {name!r:.80}.")
        check_type("tools", tools, Iterable, "a list")
        check_type("handoffs", handoffs, Iterable, "a list")
        check_type("runtime", runtime, Runtime | None, "a duly.Runtime")
        check_type("max_steps", max_steps, int, "an integer")
        check_type("longest_result", longest_result, int, "an integer")
        _check_positive(max_steps=max_steps, token_budget=token_budget, time_budget=time_budget)
        _check_positive(context_tokens=context_tokens, longest_result=longest_result)
        _check_positive(cost_budget=float(cost_budget) if isinstance(cost_budget, Decimal) else cost_budget)
        if summarize and context_tokens is None:
            raise ValueError(f"{name}: summarize=True needs `context_tokens`, which decides when to summarise.")
        tools = list(tools)
        declared_tools = [tool for tool in tools if not isinstance(tool, Agent)]
        if declared_tools and runtime is not None:
            raise ValueError(f"{name}: with `runtime=`, `tools=` takes only agents. Pass the tools to the Runtime.")
        output_actions, allows_text_output = get_output_actions(output)
        super().__init__(
            model=model,
            name=name,
            description=description,
            instructions=instructions,
            runtime=Runtime(declared_tools) if runtime is None else runtime,
            has_explicit_runtime=runtime is not None,
            delegates=[tool for tool in tools if isinstance(tool, Agent)],
            handoffs=list(handoffs),
            output_actions=output_actions,
            allows_text_output=allows_text_output,
            reasoning=reasoning,
            ask_user=ask_user,
            max_steps=max_steps,
            token_budget=token_budget,
            cost_budget=None if cost_budget is None else Decimal(str(cost_budget)),
            time_budget=time_budget,
            context_tokens=context_tokens,
            summarize=summarize,
            longest_result=longest_result,
        )
        self.get_action_set(ANONYMOUS)  # so that a duplicate action name raises now
        for model_name in AgentGraph(self).list_model_names() if cost_budget else ():
            if not has_price(model_name):
                raise ValueError(
                    f"{name}: `cost_budget` cannot be enforced, because {model_name} has no known price. "
                    "Use `token_budget`, or upgrade genai-prices."
                )

    def verify[Verifier: Callable[..., Any]](self, check: Verifier) -> Verifier:
        """Register a check of the goal, which runs on each valid output. Use it as a decorator.

        Args:
            check: Takes `output`, `outcomes` or both. It rejects the output by raising or returning `Refuse`, or by
                returning a falsy value other than None.

        Returns:
            `check`, unchanged.

        Raises:
            TypeError: `check` has another parameter, or is a generator.
        """
        try:
            hook = Hook(check, "verifier", self.name, VERIFIER_PARAMETERS)
            bound = hook.bind_arguments(dict.fromkeys(VERIFIER_PARAMETERS))
            signature(bound, annotation_format=Format.FORWARDREF).bind()  # a tool's hook may take `ctx`; this may not
        except TypeError as error:
            raise TypeError(f"`verify` takes a function of `output`, `outcomes` or both. {error}") from None
        self.verifiers.append(hook)
        return check

    def run(
        self,
        prompt: Prompt,
        *,
        principal: Principal = ANONYMOUS,
        request: str | None = None,
        history: History = None,
        conversation_id: str | None = None,
        deps: Any = None,
    ) -> Run[T]:
        """Execute one chat turn. If `request` has a stored run, continue that instead.

        Args:
            prompt: The user's message: a string, a list of strings and `Media`, or a list of messages.
            principal: The user. By default an anonymous one with no scopes.
            request: Identifies the user's request, so that a retry continues this run. By default a new id.
            history: The conversation so far, such as an earlier run's `messages`.
            conversation_id: Names a conversation of `principal` that the ledger stores, instead of `history`. Its turns
                run one at a time.
            deps: What this run's tools and instructions get as `ctx.deps`, instead of the runtime's. It is not stored.

        Returns:
            The run, once it has ended or is waiting.

        Raises:
            ModelError: The provider returned no reply. If the run is stored, the error has its `run_id`.
            ValueError: The stored run of `request` began with another prompt or in another conversation.
        """
        return run_sync(
            Runner(BLOCKING_IO, self, principal, deps=deps)
            .with_prompt(prompt, request, history, conversation_id)
            .execute_run()
        )

    async def arun(
        self,
        prompt: Prompt,
        *,
        principal: Principal = ANONYMOUS,
        request: str | None = None,
        history: History = None,
        conversation_id: str | None = None,
        deps: Any = None,
    ) -> Run[T]:
        """The async form of `run`."""
        return (
            await Runner(ASYNC_IO, self, principal, deps=deps)
            .with_prompt(prompt, request, history, conversation_id)
            .execute_run()
        )

    def stream(
        self,
        prompt: Prompt,
        *,
        principal: Principal = ANONYMOUS,
        request: str | None = None,
        history: History = None,
        conversation_id: str | None = None,
        deps: Any = None,
    ) -> Generator[Event]:
        """Like `run`, but yield each `Event` as it happens. The last has the `run`."""
        return iterate_sync(
            Runner(BLOCKING_IO, self, principal, deps=deps)
            .with_prompt(prompt, request, history, conversation_id)
            .stream_events()
        )

    def astream(
        self,
        prompt: Prompt,
        *,
        principal: Principal = ANONYMOUS,
        request: str | None = None,
        history: History = None,
        conversation_id: str | None = None,
        deps: Any = None,
    ) -> AsyncGenerator[Event]:
        """The async form of `stream`."""
        return (
            Runner(ASYNC_IO, self, principal, deps=deps)
            .with_prompt(prompt, request, history, conversation_id)
            .stream_events()
        )

    def resume(
        self, run_id: str, *, principal: Principal = ANONYMOUS, answer: str | None = None, deps: Any = None
    ) -> Run[T]:
        """Continue a stored run. One that has ended is only returned.

        Args:
            run_id: The run's `id`.
            principal: The user who started the run, with their current scopes.
            answer: The answer to the run's `question`. It is ignored if no question is open.
            deps: As for `run`.

        Returns:
            The run, once it has ended or is waiting.

        Raises:
            Rejected: `principal` has no such run.
            ModelError: The provider returned no reply.
        """
        return run_sync(Runner(BLOCKING_IO, self, principal, deps=deps).with_run_id(run_id, answer).execute_run())

    async def aresume(
        self, run_id: str, *, principal: Principal = ANONYMOUS, answer: str | None = None, deps: Any = None
    ) -> Run[T]:
        """The async form of `resume`."""
        return await Runner(ASYNC_IO, self, principal, deps=deps).with_run_id(run_id, answer).execute_run()

    def resume_stream(
        self, run_id: str, *, principal: Principal = ANONYMOUS, answer: str | None = None, deps: Any = None
    ) -> Generator[Event]:
        """Like `resume`, but yield each `Event` as it happens."""
        return iterate_sync(Runner(BLOCKING_IO, self, principal, deps=deps).with_run_id(run_id, answer).stream_events())

    def aresume_stream(
        self, run_id: str, *, principal: Principal = ANONYMOUS, answer: str | None = None, deps: Any = None
    ) -> AsyncGenerator[Event]:
        """The async form of `resume_stream`."""
        return Runner(ASYNC_IO, self, principal, deps=deps).with_run_id(run_id, answer).stream_events()

    def resume_ready_runs(self, *, deps: Any = None) -> list[Run[T]]:
        """Continue this agent's runs that wait for a write which has been approved, denied or has expired.

        Each continues with the scopes that its principal had when it began to wait. A run that raises is logged, and
        stays ready.

        Args:
            deps: As for `run`.

        Returns:
            The runs that this call advanced, each once it has ended or is waiting again.
        """
        return run_sync(resume_ready_runs(BLOCKING_IO, self, deps))

    async def aresume_ready_runs(self, *, deps: Any = None) -> list[Run[T]]:
        """The async form of `resume_ready_runs`."""
        return await resume_ready_runs(ASYNC_IO, self, deps)

    def get_messages(self, conversation_id: str, *, principal: Principal = ANONYMOUS) -> list[dict[str, Any]]:
        """Read a stored conversation.

        Args:
            conversation_id: As given to `run`.
            principal: The user whose conversation it is.

        Returns:
            All its messages, untrimmed, in the form of `run.messages`. Empty if `principal` has no such conversation.
        """
        return run_sync(self._get_messages(BLOCKING_IO, conversation_id, principal))

    async def aget_messages(self, conversation_id: str, *, principal: Principal = ANONYMOUS) -> list[dict[str, Any]]:
        """The async form of `get_messages`."""
        return await self._get_messages(ASYNC_IO, conversation_id, principal)

    async def _get_messages(self, io: IOBackend, conversation_id: str, principal: Principal) -> list[dict[str, Any]]:
        check_principal(principal)
        conversation = StoredConversation(io, AgentGraph(self).runtime.ledger, principal, conversation_id)
        return [message.to_json() for message in await conversation.load_all_messages()]

    def __repr__(self) -> str:
        return f"Agent(name={self.name!r})"


def _check_instructions(instructions: object) -> None:
    if not callable(instructions):
        check_type("instructions", instructions, str, "a string or a function of `ctx`")
        return
    try:
        signature(instructions, annotation_format=Format.FORWARDREF).bind("ctx")
    except TypeError as error:
        raise TypeError(f"`instructions` must be a string or a function of one parameter, `ctx`: {error}.") from None


def _check_positive(**budgets: float | None) -> None:
    for name, value in budgets.items():
        check_type(name, value, int | float | None, "a number")
        if value is not None and not value > 0:
            raise ValueError(f"`{name}` must be above 0, not {value!r}.")
