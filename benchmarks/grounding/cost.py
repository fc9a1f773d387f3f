"""The CPU time of grounding: for a step of an agent, and for large inputs."""

import json
import time

import duly
from duly.testing import ScriptedModel

ROUND_COUNT = 3


def get_address(index):
    return f"user{index}@example.com"


def measure_agent_step(step_count, grounded):
    """Each read takes an address from the result before it. The scripted model's own time is included."""

    @duly.read(grounded=["address"] if grounded else False)
    def get_manager(address: str):
        index = int(address.removeprefix("user").partition("@")[0])
        return {"manager": get_address(index + 1), "note": f"Employee number {index} joined last year."}

    replies = [
        duly.models.Reply(duly.models.Message("assistant", calls=(call,)))
        for index in range(step_count)
        for call in [duly.models.Call(f"call_{index}", "get_manager", json.dumps({"address": get_address(index)}))]
    ]
    agent = duly.Agent(ScriptedModel([*replies, "Done."]), tools=[get_manager], max_steps=step_count + 1)
    start = time.process_time()
    run = agent.run(f"Follow the managers of {get_address(0)}.")
    seconds = time.process_time() - start
    assert json.loads(run.messages[-2]["content"])["status"] == "success"
    return seconds / step_count


def measure_call(byte_count, value_count, is_in_fields):
    """Check `value_count` addresses from the end of one result, where they are fields or parts of a text."""

    @duly.write
    def invite_all(addresses: list[str]): ...

    row_count = byte_count // 100
    rows = [
        {"email": get_address(index), "note": f"Row {index:07} of the export, with the usual remarks in it."}
        for index in range(row_count)
    ]
    result = (
        json.dumps(rows)
        if is_in_fields
        else " ".join(f"Contact address: {row['email']}. {row['note']}" for row in rows)
    )
    messages = [{"role": "user", "content": "Invite them."}, {"role": "tool", "content": result}]
    addresses = [get_address(index) for index in range(row_count - value_count, row_count)]
    with duly.Runtime([invite_all]) as runtime:
        start = time.process_time()
        check = runtime.check(duly.Proposal("invite_all", {"addresses": addresses}), messages=messages)
        seconds = time.process_time() - start
    assert check.valid == is_in_fields
    return seconds


def get_best_time(measure, *arguments):
    return min(measure(*arguments) for _ in range(ROUND_COUNT))


def print_report():
    print("### CPU time\n\n| Steps of a run | A step | A step with a grounded argument |\n| --- | --- | --- |")
    for step_count in (100, 1000):
        cells = (f"{get_best_time(measure_agent_step, step_count, each) * 1e6:.0f} µs" for each in (False, True))
        print(f"| {step_count:,} | {' | '.join(cells)} |")
    print("\n| Result | Values in the call | Found in fields | Held, with their sources |\n| --- | --- | --- | --- |")
    for megabytes, value_count in ((1, 1), (10, 1), (10, 10_000)):
        cells = (f"{get_best_time(measure_call, megabytes * 10**6, value_count, each):.2f} s" for each in (True, False))
        print(f"| {megabytes} MB | {value_count:,} | {' | '.join(cells)} |")
