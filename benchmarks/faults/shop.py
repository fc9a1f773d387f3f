"""The application's side, shared by all contenders: the payment client, and the refund tool's body at each setting."""

import fcntl
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict
from urllib.request import urlopen

DEFAULTS, BEST, BY_HAND = "defaults", "best", "by hand"
THRESHOLD = 500  # a person must approve more than this
TIMEOUT = 10  # seconds that the client waits for the payment service


class Receipt(TypedDict):
    receipt: str


class Shop:
    """The tool as it is first written: check, then pay."""

    def __init__(self, job):
        self.job = job

    def order(self, order_id):
        return self._post("order", order_id=order_id)

    def pay(self, order_id, amount, key=None):
        return self._post("pay", order_id=order_id, amount=amount, key=key)

    def find(self, key):
        return self._post("find", key=key)

    def needs_approval(self, order_id, amount):
        return amount > THRESHOLD

    def refund(self, order_id, amount, call_id):
        return get_rule_violation(self.order(order_id), amount) or self.send(order_id, amount, call_id)

    def send(self, order_id, amount, call_id):
        return self.pay(order_id, amount)

    def _post(self, path, **body):
        with urlopen(f"{self.job.url}/{path}", json.dumps(body).encode(), TIMEOUT) as response:
            return json.load(response)


def get_rule_violation(order, amount):
    """The business check."""
    left = order["paid"] - order["refunded"]
    return None if 0 < amount <= left else f"Error: at most {left} can be refunded."


class KeyedShop(Shop):
    """Makes the calls that duly's contract makes: it sends an idempotency key, and reads the payment back."""

    def send(self, order_id, amount, call_id):
        with suppress(TimeoutError):
            self.pay(order_id, amount, key=call_id)
        return self.find(call_id) or "Error: the refund was not confirmed."


class CarefulShop(KeyedShop):
    """Adds by hand a key that names the act, a lock, a running total, and the version that the approver saw."""

    def needs_approval(self, order_id, amount):
        order, seen = self.order(order_id), self._get_version_path(order_id, amount)
        if order["refunded"] + amount > THRESHOLD and not seen.exists():
            seen.write_text(str(order["version"]))
        return seen.exists()

    def refund(self, order_id, amount, call_id):
        key, seen = self._key(order_id, amount), self._get_version_path(order_id, amount)
        with (self.job.directory / f"{order_id}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if receipt := self.find(key):
                return receipt
            if seen.exists() and seen.read_text() != str(self.order(order_id)["version"]):
                return "Error: the order has changed since this was proposed."
            return super().refund(order_id, amount, key)

    def _key(self, order_id, amount):
        return f"{self.job.request}-{order_id}-{amount}"

    def _get_version_path(self, order_id, amount):
        return self.job.directory / f"{self._key(order_id, amount)}.seen"


@dataclass(frozen=True)
class Job:
    """What one process is given."""

    setting: str
    url: str  # of the model and of the payment service
    directory: Path  # for whatever must outlive the process
    worker: int  # processes that run at once have different numbers, and a restart keeps its number
    request: str  # also the prompt
    stream: bool

    @property
    def is_tuned(self):
        return self.setting != DEFAULTS

    @property
    def shop(self):
        return {DEFAULTS: Shop, BEST: KeyedShop, BY_HAND: CarefulShop}[self.setting](self)

    @property
    def paused(self):
        """Where the application keeps a run that waits for approval."""
        return self.directory / f"{self.request}.paused"
