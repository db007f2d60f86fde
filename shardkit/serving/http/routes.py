"""The HTTP endpoints."""

import asyncio
import secrets
import time
import uuid
from collections.abc import Callable

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from shardkit.errors import ShardkitError
from shardkit.serving.http.dispatcher import Dispatcher
from shardkit.serving.http.metrics import Metrics
from shardkit.serving.http.protocol import ApiError
from shardkit.serving.http.replies import ChatReply, CompletionReply, Reply, format_api_error
from shardkit.serving.http.schemas import ChatBody, CompletionBody, ReloadBody, parse_body
from shardkit.serving.http.settings import MAX_BODY_BYTES, ServerSettings
from shardkit.serving.model_location import ModelLocation
from shardkit.utils.logger import logger

type ModelFetcher = Callable[[str, str | None], ModelLocation]
"""Takes a location and a revision."""


def create_app(
    settings: ServerSettings, dispatcher: Dispatcher, metrics: Metrics, fetch_model: ModelFetcher
) -> FastAPI:
    endpoints = _Endpoints(settings, dispatcher, metrics, fetch_model)
    router = APIRouter(dependencies=[Depends(endpoints.check_api_key)])
    router.get("/metrics")(endpoints.get_metrics)
    router.get("/v1/models")(endpoints.list_models)
    router.get("/v1/models/{name:path}")(endpoints.get_model)
    router.post("/v1/completions")(endpoints.create_completion)
    router.post("/v1/chat/completions")(endpoints.create_chat_completion)
    if settings.enable_reload:
        router.post("/reload")(endpoints.reload_model)
    # The documentation pages would load scripts from another host.
    app = FastAPI(openapi_url=None)
    app.get("/health")(endpoints.check_health)
    app.include_router(router)
    for error_type in (ApiError, HTTPException, ClientDisconnect):
        app.add_exception_handler(error_type, endpoints.report_error)
    return app


class _Endpoints:
    def __init__(
        self,
        settings: ServerSettings,
        dispatcher: Dispatcher,
        metrics: Metrics,
        fetch_model: ModelFetcher,
    ) -> None:
        self._settings = settings
        self._dispatcher = dispatcher
        self._metrics = metrics
        self._fetch_model = fetch_model
        self._start_time = int(time.time())
        self._watchers: set[asyncio.Task[None]] = set()  # The event loop holds tasks weakly.

    async def check_api_key(self, request: Request) -> None:
        if self._settings.api_key is None:
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        is_valid = secrets.compare_digest(key.encode(), self._settings.api_key.encode())
        if not (is_valid and scheme.lower() == "bearer"):
            message = "Send the API key as `Authorization: Bearer KEY`."
            raise ApiError(401, message, code="invalid_api_key")

    async def report_error(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, f"{error.detail}.")
        elif not isinstance(error, ApiError):
            error = ApiError(499, "The client disconnected.")
        if request.method == "POST":
            self._metrics.requests.labels(error.status).inc()
        headers = {"WWW-Authenticate": "Bearer"} if error.status == 401 else None
        return JSONResponse(format_api_error(error), error.status, headers)

    async def check_health(self) -> Response:
        self._dispatcher.check_ready()
        return JSONResponse({"status": "ok"})

    async def get_metrics(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def list_models(self) -> Response:
        return JSONResponse({"object": "list", "data": [self._describe_model()]})

    async def get_model(self, name: str) -> Response:
        self._check_model_name(name)
        return JSONResponse(self._describe_model())

    async def create_completion(self, request: Request) -> Response:
        body = parse_body(CompletionBody, await _read_body(request))
        return await self._generate_reply(request, body, CompletionReply)

    async def create_chat_completion(self, request: Request) -> Response:
        body = parse_body(ChatBody, await _read_body(request))
        return await self._generate_reply(request, body, ChatReply)

    async def reload_model(self, request: Request) -> Response:
        body = parse_body(ReloadBody, await _read_body(request))
        try:
            model = await asyncio.to_thread(self._fetch_model, body.shards, body.revision)
        except (ShardkitError, OSError, ValueError) as error:
            raise ApiError(400, str(error), "shards") from error
        logger.info(f"Reloading from {body.shards}, once the open requests have finished.")
        await self._dispatcher.reload_model(model)
        logger.info("Reloaded the weights.")
        return JSONResponse({"status": "ok"})

    async def _generate_reply(
        self, request: Request, body: ChatBody | CompletionBody, reply_class: type[Reply]
    ) -> Response:
        self._check_model_name(body.model)
        generation = body.create_request(f"{reply_class.id_prefix}-{uuid.uuid4().hex}")
        open_request = self._dispatcher.submit_request(generation)
        watcher = asyncio.create_task(self._cancel_on_disconnect(request, generation.request_id))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.remove)
        await open_request.wait_until_accepted()
        has_logprobs = generation.sampling.top_logprob_count is not None
        reply = reply_class(open_request, self._settings.model_name, has_logprobs=has_logprobs)
        response: Response
        if body.stream:
            response = StreamingResponse(
                reply.iter_events(include_usage=body.stream_options.include_usage),
                media_type="text/event-stream",
                headers={"Cache-Control": "no-cache"},
            )
        else:
            response = JSONResponse(await reply.collect_body())
        self._metrics.requests.labels(response.status_code).inc()
        return response

    async def _cancel_on_disconnect(self, request: Request, request_id: str) -> None:
        """ASGI also reports a disconnect once the response is complete, so this always ends."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._dispatcher.cancel_request(request_id)

    def _check_model_name(self, name: str | None) -> None:
        if name not in (None, self._settings.model_name):
            message = f"model is {name!r:.200}, but this server has {self._settings.model_name!r}."
            raise ApiError(404, message, "model", "model_not_found")

    def _describe_model(self) -> dict[str, object]:
        return {
            "id": self._settings.model_name,
            "object": "model",
            "created": self._start_time,
            "owned_by": "shardkit",
            "max_model_len": self._dispatcher.context_length,
        }


async def _read_body(request: Request) -> bytes:
    """Starlette's own limit would reply in plain text, which OpenAI clients cannot report."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise ApiError(413, f"The request body exceeds {MAX_BODY_BYTES:,} bytes.")
    return bytes(body)
