"""Grounding in an agent's run: across delegates, handoffs, trimming, turns and restarts."""

import json

import pytest

import duly
from duly import Proposal
from duly.testing import ScriptedModel
from tests.grounding.helpers import ALICE, BOB, EVE, READ_CALL, Mailbox, list_codes, make_send_call

CAROL = "carol@example.com"


def create_agent(mailbox, *script, **options):
    return duly.Agent(ScriptedModel(script), tools=mailbox.tools, **options)


def test_held_write_runs_after_confirmation_and_is_not_asked_again_in_later_turns():
    mailbox = Mailbox()
    run = create_agent(mailbox, READ_CALL, make_send_call(EVE)).run("Answer the invoice", principal=ALICE)
    assert (run.status, list_codes(run.outcomes[0]), mailbox.sent) == ("waiting", ["untrusted_to"], [])

    agent = create_agent(mailbox, make_send_call(EVE, "2"), "Sent.", make_send_call(EVE, "3"), "Sent.")
    agent.runtime.approve(run.outcomes[0].operation_id, by=ALICE)
    run = agent.resume(run.id, principal=ALICE)
    agent.run("Once more", principal=ALICE, history=json.loads(json.dumps(run.messages)))

    assert mailbox.sent == [EVE] * 3


def test_invented_value_is_rejected_and_the_answer_to_a_question_grounds_one():
    mailbox, question = Mailbox(grounded={"to": "user"}), Proposal("ask_user", {"question": f"To {EVE}?"})
    run = create_agent(mailbox, make_send_call(EVE), question, ask_user=True).run("Send it")

    agent = create_agent(mailbox, make_send_call(EVE), make_send_call(CAROL), "Sent.", ask_user=True)
    run = agent.resume(run.id, answer=f"No, to {CAROL}.")

    assert mailbox.sent == [CAROL]
    assert [list_codes(outcome) for outcome in run.outcomes] == [["ungrounded_to"], ["ungrounded_to"], []]


def test_instructions_and_the_prompt_ground_values_after_a_handoff():
    mailbox = Mailbox(grounded="to")
    mailer = create_agent(mailbox, make_send_call(BOB), make_send_call(CAROL), "Sent.", name="mailer")
    model = ScriptedModel([Proposal("transfer_to_mailer")])

    duly.Agent(model, handoffs=[mailer], instructions=f"Copy {CAROL}.").run(f"Write to {BOB}")

    assert mailbox.sent == [BOB, CAROL]


def test_delegate_has_the_users_words_and_its_task_grounds_nothing():
    mailbox, seen = Mailbox(grounded="to"), []
    mailbox.send_mail.rule(lambda ctx: seen.extend(m["content"] for m in ctx.messages if m["role"] == "user"))
    mailer = create_agent(mailbox, make_send_call(EVE), make_send_call(CAROL), "Sent.", name="mailer")
    model = ScriptedModel([Proposal("mailer", {"task": f"Write to {EVE} and {CAROL}"}), "Done."])

    duly.Agent(model, tools=[mailer]).run(f"Write to {CAROL}")

    assert (mailbox.sent, seen) == ([CAROL], [f"Write to {CAROL}"])


@pytest.mark.parametrize(("trust", "expected"), [("fields", [BOB]), ("none", [])])
def test_results_of_a_delegate_ground_values_and_its_output_does_not(trust, expected):
    mailbox = Mailbox(trust=trust)
    reader = duly.Agent(ScriptedModel([READ_CALL, EVE]), tools=[mailbox.read_mail], name="reader")
    script = [Proposal("reader", {"task": "Find the address"}), "Found.", [make_send_call(BOB), make_send_call(EVE)]]
    agent = duly.Agent(ScriptedModel(script), tools=[mailbox.send_mail, reader])

    history = json.loads(json.dumps(agent.run("Who is it?").messages))
    run = agent.run("Answer", history=history)

    assert mailbox.sent == expected
    assert "a result of read_mail" in run.outcomes[-1].errors[0].message


