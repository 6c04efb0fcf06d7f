"""PTX is what was asked for, and NVIDIA's assembler takes it with no spills."""

import re
import shutil

import pytest
from support.cuda.builds import assembled
from support.layers import random_convolution, random_gemm, random_pooling
from support.nets import small_mobilenet, tiny
from support.operator_cases import CASES, operator_case
from support.projects import REPOSITORY
from support.random_graphs import random_graph
from support.reference import build_in_process, refusal, seeds

from buildtc.artifacts.ptx import FIRST_DRIVER, LOWEST_PTX, spell

FLOWS = ("main_flow_only", "load_flow_only")


def rule(sm, **attributes):
    return f'ptx_target(name = "gpu", sm = "{sm}"{"".join(f", {k} = {v!r}" for k, v in attributes.items())})'


def compiled(project, model, sm, **attributes):
    build_in_process(project, model, [rule(sm, **attributes)])
    return assembled(project.out("net/gpu/kernels.ptx"))


@pytest.mark.parametrize("sm", LOWEST_PTX)
def test_every_sm_at_its_lowest_version(warm_project, sm):
    assert f".version {spell(LOWEST_PTX[sm])}\n.target {sm}\n" in compiled(warm_project, tiny(), sm)


@pytest.mark.parametrize("version", [spell(version) for version in FIRST_DRIVER])
def test_every_version(warm_project, version):
    sm = "sm_50" if version < "9" else "sm_75"
    assert f".version {version}\n.target {sm}\n" in compiled(warm_project, tiny(), sm, ptx=version)


@pytest.mark.parametrize(
    ("sm", "asynchronous"), [("sm_50", False), ("sm_75", False), ("sm_80", True), ("sm_121", True)]
)
def test_the_sm_selects_the_loads_and_float32_stays_float32(warm_project, sm, asynchronous):
    ptx = compiled(warm_project, small_mobilenet(), sm)
    assert ("cp.async" in ptx) == asynchronous
    assert re.search(r"ld\.shared\.v[24]", ptx) and re.search(r"ld\.global\.nc\.v[24]", ptx) and "fma.rn.f32" in ptx
    assert not re.search("tf32|mma|approx|ftz", ptx)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"sm": "sm_90", "ptx": "7.0"}, "PTX 7.0 is too old for sm_90. The lowest version that works is 7.8"),
        ({"sm": "sm_80", "ptx": "9.1"}, "PTX 9.1 cannot be generated for sm_80. The lowest version that works is 7.0"),
        ({"sm": "sm_80", "ptx": "7.9"}, "PTX 7.9 cannot be generated"),
        ({"sm": "sm_35"}, "unknown sm 'sm_35'"),
        ({"sm": "sm_80", "ptx": "seven"}, 'a version, such as "7.0"'),
        ({"sm": "sm_80", "loads": {"lhs": "both"}}, "'main_flow_only' or 'load_flow_only'"),
    ],
)
def test_a_target_that_cannot_work_is_refused_at_its_line(warm_project, attributes, message):
    error = refusal(warm_project, tiny(), [rule(**attributes)])
    assert error.startswith("BUILD:1: ") and message in error


@pytest.mark.parametrize("sm", ["sm_52", "sm_110"])
def test_a_cubin_beside_the_ptx(warm_project, sm):
    compiled(warm_project, tiny(), sm, cubin=True)
    assert warm_project.out("net/gpu/kernels.cubin").read_bytes().startswith(b"\x7fELF")


@pytest.mark.parametrize(("name", "opset"), CASES)
def test_operator(warm_project, name, opset):
    assert ".entry" in compiled(warm_project, operator_case(name, opset), "sm_50")


@pytest.mark.parametrize("generator", [random_convolution, random_pooling, random_gemm, random_graph])
@pytest.mark.parametrize("seed", seeds(3, 36))
def test_any_model(warm_project, generator, seed):
    loads = {"lhs": FLOWS[seed % 2], "rhs": FLOWS[seed // 2 % 2]}
    assert ".entry" in compiled(warm_project, generator(seed), ("sm_80", "sm_61", "sm_120")[seed % 3], loads=loads)


def test_mobilenet(warm_project):
    shutil.copytree(REPOSITORY / "models", warm_project.root / "models")
    warm_project.build("//models:mobilenet_offline", "--target", "ampere")
    assert "cp.async" in assembled(warm_project.out("models/mobilenet_offline/ampere/kernels.ptx"))
