"""Small ONNX models whose heavy layers are not plain convolutions and matrix products."""

from dataclasses import dataclass, field

import numpy as np

from tests.support.tiny_models import write_onnx


def kernel(*shape, fan_in=64, seed=0):
    random = np.random.default_rng([seed, *shape])
    return (random.standard_normal(shape) / np.sqrt(fan_in)).astype(np.float32)


def whole(*values):
    return np.array(values, np.int64)


@dataclass
class Model:
    """Its input `x` has this shape, or holds so many numbers below 256."""

    text: str
    weights: dict
    shape: tuple = (1, 6, 64)
    integer: dict = field(default_factory=dict)
    """By route, the layers that must run on integer kernels."""
    tokens: bool = False
    more_inputs: dict = field(default_factory=dict)

    def write(self, folder):
        return write_onnx(folder / "float.onnx", self.text, self.weights)

    def samples(self, count, seed=0):
        random = np.random.default_rng(seed)
        if self.tokens:
            drawn = random.integers(0, 256, (count, *self.shape), np.int32)
        else:
            drawn = random.standard_normal((count, *self.shape), np.float32)
        return [{"x": each, **self.more_inputs} for each in drawn]


def both(*layers):
    return {"onnx": layers, "onnx-to-ir": layers}


A, B, C = (kernel(64, 64, seed=seed) for seed in range(3))
ROWS = "net (float[1, 6, 64] x) => (float[1, 6, 64] y)"
SIGN = "first = Gather (flat, zero)  test = Greater (first, nought)"
BRANCHING = {"all": whole(-1), "zero": np.array(0), "nought": np.float32(0)}
STEPS = "net (float[6, 1, 64] x) => (float[6, 2, 1, 32] y)"
TABLE = kernel(256, 64)


def recurrent(type, gates):
    return Model(
        f"""{STEPS} {{
            [cell] y = {type} <hidden_size = 32, direction = "bidirectional"> (x, w, r)
        }}""",
        {"w": kernel(2, gates * 32, 64), "r": kernel(2, gates * 32, 32)},
        (6, 1, 64),
        {"onnx": ["cell"] * (type == "LSTM")},
    )


