"""After any edits to models, BUILD files and options, an incremental build gives what a clean one does."""

import shutil
from tempfile import mkdtemp

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from support.nets import Net
from support.projects import Project, split

CHOICES = {
    "seed": [0, 1, 2],
    "width": [3, 20],
    "external": [False, True],
    "batch": [1, 2],
    "cpu": ["x86-64-v2", "x86-64-v3"],
    "ptx": ["7.0", "7.8"],
    "src": ["net.onnx", ":copy"],
    "mod_name": [None, "other"],
    "only": [None, "cpu", "gpu"],
}
BUILD = """
load(":defs.bzl", "BATCH")
cpu_target(name = "cpu", cpu = {cpu!r})
ptx_target(name = "gpu", sm = "sm_80", ptx = {ptx!r})
genrule(name = "copy", srcs = ["net.onnx", "data"], outs = ["c/net.onnx", "c/data"], cmd = "cp $(SRCS) c")
model(name = "net", src = {src!r}, targets = [":cpu", ":gpu"], dims = {{"n": BATCH}}, mod_name = {mod_name!r})
"""


def write(project, state, changed):
    if changed & {"seed", "width", "external"}:
        net = Net(state["seed"])
        model = net.model(net.Relu(net.MatMul(net.input("n", 5), net.weight(5, state["width"]))))
        project.write("data", split(model)[1] if state["external"] else "")
        project.write("net.onnx", model)
    if "batch" in changed:
        project.write("defs.bzl", f"BATCH = {state['batch']}")
    if changed & {"cpu", "ptx", "src", "mod_name"}:
        project.write("BUILD", BUILD.format(**state))


def build(project, state, *args):
    project.build(":net", *args, *(["--target", state["only"]] if state["only"] else []))
    return project.contents("net")


@pytest.mark.parametrize(("runs", "steps"), [(2, 4), pytest.param(5, 10, marks=pytest.mark.long)])
def test_incremental_equals_clean(tmp_path, runs, steps):
    clean = {}

    def new_project(state):
        folder = tmp_path / mkdtemp(dir=tmp_path)
        write(project := Project(folder / "workspace", folder / "cache"), state, set(state))
        return project

    class Edits(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.state, self.jobs = {name: values[0] for name, values in CHOICES.items()}, 1
            self.project = new_project(self.state)

        @rule(names=st.sets(st.sampled_from(list(CHOICES)), min_size=1, max_size=3), jobs=st.integers(1, 3))
        def edit(self, names, jobs):
            for name in names:
                self.state[name] = (CHOICES[name] * 2)[CHOICES[name].index(self.state[name]) + 1]
            write(self.project, self.state, names)
            self.jobs = jobs

        @rule(command=st.sampled_from(["clean", "cache gc --max-size 60kB", "build :net --dry-run", None]))
        def disturb(self, command):
            if command:
                assert self.project.run(*command.split()).returncode == 0
            else:
                self.project.root = shutil.move(
                    self.project.root, self.project.root.with_name(f"{self.project.root.name}2")
                )

        @invariant()
        def equals_clean(self):
            if (key := tuple(self.state.values())) not in clean:
                clean[key] = build(new_project(self.state), self.state)
            assert build(self.project, self.state, "-j", str(self.jobs)) == clean[key]

    chosen = settings(
        max_examples=runs,
        stateful_step_count=steps,
        derandomize=True,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=HealthCheck,
    )
    run_state_machine_as_test(Edits, settings=chosen)
