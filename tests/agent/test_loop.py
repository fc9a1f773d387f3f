import json
import threading

import pytest
from pydantic import BaseModel

import duly
from duly.agent import Quote
from duly.models import Call, Message, Reply
from duly.testing import ScriptedModel
from tests.agent.harness import (
    FAILING_AMOUNT,
    REJECTED_AMOUNT,
    RUN_METHODS,
    UNKNOWN_AMOUNT,
    assert_calls_have_results,
    get_last_result,
    get_last_results,
    make_call,
    make_refund,
)
from tests.support.outcomes import get_error_codes
from tests.support.payments import ALICE, APPROVER

LOOKUP = make_call("look_up", order="order_1")


class Paid(BaseModel):
    amount: int


class Declined(BaseModel):
    reason: str


@pytest.mark.parametrize("method", RUN_METHODS)
def test_every_run_method_pays_once_and_answers(harness, method):
    agent = harness.make_agent(LOOKUP, make_refund(REJECTED_AMOUNT), [make_refund(199), make_refund(199)], "Refunded.")
    run = RUN_METHODS[method](agent, principal=ALICE)
    assert harness.paid == [199]
    assert (run.status, run.output, run.question, run.usage.requests) == ("done", "Refunded.", None, 4)
    assert [outcome.status for outcome in run.outcomes] == ["rejected", "success"]
    assert_calls_have_results(json.loads(json.dumps(run.messages)))


def test_read_only_run_creates_no_ledger(harness, tmp_path):
    for request in (None, "ticket-7"):
        run = harness.make_agent(LOOKUP, "It is broken.").run("What happened?", request=request)
        assert (run.status, run.outcomes) == ("done", [])
    assert harness.looked_up == ["order_1"] * 2
    assert list(tmp_path.iterdir()) == []


def test_agent_accepts_tools_without_runtime():
    @duly.read
    async def get_weather(city: str) -> str:
        return f"{city}: 晴"

    model = ScriptedModel([make_call("get_weather", city="上海"), "晴"])
    assert duly.Agent(model, tools=[get_weather], instructions="Be brief.").run("天气").output == "晴"
    assert get_last_result(model.requests[1]) == {"status": "success", "value": "上海: 晴"}
    assert (model.requests[0].instructions, model.requests[0].required) == ("Be brief.", False)


@pytest.mark.parametrize(
    ("writes", "status"),
    [
        ([make_refund(REJECTED_AMOUNT)], "failed"),
        ([make_refund(FAILING_AMOUNT)], "failed"),
        ([make_refund(UNKNOWN_AMOUNT)], "unsettled"),
        ([make_refund(REJECTED_AMOUNT), make_refund(20)], "done"),
        ([make_refund(20), make_refund(REJECTED_AMOUNT)], "failed"),
        ([make_refund(REJECTED_AMOUNT), make_refund(20, "order_2")], "failed"),
        ([make_refund(True), make_refund(20)], "done"),
        ([make_refund(True), make_refund(20, "order_2")], "failed"),
        ([make_refund(20, order=1), make_refund(20)], "done"),
        ([make_refund(20), make_refund(20, order=1)], "failed"),
        ([{"action": "refund", "arguments": "{"}], "failed"),
        ([{"action": "refund", "arguments": "{"}, make_refund(20)], "done"),
        ([make_refund(UNKNOWN_AMOUNT), make_refund(REJECTED_AMOUNT, "order_2")], "unsettled"),
        ([make_call("look_up"), make_call("no_such_tool")], "done"),
    ],
)
def test_status_comes_from_ledger_not_from_text(harness, writes, status):
    run = harness.make_agent(*writes, "All done!").run("Refund it", principal=ALICE)
    assert (run.status, run.output) == (status, "All done!")


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ([make_refund(REJECTED_AMOUNT), LOOKUP], "stopped"),
        ([make_refund(UNKNOWN_AMOUNT), LOOKUP], "unsettled"),
        ([make_refund(REJECTED_AMOUNT), make_refund(900, "order_2")], "waiting"),
        ([make_refund(UNKNOWN_AMOUNT), make_refund(900, "order_2")], "unsettled"),
    ],
)
def test_status_precedence(harness, script, status):
    assert harness.make_agent(*script, max_steps=2).run("Refund it", principal=ALICE).status == status


