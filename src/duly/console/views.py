"""The request handlers of authenticated pages."""

from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from duly.concurrency import ASYNC_IO
from duly.console.auth import User
from duly.console.cards import load_card
from duly.console.parameters import get_parameter, parse_choice, parse_cursor, parse_day, parse_form, parse_timestamp
from duly.console.rendering import add_query, build_timeline, make_mask, render_template
from duly.console.reviews import REVIEW_ACTIONS, Feedback, FeedbackStore, submit_review
from duly.console.rollout import change_pause, load_decisions, load_pauses
from duly.console.search import MATCH_MODES, STATUS_FILTERS, SearchQuery, search_operations
from duly.console.statistics import DAY, PERIODS, Chart, HistogramCache
from duly.core import Rejected
from duly.ledger import Transaction, operations, runs, search
from duly.ledger.search import MAX_CURSOR, MIN_CURSOR, Cursor
from duly.runtime import Runtime

type TemplateContext = dict[str, Any]

INBOX_PAGE_SIZE, TENANT_PAGE_SIZE = 20, 50
MAX_INBOX_COUNT = 100
TOOL_SAMPLE_ROWS = 300  # the tool filter offers the tools of this many recent operations
FILTER_PARAMETERS = (
    "q", "match", "status", "tool", "requester", "resource", "since", "until", "request_of", "start", "end",
)  # fmt: skip


