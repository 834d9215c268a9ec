"""OpenAI's /v1/chat/completions and /v1/models."""

import json
import re
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field, model_validator

from trainer.predict.sampling import Sampling
from trainer.predict.serve.api import parsed, whole_reply
from trainer.predict.serve.served import Reply, Served

_StopText = Annotated[str, Field(min_length=1, max_length=1000)]
# What the Qwen, Llama and Mistral families write around a call's JSON.
_AROUND_CALLS = re.compile(r"</?tool_call>|<\|python_tag\|>|\[TOOL_CALLS\]")

# They concern OpenAI's billing, caching and records.
_HARMLESS = {"model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
_HARMLESS |= {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}


class _Asked(BaseModel):
    """A setting that would change the answer is honoured or refused."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    messages: list[dict[str, Any]] = Field(min_length=1)
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none"] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stop: _StopText | Annotated[list[_StopText], Field(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None

    n: Literal[1] | None = None
    logprobs: Literal[False] | None = None
    frequency_penalty: Annotated[float, Field(ge=0, le=0)] | None = None
    presence_penalty: Annotated[float, Field(ge=0, le=0)] | None = None
    parallel_tool_calls: Literal[True] | None = None
    response_format: dict[Literal["type"], Literal["text"]] | None = None
    logit_bias: Annotated[dict[str, Any], Field(max_length=0)] | None = None
    top_logprobs: Literal[0] | None = None
    modalities: list[Literal["text"]] | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_what_changes_nothing(cls, body: Any) -> Any:
        """A null asks for the default, whatever its name."""
        if not isinstance(body, dict):
            return body
        return {name: value for name, value in body.items() if value is not None and name not in _HARMLESS}

    @property
    def offered(self) -> list[dict[str, Any]]:
        return self.tools if self.tools and self.tool_choice != "none" else []

    def for_the_model(self) -> tuple[dict[str, Any], Sampling, list[str]]:
        prompt = {"messages": self.messages, "tools": self.offered, "chat_template_kwargs": self.chat_template_kwargs}
        given = self.model_dump(include={"max_tokens", "temperature", "top_p", "top_k", "seed"}, exclude_none=True)
        if self.max_completion_tokens is not None:
            given["max_tokens"] = self.max_completion_tokens
        return prompt, Sampling(**given), [self.stop] if isinstance(self.stop, str) else self.stop or []


def routes(served: Served) -> APIRouter:
    router, started = APIRouter(prefix="/v1"), int(time.time())

    @router.get("/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [{"id": served.name, "object": "model", "created": started, "owned_by": ""}]}

    @router.post("/chat/completions", response_model=None)
    async def complete(request: Request) -> dict[str, Any] | StreamingResponse:
        asked = parsed(_Asked, await request.body())
        head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": served.name}
        if asked.stream:
            steps = served.reply(*asked.for_the_model())
            # A prompt that is refused gets its status before the stream begins.
            return StreamingResponse(_events(await anext(steps), steps, asked, head), media_type="text/event-stream")
        reply = await whole_reply(served, request, *asked.for_the_model())
        message = _message(reply.text, asked)
        choice = {"index": 0, "message": message, "finish_reason": _finish_reason(reply, message), "logprobs": None}
        return head | {"object": "chat.completion", "choices": [choice], "usage": _usage(reply)}

    return router


async def _events(
    reply: Reply, steps: AsyncGenerator[Reply], asked: _Asked, head: dict[str, Any]
) -> AsyncIterator[str]:
    def event(**parts: Any) -> str:
        return f"data: {json.dumps(head | {'object': 'chat.completion.chunk'} | parts)}\n\n"

    def chunk(delta: dict[str, Any], finish_reason: str | None = None) -> str:
        return event(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    sent = 0
    async with aclosing(steps):
        yield chunk({"role": "assistant", "content": ""})
        async for _ in steps:
            # With tools, only the whole text shows whether it is a call.
            if asked.offered or len(reply.text) == sent:
                yield ": thinking\n\n"  # a comment, by which a client that has left is noticed
            else:
                yield chunk({"content": reply.text[sent:]})
                sent = len(reply.text)
    message = _message(reply.text, asked)
    if asked.offered:
        calls = [call | {"index": number} for number, call in enumerate(message.get("tool_calls", ()))]
        yield chunk({"content": message["content"]} | ({"tool_calls": calls} if calls else {}))
    yield chunk({}, _finish_reason(reply, message))
    if (asked.stream_options or {}).get("include_usage"):
        yield event(choices=[], usage=_usage(reply))
    yield "data: [DONE]\n\n"


def _message(text: str, asked: _Asked) -> dict[str, Any]:
    """A JSON object in the text that names an offered tool and has arguments is a call."""
    names = [
        tool.get("function", tool).get("name") for tool in asked.offered if isinstance(tool.get("function", tool), dict)
    ]
    calls, rest, end = list[Any](), "", 0
    for start in re.finditer(r"(\[\s*)?\{", text) if names else ():
        if start.start() < end or start.start() < text.rfind("</think>"):
            continue
        try:
            value, after = json.JSONDecoder().raw_decode(text, start.start())
        except (ValueError, RecursionError):
            continue
        if all(found := [_call(item, names) for item in (value if isinstance(value, list) else [value])]):
            calls, rest, end = calls + found, rest + text[end : start.start()], after
    if not calls:
        return {"role": "assistant", "content": text}
    return {
        "role": "assistant",
        "content": _AROUND_CALLS.sub("", rest + text[end:]).strip() or None,
        "tool_calls": calls,
    }


def _call(value: Any, names: list[Any]) -> dict[str, Any] | None:
    if not isinstance(value, dict) or value.get("name") not in names:
        return None
    if not isinstance(arguments := value.get("arguments", value.get("parameters")), dict):
        return None
    function = {"name": value["name"], "arguments": json.dumps(arguments, ensure_ascii=False)}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}


def _finish_reason(reply: Reply, message: dict[str, Any]) -> str:
    return "length" if not reply.has_stopped else "tool_calls" if "tool_calls" in message else "stop"


def _usage(reply: Reply) -> dict[str, int]:
    prompt, generated = len(reply.answer.prompt), len(reply.answer.tokens)
    return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