@pytest.mark.parametrize("options", [{}, {"resource": ()}, {"resource": "outbox"}], ids=str)
@pytest.mark.parametrize(
    ("replies", "status"),
    [
        ([[("bob@a.com", "bounce"), ("eve@a.com", "Hi")]], "failed"),
        ([[("bob@a.com", "bounce")], [("eve@a.com", "Hi")]], "failed"),
        ([[("bob@a.com", "bounce"), ("bob@a.com", "Hi")]], "failed"),
        ([[("bob@a.com", "Hi")], [("bob@a.com", "bounce")]], "failed"),
        ([[("bob@a.com", "bounce"), ("eve@a.com", "bounce")], [("eve@a.com", "Hi")]], "failed"),
        ([[("bob@a.com", None)], [("eve@a.com", "Hi")]], "failed"),
        ([[("bob@a.com", "bounce"), ("eve@a.com", "Hi")], [("Bob@a.com", "Hi")]], "done"),
        ([[("bob@a.com", None)], [("bob@a.com", "Hi")]], "done"),
        ([[(None, "Hi")], [("bob@a.com", "Hi")]], "done"),
    ],
)
def test_failed_write_needs_later_success_with_same_identifiers(options, replies, status):
    @duly.write(**options)
    def send_email(to: str, text: str):
        if text == "bounce":
            raise duly.Fail("bounced")

    script = [[make_call("send_email", to=to, text=text) for to, text in reply] for reply in replies]
    agent = duly.Agent(ScriptedModel([*script, "All sent."]), tools=[send_email])
    run = agent.run("Mail bob@a.com and eve@a.com")
    assert run.status == agent.resume(run.id).status == status


def test_independent_write_without_identifiers_does_not_hide_another_failure():
    @duly.write(resource=())
    def send_email(to: str) -> None:
        if to == "nobody":
            raise duly.Fail("bounced")

    model = ScriptedModel([make_call("send_email", to="nobody"), make_call("send_email", to="bob"), "Sent both."])
    assert duly.Agent(model, tools=[send_email]).run("Mail them").status == "failed"


@pytest.mark.parametrize("in_one_reply", [False, True])
@pytest.mark.parametrize("options", [{}, {"resource": "door:{door}"}], ids=str)
def test_lock_unlock_lock_is_not_done_while_unlocked(options, in_one_reply):
    effects = []

    @duly.write(**options)
    def lock(door: str):
        effects.append("lock")

    @duly.write(**options)
    def unlock(door: str):
        effects.append("unlock")

    calls = [make_call(name, door="front") for name in ("lock", "unlock", "lock")]
    model = ScriptedModel([*([calls] if in_one_reply else calls), calls[0], "Locked."])
    run = duly.Agent(model, tools=[lock, unlock]).run("Let the courier in")
    assert (run.status, effects) == ("failed", ["lock", "unlock"])


def test_agent_for_each_request_leaks_no_threads():
    @duly.write
    def close_ticket(number: int): ...

    def count_threads_after(numbers):
        for number in numbers:
            duly.Agent(ScriptedModel([make_call("close_ticket", number=number), "Ok."]), tools=[close_ticket]).run("Go")
        return threading.active_count()

    thread_count = count_threads_after(range(3))
    assert count_threads_after(range(3, 40)) <= thread_count + 2


