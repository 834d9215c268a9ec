"""The pages of models that label an image, a row or a text."""

import base64
import io
import re
from decimal import Decimal
from typing import Any

from nicegui import events, run, ui

from trainer.errors import InputError, listing
from trainer.predict.serve import controls
from trainer.predict.serve.controls import TEXT
from trainer.predict.serve.served import MOST_BYTES, MOST_INPUTS, Served, in_own_terms
from trainer.sources.images import Levels, open_image

_SHOWN_CLASSES = 5
_CHOOSE_FILES = """event => {
    if (!event.target.closest(".q-btn")) event.currentTarget.querySelector("input[type=file]")?.click();
}"""


class _Answers:
    """They are always those of what the page shows as its input."""

    def __init__(self, served: Served) -> None:
        self._served, self._problem, self._turn = served, controls.Problem(), 0
        self._place = ui.column(align_items="stretch").classes("gap-1 scroll-m-4").props("role=status")

    def clear(self, cause: str = "") -> None:
        self._turn += 1
        self._place.clear()
        self._problem.tell(cause)

    async def show(self, inputs: list[tuple[str, Any]]) -> None:
        """Each with the name of its file, if it is an image."""
        self.clear()
        turn, causes = self._turn, []
        for name, given in inputs:
            try:
                (row,), remarks = await self._served.label([given])
            except InputError as error:
                cause = _without_its_place(in_own_terms(error))
                causes.append(f"{name}: {cause}" if name else cause)
                continue
            picture = await run.io_bound(_thumbnail, given, self._served.predictor.levels) if name else None
            if turn != self._turn:
                return
            with self._place:
                self._draw(row, name, picture, remarks)
        if turn == self._turn:
            controls.bring_into_view(self._place)
            self._problem.tell("\n".join(causes))

    def _draw(self, row: dict[str, Any], name: str, picture: str | None, remarks: list[str]) -> None:
        if picture:
            ui.label(name).classes(f"font-bold mt-4 {TEXT}")
            ui.image(picture).props("fit=contain no-transition alt=''").classes("h-56")
        if "value" in row:
            figure = f"{Decimal(format(row['value'], '.6g')):,f}"
            ui.label(f"{self._served.predictor.value.name}: {figure}").classes(f"text-xl {TEXT}")
        for label, share in sorted(row.get("probabilities", {}).items(), key=lambda pair: -pair[1])[:_SHOWN_CLASSES]:
            with ui.row(wrap=False).classes("justify-between mt-2"):
                ui.label(label).classes(TEXT)
                ui.label(f"{share:.1%}")
            ui.linear_progress(share, show_value=False, size="8px").props("rounded instant-feedback")
        for remark in remarks:
            controls.note(_without_its_place(remark)).classes("mt-2")


def _without_its_place(text: str) -> str:
    """The page has one input, which needs no number."""
    return re.sub(r"^(input 1|the input|image): | in input 1$", "", text)


def _thumbnail(content: bytes, levels: Levels) -> str:
    """In the page itself, so that the server has no upload to hand out."""
    (image := open_image(content, "image", 448, levels)).thumbnail((896, 448))
    image.save(encoded := io.BytesIO(), "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"


def image_page(served: Served) -> None:
    async def take(event: events.MultiUploadEventArguments) -> None:
        files = [(file.name or "image", await file.read()) for file in event.files]
        upload.reset()
        if len(files) > MOST_INPUTS:
            answers.clear(f"these are {len(files):,} files. Give at most {MOST_INPUTS} at a time")
        else:
            await answers.show(files)

    def refuse(event: events.GenericEventArguments) -> None:
        upload.reset()
        names, size = listing(list(map(str, event.args["names"])), 3), event.args["size"]
        limit = f"over the limit of {MOST_BYTES >> 20} MB. Give fewer or smaller files"
        answers.clear(f"{names}: {limit if size > MOST_BYTES - (1 << 16) else 'the upload failed. Try again'}")

    label = "Drop images here, or click to choose them"
    upload: ui.upload = ui.upload(label=label, multiple=True, auto_upload=True, on_multi_upload=take)
    failed = "({files}) => emit({names: files.map(f => f.name), size: files.reduce((sum, f) => sum + f.size, 0)})"
    upload.on("failed", refuse, js_handler=failed).on("click", js_handler=_CHOOSE_FILES)
    upload.classes("w-full cursor-pointer").props("flat bordered")
    ui.add_css(".q-uploader__subtitle { display: none }")  # a count of bytes
    answers: _Answers = _Answers(served)


def form_page(served: Served) -> None:
    asked = served.predictor.form()

    async def take(texts: list[str]) -> None:
        await answers.show([("", {field.name: text for field, text in zip(asked.fields, texts, strict=True)})])

    with controls.form() as form:
        with ui.element().classes("grid grid-cols-1 sm:grid-cols-2 gap-4"):
            boxes = [
                controls.text_field(own.name) if own.is_long else controls.field(own.name, own.placeholder, own.choices)
                for own in asked.fields
            ]
        if asked.note:
            controls.note(asked.note)
        ui.button(asked.button).props("type=submit")
    answers: _Answers = _Answers(served)
    controls.when_sent(form, boxes, take, answers.clear)
    form.on("input", lambda: answers.clear(), [])
