"""Rules and the other hooks: their parameters, and the order in which they run."""

import pytest

import duly

HOOKS = ["rule", "approval", "verify", "compensate"]


def refund(order_id: str, amount: int, reason: str = "none given") -> None: ...


@pytest.mark.parametrize("hook", HOOKS)
def test_unknown_hook_parameter_is_an_error_at_declaration(hook):
    def check(order): ...

    with pytest.raises(TypeError, match=r"refund: .* `check` takes `order`, .* Did you mean `order_id`\?"):
        getattr(duly.write(refund), hook)(check)


@pytest.mark.parametrize("hook", ["rule", "approval", "verify"])
def test_only_compensation_takes_result(hook):
    with pytest.raises(TypeError, match="takes `result`, which the tool does not have"):
        getattr(duly.write(refund), hook)(lambda result: None)


@pytest.mark.parametrize("hook", HOOKS)
def test_generator_hook_is_rejected(hook):
    with pytest.raises(TypeError, match="is a generator"):
        getattr(duly.write(refund), hook)(lambda: (yield))


@pytest.mark.parametrize("hook", ["approval", "verify", "compensate"])
def test_read_accepts_only_rules(hook):
    with pytest.raises(TypeError, match=r"refund is a read.*@duly\.write"):
        getattr(duly.read(refund), hook)(lambda: None)


@pytest.mark.parametrize("hook", ["verify", "compensate"])
def test_second_hook_cannot_replace_the_first(hook):
    def first(): ...

    add = getattr(duly.write(refund), hook)
    assert add(first) is first
    with pytest.raises(TypeError, match=r"already has the .* `first`"):
        add(lambda: None)


def test_hooks_receive_named_arguments_and_earlier_facts():
    tool, received = duly.write(refund), []
    tool.rule(lambda amount, order_id: {"proposed": [order_id, amount]})
    tool.rule(lambda ctx: {"caller": ctx.principal.id, "request": ctx.request, "after": list(ctx.facts)})
    tool.approval(lambda **arguments: received.append(arguments))
    tool.verify(lambda ctx: ctx.facts)

    with duly.Runtime([tool]) as runtime:
        call = duly.Proposal("refund", {"order_id": "a", "amount": "5"})
        outcome = runtime.execute(call, request="r1", principal=duly.Principal("alice"))

    assert received == [{"order_id": "a", "amount": 5, "reason": "none given"}]
    assert outcome.evidence == {"proposed": ["a", 5], "caller": "alice", "request": "r1", "after": ["proposed"]}


def test_rules_stop_at_the_first_refusal():
    tool, later_rule_calls = duly.read(refund), []

    @tool.rule
    def check_owner():
        raise duly.Refuse("not_yours", "It is another customer's.")

    tool.rule(lambda: later_rule_calls.append("ran"))
    [error] = duly.Runtime([tool]).check(duly.Proposal("refund", {"order_id": "a", "amount": 5})).errors

    assert (error.code, error.message, later_rule_calls) == ("not_yours", "It is another customer's.", [])