def test_tool_result_has_status_codes_and_retryable(harness):
    agent = harness.make_agent(
        make_refund(FAILING_AMOUNT), make_refund(UNKNOWN_AMOUNT), make_refund(UNKNOWN_AMOUNT), "Unsure."
    )
    run = agent.run("Refund it", principal=ALICE)
    _, failed, unknown, repeated = agent.model.requests
    assert (
        get_last_result(failed)["status"],
        get_error_codes(get_last_result(failed)),
        get_last_result(failed)["retryable"],
    ) == ("failure", ["declined"], True)
    for request in (unknown, repeated):
        assert (get_last_result(request)["status"], get_last_result(request)["retryable"]) == ("unknown", False)
        assert "Do not retry" in get_last_result(request)["next"]
    assert harness.paid == [15]
    assert "secret-host" not in json.dumps(run.messages)


def test_tool_without_scope_is_not_offered_or_run(harness):
    agent = harness.make_agent(make_call("nope"), make_refund(20), "Sorry.", "Hello.")
    run = agent.run("Refund it")
    agent.run("Hi", principal=ALICE)
    first, second, third, fourth = agent.model.requests
    assert [action.name for action in first.actions] == ["look_up"]
    assert [action.name for action in fourth.actions] == ["look_up", "refund"]
    assert get_error_codes(get_last_result(second)) == ["unknown_action"] and "refund" not in second.messages[-1].text
    assert (get_error_codes(get_last_result(third)), harness.paid, run.status) == (["forbidden"], [], "failed")


def test_repeated_provider_call_ids_do_not_merge_writes(harness):
    def make_reply(amount):
        return Reply(
            Message("assistant", calls=(Call("call_0", "refund", json.dumps(make_refund(amount)["arguments"])),))
        )

    assert (
        harness.make_agent(make_reply(20), make_reply(30), "Done.").run("Refund twice", principal=ALICE).status
        == "done"
    )
    assert harness.paid == [20, 30]


@pytest.mark.parametrize("method", RUN_METHODS)
def test_truncated_reply_runs_nothing_and_is_not_output(harness, method):
    complete = Message("assistant", calls=(Call("1", "refund", '{"order": "order_1", "amount": 19}'),))
    truncated = [Reply(complete, finish="length"), Reply(Message("assistant", "I have ref"), finish="interrupted")]
    run = RUN_METHODS[method](harness.make_agent(*truncated, "I could not."), principal=ALICE)
    assert (harness.paid, run.output) == ([], "I could not.")
    assert_calls_have_results(run.messages)


def test_write_beside_unparsable_call_does_not_run(harness):
    agent = harness.make_agent(
        [{"action": "look_up", "arguments": '{"order": "ord'}, make_refund(20), LOOKUP], "Sorry."
    )
    agent.run("Refund it", principal=ALICE)
    assert [result["status"] for result in get_last_results(agent.model.requests[1], 3)] == [
        "rejected",
        "rejected",
        "success",
    ]
    assert harness.paid == []


def test_call_markup_runs_but_json_in_text_does_not(harness):
    markup = '<tool_call>{"name": "refund", "arguments": {"order": "order_1", "amount": %d}}</tool_call>'
    example = f"You could send {json.dumps(make_refund(40))} yourself."
    agent = harness.make_agent(markup % 20, "I will now: " + markup % 30, example)
    run = agent.run("Refund it", principal=ALICE)
    assert (harness.paid, run.output) == ([20], example)
    assert_calls_have_results(run.messages)


def test_scripted_json_text_is_parsed_as_call(harness):
    harness.make_agent(json.dumps(make_refund(20)), "Refunded.").run("Go", principal=ALICE)
    assert harness.paid == [20]


def test_model_without_tool_calling_calls_through_text(harness):
    texts = [f"Sure:\n```json\n{json.dumps(make_refund(20))}\n```", "<think>done?</think>Refunded."]
    run = harness.make_agent(*(Reply(Message("assistant", text), in_text=True) for text in texts)).run(
        "Go", principal=ALICE
    )
    assert (harness.paid, run.output) == ([20], "Refunded.")


