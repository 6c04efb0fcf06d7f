"""What a CPU kernel library and its loader agree on. docs/artifacts.md describes the calls."""

STATUS_OK = 0
STATUS_NULL_ARGUMENT = 1
STATUS_BAD_INDEX = 2

CONTEXT_POOL, CONTEXT_DIMS, CONTEXT_ERROR, CONTEXT_ERROR_STEP = 0, 8, 16, 20  # Byte offsets.

MAX_THREADS = 256

# Bit `n` of `<mod_name>_cpu_features()` is entry `n` here, so entries are only ever appended.
# Each is LLVM's name, Linux's name, and where CPUID reports it: leaf, register (eax = 0) and bit.
X86_FEATURES = (
    ("sse3", "pni", 1, 2, 0),
    ("ssse3", "ssse3", 1, 2, 9),
    ("sse4.1", "sse4_1", 1, 2, 19),
    ("sse4.2", "sse4_2", 1, 2, 20),
    ("avx", "avx", 1, 2, 28),
    ("fma", "fma", 1, 2, 12),
    ("f16c", "f16c", 1, 2, 29),
    ("avx2", "avx2", 7, 1, 5),
    ("avx512f", "avx512f", 7, 1, 16),
    ("avx512dq", "avx512dq", 7, 1, 17),
    ("avx512bw", "avx512bw", 7, 1, 30),
    ("avx512vl", "avx512vl", 7, 1, 31),
)
