"""The readers' messages name flags of the training command, which a trained model does not have."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from trainer.errors import InputError

_TRAINING_FLAGS = re.compile(
    r"--(skip-bad-rows|missing|categorical|ignore|decimal|no-header|label|format|\w+-column)\b"
)
_MEND = "Mend the input, so that it is laid out and spelt as the training data was"


@contextmanager
def remedies_after_training() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        cause, *others = re.split(r"(?<=\.) (?=[A-Z])", str(error).removesuffix("."))
        kept = [sentence for sentence in others if not _TRAINING_FLAGS.search(sentence)]
        if kept != others:
            error.args = (" ".join([cause, *(f"{sentence.removesuffix('.')}." for sentence in kept), _MEND]),)
        raise
