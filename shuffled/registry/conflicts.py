"""How a call differs from what its name holds already. No I/O."""

from typing import NoReturn

from shuffled.base.errors import ConflictError
from shuffled.protocol.codec import asdict
from shuffled.protocol.kinds import weights
from shuffled.protocol.registry import Origin, Spec
from shuffled.registry.model import Collection, Output


def check_same(collection: Collection, spec: Spec) -> None:
    """An argument that was left out is inherited."""
    if spec.title != (existing := collection.record.spec).title:
        wanted = "series of weights" if spec.title == weights.VARIANT else spec.title
        _refuse(collection, f"exists, so the name is not free for a {wanted}")
    if spec.origin:
        _check_origin(collection, spec.origin)
    for key, stated in asdict(spec).items():
        found = collection.replicas if key == "replicas" else getattr(existing, key)
        if key == "fingerprint" and existing.origin:
            found = existing.origin.fingerprint
        if stated is not None and stated != found:
            argument = {"outputs": f"{spec.noun}s", "ttl_s": "ttl"}.get(key, key)
            _refuse(collection, _difference(argument, found, stated))


def _check_origin(collection: Collection, origin: Origin) -> None:
    if (existing := collection.record.spec.origin) is None:
        _refuse(collection, "exists, and was not loaded from files")
    for key, stated in asdict(origin).items():
        if stated != (found := getattr(existing, key)):
            _refuse(collection, _difference(key, found, stated))


def _difference(argument: str, found: object, stated: object) -> str:
    if argument == "files":
        return "exists with other files, or with other sizes or another order of them"
    if argument == "is_prepared":
        return f"exists, and was loaded {'with' if found else 'without'} prepare"
    if argument == "schema":
        return "exists with another schema"
    return f"exists with {argument}={found!r}, not {stated!r}"


def _refuse(collection: Collection, difference: str) -> NoReturn:
    raise ConflictError(
        f"{collection} {difference}: release it first, as with "
        f"client.delete({collection.record.name.name!r}), or use another name"
    )


def other_content(output: Output) -> str:
    collection, spec = output.collection, output.collection.record.spec
    if spec.kind == "block":
        return f"{collection} exists with other content: pass overwrite=True or --overwrite"
    return (
        f"{spec.noun} {output.record.number} of {collection} was committed with other rows, other "
        f"types or in another order: make its producer deterministic, or release the {spec.title}"
    )
