"""Turns the LLVM IR of PTX kernels into a host library, in which fibres.c plays the GPU."""

import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm
import ziglang

from buildtc.toolchains.linker import link_library

_ACCESS = re.compile(
    r"^ +(?:%\S+ = load|(?P<store>store)) (?:<(?P<lanes>\d+) x )?(?P<type>\w+)>?(?:,| .+?,) "
    r"ptr addrspace\((?P<space>[13])\) (?P<address>.+), align (?P<alignment>\d+)",
    re.MULTILINE,
)
_ACROSS_WARP = re.compile(r"^declare (?P<result>{.*}) @(?P<name>nvvm_\w+)\((?P<types>.*)\)$", re.MULTILINE)
_BYTES = {"i8": 1, "i16": 2, "half": 2, "bfloat": 2, "i32": 4, "float": 4, "i64": 8, "double": 8}


def zig(*args, cwd=None):
    subprocess.run([Path(ziglang.__file__).with_name("zig"), *args], cwd=cwd, check=True)


@cache
def compile_c(name):
    """Calls zig's clang directly, which builds no C library and uses no cache."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name(name)
        zig("clang", "-c", "-O2", "-fPIC", "-ffreestanding", "-fno-stack-protector", source, "-o", "c.o", cwd=folder)
        return Path(folder, "c.o").read_bytes()


def _checked(access):
    """PTX wants each access aligned to its size, and LLVM splits a vector only as far as its `align` demands."""
    size = int(access["lanes"] or 1) * _BYTES[access["type"]]
    check = "check_global" if access["space"] == "1" else "check_shared"
    alignment, writes = min(size, int(access["alignment"])), int(bool(access["store"]))
    return f"  call void @{check}(ptr {access['address']}, i32 {size}, i32 {alignment}, i32 {writes})\n{access[0]}"


def _in_memory(declared):
    """An instruction of a whole warp takes and gives many registers, which C receives side by side in memory."""
    types = ["ptr" if kind.startswith("ptr") else kind for kind in declared["types"].split(", ")]
    stores = "".join(
        f"%at{n} = getelementptr i32, ptr %registers, i32 {n}\nstore {kind} %p{n}, ptr %at{n}\n"
        for n, kind in enumerate(types)
    )
    parameters = ", ".join(f"{kind} %p{n}" for n, kind in enumerate(types))
    return f"""declare void @warp_{declared["name"]}(ptr, ptr)
        define internal {declared["result"]} @{declared["name"]}({parameters}) {{
            %registers = alloca [5 x i64]
            {stores}
            %place = call ptr @llvm.returnaddress(i32 0)
            call void @warp_{declared["name"]}(ptr %registers, ptr %place)
            %results = load {declared["result"]}, ptr %registers
            ret {declared["result"]} %results
        }}"""


def _host_source(source):
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        (kernel,) = (function for function in module.functions if not function.is_declaration)
        name, types = kernel.name, [str(argument.type).split()[0] for argument in kernel.arguments]
        count = len(types)
        text = str(module)  # One spelling, whatever the printer's.
    shared = re.search(r"^(@\S+) = .*addrspace\(3\) global (\[.*\])", text, re.MULTILINE)
    size = f"ptrtoint (ptr getelementptr ({shared[2]}, ptr null, i32 1) to i64)" if shared else "0"
    accesses = len(re.findall(r"(?:= load|^ +store) .*addrspace\([13]\)", text, re.MULTILINE))
    text, checked = _ACCESS.subn(_checked, text)
    assert checked == accesses and "@llvm.masked" not in text, "an access would go unchecked"
    text = re.sub(r"^(target|attributes) .*| addrspace\([13]\)|ptx_kernel | #\d+| immarg", "", text, flags=re.MULTILINE)
    text = re.sub(r"@llvm\.(nvvm[\w.]+)", lambda match: "@" + match[1].replace(".", "_"), text)
    text = _ACROSS_WARP.sub(_in_memory, text)
    loads = "".join(
        f"%at{n} = getelementptr ptr, ptr %all, i32 {n}\n%p{n} = load {kind}, ptr %at{n}\n"
        for n, kind in enumerate(types)
    )
    return f"""{text}
        declare ptr @llvm.returnaddress(i32)
        declare void @check_global(ptr, i32, i32, i32)
        declare void @check_shared(ptr, i32, i32, i32)
        define internal void @unpack(ptr %all) {{
            {loads}
            call void @{name}({", ".join(f"{kind} %p{n}" for n, kind in enumerate(types))})
            ret void
        }}
        @{name}_takes_step = global i64 {int(types[-1] == "i64")}
        @{name}_kernel = global {{ptr, ptr, i64, i64}}
            {{ptr @unpack, ptr {shared[1] if shared else "null"}, i64 {size}, i64 {count}}}
    """


@cache
def _host_object(source):
    """Unoptimised, so that each barrier stays one call."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_default_triple()
    features = ",".join(f"+{name}" for name in ("fma", "f16c") if llvm.get_host_cpu_features().get(name))
    machine = target.create_target_machine(features=features, opt=0, reloc="pic", codemodel="small")
    with llvm.create_context() as context, llvm.parse_assembly(_host_source(source), context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        return machine.emit_object(module)


def host_library(sources):
    return link_library([compile_c("fibres.c"), *map(_host_object, sources)])
