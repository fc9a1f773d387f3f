import json
import os
import socket
import subprocess
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest
import urllib3
import uvicorn
from fastapi import FastAPI

import duly
from duly.testing import ScriptedModel
from tests.support.requirements import skip_or_fail


class ChatServer:
    """An agent mounted in FastAPI on loopback. `refund` needs a confirmation from 100, and approval from 500."""

    def __init__(self, script, **options):
        self.paid, self.after_payment = [], lambda: None

        @duly.write(resource="order:{order}", sensitive="card", confirm=lambda amount: amount >= 100)
        def refund(order: str, amount: int, card: str = "") -> str:
            """Refund an order."""
            self.paid.append(amount)
            self.after_payment()
            return f"paid {amount} {card}".strip()

        refund.preview(lambda amount: f"You get ${amount}.")
        refund.approval(lambda amount: amount >= 500)
        self.agent = duly.Agent(ScriptedModel(script), tools=[refund], ask_user=True, reasoning=True, **options)
        app = FastAPI()
        app.mount("/chat", duly.agui.create_app(self.agent, authenticate=self.authenticate))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}/chat/"
        self.server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        self._thread = threading.Thread(target=self.server.run, args=([self._listener],))
        self._thread.start()

    @staticmethod
    def authenticate(request):
        name = request.headers.get("authorization")
        return name and duly.Principal(name, scopes="approve")

    def close(self):
        self.server.should_exit = True
        self._thread.join()
        self._listener.close()
        self.agent.runtime.close()

    def post(self, text=None, *, user="alice", preload_content=True, **fields):
        messages = [{"id": "m1", "role": "user", "content": text}] if text is not None else []
        body = {"threadId": "chat", "runId": os.urandom(4).hex(), "messages": messages, **fields}
        headers = {"Connection": "close"} | ({"Authorization": user} if user else {})
        return urllib3.request("POST", self.url, json=body, headers=headers, preload_content=preload_content)

    def get_events(self, text=None, **fields):
        response = self.post(text, **fields)
        assert response.status == 200, response.data
        return [json.loads(line.removeprefix("data: ")) for line in response.data.decode().split("\n\n") if line]


@pytest.fixture
def start_server():
    with ExitStack() as stack:

        def start(*script, **options):
            server = ChatServer(script, **options)
            stack.callback(server.close)
            return server

        yield start


@pytest.fixture
def run_client():
    """Return a function that runs steps in the official client, and returns the client's state after each."""
    directory = Path(os.environ.get("DULY_AGUI_TOOLS") or Path.home() / ".cache/duly/agui")
    if not (directory / "installed").exists():
        skip_or_fail("the AG-UI client is not installed: run .ci/agui")

    def run_steps(server, *steps):
        script = Path(__file__).with_name("client.mjs")
        command = [directory / "node/bin/node", script, directory, server.url, json.dumps(steps)]
        process = subprocess.run(command, capture_output=True, text=True)
        assert (process.returncode, process.stderr) == (0, "")
        return json.loads(process.stdout)

    return run_steps
