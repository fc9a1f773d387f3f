"""Asked for the weather with no city, the agent asks which. The run waits, and resumes with the answer.

Run `python examples/weather.py`. The model is scripted, unless DULY_MODEL names a real one.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import duly
from duly.testing import ScriptedModel


@dataclass
class Weather:
    sky: str
    celsius: int


FORECASTS = {"北京": Weather("晴", 3), "上海": Weather("小雨", 9)}  # stands in for a weather service


@duly.read(grounded={"city": "user"})  # a city that the user has not named is rejected, and the model is told to ask
def get_weather(city: str) -> Weather:
    """Today's weather in a city, named in Chinese. Only for a city that the user has named: never guess one."""
    if city not in FORECASTS:
        raise duly.Fail("unknown_city", f"There are forecasts for {', '.join(FORECASTS)}.")
    return FORECASTS[city]


SCRIPT = [
    duly.Proposal("ask_user", {"question": "请问您想查哪个城市？"}),
    duly.Proposal("get_weather", {"city": "上海"}),
    "上海今天有小雨，气温 9 度。",
]
model = os.environ.get("DULY_MODEL") or ScriptedModel(SCRIPT)

directory = TemporaryDirectory()  # a real program keeps its ledger
runtime = duly.Runtime([get_weather], ledger=Path(directory.name, "ledger.db"))
agent = duly.Agent(model, runtime=runtime, ask_user=True, instructions="If you lack something, use ask_user.")


def main():
    print("User: 帮我查一下天气")
    run = agent.run("帮我查一下天气")
    if run.status == "waiting":  # the run is in the ledger now, so another process could resume it
        print(f"Agent ({run.status}): {run.question}")
        print("User: 上海")
        run = agent.resume(run.id, answer="上海")
    print(f"Agent ({run.status}): {run.output or run.question}")


if __name__ == "__main__":
    print("Model:", os.environ.get("DULY_MODEL") or "scripted (set DULY_MODEL for a real one)")
    with directory, runtime:
        main()