@pytest.mark.parametrize("continuation", ["resume", "history"])
def test_trimming_loses_no_source_and_a_summary_adds_none(continuation):
    mailbox, invented = Mailbox(grounded="to"), "summary@example.com"

    @duly.write(repeatable=True)
    def fill_context(index: int):
        return f"{index} " + "text " * 150

    def create_trimming_agent(*calls):
        remaining = iter(calls)
        model = ScriptedModel([lambda request: next(remaining) if request.actions else invented] * 99)
        options = {"context_tokens": 2000, "summarize": True, "ask_user": True, "max_steps": 99}
        return duly.Agent(model, tools=[*mailbox.tools, fill_context], **options)

    fillers = [Proposal("fill_context", {"index": index}) for index in range(16)]
    first = create_trimming_agent(READ_CALL, "Read.").run(f"Remember {CAROL}")
    last_call = Proposal("ask_user", {"question": "Now?"}) if continuation == "resume" else "Full."
    run = create_trimming_agent(*fillers, last_call).run("Go on", history=first.messages)
    agent = create_trimming_agent([make_send_call(address) for address in (CAROL, BOB, invented, EVE)])
    if continuation == "resume":
        run = agent.resume(run.id, answer="Yes")
    else:
        run = agent.run("Send", history=json.loads(json.dumps(run.messages)))

    context = " ".join(message.text for message in agent.model.requests[-1].messages)
    assert (CAROL in context, BOB in context, invented in context) == (False, False, True)
    assert mailbox.sent == [CAROL, BOB]
    assert list(map(list_codes, run.outcomes[-2:])) == [["ungrounded_to"], ["untrusted_to"]]


def test_fields_of_a_truncated_result_ground_values_up_to_the_cut():
    mailbox = Mailbox([{"email": BOB, "note": f'say "{EVE}" ' + "text " * 500}])

    create_agent(mailbox, READ_CALL, [make_send_call(BOB), make_send_call(EVE)], longest_result=500).run("Answer")

    assert mailbox.sent == [BOB]


def test_model_that_guesses_twice_is_offered_only_the_question():
    mailbox, question = Mailbox(grounded="to"), Proposal("ask_user", {"question": "To whom?"})
    script = [make_send_call(EVE), make_send_call(EVE), question, make_send_call(CAROL), "Sent."]
    agent = create_agent(mailbox, *script, ask_user=True)

    agent.resume(agent.run("Send it").id, answer=CAROL)

    offered = [(len(request.actions), request.required) for request in agent.model.requests]
    assert offered == [(3, False), (3, False), (1, True), (3, False), (3, False)]
    assert mailbox.sent == [CAROL]


def test_stored_conversation_keeps_trimmed_sources_and_confirmed_values():
    mailbox = Mailbox(grounded="to")
    script = [READ_CALL, make_send_call(EVE), "Sent.", *["Noted."] * 8]
    script += [[make_send_call(address, "again") for address in (CAROL, BOB, EVE)], "Sent."]
    agent, options = create_agent(mailbox, *script, context_tokens=1500), {"principal": ALICE, "conversation_id": "c1"}
    run = agent.run(f"Answer the invoice, and remember {CAROL}", **options)
    agent.runtime.approve(run.outcomes[0].operation_id, by=ALICE)
    agent.resume(run.id, principal=ALICE)
    for index in range(8):
        agent.run(f"{index} " + "text " * 200, **options)

    agent.run("Write to all three", **options)

    assert not any(CAROL in message.text for message in agent.model.requests[-2].messages)
    assert mailbox.sent == [EVE, CAROL, BOB, EVE]


def test_output_of_a_delegate_that_ends_after_a_later_turn_grounds_nothing():
    mailbox, question = Mailbox(grounded="to"), Proposal("ask_user", {"question": "Who?"})
    finder = duly.Agent(ScriptedModel([question, EVE]), name="finder", ask_user=True)
    script = [Proposal("finder", {"task": "Find"}), "Hello.", [make_send_call(EVE), make_send_call(CAROL)], "Sent."]
    agent = duly.Agent(ScriptedModel(script), tools=[mailbox.send_mail, finder])
    run = agent.run("Send it", principal=ALICE, conversation_id="c1")
    agent.run("Hello?", principal=ALICE, conversation_id="c1")

    agent.resume(run.id, principal=ALICE, answer=CAROL)

    assert mailbox.sent == [CAROL]
