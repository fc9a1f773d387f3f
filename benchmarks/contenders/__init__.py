"""Each module does the workloads with one library, as that library's own docs show, and imports only what each needs.

A module has those of these functions that its library can do. Each sets up once and returns what is to be timed:

- `make_extractor(url, shape)` and `make_async_extractor(url, shape)`: a function that returns an instance of
  `output_type`.
- `make_streamer(url, shape)`: a function that returns partial values, of which the last is whole.
- `make_agent(url, tools, steps)` and `make_async_agent(url, tools, steps)`: a function that runs to the final answer.
"""

MODEL = "gpt-4o-mini"
PROMPT = "Do what the message asks."
