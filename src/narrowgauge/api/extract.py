"""`extract`: cutting a part out of a model."""

from narrowgauge.api.command import takes
from narrowgauge.inspection import extracting
from narrowgauge.options.commands import ExtractOptions
from narrowgauge.options.context import delivery_for
from narrowgauge.report.extraction import Extraction


@takes(ExtractOptions)
def extract(options: ExtractOptions) -> Extraction:
    """Write a part of a model, in its own format, as a model that runs by itself.

    Choose the part by `ops` (indices, text like "3-7,9", or a file of them), or as what lies
    between `from_tensors` and `to_tensors`. `subgraph` says where; alone, it cuts out all of it.
    """
    return extracting.extract(options, delivery_for(options))
