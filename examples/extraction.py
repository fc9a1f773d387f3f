"""Turn an e-mail into a typed value. An invalid reply goes back to the model with its errors.

Run `python examples/extraction.py`. The model is scripted, unless DULY_MODEL names a real one.
"""

import os
from decimal import Decimal
from typing import Literal

from pydantic import BaseModel, Field

import duly
from duly.testing import ScriptedModel

EMAIL = "Hello, the lamp from order_1024 arrived with a cracked shade. I paid 199.90 CNY and want it back."


class Claim(BaseModel):
    order_id: str = Field(pattern=r"^order_\d+$")
    amount: Decimal = Field(gt=0)
    currency: Literal["CNY", "USD"]
    evidence: duly.Quote = Field(description="The customer's own words for what is wrong.")


SCRIPT = [
    '{"order_id": "order_1024", "amount": 199.90, "currency": "RMB", "evidence": "arrived with a cracked shade"}',
    '{"order_id": "order_1024", "amount": 199.90, "currency": "CNY", "evidence": "the lamp is broken"}',
    '{"order_id": "order_1024", "amount": 199.90, "currency": "CNY", "evidence": "arrived with a cracked shade"}',
]
model = os.environ.get("DULY_MODEL") or ScriptedModel(SCRIPT)


def main():
    try:
        result = duly.extract(Claim, EMAIL, model=model, details=True)
    except duly.Rejected as rejected:  # a small model may never get it right
        raise SystemExit(f"No claim in {len(rejected.attempts)} attempts. The last was {rejected}") from None
    for attempt in result.attempts:
        for error in attempt.errors:
            print(f"Sent back: {error.code}: {error.message}")
    print("Claim:", result.value.model_dump_json())


if __name__ == "__main__":
    print("Model:", os.environ.get("DULY_MODEL") or "scripted (set DULY_MODEL for a real one)")
    main()
