"""Telling an operation that often has a long answer, as a language model does, from a slow one."""

from typing import NamedTuple

# An operation is uneven if it has had this many lone answers, within this many answers and seconds.
LONE_ANSWERS, WITHIN_ANSWERS, WITHIN_SECONDS = 5, 1000, 24 * 3600.0
KEPT = 10  # This many of the latest lone answers are remembered.


class Answer(NamedTuple):
    number: int  # Its operation had had this many answers before it.
    at: float
    seconds: float


class LongAnswers(NamedTuple):
    """A long answer is *lone* if those before and after it are not long. Others are a slowdown.

    Attributes:
        lone: The latest such. The last of them may yet prove not to be lone.
        last_number: The number of the latest long answer of either kind.
    """

    lone: tuple[Answer, ...] = ()
    last_number: int = -1

    def plus(self, answer: Answer) -> "LongAnswers":
        if answer.number > self.last_number + 1:
            lone = (*self.lone, answer)[-KEPT:]
        else:
            lone = tuple(each for each in self.lone if each.number != self.last_number)
        return LongAnswers(lone, answer.number)

    def normal_seconds(self, now: float, answers: int) -> float:
        """How long a normal answer may take, or 0 unless the operation is uneven.

        It is the second longest of the lone answers, so that one real hang does not set it.
        """
        times = [
            each.seconds
            for each in self.lone
            if answers - each.number < WITHIN_ANSWERS and now - each.at < WITHIN_SECONDS
        ]
        return sorted(times)[-2] if len(times) >= LONE_ANSWERS else 0.0


NO_LONG_ANSWERS = LongAnswers()
