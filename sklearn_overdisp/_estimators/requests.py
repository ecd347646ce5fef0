"""Ask estimators, scorers and splitters which metadata they request."""

from typing import Any

from sklearn import get_config
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, get_routing_for_object

WEIGHT = "sample_weight"


def routing_is_on() -> bool:
    """Tell whether the user has enabled metadata routing."""
    return bool(get_config()["enable_metadata_routing"])


def requested_name(
    consumer: Any, method: str, metadata: dict[str, Any], role: str = WEIGHT, default: bool = True
) -> str | None:
    """Return the name of the metadata that a consumer requests in a role, if they were passed.

    If it has made no request, or routing is off, ``default`` says whether it gets those that have
    the role's own name.
    """
    unrequested = role if default and role in metadata else None
    if not (routing_is_on() and metadata):
        return unrequested
    mapping = MethodMapping().add(caller=method, callee=method)
    for name in metadata:
        try:
            router = MetadataRouter(owner="wrapper").add(step=consumer, method_mapping=mapping)
            if role in router.route_params(caller=method, params={name: name})["step"][method]:
                return name
        except (UnsetMetadataPassedError, NotImplementedError):
            if name == role:
                return unrequested
    return None


def routed(consumer: Any, method: str, metadata: dict[str, Any], role: str) -> Any:
    """Return the metadata that `requested_name` names, or None."""
    name = requested_name(consumer, method, metadata, role)
    return None if name is None else metadata[name]


def requested(estimator: Any, method: str, metadata: dict[str, Any]) -> dict[str, Any]:
    """Return the metadata that an estimator, or one inside it, requests."""
    if not (routing_is_on() and metadata):
        return {}
    return {k: metadata[k] for k in get_routing_for_object(estimator).consumes(method, metadata)}
