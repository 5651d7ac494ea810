"""The settings of a model. This module does not import NumPy, so it loads quickly."""

import math
import re
from typing import Literal, get_args

import msgspec

from streamkm.errors import ConfigError

Scale = Literal["standard", "none"]
Metric = Literal["euclidean", "cosine", "mahalanobis"]
EmptyStrategy = Literal["far", "split", "random", "keep"]

DEFAULT_K = 8
MAX_CLUSTERS = 4096
MAX_COLUMNS = 8192
MAX_CELLS = 1 << 21  # clusters times columns
MAX_VALUE = 1e100  # squares and their sums stay finite below this

_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0, "w": 604800.0}


def parse_duration(duration: str) -> float:
    """Return the seconds in a duration such as "20ms", "45s", "1.5h" or "7d".

    Raises:
        ConfigError: `duration` has another form.
    """
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(ms|s|m|h|d|w)\s*", duration)
    if not match:
        raise ConfigError(
            f"{duration!r} is not a duration. Write a number and one of ms, s, m, h, d or w, "
            'such as "45s".'
        )
    return float(match[1]) * _SECONDS_PER_UNIT[match[2]]


def make_default_names(width: int) -> tuple[str, ...]:
    """Return "x0", "x1", ... for `width` unnamed columns."""
    return tuple(f"x{column}" for column in range(width))


class ModelSettings(msgspec.Struct, frozen=True, kw_only=True):
    """The settings of a model. The field names are part of the snapshot format.

    Attributes:
        names: One name for each feature column.
        k: The number of cluster numbers, which is the length of every array by cluster.
        is_k_auto: Whether the model changes `k` and `vacant_clusters` to fit its sample.
        vacant_clusters: The numbers below `k` whose clusters were removed. They stay inactive, so
            that the clusters above them keep their numbers.
        half_life: The age at which an event has half its weight. None never forgets.
        timed: `half_life` is in seconds of event time, not in events.
        scale: Whether columns are standardized.
        metric: The distance.
        pca: The number of principal components to keep; None for no projection.
        threshold: The distance beyond which an event is an outlier. None fits one per cluster.
        empty: Where the center of an empty cluster is moved.
        frozen: Score, count and detect drift, but do not learn.
        seed: Seeds every random choice.
        weights: A factor for each scaled column; all 1 when empty.
        groups: A number for each column. Columns with the same number, such as those of a one-hot
            encoding or a vector, share one scale. Each column has its own when empty.

    Raises:
        ConfigError: A value is out of range.
    """

    names: tuple[str, ...]
    k: int = DEFAULT_K
    is_k_auto: bool = False
    vacant_clusters: tuple[int, ...] = ()
    half_life: float | None = 100_000
    timed: bool = False
    scale: Scale = "standard"
    metric: Metric = "euclidean"
    pca: int | None = None
    threshold: float | None = None
    empty: EmptyStrategy = "far"
    frozen: bool = False
    seed: int = 0
    weights: tuple[float, ...] = ()
    groups: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        width = len(self.names)
        for name, allowed in (("scale", Scale), ("metric", Metric), ("empty", EmptyStrategy)):
            if (value := getattr(self, name)) not in get_args(allowed):
                raise ConfigError(f"{name} is {value!r}. Use {' or '.join(get_args(allowed))}.")
        if not 1 <= self.k <= MAX_CLUSTERS:
            raise ConfigError(f"k is {self.k}. Use 1 to {MAX_CLUSTERS} clusters.")
        vacant = self.vacant_clusters
        if list(vacant) != sorted(set(vacant) & set(range(self.k - 1))):
            raise ConfigError(
                f"vacant_clusters is {vacant}, expected ascending numbers below {self.k - 1}."
            )
        if not 1 <= width <= MAX_COLUMNS:
            raise ConfigError(f"There are {width} feature columns. Use 1 to {MAX_COLUMNS}.")
        if self.k * width > MAX_CELLS:
            raise ConfigError(
                f"{self.k} clusters of {width} columns exceed the limit of {MAX_CELLS:,} for their "
                "product. Use fewer of either."
            )
        for name in ("half_life", "threshold"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ConfigError(f"{name} is {value}. It must be a finite number above 0.")
        if self.pca is not None and not 1 <= self.pca <= width:
            raise ConfigError(f"pca is {self.pca}. Keep 1 to {width} components.")
        if not 0 <= self.seed < 1 << 63:
            raise ConfigError(f"seed is {self.seed}. Use an integer from 0 to 2**63 - 1.")
        if {len(self.weights), len(self.groups)} - {0, width}:
            raise ConfigError(
                f"There are {len(self.weights)} weights and {len(self.groups)} groups. Give one "
                f"for each of the {width} columns, or none."
            )

    @property
    def cluster_count(self) -> int:
        """The number of clusters that a refit keeps active."""
        return self.k - len(self.vacant_clusters)

    @property
    def window_size(self) -> int:
        """Events in a drift window. It grows with k * d, so that testing stays cheap."""
        return max(1024, self.k * len(self.names) // 2048 * 256)

    @property
    def is_spherical(self) -> bool:
        """Whether centers are kept at length 1."""
        return self.metric == "cosine" and self.pca is None

    @property
    def is_cyclic(self) -> bool:
        """Whether the half-life is long enough for the model to learn daily and weekly cycles."""
        return (
            self.timed and self.half_life is not None and self.half_life >= _SECONDS_PER_UNIT["d"]
        )

    @property
    def min_segment_share(self) -> float:
        """The share of the remembered stream that a far group needs to count as a segment."""
        return min(0.005, 0.15 / self.k) / (2 if self.half_life is None else 1)
