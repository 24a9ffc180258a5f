"""The HTTP interface."""

import io
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
import prometheus_client
from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse, Response
from fastapi.security import HTTPBearer
from PIL import Image

from quarterturn import __version__
from quarterturn.adapt.adapter import Adapter
from quarterturn.data.stream import Picture
from quarterturn.errors import InputError
from quarterturn.kernels.workers import core_count
from quarterturn.serve.access import require_access
from quarterturn.serve.limits import Limits, Refusal
from quarterturn.serve.metrics import Measured, Metrics
from quarterturn.serve.streams import Streams
from quarterturn.serve.uploads import OPENAPI_BODY, Upload, receive_uploads
from quarterturn.serve.work import WorkQueue
from quarterturn.shifts.corruptions import CLEAN, CORRUPTIONS, corrupt
from quarterturn.workflows.rows import Rows

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


def make_app(rows: Rows, streams: Streams, stateless: Adapter, limits: Limits, token: str | None) -> FastAPI:
    preprocessing = rows.model.preprocessing
    # Large pictures use all the cores within each operation.
    workers = core_count() if stateless.backend.prefers_workers(preprocessing.size) else 1
    queue, metrics = WorkQueue(min(workers, limits.max_loaded), limits.max_queue), Metrics(streams)
    metrics.queue.set_function(lambda: queue.length)
    template = jinja2.Template(Path(__file__).with_name("page.html").read_text("utf-8"), autoescape=True)
    page = template.render(shifts=[CLEAN, *CORRUPTIONS], asks_token=token is not None)

    async def access(request: Request) -> None:
        require_access(request, token)

    # HTTPBearer only gives the OpenAPI page its field for the token.
    guarded = APIRouter(dependencies=[Depends(access), Depends(HTTPBearer(auto_error=False))])
    app = FastAPI(title="quarterturn", version=__version__, redoc_url=None)
    app.add_middleware(Measured, metrics=metrics)
    for kind in (Refusal, InputError, RequestValidationError, OSError):
        app.add_exception_handler(kind, _refuse)

    def pictures(uploads: list[Upload]) -> list[Picture]:
        return [Picture(each.name, None, preprocessing.fit(each.decode())) for each in uploads]

    @guarded.post("/v1/streams/{name}/predict", openapi_extra=OPENAPI_BODY)
    async def predict_on_stream(request: Request, name: str, top: int = 1) -> JSONResponse:
        """Classify the stream's next images, and adapt to them. A new name starts a stream."""

        def work() -> JSONResponse:
            decoded = pictures(uploads)
            with streams.adapting(name) as (adapter, slot):
                predictions = rows.answer(adapter, decoded, top)
            metrics.images.inc(len(decoded))
            return JSONResponse({"predictions": predictions, "status": slot.describe()})

        rows.require_top(top)
        streams.admit(name)
        with queue.place():
            uploads = await receive_uploads(request, limits)
            return await queue.run(name, work)

    @guarded.post("/v1/predict", openapi_extra=OPENAPI_BODY)
    async def predict_alone(request: Request, top: int = 1) -> JSONResponse:
        """Classify unrelated images. Nothing is kept."""
        rows.require_top(top)
        with queue.place():
            uploads = await receive_uploads(request, limits)
            predictions = await queue.run(None, lambda: rows.answer(stateless, pictures(uploads), top))
        metrics.images.inc(len(uploads))
        return JSONResponse({"predictions": predictions, "method": stateless.method.name})

    @guarded.get("/v1/streams")
    async def list_streams() -> dict[str, Any]:
        """Each stream's status. One that has not been used since the server started has only its name."""
        return {"streams": [slot.describe() for slot in streams.slots()]}

    @guarded.get("/v1/streams/{name}")
    def inspect_stream(name: str) -> dict[str, Any]:
        """How large its shift is, and what adaptation and its guard are doing."""
        return streams.inspect(name)

    @guarded.post("/v1/streams/{name}/reset")
    async def reset_stream(name: str) -> dict[str, Any]:
        """Go back to the source model, after the images that are waiting."""
        with queue.place():
            return await queue.run(name, lambda: streams.reset(name))

    @guarded.delete("/v1/streams/{name}", status_code=204)
    async def delete_stream(name: str) -> None:
        """Forget the stream and remove its file, after the images that are waiting."""
        with queue.place():
            await queue.run(name, lambda: streams.delete(name))

    @guarded.post("/v1/corrupt", openapi_extra=OPENAPI_BODY, response_class=Response)
    async def corrupt_image(request: Request, shift: str, severity: int = 5, seed: int = 0) -> Response:
        """One image as the model would see it under that corruption, as PNG."""

        def work() -> Response:
            pixels, file = pictures(uploads)[0].pixels, io.BytesIO()
            Image.fromarray(pixels if shift == CLEAN else corrupt(pixels, shift, severity, seed)[0]).save(
                file, "PNG"
            )
            return Response(file.getvalue(), media_type="image/png")

        with queue.place():
            uploads = await receive_uploads(request, replace(limits, max_images=1))
            return await queue.run(None, work)

    @guarded.get("/metrics", response_class=Response)
    async def prometheus_metrics() -> Response:
        text = prometheus_client.generate_latest(metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.get("/healthz")
    async def alive() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/readyz")
    async def ready() -> dict[str, str]:
        """503 while a stream cannot be saved."""
        if streams.save_errors():
            raise Refusal(503, "a stream cannot be saved; its status has the cause")
        return {"status": "ok"}

    @app.get("/", include_in_schema=False)
    async def try_it() -> HTMLResponse:
        return HTMLResponse(page, headers={"X-Frame-Options": "DENY"})

    app.include_router(guarded)
    return app


async def _refuse(_: Request, error: Exception) -> JSONResponse:
    if isinstance(error, RequestValidationError):
        error = InputError("; ".join(f"{each['loc'][-1]}: {each['msg']}" for each in error.errors()))
    status = error.status if isinstance(error, Refusal) else 400 if isinstance(error, InputError) else 503
    return JSONResponse({"detail": str(error)}, status, _HEADERS.get(status))
