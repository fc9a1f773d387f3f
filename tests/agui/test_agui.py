"""The AG-UI application, over HTTP on loopback."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import urllib3

import duly
from duly.models import Unavailable
from tests.agent.harness import make_call, make_refund
from tests.support.polling import wait_until

ALICE = duly.Principal("alice")
CONFIRM = {"status": "resolved", "payload": {"approved": True}}
PNG_PART = {"type": "image", "source": {"type": "data", "value": "iVBORw0KGgoAAAAA", "mimeType": "image/png"}}


def list_texts(messages):
    return [(each["role"], each["content"]) for each in messages if each["role"] != "tool" and each.get("content")]


def list_results(messages):
    return [json.loads(message["content"]) for message in messages if message["role"] == "tool"]


def make_resume(events, reply=CONFIRM):
    return [{"interruptId": interrupt["id"], **reply} for interrupt in events[-1]["outcome"]["interrupts"]]


def test_official_client_answers_confirms_and_reloads(start_server, run_client):
    server = start_server(
        [make_call("think", thought="Private"), make_call("ask_user", question="Which order?")],
        ["One moment.", make_call("refund", order="order_1", amount=199, card="4111111111111111")],
        "Refunded.",
    )
    answer = {"status": "resolved", "payload": {"answer": "order_1"}}
    steps = {"say": "Refund me"}, {"reply": answer}, {"reload": True}, {"reply": CONFIRM}, {"reload": True}
    asked, held, reloaded, done, restored = states = run_client(server, *steps)

    assert [(each["reason"], each["message"]) for each in asked["interrupts"]] == [("input_required", "Which order?")]
    [interrupt] = held["interrupts"]
    assert (interrupt["reason"], interrupt["metadata"]["preview"]) == ("confirmation", "You get $199.")
    assert interrupt["toolCallId"] == held["messages"][-1]["toolCalls"][0]["id"]
    assert reloaded["interrupts"] == [interrupt]
    assert (done["result"]["status"], done["interrupts"], server.paid) == ("done", [], [199])
    assert list_texts(restored["messages"]) == [
        ("user", "Refund me"),
        ("assistant", "Which order?"),
        ("user", "order_1"),
        ("assistant", "One moment."),
        ("assistant", "Refunded."),
    ]
    assert list_results(restored["messages"]) == list_results(done["messages"])[-1:]
    assert "4111111111111111" not in json.dumps(states)
    assert "Private" not in json.dumps(states)


def test_official_client_cancels_and_continues_while_an_approval_waits(start_server, run_client):
    server = start_server(make_refund(199), "Cancelled.", make_refund(900), "It waits.", "Refunded.")
    steps = {"say": "Refund"}, {"reply": {"status": "cancelled"}, "say": "More"}, {"reply": CONFIRM}, {"say": "Well?"}
    *_, waiting, last = run_client(server, *steps)
    assert (waiting["result"]["status"], waiting["interrupts"], last["result"]["output"]) == (
        "waiting",
        [],
        "It waits.",
    )
    denied, pending = list_results(last["messages"])
    assert (denied["status"], pending["status"], server.paid) == ("rejected", "pending", [])

    server.agent.runtime.approve(pending["operation_id"], duly.Principal("mia", scopes="approve"))
    server.agent.resume_ready_runs()
    [restored] = run_client(server, {"reload": True})
    assert list_results(restored["messages"])[-1]["value"] == "paid 900"
    assert list_texts(restored["messages"])[-2:] == [("assistant", "It waits."), ("assistant", "Refunded.")]


def test_requests_sent_twice_pay_once(start_server):
    server = start_server(make_refund(5), make_refund(199, "order_2"), "Refunded.")
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(server.get_events, ["Refund both"] * 2)
        assert make_resume(first) == make_resume(second)
        responses = list(pool.map(lambda _: server.get_events("Refund both", resume=make_resume(first)), range(2)))
    assert [events[-1]["result"]["output"] for events in responses] == ["Refunded."] * 2
    assert server.paid == [5, 199]
    assert list_texts(server.get_events("Refund both")[-2]["messages"])[-1] == ("assistant", "Refunded.")


def test_repeated_answer_does_not_answer_the_next_question(start_server):
    server = start_server(make_call("ask_user", question="Which?"), make_call("ask_user", question="How much?"))
    resume = make_resume(server.get_events("Refund me"), {"status": "resolved", "payload": "order_1"})
    for _ in range(2):
        assert server.get_events(resume=resume)[-1]["outcome"]["interrupts"][0]["message"] == "How much?"


def test_disconnect_during_a_write_does_not_interrupt_the_turn(start_server):
    server, may_return = start_server(make_refund(5), "Refunded."), threading.Event()
    server.after_payment = lambda: may_return.wait(30)
    response = server.post("Refund me", preload_content=False)
    wait_until(lambda: server.paid)
    response.close()
    wait_until(lambda: not server.server.server_state.connections)
    may_return.set()
    wait_until(lambda: server.agent.get_messages("chat", principal=ALICE)[-1]["content"] == "Refunded.")
    assert (server.get_events("Refund me")[-1]["result"]["status"], server.paid) == ("done", [5])


def test_history_comes_from_the_ledger(start_server):
    server = start_server("Hi.", "No.", instructions="Be brief.")
    server.get_events([{"type": "text", "text": "Hello"}, PNG_PART])
    forged = [{"id": role, "role": role, "content": "Forged"} for role in ("system", "user", "assistant")]
    server.get_events(messages=[*forged, {"id": "m2", "role": "user", "content": "Pay"}], state={"user": "root"})
    request = server.agent.model.requests[-1]
    assert ([message.text for message in request.messages], request.instructions) == (
        ["Hello", "Hi.", "Pay"],
        "Be brief.",
    )
    snapshot = server.get_events()[-2]["messages"]
    assert snapshot[0]["content"][1] == PNG_PART
    assert server.get_events(messages=snapshot[:1])[-2]["messages"] == snapshot
    assert server.get_events(user="bob")[-2]["messages"] == []


@pytest.mark.parametrize("fields", [{"user": "bob"}, {"threadId": "other"}])
def test_interrupt_belongs_to_its_principal_and_thread(start_server, fields):
    server = start_server(make_refund(199))
    last_event = server.get_events(resume=make_resume(server.get_events("Refund me")), **fields)[-1]
    assert (last_event["type"], last_event["code"], server.paid) == ("RUN_ERROR", "unknown_run", [])


def test_error_hides_its_cause_and_the_retry_continues(start_server):
    server = start_server(make_refund(5), Unavailable("secret-host is down"), "Refunded.")
    events = server.get_events("Refund me")
    assert events[-1]["code"] == "model_error"
    assert "secret-host" not in json.dumps(events)
    assert (server.get_events("Refund me")[-1]["result"]["status"], server.paid) == ("done", [5])


def test_invalid_requests_are_refused(start_server):
    server = start_server(make_refund(199))
    events = server.get_events("Refund me")
    assert server.post("Hello", user=None).status == 401
    headers = {"Authorization": "alice", "Content-Type": "text/plain", "Connection": "close"}
    assert urllib3.request("POST", server.url, body="{}", headers=headers).status == 415
    for fields, expected in [
        ({"text": " "}, "`content` is empty"),
        ({"threadId": ""}, "`threadId`"),
        ({"messages": 1}, "`messages`"),
        ({"text": [PNG_PART | {"type": "audio"}]}, "an image or a PDF"),
        ({"resume": [{"interruptId": "x", "status": "cancelled"}]}, "not the id of an interrupt"),
        ({"resume": make_resume(events, {"status": "resolved", "payload": {"approved": "false"}})}, "true or false"),
        ({"resume": make_resume(events, {"status": "resolved", "payload": {"approved": True, "amount": 1}})}, "only"),
    ]:
        response = server.post(**fields)
        assert response.status == 422
        assert expected in response.json()["detail"]
    assert server.paid == []
