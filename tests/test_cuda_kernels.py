"""The IR that PTX is compiled from, run on the host with a fibre for each thread."""

import re
import subprocess
import sys
from itertools import product

import onnx
import pytest
from support.cuda.builds import PtxBuild, ptx_target
from support.cuda.grid import KernelFault
from support.nets import Net, small_mobilenet
from support.projects import REPOSITORY
from support.random_graphs import random_graph
from support.reference import assert_close, onnxruntime_outputs, random_feeds, seeds

LOADS = [{"lhs": lhs, "rhs": rhs} for lhs, rhs in product(("main_flow_only", "load_flow_only"), repeat=2)]


def assert_right_twice(on_host, model):
    for seed in (1, 2):
        feeds = random_feeds(on_host, seed)
        assert_close(on_host.run(feeds), onnxruntime_outputs(model, feeds))


def tiled_convolution():
    """Deep enough to take many steps, and padded, so that some copies are filled with zeros."""
    net = Net()
    x = net.conv(net.input(1, 4, 20, 20), 4, 64)
    return net.model(net.conv(x, 64, 64, (3, 3), pads=[1] * 4))


@pytest.mark.parametrize("sm", ["sm_50", "sm_80"])
@pytest.mark.parametrize("make", [small_mobilenet, tiled_convolution])
def test_each_way_of_loading_gives_the_reference_from_different_kernels(warm_project, make, sm):
    model = make()
    build = PtxBuild(warm_project, model, [ptx_target(f"loads{n}", sm, loads=loads) for n, loads in enumerate(LOADS)])
    codes = set()
    for target in build.names:
        assert_right_twice(build.on_host(target), model)
        code = "".join(build.sources(target))
        assert ("cp.async" in code) == (sm == "sm_80")
        codes.add(re.sub(r"@\w+", "@", code))
    assert len(codes) == len(LOADS)


@pytest.mark.long
@pytest.mark.parametrize("sm", ["sm_50", "sm_80"])
def test_mobilenet_v2_at_full_size(warm_project, sm):
    subprocess.run([sys.executable, REPOSITORY / "models/mobilenet_v2.py", "--seed", "0", "full.onnx"], check=True)
    model = onnx.load("full.onnx")
    assert_right_twice(PtxBuild(warm_project, model, [ptx_target("gpu", sm)]).on_host("gpu"), model)


@pytest.mark.parametrize("seed", seeds(4, 70))
def test_random_graph(warm_project, seed):
    model = random_graph(seed)
    target = ptx_target("gpu", ("sm_80", "sm_50")[seed % 2], loads=LOADS[seed // 2 % len(LOADS)])
    assert_right_twice(PtxBuild(warm_project, model, [target]).on_host("gpu"), model)


@pytest.mark.parametrize(
    ("sm", "pattern", "replacement", "fault"),
    [
        ("sm_80", r"call void @llvm.nvvm.cp.async.wait.group.*", "", "not been waited for"),
        ("sm_80", r"call void @llvm.nvvm.cp.async.commit.group.*", "", "not been waited for"),
        ("sm_80", r"(call void @llvm.nvvm.cp.async.wait.group\(i32) \d+", r"\1 9", "not been waited for"),
        ("sm_80", r"call void @llvm.nvvm.barrier.*", "", "race|not been waited for"),
        ("sm_50", r"call void @llvm.nvvm.barrier.*", "", "race"),
        ("sm_50", r"(getelementptr [a-z ]*)float(, ptr addrspace\(1\))", r"\1i8\2", "misaligned access to global"),
        ("sm_80", r"(getelementptr [a-z ]*)float(, ptr addrspace\(1\))", r"\1i8\2", "misaligned source"),
        ("sm_50", r"(getelementptr [a-z ]*)float(, ptr addrspace\(3\))", r"\1i8\2", "misaligned access to shared"),
        ("sm_50", r"(getelementptr [a-z ]*)float(, ptr addrspace\(1\))", r"\1double\2", "outside every operand"),
        ("sm_50", r"(addrspace\(3\) global \[)\d+", r"\g<1>4", "outside shared memory"),
    ],
)
def test_a_broken_kernel_is_caught(warm_project, sm, pattern, replacement, fault):
    build = PtxBuild(warm_project, tiled_convolution(), [ptx_target("gpu", sm)])
    on_host = build.on_host("gpu", edit=lambda source: re.sub(pattern, replacement, source))
    with pytest.raises(KernelFault, match=fault):
        on_host.run(random_feeds(on_host))
