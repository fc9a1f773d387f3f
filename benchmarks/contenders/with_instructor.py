"""Instructor, which extracts but runs no tools."""

import instructor

from benchmarks.contenders import MODEL, manual_loop


def _create_client(url, **options):
    return instructor.from_provider(f"openai/{MODEL}", base_url=url, **options)


def make_extractor(url, output_type):
    client = _create_client(url)
    return lambda: client.create(response_model=output_type, messages=manual_loop.make_initial_messages())


def make_async_extractor(url, output_type):
    client = _create_client(url, async_client=True)
    return lambda: client.create(response_model=output_type, messages=manual_loop.make_initial_messages())


def make_streamer(url, output_type):
    client = _create_client(url)
    return lambda: client.create_partial(response_model=output_type, messages=manual_loop.make_initial_messages())
