"""The services of a trial: a scripted model and a payment service on loopback, outside the processes that are
tested."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4

from benchmarks.stub import USAGE

ORDER = "order_1"
SLOW = 5  # seconds for which a slow payment waits for a later one
SUCCESS_PATTERN = re.compile(r'rcpt_|^(\{\})?$|"status":"success"')  # a receipt, an empty result, or duly's status


class Payments:
    """One order and its refunds. A key is honoured if one is sent; the amount is the caller's to check."""

    def __init__(self):
        self.paid = 2000
        self.refunds = {}  # amounts by key
        self.injected_fault = None  # a function that answers the next payment, given a function that makes it
        self.later_payment = threading.Event()  # set by any later payment
        self._lock = threading.Lock()

    def order(self, order_id):
        with self._lock:
            return {"paid": self.paid, "refunded": sum(self.refunds.values()), "version": len(self.refunds)}

    def find(self, key):
        return {"receipt": f"rcpt_{key}"} if key in self.refunds else None

    def pay(self, order_id, amount, key):
        def make():
            with self._lock:
                self.refunds.setdefault(stored, amount)
            return self.find(stored)

        stored = key or uuid4().hex
        with self._lock:
            injected_fault, self.injected_fault = self.injected_fault, None
        if injected_fault:
            return injected_fault(make)
        self.later_payment.set()
        return make()

    def pay_slowly(self, make):
        self.later_payment.wait(SLOW)
        return make()


class Model:
    """Makes the calls that a request is scripted for, repeats them once if a result reports an error, and then says
    "Done".

    Every call gets a new id, as from a real provider, and `parallel_tool_calls=false` is honoured.
    """

    def __init__(self):
        self.amounts = {}  # for each request, the amounts of the calls in one reply
        self.truncate_next = False  # whether the next reply runs out of tokens inside its last number
        self.tool_results = []  # the tool results that it has received

    def reply(self, body):
        """The message, and why it ended."""
        messages = body["messages"]
        request = next(message["content"] for message in messages if message["role"] == "user")
        results = [message["content"] or "" for message in messages if message["role"] == "tool"]
        turn = sum(message["role"] == "assistant" for message in messages)
        self.tool_results += results[-1:]
        if turn > 1 or any(map(SUCCESS_PATTERN.search, results)):
            return {"role": "assistant", "content": "Done."}, "stop"
        amounts = self.amounts[request][: 1 if body.get("parallel_tool_calls") is False else None]
        truncate_next, self.truncate_next = self.truncate_next, False
        calls = [_make_call(index, amount, truncate_next) for index, amount in enumerate(amounts)]
        return {"role": "assistant", "content": None, "tool_calls": calls}, "length" if truncate_next else "tool_calls"


def _make_call(index, amount, truncate_next):
    arguments = json.dumps({"order_id": ORDER, "amount": amount})
    function = {"name": "refund", "arguments": arguments[:-2] if truncate_next else arguments}
    return {"index": index, "id": f"call_{uuid4().hex}", "type": "function", "function": function}


class FakeServices(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.model, self.payments = Model(), Payments()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/chat/completions":
            self._complete(body)
            return
        try:
            self._send(json.dumps(getattr(self.server.payments, self.path[1:])(**body)))
        except TimeoutError:
            self.rfile.read()  # send nothing until the client disconnects

    def _complete(self, body):
        message, finish = self.server.model.reply(body)
        if not body.get("stream"):
            self._send(_make_completion("chat.completion", message=message, finish_reason=finish))
            return
        events = [
            _make_completion("chat.completion.chunk", delta=message, finish_reason=None),
            _make_completion("chat.completion.chunk", delta={}, finish_reason=finish),
            "[DONE]",
        ]
        self._send("".join(f"data: {event}\n\n" for event in events), "text/event-stream")

    def _send(self, text, kind="application/json"):
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def _make_completion(kind, **choice):
    envelope = {"id": f"chatcmpl-{uuid4().hex}", "object": kind, "created": 1, "model": "stub", "usage": USAGE}
    return json.dumps({**envelope, "choices": [{"index": 0, **choice}]})
