"""The parsers that we wrote give a right answer or their one error, whatever they are fed."""

import contextlib

import msgpack
import numpy as np
import onnx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.nets import Net

from buildtc.artifacts.blobs import Blob, cache_path
from buildtc.artifacts.manifest import Manifest
from buildtc.cache import ledger
from buildtc.cache.store import Store
from buildtc.errors import ArtifactError, UsageError
from buildtc.graph.onnx_wire import lift
from buildtc.workspace.labels import parse_label, parse_pattern
from buildtc.workspace.sizes import parse_size

VALUES = st.recursive(
    st.integers(-9, 9) | st.text(max_size=3) | st.none() | st.binary(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["digest", "size", "a"]), inner),
    max_leaves=6,
)
MANIFEST = Manifest("net", [{"name": "host", "kind": "cpu"}], [], {"host/a": Blob.of(b"a")}).encode()


@pytest.fixture(params=[60, pytest.param(2000, marks=pytest.mark.long)])
def fuzz(request):
    chosen = settings(max_examples=request.param, derandomize=True, deadline=None, suppress_health_check=HealthCheck)
    return lambda *strategies: lambda check: chosen(given(*strategies)(check))()


def mutations(content, reach=None):
    places = st.integers(0, reach or len(content))
    edits = st.tuples(places, st.integers(0, 3) | st.just(len(content)), st.binary(max_size=3))
    return edits.map(lambda edit: content[: edit[0]] + edit[2] + content[edit[0] + edit[1] :])


def test_labels(fuzz):
    @fuzz(st.lists(st.sampled_from([*"/:.*\\\0\ud800 é", "//", "..", "...", "all", "a"]) | st.text()).map("".join))
    def _(text):
        for parse in (parse_label, lambda *args: parse_pattern(*args)[0]):
            with contextlib.suppress(UsageError):
                label = parse(text, "here")
                assert not {"", ".", ".."} & set(label.path.split("/"))
                assert parse_label(str(label), "") == label and label.path.encode()


def test_sizes(fuzz):
    @fuzz(st.text("0123456789.kKMGiBb -e²٣") | st.text())
    def _(text):
        with contextlib.suppress(UsageError):
            assert 0 <= parse_size(text, "") < 2**63


def test_manifests(fuzz):
    fields = msgpack.unpackb(MANIFEST)
    replaced = st.dictionaries(st.sampled_from(list(fields)), VALUES).map(lambda new: msgpack.packb(fields | new))

    @fuzz(mutations(MANIFEST) | st.binary() | replaced)
    def _(content):
        with contextlib.suppress(ValueError, ArtifactError):
            assert Manifest.decode(content).encode() == MANIFEST


def test_cache_records(fuzz, tmp_path):
    store, key, record = Store(str(tmp_path)), "ab" * 32, {"value": [1], "outputs": {}}
    store.remember("ac", key, record)
    file = tmp_path / cache_path(".", "ac", key)
    good = file.read_bytes()

    @fuzz(mutations(good) | st.binary())
    def _(content):
        file.write_bytes(content)
        assert store.recall("ac", key) == (record if content == good else None)
        (tmp_path / ledger.NAME).write_bytes(content)
        assert ledger.asks_for_scan(str(tmp_path), 1 << 40)


def test_lifting_tensors_leaves_the_model_as_protobuf_reads_it(fuzz):
    net = Net()
    floats = onnx.helper.make_tensor("f", onnx.TensorProto.FLOAT, [5000], net.weight(5000).tolist())
    good = net.model(net.Add(net.Constant(value=floats), net.weight(5000))).SerializeToString()
    assert len(lift(memoryview(good))[1]) == 2

    def read(whole, content, lifted):
        try:
            model = onnx.ModelProto.FromString(bytes(content))
        except Exception:
            return None
        for tensor in [*model.graph.initializer, *(a.t for node in model.graph.node for a in node.attribute)]:
            values = (
                whole[lifted.get(tensor.raw_data, slice(0))]
                or tensor.raw_data
                or np.array(tensor.float_data, "f").tobytes()
            )
            tensor.raw_data = bytes(values)
            tensor.ClearField("float_data")
        return model.SerializeToString()

    @fuzz(mutations(good, reach=80) | mutations(good))
    def _(content):
        assert read(content, *lift(memoryview(content))) == read(content, content, {})
