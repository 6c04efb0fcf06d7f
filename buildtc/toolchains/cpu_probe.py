"""Asks the CPU what it can do, as LLVM IR that any CPU of the architecture can run."""

from __future__ import annotations

from buildtc.artifacts.cpu_abi import X86_FEATURES

# In machine code, since llvmlite has an assembler only for the machine that it runs on.
_CPUID = (
    "53",  # push rbx
    "89 f8 89 d1 0f a2",  # mov eax, edi; mov ecx, edx; cpuid
    "89 06 89 5e 04 89 4e 08 89 56 0c",  # eax, ebx, ecx and edx to [rsi]
    "5b c3",  # pop rbx; ret
)
_XGETBV = ("31 c9 0f 01 d0 c3",)  # xor ecx, ecx; xgetbv; ret
_OSXSAVE = 1 << 27


def source(architecture: str) -> str:
    """`runtime.cpu_features` has a bit for each of X86_FEATURES that the CPU has, and whose registers the operating
    system saves. Arm code uses only what every aarch64 CPU has."""
    head = "define hidden i64 @runtime.cpu_features() nounwind {"
    if architecture != "x86_64":
        return f"{head} ret i64 0 }}"
    lines = [
        _machine_code("void @probe.cpuid(i32, ptr, i32)", _CPUID),
        _machine_code("i32 @probe.xgetbv()", _XGETBV),
        head,
        "entry:",
        "%registers = alloca <4 x i32>",
    ]
    for leaf, subleaf in sorted({(0, 0), *(feature[2:4] for feature in X86_FEATURES)}):
        answer = f"%leaf{leaf}.{subleaf}"
        lines += [
            f"call void @probe.cpuid(i32 {leaf}, ptr %registers, i32 {subleaf})",
            f"{answer} = load <4 x i32>, ptr %registers",
            *(f"{answer}.{register} = extractelement <4 x i32> {answer}, i32 {register}" for register in range(3)),
        ]
    lines += [
        *_has("%osxsave", "%leaf1.0.2", _OSXSAVE),
        "br i1 %osxsave, label %ask, label %asked",
        "ask:",
        "%enabled = call i32 @probe.xgetbv()",
        "br label %asked",
        "asked:",
        "%saved = phi i32 [0, %entry], [%enabled, %ask]",
        "%found0 = add i64 0, 0",
    ]
    for n, (name, _, leaf, subleaf, register, bit) in enumerate(X86_FEATURES):
        lines += [
            *_has(f"%listed{n}", f"%leaf{leaf}.{subleaf}.{register}", 1 << bit),
            *_has(f"%saved{n}", "%saved", 0xE6 if name.startswith("avx512") else 0 if "sse" in name else 0x06),
            f"%known{n} = icmp uge i32 %leaf0.0.0, {leaf}",
            f"%present{n} = and i1 %listed{n}, %known{n}",
            f"%usable{n} = and i1 %present{n}, %saved{n}",
            f"%bit{n} = select i1 %usable{n}, i64 {1 << n}, i64 0",
            f"%found{n + 1} = or i64 %found{n}, %bit{n}",
        ]
    return "\n".join([*lines, f"ret i64 %found{len(X86_FEATURES)}", "}"])


def _has(result: str, register: str, bits: int) -> list[str]:
    return [f"{result}.bits = and i32 {register}, {bits}", f"{result} = icmp eq i32 {result}.bits, {bits}"]


def _machine_code(signature: str, instructions: tuple[str, ...]) -> str:
    """Weak, so that LLVM assumes nothing from the empty body."""
    code = " ".join(instructions).split()
    prologue = f'[{len(code)} x i8] c"' + "".join(f"\\{byte}" for byte in code) + '"'
    return f"define weak hidden {signature} naked noinline nounwind prologue {prologue} {{ unreachable }}"