MODELS = {
    "if": Model(
        f"""{ROWS} {{
            [before] h = MatMul (x, c)  flat = Reshape (x, all)  {SIGN}
            [branch] y = If (test) <
                then_branch = yes () => (float[1, 6, 64] out) {{
                    [shared] p = MatMul (h, a)  q = Relu (p)  [own] out = MatMul (q, b) }},
                else_branch = no () => (float[1, 6, 64] out) {{
                    p = Tanh (h)  [shared] out = MatMul (p, a) }}>
        }}""",
        {"a": A, "b": B, "c": C, **BRANCHING},
        integer=both("before"),
    ),
    "convolutions in an if": Model(
        f"""net (float[1, 32, 6, 6] x) => (float[1, 32, 6, 6] y) {{
            [before] h = Conv <pads = [1, 1, 1, 1]> (x, a)  flat = Reshape (x, all)  {SIGN}
            y = If (test) <
                then_branch = yes () => (float[1, 32, 6, 6] out) {{
                    [one] p = Conv <pads = [1, 1, 1, 1]> (h, b)  q = Relu (p)
                    [two] out = Conv <pads = [1, 1, 1, 1]> (q, c) }},
                else_branch = no () => (float[1, 32, 6, 6] out) {{ out = Neg (h) }}>
        }}""",
        {n: kernel(32, 32, 3, 3, fan_in=288, seed=at) for at, n in enumerate("abc")} | BRANCHING,
        (1, 32, 6, 6),
        {"onnx": ["before", "one", "two"]},
    ),
    "loop that grows, with an if": Model(
        f"""net (float[1, 6, 64] x) => (float[1, n, 64] y) {{
            grown, each = Loop (three, yes, x) <body = step (int64 at, bool go, float[1, n, 64] h)
                => (bool on, float[1, m, 64] longer, float[1] seen) {{
                on = Identity (go)  [grow] p = MatMul (h, a)  flat = Reshape (h, all)  {SIGN}
                q = If (test) <
                    then_branch = t () => (float[1, n, 64] out) {{ [inner] out = MatMul (p, b) }},
                    else_branch = e () => (float[1, n, 64] out) {{ out = Tanh (p) }}>
                longer = Concat <axis = 1> (h, q)  seen = ReduceMean (flat) }}>
            total = ReduceSum <keepdims = 0> (each, steps)  y = Add (grown, total)
        }}""",
        {"a": A, "b": B, "three": np.array(3), "yes": np.array(True), **BRANCHING}
        | {"steps": np.array([0])},  # one axis: see "Arm" in docs/platforms.md
        integer={"onnx": ["grow", "inner"]},
    ),
    "scan": Model(
        """net (float[6, 1, 64] x) => (float[6, 1, 64] y) {
            last, y = Scan (start, x) <num_scan_inputs = 1,
                body = step (float[1, 64] h, float[1, 64] row)
                => (float[1, 64] new, float[1, 64] o) {
                [from_input] p = Gemm (row, a)  [from_state] q = Gemm (h, b, p)
                new = Tanh (q)  o = Identity (new) }>
        }""",
        {"a": A, "b": B, "start": np.zeros((1, 64), np.float32)},
        (6, 1, 64),
        {"onnx": ["from_input", "from_state#matmul"]},
    ),
    "lstm": recurrent("LSTM", 4),
    "gru": recurrent("GRU", 3),
    "rnn": recurrent("RNN", 1),
    "einsum": Model(
        f"""{ROWS} {{
            [split] p = Einsum <equation = "btd,dhk->bhtk"> (x, a)
            [join] y = Einsum <equation = "hkd,...htk->...td"> (b, p)
        }}""",
        {"a": kernel(64, 4, 32), "b": kernel(4, 32, 64, fan_in=128)},
        integer=both("split#matmul", "join#matmul"),
    ),
    "weights first, and of rank 3": Model(
        """net (float[1, 64, 64] x) => (float[1, 96, 128] y) {
            [first] p = MatMul (a, x)  [deep] y = MatMul (p, b)
        }""",
        {"a": kernel(96, 64), "b": kernel(1, 64, 128)},
        (1, 64, 64),
        both("first#matmul", "deep#matmul"),
    ),
    "stacked weights": Model(
        "net (float[4, 6, 64] x) => (float[4, 6, 64] y) { [stack] y = MatMul (x, a) }",
        {"a": kernel(4, 64, 64)},
        (4, 6, 64),
        {"onnx": ["stack"]},
    ),
    "gemm": Model(
        """net (float[1, 64] x) => (float[1, 96] y) {
            column = Transpose (x)  level = ReduceMean (x)
            [one] p = Gemm <transA = 1, alpha = 0.5, beta = 2.0> (column, a, level)
            [two] q = Gemm <transA = 1, transB = 1, alpha = 3.0> (b, p)  y = Transpose (q)
        }""",
        {"a": kernel(64, 128), "b": kernel(128, 96)},
        (1, 64),
        {"onnx": ["one#matmul", "two#matmul"], "onnx-to-ir": ["one", "two#matmul"]},
    ),
    "grouped transposed convolution": Model(
        """net (float[1, 64, 6, 6] x) => (float[1, 64, 8, 8] y) {
            y = ConvTranspose <group = 2> (x, a)
        }""",
        {"a": kernel(64, 32, 3, 3)},
        (1, 64, 6, 6),
    ),
    "3d convolution": Model(
        "net (float[1, 16, 4, 4, 4] x) => (float[1, 32, 2, 2, 2] y) { [deep] y = Conv (x, a) }",
        {"a": kernel(32, 16, 3, 3, 3)},
        (1, 16, 4, 4, 4),
        both("deep"),
    ),
    "tied": Model(
        """net (int32[1, 6] x) => (float[1, 6, 256] y) {
            rows = Gather (table, x)  h = Tanh (rows)
            upright = Transpose (table)  [head] y = MatMul (h, upright)
        }""",
        {"table": TABLE},
        (1, 6),
        both("head"),
        tokens=True,
    ),
    "table": Model(
        """net (int32[1, 6] x) => (float[1, 6, 64] y) {
            rows = Gather (table, x)  [dense] y = MatMul (rows, a)
        }""",
        {"table": TABLE, "a": A},
        (1, 6),
        both("dense"),
        tokens=True,
    ),
}

