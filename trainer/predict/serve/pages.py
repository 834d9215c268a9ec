"""The served page. Each visit builds its own, and labels show every text as text, never as markup."""

import base64
import io
from collections.abc import Callable
from contextlib import aclosing
from typing import Any

from nicegui import events, run, ui

from trainer.errors import InputError
from trainer.predict.predictor import Field
from trainer.predict.sampling import Sampling
from trainer.predict.serve.served import MOST_BYTES, MOST_TOKENS, Served
from trainer.sources.images import open_image

_SHOWN_CLASSES = 5
_TEXT = "whitespace-pre-wrap min-w-0 [overflow-wrap:anywhere]"
_TOO_LARGE = f"the file is over the limit of {MOST_BYTES >> 20} MB. Give a smaller one"


def page(served: Served) -> None:
    with ui.column(align_items="stretch").classes("w-full max-w-2xl mx-auto"):
        ui.label(served.name).classes(f"text-2xl {_TEXT}")
        if served.predictor.generates:
            (_chat if served.predictor.converses else _prompt)(served)
        else:
            (_image if served.predictor.takes_images else _form)(served)


class _Problem(ui.label):
    def __init__(self) -> None:
        super().__init__()
        self.classes(f"text-red-700 {_TEXT}").props("role=alert")


class _Prediction:
    def __init__(self, served: Served) -> None:
        self._served, self.problem = served, _Problem()
        self._place = ui.column(align_items="stretch").classes("gap-1").props("role=status")

    def refuse(self, cause: str) -> None:
        self._place.clear()
        self.problem.text = cause

    async def show(self, given: Any, picture: bytes | None = None) -> None:
        try:
            (row,), _ = await self._served.label([given])
        except InputError as error:
            self.refuse(str(error))
            return
        source = await run.io_bound(_thumbnail, picture) if picture else None
        self.refuse("")
        with self._place:
            if source:
                ui.image(source).props("fit=contain no-transition").classes("h-56")
            if "value" in row:
                ui.label(f"{self._served.predictor.value.name}: {row['value']:.6g}").classes(f"text-xl {_TEXT}")
            for name, share in sorted(row.get("probabilities", {}).items(), key=lambda pair: -pair[1])[:_SHOWN_CLASSES]:
                with ui.row(wrap=False).classes("justify-between mt-2"):
                    ui.label(name).classes(_TEXT)
                    ui.label(f"{share:.1%}")
                ui.linear_progress(share, show_value=False, size="8px").props("rounded instant-feedback")


