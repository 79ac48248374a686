"""The routes, the API key, and the handling of errors."""

import hmac
import time
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from jax_ssm.serving._server.endpoints import Endpoints
from jax_ssm.serving._server.errors import APIError
from jax_ssm.serving._server.metrics import Metrics
from jax_ssm.serving._server.worker import Worker

_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def build_app(endpoints: Endpoints, worker: Worker, metrics: Metrics, name: str, api_key: str | None) -> FastAPI:
    app = FastAPI(openapi_url=None)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "jax_ssm"}

    app.post("/v1/completions")(endpoints.complete)
    app.post("/v1/chat/completions")(endpoints.chat)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{model:path}")
    async def model(model: str) -> dict[str, Any]:
        endpoints.check_model(model)
        return card

    @app.get("/health")
    async def health() -> dict[str, str]:
        worker.check_health()
        return {"status": "ok"}

    @app.get("/metrics")
    async def report() -> Response:
        text = prometheus_client.generate_latest(metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    def refusal(error: APIError) -> Response:
        metrics.errors.labels(error.status).inc()
        return JSONResponse(error.body(), error.status, _HEADERS.get(error.status))

    async def on_error(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = APIError(error.status_code, f"{error.detail}: {request.method} {request.url.path}.")
        return refusal(error if isinstance(error, APIError) else APIError(500, "The server has failed. See its log."))

    for kind in APIError, HTTPException, Exception:
        app.add_exception_handler(kind, on_error)

    def guarded(app: ASGIApp, key: bytes) -> ASGIApp:
        async def guard(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["path"] == "/health" or _has_key(scope, key):
                await app(scope, receive, send)
            else:
                message = "The API key is missing or wrong. Send it as Authorization: Bearer KEY."
                await refusal(APIError(401, message, code="invalid_api_key"))(scope, receive, send)

        return guard

    if api_key is not None:
        app.add_middleware(guarded, key=api_key.encode())
    return app


def _has_key(scope: Scope, key: bytes) -> bool:
    scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode("latin-1"), key)