@pytest.mark.parametrize(
    ("output", "names", "reply", "value"),
    [
        (Paid, ["final_Paid"], make_call("final_Paid", amount=1), Paid(amount=1)),
        (
            Paid | Declined,
            ["final_Paid", "final_Declined"],
            make_call("final_Declined", reason="x"),
            Declined(reason="x"),
        ),
        (Paid | str, ["final_Paid"], "Just words.", "Just words."),
        (Paid | str, ["final_Paid"], ["Here it is.", make_call("final_Paid", amount=1)], Paid(amount=1)),
        (int, ["final_int"], make_call("final_int", value=0), 0),
        (Paid | None, ["final_Paid", "final_None"], make_call("final_None", value=None), None),
        (list[int] | list[str], ["final_list_int", "final_list_str"], make_call("final_list_str", value=["a"]), ["a"]),
    ],
)
def test_each_output_type_has_own_action(output, names, reply, value):
    model = ScriptedModel([reply])
    run = duly.Agent(model, output=output).run("Go")
    assert [action.name for action in model.requests[0].actions] == names
    assert (run.status, run.output) == ("done", value)
    assert_calls_have_results(run.messages)


def test_output_beside_tool_calls_is_rejected(harness):
    early, late = make_call("final_Paid", amount=13), make_call("final_Declined", reason="forbidden_amount")
    agent = harness.make_agent([early, make_refund(REJECTED_AMOUNT), LOOKUP], late, output=Paid | Declined)
    assert agent.run("Refund it", principal=ALICE).output == Declined(reason="forbidden_amount")
    assert get_error_codes(get_last_results(agent.model.requests[1], 3)[0]) == ["not_alone"]
    assert [result["status"] for result in get_last_results(agent.model.requests[1], 3)] == [
        "rejected",
        "rejected",
        "success",
    ]


def test_multiple_invalid_and_text_outputs_are_rejected(harness):
    valid = make_call("final_Paid", amount=1)
    agent = harness.make_agent([valid, valid], make_call("final_Paid"), "I paid.", valid, output=Paid)
    assert agent.run("Go").output == Paid(amount=1)
    error_codes = [get_error_codes(get_last_result(request)) for request in agent.model.requests[1:]]
    assert error_codes == [["more_than_one"], ["missing_amount"], ["no_output"]]


def test_quote_may_match_tool_result_but_not_model_text(harness):
    class Finding(BaseModel):
        words: Quote

    invented, real = make_call("final_Finding", words="It was lost"), make_call("final_Finding", words="arrived broken")
    run = harness.make_agent(["It was lost", LOOKUP], invented, invented, real, output=Finding).run("Why?")
    assert run.output.words == "arrived broken"


def test_verifier_rejects_output_until_goal_is_met(harness):
    agent = harness.make_agent("I refunded it.", make_refund(20), "Now I have.")

    @agent.verify
    async def check_refunded(outcomes):
        if not any(outcome.status == "success" for outcome in outcomes):
            raise duly.Refuse("not_refunded", "No refund was made.")

    assert agent.run("Refund it", principal=ALICE).output == "Now I have."
    assert (get_error_codes(get_last_result(agent.model.requests[1])), harness.paid) == (["not_refunded"], [20])


def test_verifier_returning_false_rejects_output(harness):
    agent = harness.make_agent(*["No."] * 5, max_steps=5)
    agent.verify(lambda output: output == "Yes.")
    run = agent.run("Well?")
    assert (run.status, run.output, len(agent.model.requests)) == ("stopped", None, 5)


def test_thoughts_are_recorded_outside_output(harness):
    script = [
        make_call("think", thought="Look first.", title="Plan"),
        LOOKUP,
        make_call("analyze", analysis="Broken."),
        "Broken.",
    ]
    run = harness.make_agent(*script, reasoning=True).run("Why?")
    assert [(thought.action, thought.text, thought.title) for thought in run.thoughts] == [
        ("think", "Look first.", "Plan"),
        ("analyze", "Broken.", ""),
    ]
    assert (run.output, run.outcomes) == ("Broken.", [])


