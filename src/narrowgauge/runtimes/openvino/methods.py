"""Asks the CPU plug-in for a convolution method, and recognises the one that it used."""

from collections.abc import Mapping
from typing import Any

from narrowgauge.platforms.cpu import this_cpu
from narrowgauge.runtimes.openvino.lineage import CONVOLUTIONS, Labels

# On x86 any priority at all leads to the plain layout, where only gemm exists. Direct is the
# default there, and a far better fallback for the Winograd that it lacks, so neither is asked for.
_PRIORITIES = (
    {"gemm": ["jit_gemm", "gemm_blas", "gemm_any"]}
    if this_cpu().architecture == "x86_64"
    else {"gemm": ["gemm_acl", "gemm_any"], "direct": ["acl"], "winograd": ["winograd_acl"]}
)
# Set from Python, the attribute is a plain string that the plug-in ignores. Only the IR reader
# makes the real thing, so it is read from this model and copied over.
_DONOR = """<net name="donor" version="11"><layers>
<layer id="0" name="in" type="Parameter" version="opset1"><data shape="1" element_type="f32"/>
<rt_info><attribute name="primitives_priority" version="0" value="{}"/></rt_info>
<output><port id="0" precision="FP32"><dim>1</dim></port></output></layer>
<layer id="1" name="out" type="Result" version="opset1">
<input><port id="0" precision="FP32"><dim>1</dim></port></input></layer></layers>
<edges><edge from-layer="0" from-port="0" to-layer="1" to-port="0"/></edges></net>"""


def prefer(core: Any, model: Any, labels: Labels, methods: Mapping[str, str]) -> None:
    """Mark each convolution with the primitives of its layer's method, before compiling."""
    donors = {
        method: core.read_model(_DONOR.format(",".join(f"cpu:{x}" for x in names)).encode())
        for method, names in _PRIORITIES.items()
        if method in methods.values()
    }
    for operation in model.get_ops() if donors else ():
        if operation.get_type_name() not in CONVOLUTIONS:
            continue
        for layer in labels.layers(operation.friendly_name):
            if donor := donors.get(methods.get(layer, "")):
                for key, value in donor.get_parameters()[0].rt_info.items():
                    operation.set_rt_info(value, key)


def method_of(primitive: str) -> str:
    """Name the convolution method behind one of the plug-in's primitives, such as jit_gemm."""
    if "winograd" in primitive:
        return "winograd"
    return "gemm" if "gemm" in primitive and "brgemm" not in primitive else "direct"
