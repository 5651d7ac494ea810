"""The responses and checks that several groups of routes share."""

import msgspec
from aiohttp import web

from streamkm.analysis.model_profile import ModelProfile
from streamkm.features.schema import Schema
from streamkm.server.page_data import has_entities

JSON_CONTENT_TYPE = "application/json"
CLUSTER_PATTERN = r"{cluster:[0-9]{1,9}}"  # the path segment that `require_cluster` reads


def create_json_response(value: object) -> web.Response:
    """Return a response with `value` as JSON, in which NaN and infinity are null."""
    return web.Response(body=msgspec.json.encode(value), content_type=JSON_CONTENT_TYPE)


def require_profile(profile: ModelProfile | None) -> ModelProfile:
    """Return `profile`, or raise `web.HTTPServiceUnavailable` if the model is not seeded."""
    if profile is None:
        raise web.HTTPServiceUnavailable(
            text="The model has no centers yet. Retry after the worker has received events.",
            headers={"Retry-After": "1"},
        )
    return profile


def require_entities(profile: ModelProfile | None) -> Schema:
    """Return the schema of `profile`, or raise `web.HTTPNotFound` if it has no entities."""
    schema = require_profile(profile).schema
    if not has_entities(schema):
        raise web.HTTPNotFound(
            text="This model has no entities. They need id_field and an aggregate."
        )
    return schema


def require_cluster(request: web.Request, profile: ModelProfile | None) -> tuple[int, int]:
    """Return the cluster in the path of `request` and its generation, or raise an HTTP error."""
    scorer, cluster = require_profile(profile).scorer, int(request.match_info["cluster"])
    if cluster >= len(scorer.is_active) or not scorer.is_active[cluster]:
        raise web.HTTPNotFound(text=f"There is no cluster {cluster}.")
    return cluster, int(scorer.generations[cluster])