def test_builtin_actions_are_unknown_by_default(harness):
    agent = harness.make_agent([make_call("think", thought="x"), make_call("ask_user", question="y")], "Fine.")
    assert agent.run("Go").status == "done"
    assert list(map(get_error_codes, get_last_results(agent.model.requests[1], 2))) == [["unknown_action"]] * 2


@pytest.mark.parametrize(
    ("entry", "budget", "stopped_by", "requests"),
    [
        (LOOKUP, {"max_steps": 4}, "steps", 4),
        (LOOKUP, {}, "steps", 25),
        (LOOKUP, {"token_budget": 1}, "tokens", 1),
        (make_refund(REJECTED_AMOUNT), {}, "repetition", 3),
        (make_call("nope"), {}, "repetition", 3),
        (Reply(Message("assistant", "I ha"), finish="length"), {}, "repetition", 3),
    ],
)
def test_budget_stops_run(harness, entry, budget, stopped_by, requests):
    agent = harness.make_agent(*[entry] * 30, **budget)
    run = agent.run("Go", principal=ALICE)
    assert (run.status, run.stopped_by, run.output) == ("stopped", stopped_by, None)
    assert len(agent.model.requests) == requests
    assert_calls_have_results(run.messages)


def test_time_budget_stops_run(harness, monkeypatch):
    agent = harness.make_agent(*[LOOKUP] * 30, time_budget=25)
    monkeypatch.setattr("duly.agent.config.monotonic", lambda: 10 * len(agent.model.requests))
    run = agent.run("Go")
    assert (run.status, run.stopped_by, len(agent.model.requests)) == ("stopped", "time", 3)


def test_stream_yields_events_in_order(harness):
    agent = harness.make_agent(["Let me see.", LOOKUP], make_refund(900), "<think>hush</think>It is paid.")
    events = list(agent.stream("Refund it", principal=ALICE))
    assert [event.type for event in events] == ["text"] * 3 + ["proposal", "outcome"] * 2 + ["waiting", "end"]
    assert (events[5].proposal.action, events[6].outcome.status) == ("refund", "pending")
    harness.runtime.approve(events[6].outcome.operation_id, by=APPROVER)
    first, *texts, end = agent.resume_stream(events[-1].run.id, principal=ALICE)
    assert (first.outcome.status, end.run.status) == ("success", "done")
    assert len(texts) > 1 and "".join(event.text for event in texts) == "It is paid."


def test_stream_hides_call_markup_but_not_similar_text(harness):
    markup = '<tool_call>{"name": "look_up", "arguments": {"order": "o"}}</tool_call>'
    events = harness.make_agent(markup, "[1] is the source.").stream("Go")
    assert "".join(event.text for event in events) == "[1] is the source."


def test_stream_closed_at_proposal_runs_nothing(harness):
    events = harness.make_agent(make_refund(20)).stream("Refund it", principal=ALICE)
    assert next(events).type == "proposal"
    events.close()
    assert harness.paid == []


