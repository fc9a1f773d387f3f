"""Start the service on port 8000 and the payment provider on 8001, or on the two ports that are given."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import uvicorn

service_port, payments_port = sys.argv[1:] or ("8000", "8001")
os.environ["PAYMENTS_URL"] = f"http://127.0.0.1:{payments_port}"
os.environ["WEBHOOK_URLS"] = f"http://127.0.0.1:{service_port}/webhooks/payments"
options = ["--port", payments_port, "--log-level=critical", "--timeout-keep-alive=75", "--timeout-graceful-shutdown=0"]
command = [sys.executable, "-m", "uvicorn", "payments:app", *options]

with tempfile.TemporaryDirectory() as directory, subprocess.Popen(command, cwd=Path(__file__).parent) as payments:
    os.environ.setdefault("DULY_LEDGER", f"{directory}/duly.db")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # uvicorn raises it again once it has shut down
    try:
        uvicorn.run("app:app", port=int(service_port))
    finally:
        payments.terminate()
