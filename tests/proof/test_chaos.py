"""A short form of the chaos run."""

from benchmarks.chaos.run import ChaosRun


def test_a_short_chaos_run_breaks_no_guarantee(ledger, tmp_path, request):
    chaos = ChaosRun(ledger, tmp_path, jobs=400, workers=3, lease=2, kill_every=100, restart_every=400, retry_delay=0.3)
    if ledger.startswith("postgresql:"):
        server = request.getfixturevalue("postgres")
        chaos.restart_database = lambda: (server.stop(), server.start())

    result = chaos.run()

    assert {kind: jobs for kind, jobs in result.violations.items() if jobs} == {}
    assert result.statuses["success"] > 120  # half come before the restart, and any number fall into it
    assert chaos.kills > 0
