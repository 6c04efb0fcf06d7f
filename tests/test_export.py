"""The archive, equal files, the stored artifact of format 1, and the loader-only wheel."""

import gzip
import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from support.nets import Net, tiny
from support.projects import REPOSITORY
from support.reference import assert_right, onnxruntime_outputs

from buildtc.artifacts import archive
from buildtc.artifacts.blobs import Blob
from buildtc.artifacts.manifest import MANIFEST, Manifest
from buildtc.runtime import ArtifactError, UsageError, load

LEVELS = "".join(f'cpu_target(name = "v{n}", cpu = "x86-64-v{n}")\n' for n in (2, 3, 4))
LEVELS += 'model(name = "net", src = "net.onnx", targets = ["v2", "v4", "v3"])'


def export(project, name="net.tar"):
    result = project.run("export", "//:net", "-o", name)
    assert result.returncode == 0, result.stderr
    return project.root / name


def scaled():
    """Its weights are packed alike for every vector width."""
    net = Net()
    return net.model(net.Mul(net.input(3, 4096), net.weight(4096), output="y"))


@pytest.fixture
def exported(warm_project):
    warm_project.add(tiny())
    return export(warm_project)


def test_an_archive_loads_unpacks_and_is_reproducible(warm_project, exported, tmp_path):
    with load(exported):
        assert str(exported) in Path("/proc/self/maps").read_text()
    assert_right(str(exported), tiny())
    with tarfile.open(exported) as tar:
        assert {member.name: tar.extractfile(member).read() for member in tar} == warm_project.contents("net")
    warm_project.run("clean")
    warm_project.cache = tmp_path / "another cache"
    assert export(warm_project, "é again").read_bytes() == exported.read_bytes()
    warm_project.write("net.onnx", tiny(seed=1))
    assert_right(export(warm_project), tiny(seed=1))


def test_wrong_exports(warm_project):
    warm_project.add(tiny(), LEVELS)
    calls = {"not one label": "//... -o a", "not a model": ":v2 -o a", "folder": ":net -o no/a", "plain": ":net -o ."}
    for message, words in calls.items():
        result = warm_project.run("export", *words.split())
        assert result.returncode == 2 and message in result.stderr
    assert not (warm_project.root / "a").exists()


def test_the_best_level_is_chosen_and_equal_files_are_stored_once(warm_project, tmp_path, tool):
    warm_project.add(scaled(), LEVELS)
    path, weights = export(warm_project), [warm_project.out(f"net/v{n}/weights.bin") for n in (2, 3, 4)]
    good = weights[0].read_bytes()
    assert path.read_bytes().count(good) == 1
    subprocess.run([tool("tar"), "xf", path, "-C", tmp_path], check=True)
    assert_right(tmp_path, scaled(), target="v3")
    assert_right(path, scaled(), target="v3")
    flags = Path("/proc/cpuinfo").read_text().split()
    assert load(path).target == ("v4" if "avx512vl" in flags else "v3")
    for damage in (lambda: None, lambda: weights[1].write_bytes(b"bad"), weights[0].unlink, weights[2].unlink):
        damage()
        warm_project.build()
        assert [(file.stat().st_nlink, file.read_bytes()) for file in weights] == [(3, good)] * 3


def test_any_damage_to_an_archive_is_refused(exported):
    good = exported.read_bytes()
    flips = [good[:n] + bytes([good[n] ^ 1]) + good[n + 1 :] for n in range(0, len(good), 23)]
    for content in (b"", good[:100], good[:600], good[:-1], good + b"\0", gzip.compress(good), b"\xff" * 999, *flips):
        exported.write_bytes(content)
        with pytest.raises(ArtifactError, match=r"damaged|Upgrade"):
            load(exported)


def test_an_archive_with_other_members_or_sizes_is_refused(warm_project, exported):
    good, before = exported.read_bytes(), os.listdir(warm_project.root.parent)
    with tarfile.open(exported, "a") as tar:
        tar.addfile(tarfile.TarInfo("../outside"))
    contents = [exported.read_bytes()]
    for path, size in (("../outside", 0), ("/outside", 0), ("host/huge", 1 << 60), ("host/less", -512)):
        manifest = Manifest.decode(archive.manifest_bytes(memoryview(good)))
        manifest.files = {path: Blob.of(b"")._replace(size=size)}
        contents.append(b"".join(archive.write(manifest, lambda _: b"")))
    for content in contents:
        exported.write_bytes(content)
        with pytest.raises(ArtifactError, match="damaged"):
            load(exported)
    assert os.listdir(warm_project.root.parent) == before


