"""The bases of every result and stored document."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """A frozen part of a document."""

    model_config = ConfigDict(
        frozen=True, protected_namespaces=(), validate_by_name=True, serialize_by_alias=True
    )


class Document(Record):
    """A whole result or stored file. Later releases must go on opening every version."""

    format_version: int = 1
