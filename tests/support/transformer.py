"""One small transformer as ONNX, as TFLite and in NumPy. Its sizes are alike, to mix axes up."""

import numpy as np

from tests.support.tiny_models import TfliteBuilder, write_onnx

BLOCKS, TOKENS, HEADS, WIDTH, NEURONS, CLASSES = 3, 16, 4, 16, 128, 10
CHANNELS = HEADS * WIDTH
_SHAPES = dict.fromkeys("qkvo", (CHANNELS, CHANNELS)) | {
    "up": (CHANNELS, NEURONS),
    "down": (NEURONS, CHANNELS),
}


def weights(seed=0):
    """Head 3 and the second half of the neurons all but repeat others, so they can be pruned."""
    random, found = np.random.default_rng(seed), {}
    for block in range(BLOCKS):
        for name, shape in _SHAPES.items():
            matrix, bias = (
                random.normal(0, shape[0] ** -0.5, shape),
                random.normal(0, 0.1, shape[1]),
            )
            if name not in ("o", "down"):
                count = NEURONS // 2 if name == "up" else WIDTH
                matrix[:, -count:] = matrix[:, :count] + 0.01 * matrix[:, -count:]
                bias[-count:] = bias[:count]
            found |= {f"w{name}{block}": matrix, f"b{name}{block}": bias}
    found["head"] = random.normal(0, 0.3, (CHANNELS, CLASSES))
    return {name: each.astype(np.float32) for name, each in found.items()}


def samples(count, seed=1):
    return np.random.default_rng(seed).standard_normal((count, TOKENS, CHANNELS), np.float32)


def softmax(scores):
    powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def reference(x, w, tokens=None):
    """For one sample. `tokens` are the counts left after blocks' attention, by their numbers."""
    sizes = np.ones(len(x))
    for block in range(BLOCKS):

        def linear(name, values, block=block):
            return values @ w[f"w{name}{block}"] + w[f"b{name}{block}"]

        q, k, v = (linear(e, x).reshape(len(x), HEADS, WIDTH).transpose(1, 0, 2) for e in "qkv")
        shares = softmax(q @ k.transpose(0, 2, 1) / np.sqrt(WIDTH) + np.log(sizes))
        x = x + linear("o", (shares @ v).transpose(1, 0, 2).reshape(len(x), -1))
        if count := (tokens or {}).get(block):
            order = [0, *(1 + np.argsort(-shares[:, 0, 1:].sum(axis=0)))]
            keys = k.mean(axis=0) / np.linalg.norm(k.mean(axis=0), axis=1, keepdims=True)
            sums, sizes = x * sizes[:, None], sizes.copy()
            for token in order[count:]:
                into = max(order[1:count], key=lambda each: keys[each] @ keys[token])
                sums[into] += sums[token]
                sizes[into] += sizes[token]
            x, sizes = (sums / sizes[:, None])[order[:count]], sizes[order[:count]]
        x = x + linear("down", np.tanh(linear("up", x)))
    return x[0] @ w["head"]


def _linear(name, block, source):
    product = f"[{name}{block}] {name}{block}_ = MatMul ({source}, w{name}{block})"
    return f"{product}  {name}{block} = Add ({name}{block}_, b{name}{block})\n"


def _heads(n, is_fused):
    if is_fused:  # as timm has it
        parts = "  ".join(f"{e}t{n} = Squeeze ({e}s{n}, zero)" for e in ("q", "kk", "v"))
        return f"""{_linear("qkv", n, f"x{n}")}
            r{n} = Reshape (qkv{n}, in_three)  t{n} = Transpose <perm = [2, 0, 3, 1, 4]> (r{n})
            qs{n}, kks{n}, vs{n} = Split (t{n})  {parts}
            kt{n} = Transpose <perm = [0, 1, 3, 2]> (kkt{n})\n"""
    return "".join(
        f"""{_linear(e, n, f"x{n}")}  {e}r{n} = Reshape ({e}{n}, in_heads)
        {e}t{n} = Transpose <perm = {[0, 2, 3, 1] if e == "k" else [0, 2, 1, 3]}> ({e}r{n})\n"""
        for e in "qkv"
    )


def _mixing(n, is_sdpa):
    if not is_sdpa:
        return f"c{n} = MatMul (a{n}, vt{n})"
    return f"""nan{n} = IsNaN (a{n})  sound{n} = Where (nan{n}, nothing, a{n})
        mixed{n} = MatMul (sound{n}, vt{n})  c{n} = Reshape (mixed{n}, by_head)"""


