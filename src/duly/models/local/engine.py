"""Downloading and loading of model weights, and generation with mistral.rs. Every function here blocks."""

import json
import os
import re
import threading
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

lazy import huggingface_hub
lazy from huggingface_hub.errors import HfHubHTTPError

from duly.models.errors import ContextTooLong, ModelError, NotConfigured, Unavailable, UnknownModel, sanitize_message

DOWNLOADED_SUFFIXES = (".json", ".jinja", ".safetensors")
HUB_ID_PATTERN = r"\w[\w.-]*(/\w[\w.-]*)?"
GGUF_HINT = "Serve a GGUF file with llama.cpp or Ollama."


class Engine:
    """A loaded model. `name` is a Hugging Face id or a directory."""

    def __init__(self, name: str) -> None:
        _require_package("mistralrs")
        directory = find_model_directory(name)
        self._name, self._pid = f"local/{name}", os.getpid()
        log_level = os.environ.get("RUST_LOG")
        os.environ["RUST_LOG"] = log_level or "off"  # read once, on import; by default the engine logs to stdout
        try:
            self._mistralrs = mistralrs = import_module("mistralrs")
            self._runner = mistralrs.Runner(mistralrs.Which.Plain(model_id=str(directory)), token_source="none")
        except ValueError as error:
            reason = sanitize_message(str(error))
            raise ModelError(f"{self._name} could not be loaded from {directory}: {reason}") from None
        finally:
            if log_level is None:
                del os.environ["RUST_LOG"]

    def start_generation(self, fields: dict[str, Any]) -> Iterator[Any]:
        """Return an iterator of chunks. Generation stops when the iterator is freed."""
        if self._pid != os.getpid():
            raise ModelError(f"{self._name} was loaded before this process forked. Start workers with `spawn`.")
        try:
            request = self._mistralrs.ChatCompletionRequest(model="default", stream=True, **fields)
            chunks: Iterator[Any] = self._runner.send_chat_completion_request(request)
        except ValueError as error:
            raise self._convert_error(error) from None
        return chunks

    def read_chunk(self, chunks: Iterator[Any]) -> Any:
        """Return the next of `chunks`, or None after the last."""
        try:
            return next(chunks, None)
        except ValueError as error:
            raise self._convert_error(error) from None

    def _convert_error(self, error: ValueError) -> ModelError:
        if "sequence length is greater" in str(error):
            return ContextTooLong(f"The conversation exceeds the context window of {self._name}. Shorten the input.")
        return ModelError(f"{self._name} failed: {sanitize_message(str(error))}")


_load_lock = threading.Lock()
_get_cached_engine = cache(Engine)


def load_engine(name: str) -> Engine:
    """Return the engine for `name`. It is loaded once per process, even with concurrent callers."""
    with _load_lock:
        return _get_cached_engine(name)


def find_model_directory(name: str) -> Path:
    """Return the directory with the model's files. They are downloaded only if the cache is incomplete."""
    directory = Path(name).expanduser()
    if not directory.is_dir():
        if not re.fullmatch(HUB_ID_PATTERN, name):
            raise UnknownModel(f"local/{name}: {directory} is neither a directory nor a Hugging Face id.")
        _require_package("huggingface_hub")
        directory = _find_cached_model(name) or _download_model(name)
    if missing_files := _list_missing_files(directory):
        raise UnknownModel(
            f"local/{name}: {directory} has no {missing_files[0]}. "
            f"A local model requires config.json, tokenizer.json and safetensors weights. {GGUF_HINT}"
        )
    return directory.resolve()


def _require_package(package: str) -> None:
    if find_spec(package) is None:
        raise NotConfigured('A local model requires the `local` extra: pip install "duly[local]".')


def _list_missing_files(directory: Path) -> list[str]:
    index = directory / "model.safetensors.index.json"
    weight_files = sorted(set(json.loads(index.read_bytes())["weight_map"].values())) if index.exists() else []
    required_files = ["config.json", "tokenizer.json", *(weight_files or ["model.safetensors"])]
    return [file for file in required_files if not (directory / file).exists()]


def _find_cached_model(name: str) -> Path | None:
    config = huggingface_hub.try_to_load_from_cache(name, "config.json")
    return Path(config).parent if isinstance(config, str) and not _list_missing_files(Path(config).parent) else None


def _download_model(name: str) -> Path:
    try:
        all_files = huggingface_hub.list_repo_files(name)
        files = [file for file in all_files if "/" not in file and file.endswith(DOWNLOADED_SUFFIXES)]
        weight_files = [file for file in files if file.startswith("model") and file.endswith(".safetensors")]
        # The weights are downloaded last, so that their presence implies a complete directory.
        ordered_files = [file for file in files if not file.endswith(".safetensors")] + weight_files
        paths = [huggingface_hub.hf_hub_download(name, file) for file in ordered_files] if weight_files else []
    except Exception as error:  # the hub's client also propagates the errors of its HTTP library
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
        if status in (401, 403, 404):
            raise UnknownModel(
                f"local/{name} is not a directory, and Hugging Face returned HTTP {status} for it. Check the name; "
                "for a gated model, accept its terms and set HF_TOKEN.",
                status,
            ) from None
        raise Unavailable(
            f"local/{name} could not be downloaded from Hugging Face: {sanitize_message(str(error)).rstrip('.')}. "
            "Retry, or pass a directory that contains the model.",
            status,
        ) from None
    if not paths:
        raise UnknownModel(f"local/{name} has no safetensors weights. {GGUF_HINT}")
    return Path(paths[0]).parent
