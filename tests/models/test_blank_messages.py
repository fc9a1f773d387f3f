"""The Messages API rejects a blank text block, so a blank prompt needs a placeholder."""

import pytest

import duly
from tests.support.provider_server import MockResponse, ProviderServer


@pytest.mark.parametrize("prompt", ["", " \n"])
def test_blank_prompt_is_a_user_turn_on_anthropic(prompt):
    reply = {"content": [{"type": "text", "text": "Hello"}], "stop_reason": "end_turn"}
    with ProviderServer() as server:
        server.set_responses(MockResponse(reply), MockResponse(reply))
        agent = duly.Agent(duly.Model("anthropic/claude-sonnet-5", base_url=server.url, api_key="key"))
        agent.run(prompt, history=agent.run(prompt).messages)
    first, second = (request.body["messages"] for request in server.received)
    assert first == [{"role": "user", "content": [{"type": "text", "text": "(empty message)"}]}]
    assert second == [*first, {"role": "assistant", "content": reply["content"]}, *first]