def test_long_and_accented_names_are_valid_tar():
    names = [f"{'é' * n}/{'x' * 80}" for n in (1, 4, 5, 6, 60)] + [f"t/{'x' * n}" for n in (98, 99, 200)]
    manifest = Manifest("net", [], [], dict.fromkeys(names, Blob.of(b"same")))
    with tarfile.open(fileobj=io.BytesIO(b"".join(archive.write(manifest, lambda _: b"same")))) as tar:
        found = {member.name: tar.extractfile(member).read() for member in tar}
    assert found == {MANIFEST: manifest.encode(), **dict.fromkeys(names, b"same")}


def test_the_stored_artifact_of_format_1_still_loads(tmp_path):
    """It is `buildtc export` of y = Gather(x * [1, 2, 3], at), with x of shape [up_to(4), 3], for "x86-64", and then
    gzipped. If this fails, artifacts that users have shipped fail too: mend the loader, and keep the file."""
    (tmp_path / "net.tar").write_bytes(gzip.decompress(Path(__file__).with_name("format1.tar.gz").read_bytes()))
    with tarfile.open(tmp_path / "net.tar") as tar:
        tar.extractall(tmp_path / "net", filter="data")
    for source in ("net.tar", "net"):
        model, x = load(tmp_path / source), np.float32([[1, 1, 1], [2, 3, 4]])
        assert model.run({"x": x, "at": np.array([1, 0])})["y"].tolist() == [[2, 6, 12], [1, 2, 3]]
        with pytest.raises(UsageError, match="out of range"):
            model.run({"x": x, "at": np.array([2, 0])})


def test_the_stored_artifact_of_format_2_still_loads(tmp_path):
    """Made as that of format 1 was, of y = x @ [[1, 2], [3, 4], [5, 6]] with x of shape [2, 3], in bfloat16."""
    (tmp_path / "net.tar").write_bytes(gzip.decompress(Path(__file__).with_name("format2.tar.gz").read_bytes()))
    found = load(tmp_path / "net.tar").run({"x": np.float32([[1, 1, 1], [2, 3, 4]])})
    assert found["y"].tolist() == [[9, 12], [31, 40]]


def test_a_newer_format_is_refused_by_name(exported, monkeypatch):
    manifest = Manifest.decode(archive.manifest_bytes(memoryview(exported.read_bytes())))
    with monkeypatch.context() as patch:
        patch.setattr("buildtc.artifacts.manifest.FORMAT", 3)
        manifest.targets = [target | {"precision": "float16"} for target in manifest.targets]
        exported.write_bytes(b"".join(archive.write(manifest, lambda _: b"")))
    with pytest.raises(ArtifactError, match=r"net.tar: the artifact has format 3.*Upgrade"):
        load(exported)


DEPLOYED = """
import importlib.metadata, pkgutil, numpy as np, buildtc.runtime as runtime
for module in pkgutil.iter_modules(runtime.__path__, "buildtc.runtime."):
    importlib.import_module(module.name)
print(*sorted({package.name for package in importlib.metadata.distributions()} - {"pip", "setuptools"}))
print(*runtime.load("net.tar").run({"x": np.ones((2, 5), "f")})["y"].flat)
"""


@pytest.mark.long
def test_a_deployment_from_the_loader_only_wheel(exported, tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "BUILDTC"))}
    options = {"cwd": tmp_path, "env": environment}
    subprocess.run([sys.executable, "-m", "venv", "env"], check=True, **options)
    subprocess.run([tmp_path / "env/bin/pip", "wheel", "-q", "--no-deps", REPOSITORY / "loader"], check=True, **options)
    subprocess.run([tmp_path / "env/bin/pip", "install", "-q", *tmp_path.glob("*.whl")], check=True, **options)
    exported.rename(tmp_path / "net.tar")
    output = subprocess.check_output([tmp_path / "env/bin/python", "-c", DEPLOYED], text=True, **options)
    packages, values = output.splitlines()
    assert packages == "buildtc-runtime msgpack numpy xxhash"
    expected = onnxruntime_outputs(tiny(), {"x": np.ones((2, 5), "f")})["y"].ravel()
    np.testing.assert_allclose(np.float32(values.split()), expected, 1e-5)
