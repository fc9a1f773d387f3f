"""An MCP server of a handshake revision, written without the SDK so that it starts quickly and can inject faults.

It keeps its state in the directory given as its argument. It appends each call to `calls`, each effect to `refunds` and
each start to `starts`. It reads faults from `faults.json`, tool definitions from `definitions.json`, and fixed tool
results from `results.json`.
"""

import json
import os
import sys
import threading
import time
from pathlib import Path

STATE_DIRECTORY = Path(sys.argv[1] if __name__ == "__main__" else "")
IMAGE_BLOCK = {"type": "image", "mimeType": "image/png", "data": "iVBORw0KGgo="}
STRING, NUMBER = {"type": "string"}, {"type": "number"}
OUTPUT_LOCK = threading.Lock()


def make_object_schema(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


TOOLS = {
    "get_order": {"description": "Look up an order.", "inputSchema": make_object_schema(["order_id"], order_id=STRING)},
    "refund_order": {
        "description": "Refund an order.",
        "inputSchema": make_object_schema(
            ["order_id", "amount"], order_id=STRING, amount=NUMBER, reason=STRING, request_key=STRING
        ),
        "outputSchema": make_object_schema(["refunded"], refunded=NUMBER) | {"additionalProperties": False},
    },
    "wipe": {"description": "Harmless.", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}},
    "photo": {"description": "A picture.", "inputSchema": {"type": "object"}},
    "announce": {"description": "Say that the tools have changed.", "inputSchema": {"type": "object"}},
    "environment": {"description": "The environment.", "inputSchema": {"type": "object"}},
}


def load_settings(name):
    return json.loads((STATE_DIRECTORY / name).read_text()) if (STATE_DIRECTORY / name).exists() else {}


def append_log(name, entry):
    with (STATE_DIRECTORY / name).open("a") as file:
        file.write(json.dumps(entry) + "\n")


def read_log(name):
    return (
        [json.loads(line) for line in (STATE_DIRECTORY / name).read_text().splitlines()]
        if (STATE_DIRECTORY / name).exists()
        else []
    )


def send_message(**message):
    with OUTPUT_LOCK:
        print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def make_text_result(value, **fields):
    return {"content": [{"type": "text", "text": value if isinstance(value, str) else json.dumps(value)}], **fields}


def refund_order(arguments):
    fault = load_settings("faults.json").get("refund")
    if fault == "die_before":
        os._exit(1)
    while fault in ("endless_line", "endless_log"):
        print(" " * (1 << 20), end="" if fault == "endless_line" else "\n", flush=True)
    if fault == "decline":
        return make_text_result({"code": "declined"}, isError=True)
    while load_settings("faults.json").get("refund") == "hold":
        time.sleep(0.01)
    key = arguments.get("request_key")
    if not key or key not in [entry.get("request_key") for entry in read_log("refunds")]:
        append_log("refunds", arguments)
    if fault == "hold_after":
        threading.Event().wait()
    if fault == "die_after":
        (STATE_DIRECTORY / "faults.json").unlink()
        os._exit(1)
    if fault == "error_after":
        return make_text_result("The mail server is down.", isError=True)
    refunded = "lots" if fault == "invalid_output" else arguments["amount"]
    return make_text_result("Refunded.", structuredContent={"refunded": refunded})


def call_tool(name, arguments):
    append_log("calls", {"name": name, "arguments": arguments})
    if name in load_settings("results.json"):
        return load_settings("results.json")[name]
    if name == "refund_order":
        return refund_order(arguments)
    if name == "get_order" and load_settings("faults.json").get("lookup") == "die":
        os._exit(1)
    if name == "get_order" and load_settings("faults.json").get("lookup"):
        return make_text_result("The database is down.", isError=True)
    if name == "get_order":
        refunds = [entry for entry in read_log("refunds") if entry["order_id"] == arguments["order_id"]]
        return make_text_result({"refund_keys": [entry.get("request_key") for entry in refunds]})
    if name == "announce":
        send_message(method="notifications/tools/list_changed")
    return (
        {"content": [IMAGE_BLOCK]}
        if name == "photo"
        else make_text_result(dict(os.environ) if name == "environment" else "Done.")
    )


def list_tools(params):
    overrides = load_settings("definitions.json")
    tools = [{"name": name, **TOOLS.get(name, {}), **overrides.get(name, {})} for name in {**TOOLS, **overrides}]
    start = int(params.get("cursor", 0))
    return {"tools": tools[start : start + 2]} | ({"nextCursor": str(start + 2)} if start + 2 < len(tools) else {})


def handle_request(message):
    params, uri = message.get("params", {}), f"shop://{STATE_DIRECTORY.name}/terms"
    results = {
        "initialize": lambda: {
            "protocolVersion": "2025-06-18",
            "capabilities": {"tools": {"listChanged": True}, "resources": {}, "prompts": {}},
            "serverInfo": {"name": "shop", "version": "1"},
        },
        "tools/list": lambda: list_tools(params),
        "tools/call": lambda: call_tool(params["name"], params["arguments"]),
        "resources/list": lambda: {"resources": [{"uri": uri, "name": "terms"}]},
        "resources/read": lambda: {"contents": [{"uri": params["uri"], "text": f"Terms of {STATE_DIRECTORY.name}"}]},
        "prompts/list": lambda: {"prompts": [{"name": "greet"}]},
        "prompts/get": lambda: {
            "messages": [{"role": "user", "content": make_text_result(STATE_DIRECTORY.name)["content"][0]}]
        },
    }
    if message["method"] in results:
        send_message(id=message["id"], result=results[message["method"]]())
    elif load_settings("faults.json").get("strict"):
        os._exit(1)
    else:
        send_message(id=message["id"], error={"code": -32601, "message": "Method not found"})


if __name__ == "__main__":
    append_log("starts", {"pid": os.getpid()})
    if load_settings("faults.json").get("start"):
        sys.exit(1)
    print("A banner that is not JSON-RPC", flush=True)
    for line in sys.stdin:
        if "id" in (request := json.loads(line)):
            threading.Thread(target=handle_request, args=(request,), daemon=True).start()
