"""The parts that the pages share. Labels show every text as text, never as markup.

Fields are the browser's own and are read only when their form is sent. So no keystroke is lost on its way, and a paste
that is too large for the connection stays where it is.
"""

import json
from collections.abc import Awaitable, Callable, Sequence

from nicegui import events, ui

from trainer.predict.serve.served import MOST_CHARACTERS, too_long

TEXT = "whitespace-pre-wrap min-w-0 [overflow-wrap:anywhere]"
_BOX = "w-full border border-gray-500 rounded px-3 py-2 text-base"
# While an input method composes a word, Enter only confirms it. Safari tells of that by the key code alone.
_SEND_ON_ENTER = """event => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
    event.preventDefault();
    event.target.form.requestSubmit();
}"""


def bring_into_view(element: ui.element) -> None:
    element.client.run_javascript(
        f"setTimeout(() => getHtmlElement({element.id})?.scrollIntoView({{block: 'nearest'}}), 50)"
    )


class Problem(ui.label):
    def __init__(self) -> None:
        super().__init__()
        self.classes(f"text-red-700 scroll-m-4 {TEXT}").props("role=alert")

    def tell(self, cause: str) -> None:
        self.text = cause
        if cause:
            bring_into_view(self)


def note(text: str = "") -> ui.label:
    return ui.label(text).classes(f"text-gray-700 {TEXT}")


def field(name: str, placeholder: str = "", choices: Sequence[str] = ()) -> ui.element:
    """It takes any text, so that what was typed is used or refused, and never dropped."""
    with ui.element("label").classes("flex flex-col flex-nowrap justify-end gap-1 min-w-0"):
        ui.label(name).classes(TEXT)
        box = ui.element("input").classes(_BOX).props("autocomplete=off")
    box.props.update({"placeholder": placeholder, "aria-label": name})
    if choices:
        with ui.element("datalist") as offered:
            for choice in choices:
                ui.element("option").props["value"] = choice
        box.props["list"] = offered.html_id
    return box


def text_field(name: str, sends_on_enter: bool = False) -> ui.element:
    with ui.element("label").classes("flex flex-col flex-nowrap gap-1 col-span-full min-w-0"):
        ui.label(name).classes(TEXT)
        box = ui.element("textarea").classes(f"{_BOX} [field-sizing:content] min-h-16 max-h-[25vh]")
    box.props["aria-label"] = name
    return box.on("keydown", js_handler=_SEND_ON_ENTER).props("autofocus") if sends_on_enter else box


def when_sent(
    form: ui.element,
    fields: Sequence[ui.element],
    take: Callable[[list[str]], Awaitable[None]],
    refuse: Callable[[str], None],
    empties: bool = False,
) -> None:
    """If it `empties` the fields, that is at once, so that what is typed next stays. `give_back` undoes it."""

    async def sent(event: events.GenericEventArguments) -> None:
        if isinstance(event.args, int):
            refuse(too_long(event.args))
        else:
            await take([str(text) for text in event.args["texts"]])

    script = f"""event => {{
        event.preventDefault();
        if (event.target.querySelector("[type=submit]").disabled) return;
        const boxes = {json.dumps([own.id for own in fields])}.map(getHtmlElement), texts = boxes.map(box => box.value);
        const length = texts.join("").length;
        emit(length > {MOST_CHARACTERS} ? length : {{texts}});
        if ({json.dumps(empties)} && length <= {MOST_CHARACTERS}) boxes.forEach(box => box.value = "");
    }}"""
    form.on("submit", sent, js_handler=script)


def give_back(box: ui.element, text: str) -> None:
    box.client.run_javascript(
        f"(box => box.value = [{json.dumps(text)}, box.value].filter(Boolean).join('\\n'))(getHtmlElement({box.id}))"
    )


def form() -> ui.element:
    return ui.element("form").classes("flex flex-col flex-nowrap gap-4").props("novalidate")
