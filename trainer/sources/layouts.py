"""The usual names of the columns that hold a conversation, a prompt with its answer, or plain text."""

from trainer.sources.rows import Row, columns_of, find_column

MESSAGE_COLUMNS = ("messages", "conversations", "conversation")
_EXCHANGES = [("prompt", "completion"), ("prompt", "response"), ("question", "answer"), ("instruction", "output")]
_EXCHANGES += [("instruction", "response"), ("input", "output")]
_RARER_EXCHANGES = [("question", "response"), ("query", "response")]


def usual_columns(row: Row) -> dict[str, str]:
    """`messages`, or `prompt` and `response`, or `text`, each with the row's name for it. Empty if it has none."""
    if messages := first_column(row, MESSAGE_COLUMNS):
        return {"messages": messages}
    text = first_column(row, ("text",))
    if exchange := first_pair(row, _EXCHANGES if text else _EXCHANGES + _RARER_EXCHANGES):
        return {"prompt": exchange[0], "response": exchange[1]}
    return {"text": text} if text else {}


def first_column(row: Row, names: tuple[str, ...]) -> str | None:
    return next(filter(None, (find_column(columns_of(row), name) for name in names)), None)


def first_pair(row: Row, pairs: list[tuple[str, str]]) -> tuple[str, str] | None:
    found = ((first_column(row, (first,)), first_column(row, (second,))) for first, second in pairs)
    return next(((first, second) for first, second in found if first and second), None)
