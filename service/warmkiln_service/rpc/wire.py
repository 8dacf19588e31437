"""Looks over a request's bytes before they are parsed.

protobuf keeps a field that it does not know and says nothing, does not say which string is not
UTF-8, and would build millions of messages from a few megabytes.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from google.protobuf.descriptor import FieldDescriptor as Field

from warmkiln.errors import InvalidArgumentError
from warmkiln.v1.inference_pb2 import DESCRIPTOR

MAX_FIELDS = 50_000
_VARINT, _LENGTH = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_WIRE_TYPES = {
    **dict.fromkeys((Field.TYPE_STRING, Field.TYPE_BYTES, Field.TYPE_MESSAGE), _LENGTH),
    Field.TYPE_DOUBLE: 1,
    Field.TYPE_FLOAT: 5,
}
_LONGEST_VARINT = 10


def check_request(method: str, data: bytes) -> None:
    """`method` is the call's path, in the inference service."""
    called = DESCRIPTOR.services_by_name["InferenceService"].methods_by_name[method.split("/")[-1]]
    paths = _fields_in(called.input_type, memoryview(data), "")
    if path := next(itertools.islice(paths, MAX_FIELDS, None), ""):
        raise InvalidArgumentError(
            f"the request has over {MAX_FIELDS} fields, at {path}: send fewer", field=path
        )


def _fields_in(kind: Any, data: memoryview, start: str) -> Iterator[str]:
    """For each field at any depth, its path as far as the first list."""
    while data:
        tag, data = _varint(data)
        field = kind.fields_by_number.get(tag >> 3 & 0x7FFFFFFF)
        wire_type = tag & 7
        if not field or wire_type != _WIRE_TYPES.get(field.type, _VARINT):
            raise InvalidArgumentError(
                f"the request has a field {tag >> 3} in {kind.name} that this server does not "
                "know: leave it unset, or upgrade the server",
                field=start.removesuffix("."),
            )
        # Errors name a stream's request as they name a plain one.
        path = start + field.name
        inner = "" if field.name == "request" else f"{path}."
        yield path
        if wire_type == _VARINT:
            data = _varint(data)[1]
            continue
        size, data = _varint(data) if wire_type == _LENGTH else (_FIXED_BYTES[wire_type], data)
        if size > len(data):
            raise _damaged()
        value = data[:size]
        data = data[size:]
        if field.message_type:
            found = _fields_in(field.message_type, value, inner)
            yield from (path for _ in found) if field.is_repeated else found
        elif field.type == Field.TYPE_STRING:
            try:
                str(value, "utf-8")
            except UnicodeDecodeError:
                raise InvalidArgumentError(
                    f"{path} is not valid UTF-8: send it in that encoding", field=path
                ) from None


def _varint(data: memoryview) -> tuple[int, memoryview]:
    number = 0
    for at, byte in enumerate(data[:_LONGEST_VARINT]):
        number |= (byte & 0x7F) << 7 * at
        if byte < 0x80:
            return number, data[at + 1 :]
    raise _damaged()


def _damaged() -> InvalidArgumentError:
    return InvalidArgumentError("the request is not a protobuf message: use generated stubs")
