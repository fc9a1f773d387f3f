"""The same refund agent in duly and in each peer, taken through the same faults. docs/faults.md has the results.

Each `with_` module builds the agent with one library. Its `create_entry_points(job)` returns two functions:

- `start_run()` executes the job's request. After a crash it is called again, in a new process.
- `approve()` approves what the request is waiting for, and resumes it.

Each returns how the run ended: "done", "waiting", or the library's own word for anything else.
"""
