"""What the model receives of a tool's result."""

import pytest

import duly
from duly.testing import ScriptedModel
from tests.agent.harness import get_last_result, make_call

IMAGE = duly.Media.from_bytes(b"\x89PNG\r\n")


@pytest.mark.parametrize("declare", [duly.read, duly.write])
def test_media_in_result_is_attached(declare):
    @declare
    def take_screenshot():
        return {"title": "Home", "images": [IMAGE]}

    model = ScriptedModel([make_call("take_screenshot"), "Seen.", "Again."])
    agent = duly.Agent(model, tools=[take_screenshot])
    agent.run("And now?", history=agent.run("Look.").messages)
    result = get_last_result(model.requests[1])
    assert result["value"] == {"title": "Home", "images": [{"attachment": 1, "media_type": "image/png"}]}
    assert [request.messages[2].parts[1:] for request in model.requests[1:]] == [(IMAGE,)] * 2


def test_media_survives_wait_and_approval(ledger):
    @duly.read
    def take_screenshot():
        return IMAGE

    @duly.write(confirm=True)
    def print_label():
        return IMAGE

    model = ScriptedModel([[make_call("take_screenshot"), make_call("print_label")], "Seen."])
    alice = duly.Principal("alice")
    with duly.Runtime([take_screenshot, print_label], ledger) as runtime:
        run = duly.Agent(model, runtime=runtime).run("Go.", principal=alice)
        runtime.approve(run.outcomes[0].operation_id, by=alice)
        duly.Agent(model, runtime=runtime).resume(run.id, principal=alice)
    assert [message.parts[1:] for message in model.requests[1].messages[-2:]] == [(IMAGE,)] * 2


def test_unconvertible_write_result_is_reported_to_model():
    @duly.write
    def create_ticket():
        return {"id": 7, "handle": object()}

    model = ScriptedModel([make_call("create_ticket"), "Created."])
    duly.Agent(model, tools=[create_ticket]).run("Go.")
    result = get_last_result(model.requests[1])
    assert (result["status"], result["value"]["id"]) == ("success", 7)
    assert "has no JSON form" in result["value"]["handle"]