class Views:
    """One handler for each page.

    Args:
        runtime: The runtime whose ledger is shown.
        on_change: Called after a review or a change of pauses, which may have unblocked an approved write.
    """

    def __init__(self, runtime: Runtime, on_change: Callable[[], None]) -> None:
        self._runtime, self._on_change = runtime, on_change
        self._feedback = FeedbackStore()
        self._histogram_caches: dict[tuple[str, str], HistogramCache] = {}

    async def _render_page(
        self, template: str, user: User, load_context: Callable[[Transaction], TemplateContext], status_code: int = 200
    ) -> Response:
        """Render `template` with the variables from `load_context` and those of the shared layout."""

        def load_full_context(transaction: Transaction) -> TemplateContext:
            inbox_count = search.count_awaiting_review(transaction, user.tenant, user.requester_filter, MAX_INBOX_COUNT)
            return {"now": transaction.now, "inbox_count": inbox_count} | load_context(transaction)

        return render_template(
            template,
            status_code,
            user=user,
            max_inbox_count=MAX_INBOX_COUNT,
            **await self._runtime.ledger.read(ASYNC_IO, load_full_context),
        )

    async def show_inbox(self, request: Request, user: User) -> Response:
        cursor, registry = parse_cursor(request), self._runtime.executor.registry

        def load_context(transaction: Transaction) -> TemplateContext:
            rows = search.list_awaiting_review(
                transaction, user.tenant, user.requester_filter, cursor or MIN_CURSOR, INBOX_PAGE_SIZE + 1
            )
            page = rows[:INBOX_PAGE_SIZE]
            suggest_tenants = user.any_tenant and not rows
            return {
                "cards": [
                    load_card(transaction, registry, user, operation, {})
                    for operation in page
                    if not operation.is_overdue(transaction.now)
                ],
                "next_cursor": Cursor.from_operation(page[-1]) if len(rows) > len(page) else None,
                "cursor": cursor,
                "has_other_tenants": suggest_tenants
                and any(tenant != user.tenant for tenant in search.iter_tenants(transaction)),
            }

        return await self._render_page("inbox", user, load_context)

    async def list_operations(self, request: Request, user: User) -> Response:
        cursor, start, end = parse_cursor(request), parse_timestamp(request, "start"), parse_timestamp(request, "end")
        first_day, last_day = parse_day(request, "since"), parse_day(request, "until")
        upper_bounds = [bound for bound in (end, None if last_day is None else last_day + DAY) if bound is not None]
        query = SearchQuery(
            text=(get_parameter(request, "q") or "").strip(),
            match_mode=parse_choice(request, "match", MATCH_MODES) or "words",
            requester=(get_parameter(request, "requester") or "").strip(),
            resource=(get_parameter(request, "resource") or "").strip(),
            status=parse_choice(request, "status", STATUS_FILTERS),
            tool_name=get_parameter(request, "tool"),
            request_of=get_parameter(request, "request_of"),
            start=max(start or 0, first_day or 0, MIN_CURSOR.created_at),
            before=cursor or min(map(Cursor, upper_bounds), default=MAX_CURSOR),
            is_continuation=bool(get_parameter(request, "continued")),
        )
        filters = {name: get_parameter(request, name) or "" for name in FILTER_PARAMETERS}

        def load_context(transaction: Transaction) -> TemplateContext:
            return {
                "result": search_operations(transaction, user, query),
                "tool_names": self._list_tool_names(transaction, user, query.tool_name),
                "statuses": STATUS_FILTERS,
                "match_modes": MATCH_MODES,
                "filters": filters,
                "start": start,
                "end": end,
                "is_first_page": cursor is None,
            }

        return await self._render_page("operations", user, load_context)

    def _list_tool_names(self, transaction: Transaction, user: User, selected: str | None = None) -> list[str]:
        declared = [name for name, tool in self._runtime.tools.items() if tool.writes]
        recent = search.list_recent_actions(transaction, user.tenant, user.requester_filter, TOOL_SAMPLE_ROWS)
        return sorted({*declared, *recent, *filter(None, [selected])})

    async def show_operation(self, request: Request, user: User) -> Response:
        operation_id, registry = request.path_params["id"], self._runtime.executor.registry
        user = await self._select_tenant(user, operation_id)
        feedback = self._feedback.pop(get_parameter(request, "feedback") or "", user, operation_id)

        def load_context(transaction: Transaction) -> TemplateContext:
            operation = operations.apply_timeouts(user.get_operation(transaction, operation_id), transaction.now)
            card, mask = load_card(transaction, registry, user, operation, feedback.form), make_mask(operation)
            events = operations.list_events(transaction, operation_id)
            return {
                "card": card,
                "events": [event._replace(codes=mask(event.codes)) for event in events],
                "timeline": build_timeline(card.operation, events),
                "run": runs.get_run_by_request(transaction, operation.tenant, operation.principal, operation.request),
                "feedback": feedback,
            }

        return await self._render_page("operation", user, load_context, feedback.status_code)

    async def review_operation(self, request: Request, user: User) -> Response:
        operation_id, action = request.path_params["id"], request.path_params["action"]
        if action not in REVIEW_ACTIONS:
            raise HTTPException(404)
        user, form = await self._select_tenant(user, operation_id), await parse_form(request)
        try:
            feedback = await submit_review(self._runtime, user, operation_id, action, form)
            self._on_change()
        except operations.NoSuchOperation:
            raise
        except Rejected as rejection:
            feedback = Feedback(form, rejection.errors)
        # A refusal redirects too, so that the browser's history has no POST to resubmit. The target is not the inbox,
        # where the second click of a double click would hit the next card; the inbox's script submits in place.
        query = f"?feedback={self._feedback.add(feedback, user, operation_id)}" if feedback != Feedback() else ""
        return RedirectResponse(f"/operations/{operation_id}{query}", 303)

    async def _select_tenant(self, user: User, operation_id: str) -> User:
        """Return `user` in the operation's tenant, if they may see every tenant."""
        if not user.any_tenant:
            return user
        operation = await self._runtime.ledger.read(
            ASYNC_IO, lambda transaction: operations.get_operation(transaction, operation_id)
        )
        return user.switch_tenant(operation.tenant)

    async def show_outcomes(self, request: Request, user: User) -> Response:
        if user.requester_filter:
            raise HTTPException(403, "The chart counts everyone’s operations. It needs the scope approve or audit.")
        period_key, tool_name = parse_choice(request, "period", PERIODS) or "day", get_parameter(request, "tool")
        period = PERIODS[period_key]
        cache = self._histogram_caches.setdefault((user.tenant, period_key), HistogramCache(user.tenant, period))

        def load_context(transaction: Transaction) -> TemplateContext:
            chart = Chart(period, cache.get_histogram(transaction), tool_name)
            return {"chart": chart, "periods": PERIODS, "period_key": period_key, "tool_name": tool_name}

        return await self._render_page("outcomes", user, load_context)

    async def list_decisions(self, request: Request, user: User) -> Response:
        mode, before = parse_choice(request, "mode", ("enforced", "observed")), get_parameter(request, "before") or ""
        filters = {"tool": get_parameter(request, "tool"), "code": get_parameter(request, "code")}

        def load_context(transaction: Transaction) -> TemplateContext:
            observed = None if mode is None else mode == "observed"
            context = load_decisions(transaction, user, before=before, observed=observed, **filters)
            return context | {"filters": filters | {"mode": mode}, "is_first_page": not before}

        return await self._render_page("decisions", user, load_context)

    async def list_pauses(self, request: Request, user: User) -> Response:
        if user.requester_filter:
            raise HTTPException(403, "This page needs the scope approve or audit.")

        def load_context(transaction: Transaction) -> TemplateContext:
            return load_pauses(transaction, user) | {"tool_names": self._list_tool_names(transaction, user)}

        return await self._render_page("pauses", user, load_context)

    async def change_pause(self, request: Request, user: User) -> Response:
        await self._runtime.ledger.write(ASYNC_IO, partial(change_pause, user, await parse_form(request)))
        self._on_change()
        return RedirectResponse(add_query("/pauses", user), 303)

    async def list_tenants(self, request: Request, user: User) -> Response:
        after = get_parameter(request, "after") or ""

        def load_context(transaction: Transaction) -> TemplateContext:
            names = list(islice(search.iter_tenants(transaction, after), TENANT_PAGE_SIZE + 1))
            page = names[:TENANT_PAGE_SIZE]
            counts = {name: search.count_awaiting_review(transaction, name, None, MAX_INBOX_COUNT) for name in page}
            return {"inbox_counts": counts, "next_cursor": page[-1] if len(names) > len(page) else None}

        return await self._render_page("tenants", user, load_context)
