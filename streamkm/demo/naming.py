"""Names the demo's segments, as a user would with `streamkm model name`."""

import math
from typing import Any

from streamkm.config import Config
from streamkm.demo import scenario
from streamkm.storage.edits import set_segment_name

_NAMES = {
    scenario.CHAMPION: "Champions",
    scenario.REGULAR: "Regulars",
    scenario.BARGAIN_HUNTER: "Bargain hunters",
    scenario.BROWSER: "Browsers",
    scenario.APP_SHOPPER: "App shoppers",
}
_INACTIVE_NAME, _MIN_INACTIVE_DAYS = "At-risk", 20
_MIN_EVENT_COUNT = 5_000  # by then, the model has learned from every customer


def choose_name(center: dict[str, float]) -> str:
    """Return the name of the customer type whose orders are nearest to `center`."""
    if center["recency"] >= _MIN_INACTIVE_DAYS:
        return _INACTIVE_NAME
    point = math.log1p(center["spend"]), math.log1p(center["dwell"])
    nearest_type = min(
        _NAMES,
        key=lambda each: math.dist(point, (math.log1p(each.amount), math.log1p(each.minutes))),
    )
    return _NAMES[nearest_type]


class SegmentNamer:
    """Names each generation of each cluster once, in the group of `config`."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._named_segments: set[tuple[int, int]] = set()

    def name_new_segments(self, model: dict[str, Any]) -> None:
        """Name the clusters of `model`, a response to `GET /api/model`, with unused names."""
        if model["events"] < _MIN_EVENT_COUNT:
            return
        used_names = {cluster["name"] for cluster in model["clusters"]}
        for cluster in model["clusters"]:
            segment = cluster["cluster"], cluster["generation"]
            name = choose_name(cluster["centre"])
            if cluster["name"]:  # also by the user, whose name must stay
                self._named_segments.add(segment)
            elif segment not in self._named_segments and name not in used_names:
                set_segment_name(self._config, None, cluster["cluster"], name)
                self._named_segments.add(segment)
                used_names.add(name)
