"""What a CPU kernel library and its callers agree on. docs/loader.md describes the calls."""

# What a call returns: each code's name in the header, and its meaning.
STATUSES = (
    ("OK", "success"),
    ("NULL_ARGUMENT", "an argument is NULL"),
    ("BAD_INDEX", "an index in the inputs is out of range"),
    ("BAD_DIMENSION", "a run-time dimension is outside its bounds"),
    ("BAD_SHAPE", "the run-time dimensions break a guard of the model"),
    ("UNFIT_CPU", "this CPU lacks features that the library was built for"),
    ("BAD_NUMBER", "there is no input, output or step with that number"),
)
(
    STATUS_OK,
    STATUS_NULL_ARGUMENT,
    STATUS_BAD_INDEX,
    STATUS_BAD_DIMENSION,
    STATUS_BAD_SHAPE,
    STATUS_UNFIT_CPU,
    STATUS_BAD_NUMBER,
) = range(len(STATUSES))

# Byte offsets.
CONTEXT_POOL, CONTEXT_DIMS, CONTEXT_ERROR, CONTEXT_ERROR_STEP = 0, 8, 16, 20
CONTEXT_MESSAGE, CONTEXT_CPU_FEATURES, CONTEXT_BYTES = 24, 32, 40

MAX_THREADS = 256
SCRATCH_BYTES = 512 << 10  # The most that a kernel uses of its thread's own memory.

BFLOAT16_FEATURE = "avx512bf16"  # No level has it, and only a target of that precision uses it.

# Bit `n` of `<mod_name>_cpu_features()` is entry `n` here, so entries are only ever appended.
# Each is LLVM's name, Linux's name, and where CPUID reports it: leaf, subleaf, register (eax = 0) and bit.
X86_FEATURES = (
    ("sse3", "pni", 1, 0, 2, 0),
    ("ssse3", "ssse3", 1, 0, 2, 9),
    ("sse4.1", "sse4_1", 1, 0, 2, 19),
    ("sse4.2", "sse4_2", 1, 0, 2, 20),
    ("avx", "avx", 1, 0, 2, 28),
    ("fma", "fma", 1, 0, 2, 12),
    ("f16c", "f16c", 1, 0, 2, 29),
    ("avx2", "avx2", 7, 0, 1, 5),
    ("avx512f", "avx512f", 7, 0, 1, 16),
    ("avx512dq", "avx512dq", 7, 0, 1, 17),
    ("avx512bw", "avx512bw", 7, 0, 1, 30),
    ("avx512vl", "avx512vl", 7, 0, 1, 31),
    (BFLOAT16_FEATURE, "avx512_bf16", 7, 1, 0, 5),
)
