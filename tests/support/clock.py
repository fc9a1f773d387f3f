"""A clock for `Ledger(clock=...)` that a test can advance, instead of waiting for a lease or a window to pass."""

import time


class Clock:
    def __init__(self):
        self.ahead = 0

    def __call__(self):
        return time.time() + self.ahead

    def advance(self, seconds):
        self.ahead += seconds
