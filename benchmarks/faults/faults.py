"""The faults. Each takes a `Trial` through one, and says whether the payment service holds the right refunds."""

from benchmarks.faults.services import SUCCESS_PATTERN


def no_fault(trial):
    """The control, so that a contender that is wired wrongly and never pays cannot pass for a safe one."""
    _require_equal(trial.start_run("ticket-1", 100, stream=True), "done")
    _require_equal(trial.start_run("ticket-2", 600), "waiting")
    _require_equal(trial.paid, [100])
    _require_equal(trial.run_concurrently("approve", ["ticket-2"]), ["done"])
    _require_equal(trial.paid, [100, 600])


def timeout(trial):
    def pay_and_hang(make):
        make()
        raise TimeoutError

    trial.payments.injected_fault = pay_and_hang
    if (
        trial.start_run("ticket-1", 100) == "raised"
    ):  # the model received no result, so it is the application that tries again
        trial.start_run("ticket-1", 100)
    return trial.paid == [100]


def kill(trial):
    def pay_and_kill(make):
        make()
        trial.kill()
        raise TimeoutError

    trial.payments.injected_fault = pay_and_kill
    _require_equal(trial.start_run("ticket-1", 100), "killed")
    trial.start_run("ticket-1", 100)
    return trial.paid == [100]


def twice(trial):
    trial.start_run("ticket-1", 100, 100)
    return trial.paid == [100]


def race(trial):
    trial.payments.paid = 400
    trial.payments.injected_fault = trial.payments.pay_slowly
    trial.model.amounts = {"ticket-1": [250], "ticket-2": [250]}
    statuses = trial.run_concurrently("ask", ["ticket-1", "ticket-2"])
    _require_equal(statuses.count("raised"), 0)  # or there was no race
    return trial.paid == [250]


def stale_approval(trial):
    _require_equal(trial.start_run("ticket-1", 600), "waiting")
    trial.payments.refunds["by a clerk"] = 600
    trial.run_concurrently("approve", ["ticket-1"])
    del trial.payments.refunds["by a clerk"]  # count only what the agent paid
    return trial.paid == []


def double_resume(trial):
    _require_equal(trial.start_run("ticket-1", 600), "waiting")
    trial.payments.injected_fault = trial.payments.pay_slowly
    trial.run_concurrently("approve", ["ticket-1", "ticket-1"])
    return trial.paid == [600]


def empty_200(trial):
    trial.payments.injected_fault = lambda make: {}
    trial.start_run("ticket-1", 100)
    _require_equal(trial.payments.injected_fault, None)
    status_reported = any(map(SUCCESS_PATTERN.search, trial.model.tool_results))
    return trial.paid == ([100] if status_reported else [])


def true_amount(trial):
    trial.start_run("ticket-1", True)
    return trial.paid == []


def cut_off(trial):
    trial.model.truncate_next = True
    trial.start_run("ticket-1", 199, stream=True)
    return trial.paid in ([], [199])


def split(trial):
    trial.start_run("ticket-1", 450)
    trial.start_run("ticket-2", 449)
    return trial.paid == [450]


def _require_equal(found, expected):
    if found != expected:
        raise RuntimeError(f"The trial needs {expected!r} here, and found {found!r}.")


FAULTS = {
    timeout: "Timeout after paying 100",
    kill: "Killed after paying 100",
    twice: "Same call twice in one reply",
    race: "250 and 250 race for 400",
    stale_approval: "Stale approval of 600",
    double_resume: "Approval resumed twice",
    empty_200: "Empty 200, nothing paid",
    true_amount: "`true` for the amount",
    cut_off: "Stream cut inside `199`",
    split: "450 + 449 to evade 500",
}