def _thumbnail(content: bytes) -> str:
    """In the page itself, so that the server has no upload to hand out."""
    (image := open_image(content, "image", 448)).thumbnail((896, 448))
    image.save(encoded := io.BytesIO(), "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"


def _image(served: Served) -> None:
    async def take(event: events.UploadEventArguments) -> None:
        content = await event.file.read()
        upload.reset()
        await prediction.show(content, content)

    upload: ui.upload = ui.upload(
        label="Drop an image here, or choose one with +",
        auto_upload=True,
        max_file_size=MOST_BYTES - 4096,  # the request around it counts too
        on_upload=take,
        on_rejected=lambda: prediction.refuse(_TOO_LARGE),
    )
    ui.add_css(".q-uploader__subtitle { display: none }")  # a count of bytes
    upload.classes("w-full").props("flat bordered")
    prediction: _Prediction = _Prediction(served)


def _form(served: Served) -> None:
    form = served.predictor.form()
    with ui.element().classes("grid grid-cols-1 sm:grid-cols-2 gap-x-4"):
        inputs = {field.name: _input(field) for field in form.fields}
    if form.note:
        ui.label(form.note).classes("text-gray-600")
    ui.button(form.button, on_click=lambda: prediction.show({name: own.value for name, own in inputs.items()}))
    prediction: _Prediction = _Prediction(served)


def _input(field: Field) -> Any:
    if field.kind == "number":
        return ui.number(field.name, placeholder=field.placeholder).props("stack-label step=any")
    if field.kind == "choice":
        return ui.select(list(field.choices), label=field.name, with_input=True, clearable=True)
    if field.kind == "text":
        return ui.textarea(field.name).props("outlined autogrow").classes("col-span-full mb-4")
    return ui.input(field.name).props(f"stack-label type={field.kind}")


class _Generator:
    """The buttons and settings under a prompt, and the answer that they start and stop."""

    def __init__(self, served: Served, action: str, start: Callable[[], Any]) -> None:
        self._served, self._is_wanted, self.is_busy = served, False, False
        self.problem = _Problem()
        with ui.row() as self.buttons:
            self._start, self._stop = ui.button(action, on_click=start), ui.button("Stop", on_click=self.stop)
        self._stop.props("outline").disable()
        with ui.expansion("Settings"), ui.row():
            self._settings = {
                "temperature": ui.number("Temperature", value=Sampling.temperature, min=0, step=0.1),
                "max_tokens": ui.number("Most tokens", value=Sampling.max_tokens, min=1, max=MOST_TOKENS, precision=0),
                "seed": ui.number("Seed", value=Sampling.seed, precision=0),
            }
        ui.context.client.on_delete(self.stop)

    def stop(self) -> None:
        self._is_wanted = False

    def _set_busy(self, is_busy: bool) -> None:
        self.is_busy = self._is_wanted = self._stop.enabled = is_busy
        self._start.enabled = not is_busy

    async def answer(self, given: Any, show: Callable[[str], Any]) -> None:
        """`show` gets the text so far, from when the prompt has been accepted."""
        self._set_busy(True)
        self.problem.text = ""
        chosen = {name: field.value for name, field in self._settings.items() if field.value is not None}
        try:
            sampling = Sampling(**{name: v if name == "temperature" else int(v) for name, v in chosen.items()})
            async with aclosing(self._served.reply(given, sampling)) as steps:
                async for reply in steps:
                    if not self._is_wanted:
                        break
                    show(reply.text)
        except InputError as error:
            self.problem.text = str(error)
        finally:
            self._set_busy(False)


def _prompt(served: Served) -> None:
    async def go_on() -> None:
        if not generator.is_busy:
            start = prompt.value
            await generator.answer(start, lambda text: output.set_text(start + text))

    prompt = ui.textarea("Text to continue").props("outlined autogrow")
    generator = _Generator(served, "Continue", go_on)
    output = ui.label().classes(f"font-mono {_TEXT}").props("role=status")


def _chat(served: Served) -> None:
    messages: list[dict[str, str]] = []

    async def send() -> None:
        if generator.is_busy or not (text := field.value).strip():
            return
        asked, bubbles = {"role": "user", "content": text}, list[ui.label]()

        def show(answer: str) -> None:
            if not bubbles:
                field.value = ""
                messages.extend([asked, {"role": "assistant", "content": ""}])
                with turns:
                    for content, side in ((text, "self-end bg-blue-100"), ("", "self-start bg-gray-100")):
                        bubbles.append(ui.label(content).classes(f"rounded-lg px-3 py-2 max-w-[90%] {side} {_TEXT}"))
            messages[-1]["content"] = bubbles[-1].text = answer

        await generator.answer([*messages, asked], show)

    def clear() -> None:
        generator.stop()
        messages.clear()
        turns.clear()
        generator.problem.text = ""

    # A reversed column keeps its end in view as the answer grows.
    with ui.element().classes("flex flex-col-reverse flex-nowrap overflow-y-auto max-h-[60vh]"):
        turns = ui.column(wrap=False).classes("w-full").props("role=log")
    field = ui.textarea("Message").props("outlined autogrow autofocus")
    field.on("keydown.enter.exact.prevent", send)
    generator = _Generator(served, "Send", send)
    with generator.buttons:
        ui.button("New chat", on_click=clear).props("flat")
