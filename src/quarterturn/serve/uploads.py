"""The image files in a request, held to the limits before any is decoded."""

import asyncio
import io
from typing import NamedTuple

import numpy as np
from fastapi import Request
from python_multipart.multipart import parse_options_header
from starlette.datastructures import UploadFile
from starlette.requests import ClientDisconnect
from starlette.types import Message

from quarterturn.data.decode import count_pixels, decode_image
from quarterturn.serve.limits import Limits, Refusal

_IMAGES_AT_THE_LIMIT = 8
_TAIL = 1024
_FILE = {"type": "string", "format": "binary"}
OPENAPI_BODY = {
    "requestBody": {
        "required": True,
        "content": {
            "multipart/form-data": {
                "schema": {"type": "object", "properties": {"images": {"type": "array", "items": _FILE}}}
            },
            "image/*": {"schema": _FILE},
        },
    }
}


class Upload(NamedTuple):
    name: str
    content: bytes

    def decode(self) -> np.ndarray:
        return decode_image(io.BytesIO(self.content), self.name)


async def receive_uploads(request: Request, limits: Limits) -> list[Upload]:
    try:
        async with asyncio.timeout(limits.upload_seconds):
            uploads = await _files(_bounded(request, limits.max_body), limits.max_images)
    except (TimeoutError, ClientDisconnect):
        raise Refusal(408, f"the body did not arrive within {limits.upload_seconds:g} seconds") from None
    room = _IMAGES_AT_THE_LIMIT * limits.max_pixels
    for name, content in uploads:
        if (pixels := count_pixels(io.BytesIO(content), name)) > limits.max_pixels:
            raise Refusal(413, f"{name} is over the limit of {limits.max_pixels:,} pixels; shrink it")
        if (room := room - pixels) < 0:
            raise Refusal(413, "together the images have too many pixels; send fewer at a time")
    return uploads


def _bounded(request: Request, most: int) -> Request:
    too_long, received = Refusal(413, f"the body is over the limit of {most:,} bytes; send less at a time"), 0
    if int(request.headers.get("content-length", 0)) > most:
        raise too_long

    async def receive() -> Message:
        nonlocal received
        message = await request.receive()
        if (received := received + len(message.get("body", b""))) > most:
            raise too_long
        return message

    return Request(request.scope, receive)


async def _files(request: Request, most: int) -> list[Upload]:
    (kind, options), body = parse_options_header(request.headers.get("content-type")), await request.body()
    if kind != b"multipart/form-data":
        return [Upload("body", body)]
    # The parser would drop an unfinished last part without a word.
    if b"--%b--" % options.get(b"boundary", b"") not in body[-_TAIL:]:
        raise Refusal(400, "the form is cut short: it has no closing boundary")
    async with request.form(max_files=most) as form:
        parts = [part for _, part in form.multi_items()]
        files = [part for part in parts if isinstance(part, UploadFile)]
        if not files or len(files) < len(parts):
            raise Refusal(
                400, "each part of the form must be an image with a file name, as curl -F images=@a.jpg sends"
            )
        return [Upload(file.filename or "", await file.read()) for file in files]
