"""A model that needs no key. It understands "refund 50 for alice-1" and "voucher 20 for alice-2"."""

import json
import re

from duly.models import Call, Message, Reply, Responder, generate_call_id

ACTIONS = {"refund": "refund_order", "voucher": "issue_voucher"}


class OfflineModel(Responder):
    async def respond(self, io, request):
        text = request.messages[-1].text
        if status := re.search(r'"status":"(\w+)"', text):
            yield Reply(Message("assistant", f"The payout's status is {status[1]}."))
        elif match := re.search(r"(refund|voucher) \$?(\d+) for ([\w-]+)", text.lower()):
            arguments = json.dumps({"order_id": match[3], "amount": int(match[2])})
            yield Reply(Message("assistant", calls=(Call(generate_call_id(), ACTIONS[match[1]], arguments),)))
        else:
            yield Reply(Message("assistant", 'Say, for example, "refund 50 for alice-1".'))
