"""POST /predict: what `trainer predict` gives, as JSON."""

import base64
from contextlib import aclosing
from typing import Any, TypeVar

from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict, ValidationError

from trainer.errors import InputError
from trainer.predict.sampling import Sampling
from trainer.predict.serve.served import MOST_INPUTS, Reply, Served

M = TypeVar("M", bound=BaseModel)


class _Asked(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    inputs: list[Any]
    max_tokens: int = Sampling.max_tokens
    temperature: float = Sampling.temperature
    top_k: int | None = None
    top_p: float = Sampling.top_p
    seed: int = Sampling.seed


def parsed(kind: type[M], body: bytes) -> M:
    """Whatever content type the request names, since `curl -d` names the wrong one."""
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        cause = "it is not supported" if first["type"] == "extra_forbidden" else first["msg"]
        raise InputError(f"{'.'.join(map(str, first['loc'])) or 'the body'}: {cause}") from error


async def whole_reply(served: Served, request: Request, *asked: Any) -> Reply:
    async with aclosing(served.reply(*asked)) as steps:
        async for reply in steps:  # noqa: B007
            if await request.is_disconnected():
                break
    return reply


def routes(served: Served) -> APIRouter:
    router = APIRouter()

    @router.post("/predict")
    async def predict(request: Request) -> dict[str, Any]:
        body = await request.body()
        if served.predictor.takes_images and not body.lstrip().startswith(b"{"):
            if request.headers.get("content-type", "").startswith("multipart/"):
                async with request.form(max_files=MOST_INPUTS) as form:
                    parts = [part for _, part in form.multi_items()]
                    return _answer(*await served.label([p if isinstance(p, str) else await p.read() for p in parts]))
            return _answer(*await served.label([body]))
        asked = parsed(_Asked, body)
        if not served.predictor.generates:
            inputs = list(map(_decoded, asked.inputs)) if served.predictor.takes_images else asked.inputs
            return _answer(*await served.label(inputs))
        if not 1 <= len(asked.inputs) <= MOST_INPUTS:
            raise InputError(f"there are {len(asked.inputs):,} inputs. Send 1 to {MOST_INPUTS} at a time")
        sampling = Sampling(**asked.model_dump(exclude={"inputs"}))
        replies = [await whole_reply(served, request, given, sampling) for given in asked.inputs]
        remarks = filter(None, (served.predictor.remark_on(reply.answer.prompt) for reply in replies))
        return _answer([{"output": reply.text} for reply in replies], list(remarks))

    return router


def _answer(predictions: list[dict[str, Any]], remarks: list[str]) -> dict[str, Any]:
    return {"predictions": predictions} | ({"remarks": remarks} if remarks else {})


def _decoded(given: Any) -> bytes:
    try:
        return base64.b64decode("".join(given.rpartition("base64,")[2].split()), validate=True)
    except (ValueError, AttributeError):
        raise InputError("an input must be an image's bytes in base64. No path or URL is opened") from None
