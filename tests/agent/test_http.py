import asyncio

import duly
from benchmarks.contenders.workloads import Invoice, get_expected_total, make_invoice, make_tools
from benchmarks.stub import Answer, Steps, run_stub_server


def make_model(url):
    return duly.Model("openai-chat/stub", base_url=url, api_key="none")


def test_agent_sends_tool_results_over_http_in_every_run_method():
    async def get_final_run(events):
        return [event async for event in events][-1].run

    with run_stub_server(Steps(4)) as url:
        agent = duly.Agent(make_model(url), tools=map(duly.read, make_tools()))
        runs = [agent.run("Go"), list(agent.stream("Go"))[-1].run]
        runs += [asyncio.run(agent.arun("Go")), asyncio.run(get_final_run(agent.astream("Go")))]
    assert [run.output for run in runs] == [get_expected_total(4)] * 4


def test_large_object_streams_over_http_item_by_item():
    with run_stub_server(Answer(make_invoice(500))) as url:
        *partials, last = duly.stream(Invoice, "Go", model=make_model(url))
    assert last.model_dump() == make_invoice(500)
    assert {len(partial.get("items", ())) for partial in partials} == set(range(501))
