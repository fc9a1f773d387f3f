"""The share of a 20-step run's input that repeats the previous request's prefix: `python -m benchmarks.caching`

A loopback server plays a model that reasons and reads one order in each step. A request's repeated part is the bytes
at the start of its body that equal the previous body's, and bytes stand for tokens. The first request repeats nothing.
"""

import json
from bisect import bisect_left
from itertools import pairwise

import duly
from tests.models.fake_apis import FAKE_APIS, ReplySpec
from tests.support.provider_server import ProviderServer, make_sse_response

STEP_COUNT = 20
POLICY = "\n".join(
    f"Rule {number}: check the order and its payment before you promise a refund." for number in range(80)
)
SCENARIOS = {
    "no instructions": {},
    "6 kB of instructions": {"instructions": POLICY},
    "the same, trimmed": {"instructions": POLICY, "context_tokens": 8000},
}
MODELS = {
    "chat": "openai-chat/gpt-6.1-terra",
    "responses": "openai-responses/gpt-6.1-terra",
    "anthropic": "anthropic/claude-sonnet-5-5",
    "gemini": "gemini/gemini-3.8-flash",
}


@duly.read
def get_order(number: int) -> dict:
    """Return an order with its lines."""
    lines = [{"sku": f"S-{number}-{line}", "quantity": line + 1, "price": f"{number + line}.99"} for line in range(16)]
    return {"number": number, "status": "shipped", "lines": lines}


def record_requests(api: str, is_streamed: bool = False, **agent_options) -> list[bytes]:
    """Run an agent against a fake of `api`, and return the bodies that it sent."""
    replies = [
        ReplySpec(calls=[(f"call_{step}", "get_order", json.dumps({"number": step}))], has_reasoning=True)
        for step in range(STEP_COUNT - 1)
    ]

    def build_response(reply: ReplySpec):
        fake_api = FAKE_APIS[api]
        return make_sse_response(*fake_api.build_events(reply)) if is_streamed else fake_api.build_response(reply)

    with ProviderServer() as server:
        server.set_responses(*map(build_response, [*replies, ReplySpec("All have shipped.")]))
        model = duly.Model(MODELS[api], base_url=f"{server.url}/v1", api_key="loopback", proxy="")
        agent = duly.Agent(model, tools=[get_order], max_steps=STEP_COUNT, **agent_options)
        run = list(agent.stream("Check my orders."))[-1].run if is_streamed else agent.run("Check my orders.")
    assert (run.status, len(server.received)) == ("done", STEP_COUNT)
    return [request.raw for request in server.received]


def count_common_bytes(previous: bytes, body: bytes) -> int:
    return bisect_left(range(len(previous)), True, key=lambda index: not body.startswith(previous[: index + 1]))


def compute_repeated_share(bodies: list[bytes]) -> float:
    return sum(count_common_bytes(*pair) for pair in pairwise(bodies)) / sum(map(len, bodies))


def main() -> None:
    print(f"{'':22}" + "".join(f"{api:>11}" for api in MODELS) + f"{'trims':>7}")
    for name, options in SCENARIOS.items():
        runs = [record_requests(api, **options) for api in MODELS]
        trim_count = sum(len(body) < len(previous) for previous, body in pairwise(runs[0]))
        print(f"{name:22}" + "".join(f"{compute_repeated_share(bodies):11.1%}" for bodies in runs) + f"{trim_count:7}")


if __name__ == "__main__":
    main()
