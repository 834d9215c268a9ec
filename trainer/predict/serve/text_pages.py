"""The pages of models that continue a text or chat."""

from collections.abc import Callable
from contextlib import aclosing
from typing import Any

from nicegui import ui

from trainer.errors import InputError
from trainer.predict.predictor import PromptTooLong
from trainer.predict.sampling import Sampling
from trainer.predict.serve import controls
from trainer.predict.serve.controls import TEXT
from trainer.predict.serve.served import MOST_TOKENS, Reply, Served, in_own_terms

_SETTINGS = {"temperature": "Temperature", "max_tokens": "Most tokens", "seed": "Seed"}


class _Generator:
    """The buttons and settings under a prompt, and the answer that they start and stop."""

    def __init__(self, served: Served, action: str) -> None:
        self._served, self._is_wanted, self.is_busy = served, False, False
        self.problem = controls.Problem()
        with ui.row() as self.buttons:
            self._start, self._stop = ui.button(action).props("type=submit"), ui.button("Stop", on_click=self.stop)
        self._stop.props("outline").disable()
        limits: dict[str, Any] = {"temperature": {"min": 0, "step": 0.1}, "max_tokens": {"min": 1, "max": MOST_TOKENS}}
        with ui.expansion("Settings"), ui.row():
            self._settings = {
                name: ui.number(label, value=getattr(Sampling, name), **limits.get(name, {}))
                for name, label in _SETTINGS.items()
            }
        ui.context.client.on_delete(self.stop)

    def stop(self) -> None:
        self._is_wanted = False

    def _set_busy(self, is_busy: bool) -> None:
        self.is_busy = self._is_wanted = self._stop.enabled = is_busy
        self._start.enabled = not is_busy

    async def answer(self, given: Any, show: Callable[[str, str], Any]) -> InputError | None:
        """`show` gets the text so far and a note on it, from when the prompt has been accepted. Returns a refusal."""
        self._set_busy(True)
        self.problem.tell("")
        chosen = {name: field.value for name, field in self._settings.items() if field.value is not None}
        try:
            sampling = Sampling(**{name: v if name == "temperature" else int(v) for name, v in chosen.items()})
            async with aclosing(self._served.reply(given, sampling)) as steps:
                async for reply in steps:
                    show(reply.text, _note_on(reply, sampling) if self._is_wanted else "Stopped.")
                    if not self._is_wanted:
                        break
        except InputError as error:
            self.problem.tell(in_own_terms(error, _SETTINGS))
            return error
        finally:
            self._set_busy(False)
        return None


def _note_on(reply: Reply, sampling: Sampling) -> str:
    if reply.is_waiting:
        return "Waiting for another answer…"
    if not reply.answer.is_open and not reply.has_stopped:
        if reply.answer.room < sampling.max_tokens:
            return "Cut off, since the model's context is full."
        return f"Cut off at the limit of {reply.answer.room:,} token(s)."
    return "Reading…" if reply.answer.is_open and not reply.answer.tokens else ""


def prompt_page(served: Served) -> None:
    def show(text: str, note: str) -> None:
        output.text, below.text = text, note

    def refuse(cause: str) -> None:
        show("", "")
        generator.problem.tell(cause)

    async def go_on(texts: list[str]) -> None:
        if not generator.is_busy:
            show("", "")
            await generator.answer(texts[0], lambda text, note: show(texts[0] + text, note))
            if output.text and (remark := await served.remark_on(texts[0])):
                below.text = f"{below.text} {remark.capitalize()}.".strip()

    with controls.form() as form:
        prompt, generator = controls.text_field("Text to continue"), _Generator(served, "Continue")
    output, below = ui.label().classes(f"font-mono {TEXT}").props("role=status"), controls.note()
    controls.when_sent(form, [prompt], go_on, refuse)


def chat_page(served: Served) -> None:
    messages: list[dict[str, str]] = []

    async def send(texts: list[str]) -> None:
        (text,), labels = texts, list[ui.label]()
        if generator.is_busy or not text.strip():
            return controls.give_back(field, text)
        asked, answer = {"role": "user", "content": text}, {"role": "assistant", "content": ""}

        def show(so_far: str, note: str) -> None:
            if not labels:
                messages.extend([asked, answer])
                with turns:
                    for content, side in ((text, "self-end bg-blue-100"), ("", "self-start bg-gray-100")):
                        labels.append(ui.label(content).classes(f"rounded-lg px-3 py-2 max-w-[90%] {side} {TEXT}"))
                    labels.append(controls.note().classes("text-sm empty:hidden"))
            answer["content"], labels[1].text, labels[2].text = so_far, so_far, note

        if refusal := await generator.answer([*messages, asked], show):
            controls.give_back(field, text)
            if messages and isinstance(refusal, PromptTooLong) and await served.takes([asked]):
                generator.problem.tell("This chat has outgrown the model's context. Start a new chat to send this")

    def clear() -> None:
        generator.stop()
        messages.clear()
        turns.clear()
        generator.problem.tell("")

    # A reversed column keeps its end in view as the answer grows.
    with ui.element().classes("flex flex-col-reverse flex-nowrap overflow-y-auto max-h-[55vh]"):
        turns = ui.column(wrap=False).classes("w-full").props("role=log tabindex=0")
    with controls.form() as form:
        field, generator = controls.text_field("Message", sends_on_enter=True), _Generator(served, "Send")
    with generator.buttons:
        ui.button("New chat", on_click=clear).props("flat")
    controls.when_sent(form, [field], send, generator.problem.tell, empties=True)
