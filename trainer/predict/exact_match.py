"""Generated answers against the data's own."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from trainer.data.indexed import Rows
from trainer.data.opening import Single
from trainer.data.records import Tally
from trainer.errors import InputError
from trainer.messages import say, warn
from trainer.predict.predictor import Generating, Question
from trainer.predict.sampling import Sampling

_NUMBER = re.compile(r"\$?(-?\d{1,3}(?:,\d{3})+(?:\.\d+)?|-?\d+(?:\.\d+)?)\.?")
_BATCHES_SORTED = 16


@dataclass
class ExactMatch:
    predictor: Generating
    pattern: re.Pattern[str] | None
    max_tokens: int
    batch_size: int

    def scores(self, questions: Iterable[Question], most: int | None) -> dict[str, Any]:
        counts, waiting = Counter[str](), itertools.islice(questions, most)
        while group := list(itertools.islice(waiting, self.batch_size * _BATCHES_SORTED)):
            whole = [question for question in group if question.answer is not None]
            counts["left out"] += len(group) - len(whole)
            # Answers of like length end together, and a batch lasts as long as its longest.
            whole.sort(key=lambda question: len(question.answer or ""))
            for first in range(0, len(whole), self.batch_size):
                self._ask(whole[first : first + self.batch_size], counts)
            say(f"{counts['right']:,} of {counts['asked']:,} answers are right so far")
        if counts["left out"]:
            warn(f"{counts['left out']:,} row(s) were not asked, since their answers reach past the context")
        if not (asked := counts["asked"]):
            raise InputError("no row has a whole answer to compare with. Give other --data")
        shares = {"exact_match": "right", "unanswered": "unanswered", "cut_at_max_tokens": "cut"}
        return {name: counts[key] / asked for name, key in shares.items()} | {"questions": asked}

    def _ask(self, questions: list[Question], counts: Counter[str]) -> None:
        expected = [self.answer_in((question.start or "") + (question.answer or "")) for question in questions]
        if None in expected:
            raise self._not_in(questions[expected.index(None)].answer or "")
        sampling = Sampling(self.max_tokens, temperature=0)
        answers = self.predictor.answers([question.prompt for question in questions], sampling)
        for question, answer, right in zip(questions, answers, expected, strict=True):
            text = self.predictor.text(answer.tokens)
            found = self.answer_in(text if question.start is None else question.start + text.partition("\n")[0])
            counts.update(asked=1, right=found == right, unanswered=not found, cut=not answer.has_stopped)

    def answer_in(self, text: str) -> str | None:
        """1,000, $1000 and `1000.` are one answer."""
        text = text.rpartition("</think>")[2]
        if self.pattern is not None:
            if (span := self._span(text)) is None:
                return None
            text = text[slice(*span)]
        return number[1].replace(",", "") if (number := _NUMBER.fullmatch(text.strip())) else text.strip()

    def _span(self, text: str) -> tuple[int, int] | None:
        """Of the last match: its first group that took part, or else all of it."""
        assert self.pattern
        if not (matches := [match for match in self.pattern.finditer(text) if match[0]]):
            return None
        groups = (number for number, group in enumerate(matches[-1].groups(), 1) if group is not None)
        return matches[-1].span(next(groups, 0))

    def _not_in(self, text: str) -> InputError:
        return InputError(f"--answer-pattern finds nothing in the data's own {text[-120:]!r}. Give one that does")

    def in_tokens(self, tokens: list[int], first_of_the_answer: int | None = None) -> Question:
        """Without that, the pattern finds the answer."""
        predictor = self.predictor
        if tokens[-1] not in predictor.stops:
            return Question([], None)
        if first_of_the_answer is None:
            return self.in_a_line(predictor.text(tokens[tokens[0] in predictor.stops : -1]))
        return Question(tokens[:first_of_the_answer], predictor.text(tokens[first_of_the_answer:-1]))

    def in_a_line(self, text: str) -> Question:
        if self.pattern is None:
            raise InputError(
                "the rows are plain text, so nothing tells a prompt from its answer. Give --answer-pattern, such as "
                "'=(.*)', or rows with a prompt and a completion"
            )
        if (span := self._span(text)) is None:
            raise self._not_in(text)
        start = text[: span[0]].rstrip(" ")  # most tokenizers give a space to the word that follows
        return Question(self.predictor.prompt(start), text[len(start) :], start)


def examples_in(validation: Single) -> Iterator[Any]:
    if isinstance(validation, Rows):
        return map(validation.row, range(len(validation)))
    return validation.in_order(Tally(True, quiet=True))


def compiled(pattern: str | None) -> re.Pattern[str] | None:
    try:
        return None if pattern is None else re.compile(pattern)
    except re.error as error:
        raise InputError(f"--answer-pattern is not a regular expression: {error}") from error
