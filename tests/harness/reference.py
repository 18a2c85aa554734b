"""What each collective gives, written from docs/api.md in plain NumPy."""

import functools

import numpy as np

OPERATORS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


def _integer_mean(inputs):
    # Quotients and remainders are summed apart, since no wider type holds a 64-bit sum.
    quotients, remainders = zip(*(np.divmod(x, len(inputs)) for x in inputs), strict=True)
    carry, remainder = np.divmod(sum(remainders), len(inputs))
    floor = sum(quotients) + carry
    return floor + ((floor < 0) & (remainder != 0))


def _complex_product(a, b):
    # NumPy's own product may use fused multiply-adds, which round differently.
    product = np.empty_like(a)
    product.real = a.real * b.real - a.imag * b.imag
    product.imag = a.real * b.imag + a.imag * b.real
    return product


def _fold(inputs, op):
    dtype = inputs[0].dtype
    if dtype.kind not in "biu" and dtype.itemsize == 2:
        return _fold([x.astype(np.float32) for x in inputs], op).astype(dtype)
    if op == "avg" and dtype.kind in "iu":
        return _integer_mean(inputs)
    if op == "avg":
        return (_fold(inputs, "sum").view(inputs[0].real.dtype) / len(inputs)).view(dtype)
    if op == "prod" and dtype.kind == "c":
        return functools.reduce(_complex_product, inputs)
    return functools.reduce(OPERATORS[op], inputs)


def reduction(inputs, op):
    """The inputs combined in rank order."""
    with np.errstate(all="ignore"):
        return _fold([x.ravel() for x in inputs], op).reshape(inputs[0].shape)


def result(name, inputs, rank, op="sum", root=0, splits=None):
    """What `rank` gets from the collective `name`. `splits` holds a list for each rank."""

    def share(x, lengths=None):
        if lengths is None:
            return np.array_split(x, len(inputs))[rank]
        return x[sum(lengths[:rank]) :][: lengths[rank]]

    if name in ("reduce", "gather") and rank != root:
        return None
    match name.rstrip("_"):
        case "allreduce" | "reduce":
            return reduction(inputs, op)
        case "reduce_scatter":
            return reduction([share(x) for x in inputs], op)
        case "broadcast":
            return inputs[root]
        case "allgather" | "gather":
            return np.concatenate([np.atleast_1d(x) for x in inputs])
        case "scatter":
            return share(inputs[root])
        case "alltoall":
            return np.concatenate(list(map(share, inputs, splits or [None] * len(inputs))))
    raise ValueError(name)