def as_onnx(folder, w, is_fused=False, is_masked=False, ending="first", is_sdpa=False, addends=()):
    """With a mask, the count of tokens is open. It ends in the first token, all, or their mean.

    `addends` name what is added to each block's scores, in place of the mask's bias.
    """
    length, w = 0 if is_masked else TOKENS, dict(w)
    body = "x0 = Identity (x)\n"
    if is_masked:
        body += """real = Cast <to = 1> (attention_mask)  off = Sub (real, one)
            far = Mul (off, big)  bias = Unsqueeze (far, middle)\n"""
    for n in range(BLOCKS):
        for kind in "wb" * is_fused:
            w[f"{kind}qkv{n}"] = np.concatenate([w.pop(f"{kind}{e}{n}") for e in "qkv"], axis=-1)
        addend = addends[n] if addends else "bias" * is_masked
        masked = f"m{n} = Add (s{n}, {addend})" if addend else f"m{n} = Identity (s{n})"
        body += f"""{_heads(n, is_fused)}
            p{n} = MatMul (qt{n}, kt{n})  s{n} = Mul (p{n}, scale)  {masked}
            a{n} = Softmax <axis = -1> (m{n})  {_mixing(n, is_sdpa)}
            ct{n} = Transpose <perm = [0, 2, 1, 3]> (c{n})  j{n} = Reshape (ct{n}, joined)
            {_linear("o", n, f"j{n}")}  z{n} = Add (o{n}, x{n})
            {_linear("up", n, f"z{n}")}  h{n} = Tanh (up{n})
            {_linear("down", n, f"h{n}")}  x{n + 1} = Add (down{n}, z{n})\n"""
    pooling = {
        "first": f"Gather <axis = 1> (x{BLOCKS}, first)",
        "mean": f"ReduceMean <axes = [1], keepdims = 0> (x{BLOCKS})",
        "all": f"Identity (x{BLOCKS})",
    }[ending]
    count = "T" if is_masked else TOKENS
    inputs = f"float[N, {count}, {CHANNELS}] x" + ", int64[N, T] attention_mask" * is_masked
    output = f"float[N, {f'{count}, ' * (ending == 'all')}{CLASSES}] logits"
    text = f"net ({inputs}) => ({output}) {{ {body} e = {pooling}  logits = MatMul (e, head) }}"
    settings = {
        "in_heads": np.int64([0, length, HEADS, WIDTH]),
        "in_three": np.int64([0, length, 3, HEADS, WIDTH]),
        "joined": np.int64([0, length, CHANNELS]),
        "scale": np.float32(WIDTH**-0.5),
        "first": np.int64(0),
        "zero": np.int64([0]),
        "middle": np.int64([1, 2]),
        "by_head": np.int64([0, HEADS, length, WIDTH]),
        "for_each_head": np.zeros((1, HEADS, 1, 1), np.float32),
        "nothing": np.float32(0),
        "one": np.float32(1),
        "big": np.float32(1e9),
    }
    return write_onnx(folder / "model.onnx", text, w | settings)


def as_tflite(folder, w):
    b = TfliteBuilder()
    schema, stream = b.schema, (1, TOKENS, CHANNELS)

    def apply(type, name, shape, *inputs, options=None):
        b.operator(
            type,
            list(inputs),
            [result := b.tensor(name, shape)],
            options,
            5 if "FULLY" in type else 1,
        )
        return result

    def constant(values, type="INT32"):
        return b.tensor(f"c{len(b.current.tensors)}", np.shape(values), type, values)

    def linear(name, source):
        matrix, bias = (constant(e, "FLOAT32") for e in (w[f"w{name}"].T, w[f"b{name}"]))
        options, shape = (
            schema.FullyConnectedOptionsT(keepNumDims=True),
            (1, TOKENS, len(w[f"b{name}"])),
        )
        return apply("FULLY_CONNECTED", name, shape, source, matrix, bias, options=options)

    def heads(name, source):
        split = (1, TOKENS, HEADS, WIDTH)
        parts = apply("RESHAPE", f"{name}r", split, linear(name, source), constant(split))
        return apply("TRANSPOSE", f"{name}t", by_head, parts, constant([0, 2, 1, 3]))

    by_head, square = (1, HEADS, TOKENS, WIDTH), (1, HEADS, TOKENS, TOKENS)
    given = x = b.tensor("x", stream)
    for n in range(BLOCKS):
        q, k, v = (heads(f"{each}{n}", x) for each in "qkv")
        p = apply(
            "BATCH_MATMUL", f"p{n}", square, q, k, options=schema.BatchMatMulOptionsT(adjY=True)
        )
        s = apply(
            "MUL",
            f"s{n}",
            square,
            p,
            constant(WIDTH**-0.5, "FLOAT32"),
            options=schema.MulOptionsT(),
        )
        a = apply("SOFTMAX", f"a{n}", square, s, options=schema.SoftmaxOptionsT(1.0))
        c = apply("BATCH_MATMUL", f"m{n}", by_head, a, v, options=schema.BatchMatMulOptionsT())
        c = apply("TRANSPOSE", f"mt{n}", (1, TOKENS, HEADS, WIDTH), c, constant([0, 2, 1, 3]))
        o = linear(f"o{n}", apply("RESHAPE", f"j{n}", stream, c, constant(stream)))
        z = apply("ADD", f"z{n}", stream, o, x, options=schema.AddOptionsT())
        h = apply("TANH", f"h{n}", (1, TOKENS, NEURONS), linear(f"up{n}", z))
        x = apply(
            "ADD", f"x{n + 1}", stream, linear(f"down{n}", h), z, options=schema.AddOptionsT()
        )
    bounds = map(constant, ([0, 0, 0], [0, 1, 0], [1, 1, 1]))
    picking = schema.StridedSliceOptionsT(beginMask=5, endMask=5, shrinkAxisMask=2)
    e = apply("STRIDED_SLICE", "e", (1, CHANNELS), x, *bounds, options=picking)
    head, options = constant(w["head"].T, "FLOAT32"), schema.FullyConnectedOptionsT()
    b.ends(
        [given], [apply("FULLY_CONNECTED", "logits", (1, CLASSES), e, head, -1, options=options)]
    )
    return b.write(folder / "model.tflite")