_ONES, _ZEROS = np.ones(64, np.float32), np.zeros(64, np.float32)
FUSED = {
    "transformer": Model(
        """net (int32[1, 6] x, int32[1, 6] mask) => (float[1, 6, 64] y) {
            h, lengths = com.microsoft.EmbedLayerNormalization
                (x, , words, places, , one, zero, mask)
            [attend] p = com.microsoft.Attention <num_heads = 4> (h, qkv, qkv_bias, lengths)
            q = com.microsoft.SkipLayerNormalization (p, h, one, zero)
            [up] r = MatMul (q, a)  s = com.microsoft.BiasGelu (r, zero)
            [query] t = MatMul (s, b)
            u = com.microsoft.MultiHeadAttention <num_heads = 4> (t, s, s)
            v = com.microsoft.FastGelu (u)  [down] y = MatMul (v, c)
        }""",
        {"words": TABLE, "places": kernel(32, 64), "one": _ONES, "zero": _ZEROS}
        | {"qkv": kernel(64, 192), "qkv_bias": kernel(192), "a": A, "b": B, "c": C},
        (1, 6),
        {"onnx": ["attend", "up", "query", "down"]},
        tokens=True,
        more_inputs={"mask": np.array([[1, 1, 1, 1, 0, 0]], np.int32)},
    ),
    "optimized": Model(
        """net (float[1, 16, 4, 4] x) => (float[1, 64] y) {
            [conv] p = com.microsoft.FusedConv <activation = "Clip", activation_params = [0.0, 6.0]>
                (x, w)
            q = Flatten (p)
            [gemm] r = com.microsoft.FusedGemm <activation = "LeakyRelu", activation_alpha = 0.3>
                (q, a)
            [product] y = com.microsoft.FusedMatMul <alpha = 0.5, transB = 1> (r, b)
        }""",
        {"w": kernel(32, 16, 3, 3), "a": kernel(128, 64), "b": B},
        (1, 16, 4, 4),
        {"onnx": ["conv", "gemm", "product"]},
    ),
}

STEP = np.float32(0.03)
AWARE = Model(
    f"""{ROWS} {{
        xq = QuantizeLinear (x, step, middle)  xd = DequantizeLinear (xq, step, middle)
        aq = QuantizeLinear (a, fine, none)  ad = DequantizeLinear (aq, fine, none)
        [trained] p = MatMul (xd, ad)
        pq = QuantizeLinear (p, step, middle)  pd = DequantizeLinear (pq, step, middle)
        [rest] y = MatMul (pd, b)
    }}""",
    {"a": A, "b": B, "step": STEP, "middle": np.uint8(128), "fine": np.float32(0.01)}
    | {"none": np.int8(0)},
)

CELL = Model(
    """net (float[N, 64] x, float[1, N, 64] state) => (float[N, 64] y, float[1, N, 64] stateN) {
        h = Squeeze (state, first)  p = MatMul (x, a)  q = MatMul (h, b)
        s = Add (p, q)  y = Tanh (s)  stateN = Unsqueeze (y, first)
    }""",
    {"a": A, "b": B, "first": whole(0)},
)
