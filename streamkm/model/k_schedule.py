"""Decides when an automatic k is reviewed, and when the evidence for a change has lasted.

Everything is counted in events, so that a run is reproducible.
"""

import math

import msgspec

EARLY_EVENT_COUNT = 8192  # until then k follows every review, because the first choice is a guess
MIN_EARLY_INTERVAL = 64  # events

_EARLY_GROWTH = 0.5  # of the events so far; the interval of a new model
# The same for a k that is a knee, which seldom changes, and its shortest interval after a change.
_EARLY_KNEE_GROWTH, _MIN_EARLY_KNEE_GROWTH = 1.0, 0.5
# The shortest later interval: this many events, and this share of the remembered stream.
_MIN_INTERVAL, _MIN_INTERVAL_SHARE = 2048, 1 / 8
_INTERVAL_GROWTH, _MAX_INTERVAL = 3, 1 << 22  # while the reviews confirm k
# A review takes 0.1 to 0.5 s and one token. These refill the bucket.
_MAX_TOKENS, _EVENTS_PER_TOKEN, _TOKENS_PER_DOUBLING = 24.0, 500_000, 4
# Consecutive reviews that must find more clusters, or fewer, before k changes.
_DECISIVE_REVIEW_COUNT, _REVIEW_COUNT = 2, 3


class OutlierWait(msgspec.Struct):
    """A dense group of outliers that has not lasted long enough to get a cluster.

    Attributes:
        start_position: The model's event count when the group was found.
        check_position: The event count at the latest check.
        outlier_count: The model's outlier count at that check.
    """

    start_position: int
    check_position: int
    outlier_count: int


class KSchedule(msgspec.Struct):
    """The state of an automatic k. The field names are part of the snapshot format.

    Attributes:
        has_clusters: Whether k is a number of round clusters. If not, it is the knee of the
            inertia curve, and stays until a review finds clusters.
        is_guess: Whether k was chosen from fewer rows than the warm-up has.
        position: The model's event count at the last review.
        age: Its age then, in half-lives.
        interval: The events from that review to the next.
        tokens: The reviews that could still run then.
        direction: The change that the last review found: 1 for more clusters, -1 for fewer, and 0
            for none or for a change of `has_clusters` alone.
        streak: The consecutive reviews that found that change.
        outlier_wait: Set while refits wait for a group of outliers to last.
    """

    has_clusters: bool = False
    is_guess: bool = True
    position: int = 0
    age: float = 0.0
    interval: float = 0.0
    tokens: float = _MAX_TOKENS
    direction: int = 0
    streak: int = 0
    outlier_wait: OutlierWait | None = None

    def is_due(self, position: int, timed_age: float) -> bool:
        """Return whether to review k at the event count `position`.

        Args:
            position: The model's event count.
            timed_age: Its age if the half-life is a duration, otherwise 0. A slow stream is
                reviewed once in each half-life, however long the interval is.
        """
        new_count = position - self.position
        is_overdue = timed_age - self.age >= 1 and new_count >= _MIN_INTERVAL
        return (new_count >= self.interval or is_overdue) and self.has_token(position, timed_age)

    def can_review_early(self, position: int, timed_age: float, *, is_final: bool) -> bool:
        """Return whether a change, or the end of the input, may cause a review before it is due.

        A new model needs that, because a short input may end at any batch. The other arguments
        are those of `is_due`.
        """
        min_count: float = 1 if is_final else MIN_EARLY_INTERVAL
        if self._is_knee and not is_final:
            min_count = _MIN_EARLY_KNEE_GROWTH * self.position
        is_allowed = self.position + min_count <= position < EARLY_EVENT_COUNT
        return is_allowed and self.has_token(position, timed_age)

    def has_token(self, position: int, timed_age: float) -> bool:
        """Return whether the budget allows a review. The arguments are those of `is_due`."""
        return self._count_tokens(position, timed_age) >= 1

    def record_change(self, remembered_count: float) -> None:
        """Shorten the interval, because the stream of `remembered_count` events has changed."""
        self.interval = min(self.interval, _compute_min_interval(remembered_count))

    def record_review(self, position: int, timed_age: float, remembered_count: float) -> None:
        """Charge a review, and set the next interval. The arguments are as above."""
        self.tokens = self._count_tokens(position, timed_age) - 1
        self.position, self.age = position, timed_age
        min_interval = _compute_min_interval(remembered_count)
        if position < EARLY_EVENT_COUNT:
            growth = _EARLY_KNEE_GROWTH if self._is_knee else _EARLY_GROWTH
            self.interval = max(MIN_EARLY_INTERVAL, growth * position)
        elif self.streak:
            self.interval = min_interval
        else:
            self.interval = max(min_interval, min(_INTERVAL_GROWTH * self.interval, _MAX_INTERVAL))

    def postpone_review(self, position: int, timed_age: float, remembered_count: float) -> None:
        """Try again soon, without a charge. The arguments are those of `record_review`."""
        self.record_review(position, timed_age, remembered_count)
        self.record_change(remembered_count)
        self.tokens += 1

    def add_evidence(self, direction: int, *, is_decisive: bool) -> bool:
        """Record a review that found a change in `direction`. Return whether it has lasted."""
        self.streak = self.streak + 1 if direction == self.direction else 1
        self.direction = direction
        return self.streak >= (_DECISIVE_REVIEW_COUNT if is_decisive else _REVIEW_COUNT)

    @property
    def _is_knee(self) -> bool:
        return not (self.has_clusters or self.is_guess)

    def _count_tokens(self, position: int, timed_age: float) -> float:
        new_count = max(position - self.position, 0)
        refill = new_count / _EVENTS_PER_TOKEN
        refill += _TOKENS_PER_DOUBLING * math.log2(1 + new_count / max(self.position, 1))
        refill += min(max(timed_age - self.age, 0), new_count / _MIN_INTERVAL)
        return min(self.tokens + refill, _MAX_TOKENS)


def _compute_min_interval(remembered_count: float) -> float:
    return max(_MIN_INTERVAL, _MIN_INTERVAL_SHARE * remembered_count)
