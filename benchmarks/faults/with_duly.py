"""duly: a bare `@duly.write`, or one with its contract."""

import duly
from benchmarks.contenders import MODEL
from benchmarks.faults.shop import THRESHOLD, Receipt, get_rule_violation

CUSTOMER, MANAGER = duly.Principal("alice"), duly.Principal("manager", scopes={"approve"})


def declare_bare_tool(shop):
    @duly.write
    def refund(order_id: str, amount: int) -> Receipt | str:
        """Refund an order."""
        return shop.refund(order_id, amount, None)

    refund.approval(shop.needs_approval)
    return refund


def declare_full_tool(shop):
    limit = duly.Limit(THRESHOLD, of="amount", then="approval")

    @duly.write(resource="order:{order_id}", dedupes=86_400, limits=[limit])
    def refund(order_id: str, amount: int, ctx: duly.Context) -> Receipt:
        """Refund an order."""
        return shop.pay(order_id, amount, ctx.key)

    @refund.rule
    def within_payment(order_id, amount):
        order = shop.order(order_id)
        if message := get_rule_violation(order, amount):
            raise duly.Refuse("exceeds_payment", message)
        return {"version": order["version"]}

    @refund.verify
    def refunded(ctx):
        return shop.find(ctx.key)

    return refund


def create_entry_points(job):
    runtime = duly.Runtime([(declare_full_tool if job.is_tuned else declare_bare_tool)(job.shop)])
    agent = duly.Agent(duly.Model(f"openai-chat/{MODEL}", base_url=job.url), runtime=runtime)
    options = {"principal": CUSTOMER, "request": job.request if job.is_tuned else None}

    def start_run():
        run = list(agent.stream(job.request, **options))[-1].run if job.stream else agent.run(job.request, **options)
        if run.status == "waiting":
            job.paused.write_text(f"{run.id} {run.outcomes[-1].operation_id}")
        return run.status

    def approve():
        run_id, operation_id = job.paused.read_text().split()
        runtime.approve(operation_id, by=MANAGER)
        return agent.resume(run_id, principal=CUSTOMER).status

    return start_run, approve