def test_long_result_is_truncated_with_marker():
    @duly.read
    def list_rows():
        return ["row"] * 1000

    model = ScriptedModel([make_call("list_rows"), "Ok."])
    duly.Agent(model, tools=[list_rows], longest_result=100).run("Go")
    value = get_last_result(model.requests[1])["value"]
    assert len(value) < 200 and "[cut: 5,901 of 6,001" in value


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [print]}, "@duly.read"),
        ({"max_steps": 0}, "max_steps"),
        ({"max_steps": None}, r"`max_steps`.* an integer"),
        ({"time_budget": "30s"}, r"`time_budget`.* a number"),
        ({"instructions": lambda: "Be brief."}, r"`instructions`.* a string"),
        ({"tools": duly.Runtime()}, r"`tools`.* a list"),
        ({"handoffs": duly.Agent()}, r"`handoffs`.* a list"),
        ({"runtime": []}, r"`runtime`.* a duly.Runtime"),
        ({"output": {"name": str}}, "A shape is a type"),
        ({"name": 'a"b'}, "name"),
        ({"summarize": True}, "context_tokens"),
        ({"handoffs": ["billing"]}, "`handoffs` must be an Agent"),
        ({"handoffs": [duly.Agent(name="a"), duly.Agent(name="a")]}, "transfer_to_a"),
        ({"tools": [print], "runtime": duly.Runtime()}, "only agents"),
    ],
)
def test_invalid_agent_option_is_named_in_error(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        duly.Agent("openai/any", **options)


def test_verifier_returning_empty_list_rejects_output(harness):
    agent = harness.make_agent("It is paid.", make_refund(20), "Now it is.")
    agent.verify(lambda outcomes: outcomes and outcomes[0].status == "success")
    assert (agent.run("Refund it", principal=ALICE).output, harness.paid) == ("Now it is.", [20])


def test_repeated_text_in_place_of_output_stops_run(harness):
    run = harness.make_agent(*["I cannot."] * 25, output=Paid).run("Refund it")
    assert (run.stopped_by, run.usage.requests) == ("repetition", 3)


type Answer = Paid | str
type OrText[T] = T | str
type Text = str
type Amounts = list[int]


@pytest.mark.parametrize(
    ("output", "names"),
    [
        (Answer, ["final_Paid"]),
        (Answer | Declined | Paid, ["final_Paid", "final_Declined"]),
        (OrText[Declined], ["final_Declined"]),
        (Amounts | Text, ["final_Amounts"]),
    ],
)
def test_type_alias_expands_like_its_union(output, names):
    model = ScriptedModel(["Which order?"])
    assert duly.Agent(model, output=output).run("Go").output == "Which order?"
    assert [action.name for action in model.requests[0].actions] == names


async def return_refusal_later():
    return duly.Refuse("not_refunded")


@pytest.mark.parametrize(
    ("verifier", "code"),
    [
        (lambda output: duly.Refuse("not_refunded"), "not_refunded"),
        (return_refusal_later, "not_refunded"),
        (lambda **arguments: duly.Refuse(f"got_{len(arguments)}"), "got_2"),
    ],
)
def test_verifier_returning_refuse_rejects_output(harness, verifier, code):
    agent = harness.make_agent("Refunded.", "Refunded.", max_steps=2)
    agent.verify(verifier)
    assert agent.run("Refund it").output is None
    assert get_error_codes(get_last_result(agent.model.requests[1])) == [code]


@pytest.mark.parametrize(
    ("verifier", "error"),
    [
        (lambda: ValueError("no refund"), ValueError),
        (lambda: duly.Refuse, TypeError),
        (lambda outcomes: filter(None, outcomes), TypeError),
    ],
)
def test_verifier_returning_exception_or_iterator_raises(harness, verifier, error):
    agent = harness.make_agent("Refunded.")
    agent.verify(verifier)
    with pytest.raises(error):
        agent.run("Refund it")


def yield_refusal(output):
    yield duly.Refuse("not_refunded")


@pytest.mark.parametrize("verifier", [yield_refusal, lambda outptu: None, lambda ctx: None, lambda *values: None])
def test_invalid_verifier_is_rejected_at_declaration(harness, verifier):
    with pytest.raises(TypeError, match="`output`, `outcomes` or both"):
        harness.make_agent().verify(verifier)


def test_stream_hides_reasoning_of_other_model_families(harness):
    events = harness.make_agent("<|inner_prefix|>Let me think.<|inner_suffix|>Which order?").stream("Go")
    assert "".join(event.text for event in events) == "Which order?"
