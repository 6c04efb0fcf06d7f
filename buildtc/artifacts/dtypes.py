"""The element types, by their numpy names."""

# Those that a model's file may use.
MODEL_TYPES = {
    "bool": 1,
    **{f"{sign}int{bits}": bits // 8 for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": bits // 8 for bits in (16, 32, 64)},
}
ITEM_BYTES = MODEL_TYPES | {"bfloat16": 2}
PRECISIONS = ("bfloat16", "float16")  # What a float32 tensor may be stored as, when a build asks for it.
# The relative L2 error that a model may have, by precision. A bfloat16 has 8 bits, a float16 11, and layers add up.
TOLERANCES = {None: 1e-4, "bfloat16": 1e-1, "float16": 2e-2}


def stored_as(dtype: str) -> str:
    """The type in which kernels compute a tensor, and store it unless a precision says otherwise. A bool is 0 or 1."""
    return {"bool": "uint8", "float16": "float32", "bfloat16": "float32"}.get(dtype, dtype)


def is_float(dtype: str) -> bool:
    return dtype.startswith("float")


def value_range(dtype: str) -> tuple[float, float]:
    """The least and the greatest value."""
    if is_float(dtype):
        return -float("inf"), float("inf")
    count = 2 if dtype == "bool" else 256 ** ITEM_BYTES[dtype]
    return (-count // 2, count // 2 - 1) if dtype.startswith("int") else (0, count - 1)
