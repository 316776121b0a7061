"""What `--json` prints."""

import json
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from narrowgauge.results.document import Document


def json_text(result: "Document") -> str:
    """In ASCII, so that it passes through a stream of any encoding. NaN and infinity are null."""
    # Not by pydantic's writer, which refuses a file name that is not valid UTF-8.
    plain = json.loads(json.dumps(result.model_dump(mode="json")), parse_constant=lambda _: None)
    return json.dumps(plain, indent=2)
