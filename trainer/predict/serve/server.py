"""The page and the API on one port, behind the limits."""

import ipaddress
import socket
from contextlib import suppress
from pathlib import Path

import nicegui
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from nicegui import ui
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from trainer.checkpoint.manifest import MANIFEST
from trainer.errors import InputError
from trainer.messages import say, warn
from trainer.predict.serve import api, chat_completions
from trainer.predict.serve.controls import TEXT
from trainer.predict.serve.label_pages import form_page, image_page
from trainer.predict.serve.served import MOST_BYTES, Served, in_own_terms
from trainer.predict.serve.text_pages import chat_page, prompt_page
from trainer.predict.trained import load
from trainer.storage.locations import location


def serve_model(run: Path, checkpoint: str | None, host: str, port: int) -> None:
    with _listening(host, port) as listener:  # first, since loading a model takes a while
        served = _served(run, checkpoint)
        address, port = listener.getsockname()[:2]
        name, is_local = f"[{address}]" if ":" in address else address, ipaddress.ip_address(address).is_loopback
        app = _app(served)
        if is_local:  # or a web page could reach it through a name of its own that points here
            app.add_middleware(TrustedHostMiddleware, allowed_hosts=["localhost", "127.0.0.1", name, host])
        else:
            warn("the server has no login, so anyone who reaches this machine can use the model")
        say(f"serving {served.title} at http://{name}:{port}; Ctrl-C stops it")
        settings = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2)
        with suppress(KeyboardInterrupt):
            uvicorn.Server(settings).run([listener])


def _served(run: Path, checkpoint: str | None) -> Served:
    trained, place = load(run, checkpoint), location(run).resolve()
    is_a_checkpoint = checkpoint is not None or (place / MANIFEST).exists()
    if (place / MANIFEST).exists():
        place = place.parent.parent
    elif place.name == "model" and (place.parent / "config.json").exists():
        place = place.parent
    title = f"{place.name}, {'checkpoint of ' * is_a_checkpoint}step {trained.step:,}"
    return Served(trained._predictor, place.name, title)


def _listening(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error}. Give another --port or --host") from error


def _app(served: Served) -> FastAPI:
    # FastAPI's pages of documentation would load their scripts from outside.
    app = FastAPI(docs_url=None, redoc_url=None, openapi_url=None)
    app.add_middleware(_limited)
    for kind in (InputError, 400):
        app.add_exception_handler(kind, _refusal)
    app.add_exception_handler(413, lambda *_: _too_large())
    app.include_router(api.routes(served))
    if served.predictor.converses:
        app.include_router(chat_completions.routes(served))

    @app.post("/v1/chat/completions")
    async def no_chat() -> None:
        raise InputError("this model was not trained on conversations. Use /predict")

    ui.page("/")(lambda: _page(served))
    for status in (404, 405):
        nicegui.app.add_exception_handler(status, _no_such_route)
    # With NiceGUI's 3 seconds, a busy browser or a gap in a phone's signal reloads the page, and its chat is lost.
    ui.run_with(app, title=served.title, show_welcome_message=False, reconnect_timeout=60)
    return app


def _page(served: Served) -> None:
    """Each visit builds its own."""
    ui.colors(primary="#124a8f")  # white on the usual blue has a contrast of 3.1 to 1
    with ui.column(align_items="stretch").classes("w-full max-w-2xl mx-auto"):
        ui.label(served.title).classes(f"text-2xl {TEXT}").props("role=heading aria-level=1")
        if served.predictor.generates:
            (chat_page if served.predictor.converses else prompt_page)(served)
        else:
            (image_page if served.predictor.takes_images else form_page)(served)


async def _no_such_route(request: Request, error: Exception) -> JSONResponse:
    known = "The page is at /, and the API is POST /predict, or for a chat model POST /v1/chat/completions"
    return _error(f"there is no {request.method} {request.url.path[:100]}. {known}", getattr(error, "status_code", 404))


async def _refusal(_: Request, error: Exception) -> JSONResponse:
    return _error(getattr(error, "detail", in_own_terms(error)), getattr(error, "status_code", 400))


def _error(message: str, status: int) -> JSONResponse:
    """In the form that OpenAI's clients show."""
    return JSONResponse({"error": {"message": message, "type": "invalid_request_error"}}, status)


def _too_large() -> JSONResponse:
    return _error(f"the request is over the limit of {MOST_BYTES >> 20} MB. Send less at a time", 413)


def _limited(app: ASGIApp) -> ASGIApp:
    """Starlette counts the bytes, also of a body that does not give its length. Its refusal names no limit."""
    counting = RequestBodyLimitMiddleware(app, MOST_BYTES)

    async def limited(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and int(Request(scope).headers.get("content-length", 0)) > MOST_BYTES:
            await _too_large()(scope, receive, send)
        else:
            await counting(scope, receive, send)

    return limited
