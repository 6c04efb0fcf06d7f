"""The benchmark's verdicts, rows and chart. Nothing here depends on how long anything takes."""

import json
import os
import pickle
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support.nets import small_mobilenet, tiny

from bench import chart, deploy, report, runs
from bench.processes import every_core_busy
from bench.report import Row, Target
from bench.rounds import OURS, Results
from bench.subject import prepare
from buildtc.runtime import load

SVG = "{http://www.w3.org/2000/svg}"


def row(target, title="Row", **seconds):
    """Ours takes one second unless it is named. A contestant with no time has failed."""
    seconds = {OURS: 1.0} | seconds
    samples = {name: [value] for name, value in seconds.items() if value}
    return Row(title, Results(samples, {name: "broken" for name in seconds if name not in samples}), target)


def subject_of(model, folder, **dims):
    (folder / "given.onnx").write_bytes(model.SerializeToString())
    return prepare(folder / "given.onnx", dims, None, folder)


def test_a_target_against_one_peer_ignores_the_others():
    target = Target(8, mean=6, against="IREE")
    rows = [row(target, IREE=9, TVM=2), row(target, IREE=4.5, TVM=None), row(target, IREE=None, TVM=8)]
    assert [each.verdict for each in rows] == ["met", "missed", "undecided"]
    assert report.summary(rows).splitlines() == [
        "Row (target: a mean of 6 against IREE): undecided",
        "    the best peer  geometric mean 4.16, from 2.00 to 8.00, on 3 of 3 models",
        "    IREE           geometric mean 6.36, from 4.50 to 9.00, on 2 of 3 models",
        "    TVM            geometric mean 4.00, from 2.00 to 8.00, on 2 of 3 models",
    ]


@pytest.mark.parametrize(
    ("ratios", "verdict"), [((1.1, 2), "met"), ((1.1, 1.2), "missed"), ((0.9, 4), "missed"), ((2, None), "undecided")]
)
def test_the_summary_holds_the_mean_and_the_worst_model_to_their_targets(ratios, verdict):
    rows = [row(Target(1.15, mean=1.35, floor=1), slow=9, fast=ratio) for ratio in ratios]
    assert report.summary(rows).splitlines()[0].endswith(f"none under 1): {verdict}")


def test_only_a_model_with_a_batch_dimension_has_a_batch(tmp_path):
    assert subject_of(tiny(shape=("batch", 5)), tmp_path, batch=8).batch == 8
    assert subject_of(tiny(), tmp_path, batch=8).batch == 1


def test_the_workspace_row_gives_what_the_loader_is_told(tmp_path):
    subject = subject_of(small_mobilenet(), tmp_path)
    (measured,) = deploy.workspace_size(subject, 1)
    (pool,) = load(next(tmp_path.glob("*/buildtc-out/model"))).metadata.workspace_pools
    assert measured.medians[OURS] == pool.shape[0] > 0
    assert measured.verdict == "met"


def test_every_core_is_kept_busy_and_then_let_go():
    with every_core_busy() as ids:
        assert [os.sched_getaffinity(each) for each in ids] == [{cpu} for cpu in sorted(os.sched_getaffinity(0))]
        assert all("State:\tR" in Path(f"/proc/{each}/status").read_text() for each in ids)
    assert not any(Path(f"/proc/{each}").exists() for each in ids)


def test_one_race_in_bfloat16_gives_the_ratios_to_both_precisions(tmp_path, monkeypatch):
    subject = subject_of(tiny(), tmp_path)
    right = pickle.loads(subject.feeds.read_bytes())
    made_up = {OURS: (1, 1.01), "OpenVINO bf16": (1.5, 1.02), "OpenVINO": (3, 1), "ONNX Runtime": (4, 1)}

    def serve(subject, workspace, engines, threads, rounds):
        assert 'precision = "bfloat16"' in workspace.model.with_name("BUILD").read_text()
        outputs = {name: {"x": right["x"] * made_up[name][1]} for name in engines}
        return Results({name: [made_up[name][0]] for name in engines}, {}), outputs

    monkeypatch.setattr(runs, "serve", serve)
    same, mixed, *_ = runs.bfloat16(subject, 1)
    assert (same.ratios, mixed.ratios) == ({"OpenVINO bf16": 1.5}, {"OpenVINO": 3, "ONNX Runtime": 4})
    assert same.errors == pytest.approx({OURS: 0.01, "OpenVINO bf16": 0.02}, rel=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("benchmark", [runs.inference, runs.avx2, runs.busy])
def test_each_race_measures_every_engine_and_checks_its_answer(benchmark, tmp_path):
    pytest.importorskip("openvino", reason="the peers are in bench/requirements.txt")
    for measured in benchmark(subject_of(small_mobilenet(batch="batch"), tmp_path, batch=2), 1):
        assert "batch 2" in measured.title
        assert not measured.results.failures
        assert set(measured.errors) == set(measured.medians) - {runs.REFERENCE}
        assert max(measured.errors.values()) < 1e-4


def write_records(file, rows):
    file.write_text(json.dumps({"rows": [{"model": model, **report.record(each)} for model, each in rows]}))
    return str(file)


def test_the_chart_shows_wins_losses_and_gaps_against_the_best_peer(tmp_path):
    hostile = '<script>&"\x01'
    first = [
        ("zoo/wins.onnx", row(Target(1), a=9)),
        (f"{hostile}.onnx", row(Target(1), a=0.5, b=3)),
        ("fails.onnx", row(Target(1), a=1, **{OURS: None})),
        ("zoo/wins.onnx", row(Target(1, allowance=True), "Against a limit", limit=2)),
    ]
    later = [("zoo/wins.onnx", row(Target(1), a=4, b=2))]
    files = [write_records(tmp_path / f"{number}.json", rows) for number, rows in enumerate((first, later))]
    assert chart.main([*files, str(tmp_path / "chart.svg")]) == 0
    drawn = ElementTree.parse(tmp_path / "chart.svg")
    texts = [text.text for text in drawn.iter(f"{SVG}text")][1:]
    assert texts == ["Row", "wins", "2.00x", '<script>&"?', "0.50x", "fails", "no figure", "1.0x"]
    _, win, loss = drawn.iter(f"{SVG}rect")
    one = float(drawn.find(f"{SVG}line").get("x1")) - float(win.get("x"))
    assert [(bar.get("class"), float(bar.get("width")) / one) for bar in (win, loss)] == [("win", 2), ("loss", 0.5)]


def test_the_chart_refuses_what_it_cannot_draw_and_overwrites_no_records(tmp_path, capsys):
    good, svg = write_records(tmp_path / "good.json", [("net.onnx", row(Target(1), a=2))]), str(tmp_path / "chart.svg")
    (tmp_path / "bad.json").write_text('{"rows": [1]}')
    for words, message in (([str(tmp_path / "bad.json")], "bad.json is not"), ([good, "--row=Cold"], "--row")):
        assert chart.main([words[0], svg, *words[1:]]) == 1
        assert message in capsys.readouterr().err
    with pytest.raises(SystemExit):
        chart.main([good, good])
    assert json.loads(Path(good).read_text())["rows"]
    assert not Path(svg).exists()
