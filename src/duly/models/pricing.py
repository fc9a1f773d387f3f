"""The cost of model requests, from the prices that `genai-prices` bundles. Nothing is fetched."""

import time
from collections.abc import Iterable
from datetime import UTC, datetime
from decimal import Decimal

import msgspec
lazy import genai_prices

from duly.models.providers import PROVIDER_ALIASES
from duly.models.types import NO_USAGE, Reply, Usage

# The id in `genai-prices` of each provider that it has prices for.
PRICE_PROVIDER_IDS = frozendict(
    {
        "openai": "openai",
        "openai-chat": "openai",
        "openai-responses": "openai",
        "azure": "azure",
        "azure-responses": "azure",
        "anthropic": "anthropic",
        "gemini": "google",
        "vertex": "google",
        "bedrock": "aws",
        "deepseek": "deepseek",
        "moonshot": "moonshotai",
        "zhipu": "zhipuai",
        "mistral": "mistral",
        "groq": "groq",
        "openrouter": "openrouter",
    }
)


class RequestUsage(msgspec.Struct, frozen=True, array_like=True):
    """The tokens of one model request. Each is priced separately, because a price can depend on its size and time.

    Attributes:
        model: The `provider/name` of the model that replied.
        usage: The token counts.
        replied_at: Seconds since the epoch.
    """

    model: str
    usage: Usage
    replied_at: int

    @classmethod
    def from_reply(cls, reply: Reply) -> RequestUsage:
        return cls(reply.model, reply.usage, int(time.time()))

    def compute_cost(self) -> Decimal | None:
        """Return the cost in US dollars, or None if the model has no known price."""
        prefix, _, model_id = self.model.partition("/")
        provider_id = PRICE_PROVIDER_IDS.get(PROVIDER_ALIASES.get(prefix.lower(), prefix.lower()))
        if provider_id is None:
            return None
        usage = self.usage
        # `genai-prices` raises for a part that exceeds its total, which a server's counts do not rule out.
        token_counts = genai_prices.Usage(
            input_tokens=max(usage.input_tokens, usage.cached_tokens + usage.cache_write_tokens),
            cache_read_tokens=usage.cached_tokens,
            cache_write_tokens=usage.cache_write_tokens,
            output_tokens=usage.output_tokens,
        )
        timestamp = datetime.fromtimestamp(self.replied_at, UTC)
        try:
            price = genai_prices.calc_price(
                token_counts, model_id, provider_id=provider_id, genai_request_timestamp=timestamp
            )
        except LookupError:
            return None
        return price.total_price


def has_price(model: str) -> bool:
    """Return whether the model named `provider/name` has a known price."""
    return RequestUsage(model, NO_USAGE, int(time.time())).compute_cost() is not None


def compute_cost(requests: Iterable[RequestUsage]) -> Decimal | None:
    """Return the total cost in US dollars, or None if any request's model has no known price."""
    total = Decimal(0)
    for request in requests:
        if (cost := request.compute_cost()) is None:
            return None
        total += cost
    return total


def sum_usage_by_model(requests: Iterable[RequestUsage]) -> dict[str, Usage]:
    totals: dict[str, Usage] = {}
    for request in requests:
        totals[request.model] = totals.get(request.model, NO_USAGE) + request.usage
    return totals


def describe_cost(cost: Decimal, usage: Usage) -> str:
    return f"Cost: {format_cost(cost)} for {usage.total_tokens:,} tokens."


def format_cost(cost: Decimal) -> str:
    """Format US dollars with at least two decimals and two significant digits."""
    return f"${cost:,.{max(2, 1 - cost.adjusted()) if cost else 2}f}"
