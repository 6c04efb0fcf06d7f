"""The stages of a build. Each module here is one pure function that a worker runs.

This table is all that a build with nothing to do imports. A test checks that it lists every module of
buildtc that each stage uses, so that a change to any of them changes the stage's keys.
"""

from buildtc.engine.actions import ANYWHERE, SHARED, Stage


def _stage(name: str, module: str, sources: list[str], tools: list[str], analysis: bool = False) -> Stage:
    modules = [f"buildtc.{source}" for source in [*_COMMON, *sources]]
    return Stage(name, f"buildtc.stages.{module}", modules, tools, analysis=analysis)


_COMMON = ["errors", "stages.signature"]
_CODE_GENERATOR = ["artifacts", "cache.scratch", "kernels", "toolchains"]
_GRAPH = ["artifacts", "kernels", "graph"]

CHECK = _stage("check", "check", ["artifacts", "workspace.labels"], ["pydantic"], analysis=True)
DOWNLOAD = _stage("download", "download", ["artifacts.blobs", "cache.scratch"], [])
GENRULE = _stage("genrule", "genrule", ["artifacts.blobs", "cache.scratch"], [])
IMPORT = _stage("import", "import_model", _GRAPH, ["onnx", "protobuf"], analysis=True)
IMPORT.shares = lambda locations: not locations  # Only the model itself says which files a build reads.
PLAN = _stage("plan", "plan", _GRAPH, ["numpy", "onnx", "protobuf"], analysis=True)
PACK = _stage("pack", "pack", _GRAPH, ["numpy"])
PACK.unkeyed_inputs = ("onnx", "places", "small")  # `values` stands for all that it takes from them.
KERNEL = _stage("kernel", "kernel", _CODE_GENERATOR, ["llvmlite"])
RUNTIME = _stage("runtime", "runtime", _CODE_GENERATOR, ["llvmlite", "ziglang"])
LINK = _stage("link", "link", _CODE_GENERATOR, ["llvmlite", "ziglang"])
CUBIN = _stage(
    "cubin", "cubin", ["artifacts", "cache.scratch", "toolchains.ptxas"], ["nvidia_cuda_nvcc", "nvidia_cuda_nvcc_cu12"]
)
CLBIN = _stage("clbin", "clbin", ["artifacts", "cache.scratch", "runtime"], ["pyopencl"])
BUNDLE = _stage("bundle", "bundle", ["artifacts"], ["msgpack"])

# The other stages stay local: they need a device, run commands, or decide what commands run.
PLAN.reach = KERNEL.reach = RUNTIME.reach = LINK.reach = CUBIN.reach = ANYWHERE
IMPORT.reach = PACK.reach = BUNDLE.reach = SHARED  # Quicker to run here than their inputs are to send.

TEST_PASSED, TEST_FAILED, TEST_SKIPPED = "passed", "failed", "skipped"
_TESTER = ["artifacts", "runtime", "stages.comparison", "stages.divergence"]
TEST = _stage("test", "test", [*_TESTER, "cache.scratch"], ["numpy", "onnx", "onnxruntime", "pyopencl"])
TEST.lasts = lambda verdict: verdict["status"] == TEST_PASSED  # What fails or cannot run may be put right from outside.

STAGES = (CHECK, DOWNLOAD, GENRULE, IMPORT, PLAN, PACK, KERNEL, RUNTIME, LINK, CUBIN, CLBIN, BUNDLE, TEST)
