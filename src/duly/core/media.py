"""Images and PDFs, as parts of a message or of a tool's result."""

import os
from binascii import a2b_base64, b2a_base64
from collections.abc import Mapping
from typing import Any
lazy from mimetypes import guess_type
lazy from pathlib import Path

import msgspec
lazy from pydantic_core import core_schema

JSON_TYPE = "duly.media"  # the "type" of a Media's JSON form
PDF = "application/pdf"
_SIGNATURES = frozendict(
    {  # the media types that every provider accepts: the offset and value of their magic bytes
        "image/png": (0, b"\x89PNG"),
        "image/jpeg": (0, b"\xff\xd8\xff"),
        "image/gif": (0, b"GIF8"),
        "image/webp": (8, b"WEBP"),
        PDF: (0, b"%PDF-"),
    }
)


def detect_media_type(data: bytes) -> str | None:
    """Return the media type of an image or a PDF from its magic bytes; None for other data."""
    return next((name for name, (offset, magic) in _SIGNATURES.items() if data.startswith(magic, offset)), None)


class Media(msgspec.Struct, frozen=True):
    """An image or a PDF.

    Attributes:
        url: A `data:` URL, or a URL that the provider fetches. duly never fetches it.
        media_type: The MIME type, such as "image/png".
        name: The file name, if there is one.
    """

    url: str
    media_type: str
    name: str = ""

    @classmethod
    def from_bytes(cls, data: bytes, name: str = "") -> Media:
        """Embed a PNG, JPEG, GIF or WebP image, or a PDF.

        Args:
            data: The content, from which the media type is detected.
            name: The file name to show to the model.

        Raises:
            ValueError: `data` is in none of these formats.
        """
        media_type = detect_media_type(data)
        if media_type is None:
            raise ValueError(f"{name or 'The data'} is not a PNG, JPEG, GIF or WebP image, nor a PDF.")
        return cls(f"data:{media_type};base64,{b2a_base64(data, newline=False).decode()}", media_type, name)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Media:
        """As `from_bytes`, with the content and name of the file at `path`."""
        return cls.from_bytes(Path(path).read_bytes(), Path(path).name)

    @classmethod
    def from_url(cls, url: str, media_type: str | None = None) -> Media:
        """Link to a file that the provider fetches.

        Args:
            url: An http, https or data URL.
            media_type: By default it is guessed from the extension, and is JPEG if that is unknown.

        Raises:
            ValueError: `url` has another scheme.
        """
        if not url.startswith(("https://", "http://", "data:")):
            raise ValueError(f"{url!r:.80} is not an http, https or data URL. For a file, use Media.from_file.")
        return cls(url, media_type or guess_type(url.partition("?")[0])[0] or "image/jpeg")

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> Media:
        """Read the form that `to_json` returns. Raises `ValueError` for any other mapping."""
        url, media_type, name = fields = [value.get(key) for key in ("url", "media_type", "name")]
        if value.get("type") != JSON_TYPE or len(value) != 4 or not all(isinstance(field, str) for field in fields):
            raise ValueError(f'A Media in JSON has "type": "{JSON_TYPE}" and the strings url, media_type and name.')
        return cls(str(url), str(media_type), str(name))

    def to_json(self) -> dict[str, str]:
        """Return the form in which the ledger stores a Media that is part of a tool's result."""
        return {"type": JSON_TYPE, "url": self.url, "media_type": self.media_type, "name": self.name}

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        """Let a return annotation, or a field of a result model, be a Media."""
        return core_schema.json_or_python_schema(
            core_schema.no_info_after_validator_function(cls.from_json, core_schema.dict_schema()),
            core_schema.is_instance_schema(cls),
            serialization={"type": "any"},
        )

    def has_embedded_content(self) -> bool:
        """Whether `url` is a `data:` URL whose content starts with the signature of `media_type`."""
        prefix = f"data:{self.media_type};base64,"
        try:
            header = a2b_base64(self.url[len(prefix) : len(prefix) + 16])
        except ValueError:
            return False
        return self.url.startswith(prefix) and detect_media_type(header) == self.media_type

    @property
    def is_image(self) -> bool:
        """Whether it is an image, and not a PDF."""
        return self.media_type.startswith("image/")

    @property
    def base64(self) -> str | None:
        """The base64 content of a `data:` URL; None for a link."""
        return self.url.partition(",")[2] if self.url.startswith("data:") else None

    def __repr__(self) -> str:
        return f"Media({self.name or self.url[:60]!r}, {self.media_type!r})"
