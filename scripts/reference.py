"""The API reference, from the protos' own comments."""

from collections.abc import Iterator, Sequence

from google.protobuf import descriptor_pb2 as pb

_HEAD = """# API reference

Generated from [the protos](../protos/warmkiln/v1) by `make protos`. The package is `warmkiln.v1`.
[Calling warmkiln](api.md) explains how to use it.
"""
_Field = pb.FieldDescriptorProto
Place = tuple[int, ...]  # field numbers and indexes, from the file down


class _File:
    def __init__(self, file: pb.FileDescriptorProto) -> None:
        self._file = file
        self._comments = {
            tuple(each.path): " ".join(each.leading_comments.split())
            for each in file.source_code_info.location
        }

    def sections(self) -> Iterator[str]:
        file = self._file
        yield f"## {file.name.rpartition('/')[2]}\n"
        for index, service in enumerate(file.service):
            rows = (
                (
                    f"`{rpc.name}`",
                    "stream " * rpc.client_streaming + _link(rpc.input_type),
                    "stream " * rpc.server_streaming + _link(rpc.output_type),
                )
                for rpc in service.method
            )
            place = file.SERVICE_FIELD_NUMBER, index
            yield self._section(service.name, place, ("RPC", "Takes", "Gives"), list(rows))
        for index, message in enumerate(file.message_type):
            yield from self._message(message, (file.MESSAGE_TYPE_FIELD_NUMBER, index), "")
        for index, enum in enumerate(file.enum_type):
            values = [(f"`{value.name}`",) for value in enum.value]
            yield self._section(enum.name, (file.ENUM_TYPE_FIELD_NUMBER, index), ("Value",), values)

    def _message(self, message: pb.DescriptorProto, place: Place, outer: str) -> Iterator[str]:
        if message.options.map_entry:
            return
        rows = [(f"`{field.name}`", _type_of(field, message)) for field in message.field]
        yield self._section(name := outer + message.name, place, ("Field", "Type"), rows)
        for index, inner in enumerate(message.nested_type):
            inside = *place, message.NESTED_TYPE_FIELD_NUMBER, index
            yield from self._message(inner, inside, f"{name}.")

    def _section(
        self, name: str, place: Place, heads: Sequence[str], rows: Sequence[Sequence[str]]
    ) -> str:
        # Methods, fields and values are each field 2 of their parent's descriptor.
        explained = [(*row, self._comment((*place, 2, index))) for index, row in enumerate(rows)]
        table = [(*heads, "Meaning"), ["---"] * (len(heads) + 1), *explained] if rows else []
        lines = "".join(f"| {' | '.join(row)} |\n" for row in table)
        return f"### {name}\n\n{self._comment(place)}\n\n{lines}".rstrip() + "\n"

    def _comment(self, place: Place) -> str:
        return self._comments.get(place, "").replace("<", "&lt;").replace("|", r"\|")


def _link(full_name: str) -> str:
    if full_name.startswith(".google."):
        return full_name[1:]
    name = full_name.removeprefix(".warmkiln.v1.")
    return f"[{name}](#{name.replace('.', '').lower()})"


def _type_of(field: _Field, message: pb.DescriptorProto) -> str:
    for inner in message.nested_type:
        if inner.options.map_entry and field.type_name.endswith(f".{inner.name}"):
            return "map of " + " to ".join(_type_of(each, inner) for each in inner.field)
    scalar = _Field.Type.Name(field.type).removeprefix("TYPE_").lower()
    name = _link(field.type_name) if field.type_name else scalar
    if field.proto3_optional:
        return f"optional {name}"
    if field.HasField("oneof_index"):
        return f"{name}, one of `{message.oneof_decl[field.oneof_index].name}`"
    return f"repeated {name}" if field.label == _Field.LABEL_REPEATED else name


def reference(descriptors: bytes) -> str:
    files = pb.FileDescriptorSet.FromString(descriptors).file
    sections = (_File(file).sections() for file in sorted(files, key=lambda f: f.name)[::-1])
    return "\n".join([_HEAD, *(text for each in sections for text in each)])
