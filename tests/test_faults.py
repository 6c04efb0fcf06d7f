"""Whatever happens to a build or its files, the artifact is whole and right, and the next build heals the rest."""

import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest
from support.nets import Net, tiny
from support.processes import children, descendants, is_alive, wait_until
from support.projects import ONE_MODEL, Project, split
from support.reference import assert_right, seeds

BOTH = ONE_MODEL + 'genrule(name = "g", srcs = ["net.onnx"], outs = ["copy"], cmd = "cp $< $@")'
DAMAGE = {
    "truncate": lambda file, content: file.write_bytes(content[: len(content) // 2]),
    "zero": lambda file, content: file.write_bytes(bytes(len(content))),
    "flip": lambda file, content: file.write_bytes(flipped(content)),
    "delete": lambda file, content: file.unlink(),
}


def flipped(content):
    middle = len(content) // 2
    return content[:middle] + bytes(byte ^ 1 for byte in content[middle : middle + 1]) + content[middle + 1 :]


def wide(seed):
    """With enough weights that writing them takes a moment."""
    net = Net(seed)
    return net.model(net.MatMul(net.input(2, 512), net.weight(512, 512), output="y"))


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    """A cache that has built `wide(0)`, and the clean artifacts of `wide(0)` and `wide(1)`."""
    folder = tmp_path_factory.mktemp("references")
    project, artifacts = Project(folder / "workspace", folder / "cache"), []
    for seed in (0, 1):
        project.add(wide(seed), BOTH)
        project.build()
        artifacts.append(project.contents("net"))
        if not seed:
            shutil.copytree(project.cache, folder / "first")
    return folder / "first", *artifacts


@pytest.fixture
def built(project, references):
    shutil.copytree(references[0], project.cache)
    project.add(wide(0), BOTH)
    project.build()
    return project


def assert_heals(project, artifact, seed):
    digest = project.build().digest()
    assert project.contents("net") == artifact
    assert project.out("copy").read_bytes() == wide(seed).SerializeToString()
    assert_right(digest, wide(seed))


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_each_kind_of_file(built, references, damage):
    for kind in [*built.cache.iterdir(), built.out("")]:
        for file in built.files(kind) if kind.is_dir() else [kind]:
            DAMAGE[damage](file, file.read_bytes())
        assert_heals(built, references[1], 0)


@pytest.mark.long
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_each_file_before_a_change(built, references, tmp_path, damage):
    shutil.copytree(built.cache, tmp_path / "good")
    built.add(wide(1), BOTH)
    for file in built.files(built.cache):
        shutil.rmtree(built.cache)
        shutil.copytree(tmp_path / "good", built.cache)
        DAMAGE[damage](file, file.read_bytes())
        assert_heals(built, references[2], 1)


@pytest.mark.parametrize("batch", seeds(1, 25))
def test_sigkill_at_seeded_moments(project, references, batch):
    """Eight moments a batch, spread over a cold build or a rebuild, for the build alone or with its workers."""
    choose, duration = random.Random(batch), {}
    for moment in range(-2, 8):
        cold = moment % 4 == 2
        shutil.rmtree(project.cache, ignore_errors=True)
        shutil.copytree(references[0], project.cache)
        project.add(wide(0), BOTH)
        project.build()
        if cold:
            shutil.rmtree(project.cache)
        project.add(wide(1), BOTH)
        started, build = time.monotonic(), project.start("build", "//...", start_new_session=True)
        if moment >= 0:
            time.sleep(duration[cold] * choose.random() ** 0.5)
            choose.choice([os.kill, os.killpg])(build.pid, signal.SIGKILL)
        build.communicate()
        duration.setdefault(cold, time.monotonic() - started)
        assert project.contents("net") in references[1:]
        assert project.out("copy").read_bytes() in (wide(0).SerializeToString(), wide(1).SerializeToString())
        assert_heals(project, references[2], 1)
        assert len(project.files(project.out(""))) == len(references[2]) + 2


@pytest.mark.parametrize("kill", [os.kill, os.killpg], ids=["alone", "with its workers"])
def test_a_killed_build_takes_its_commands_with_it(project, tmp_path, kill):
    project.write("BUILD", f'genrule(name = "g", outs = ["o"], cmd = "touch {tmp_path}/started; sleep 100")')
    build = project.start("build", ":g", start_new_session=True)
    wait_until((tmp_path / "started").exists)
    started = descendants(build.pid)
    kill(build.pid, signal.SIGKILL)
    build.communicate()
    wait_until(lambda: not any(map(is_alive, started)), 10)


def test_a_crashing_worker(built, references):
    built.add(wide(1), BOTH + '\ngenrule(name = "crash", outs = ["c"], cmd = "kill -SEGV $$PPID")')
    assert "//:crash: the worker that ran the genrule stage died (Segmentation fault)" in built.error()
    assert built.contents("net") == references[1]
    built.add(wide(1), BOTH)
    shutil.rmtree(built.cache / "ac")
    build = built.start("build", "//...")
    os.kill(wait_until(lambda: children(build.pid)[1:])[0], signal.SIGKILL)
    assert "Traceback" not in build.communicate()[1] and built.contents("net") in references[1:]
    assert_heals(built, references[2], 1)


@pytest.mark.parametrize("limit", [0, 3000, 500_000])
def test_writes_that_fail_part_way(built, references, limit):
    built.add(wide(1), BOTH)
    assert "the free space" in built.error(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)))
    assert built.contents("net") == references[1]
    assert_heals(built, references[2], 1)


@pytest.fixture
def with_mounts(project, tool):
    """Runs a script in a mount namespace of its own, where `buildtc` is the command."""
    unshare = [tool("unshare"), "--mount", *(["--map-root-user"] if os.getuid() else []), "bash", "-ec"]
    if subprocess.run([*unshare, f"mount -t tmpfs none '{project.root}'"], capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("this kernel or container allows no mount namespace")

    def run(script):
        function = f'buildtc() {{ "{sys.executable}" -m buildtc "$@"; }}\n'
        result = subprocess.run([*unshare, function + script], capture_output=True, text=True)
        assert "Traceback" not in result.stderr
        return result

    return run


@pytest.mark.parametrize("folder", ['"$BUILDTC_CACHE"', "buildtc-out"])
def test_a_full_disk(built, references, with_mounts, folder):
    built.write("next", wide(1))
    result = with_mounts(f"""
        cp -a {folder} ../saved; mount -t tmpfs -o size=$(($(du -sk {folder} | cut -f1) + 300))k none {folder}
        cp -a ../saved/. {folder}; cp -rL buildtc-out/net ../before; mv next net.onnx
        buildtc build //... || diff -r ../before buildtc-out/net
        mount -o remount,size=50m {folder}; buildtc build //...; cp -rL buildtc-out/net ../after
    """)
    assert result.returncode == 0, result.stderr
    assert "No space left" in result.stderr or folder != "buildtc-out"
    assert built.contents("../../after") == references[2]


def test_a_cache_that_fills_its_disk_makes_room(project, with_mounts):
    rule = """genrule(name = "g", outs = ["o"], env = ["N"], cmd = "{ echo $$N; head -c 900000 /dev/zero; } > $@")"""
    project.write("BUILD", rule)
    result = with_mounts("""
        mkdir "$BUILDTC_CACHE"; mount -t tmpfs -o size=2500k none "$BUILDTC_CACHE"
        for n in 1 2 3 4; do N=$n buildtc build :g; done
    """)
    assert result.returncode == 0 and project.out("o").read_bytes().startswith(b"4\n"), result.stderr


def test_a_read_only_cache(built, references, with_mounts):
    built.add(wide(1), BOTH)
    result = with_mounts('mount --bind -o ro "$BUILDTC_CACHE" "$BUILDTC_CACHE"; buildtc build //... --json')
    assert "is read-only" in result.stderr and '"kernel": {"run": 0' in result.stdout
    assert built.contents("net") == references[2]


@pytest.mark.parametrize("workspaces", [1, 4])
def test_eight_builds_at_once_beside_gc(project, references, tmp_path, workspaces):
    shutil.copytree(references[0], project.cache)
    projects = [Project(tmp_path / f"workspace {number}", project.cache) for number in range(workspaces)]
    for number, each in enumerate(projects):
        each.add(wide(1 - number % 2), BOTH)
    builds = [projects[number % workspaces].start("build", "//...", "-j", "1") for number in range(8)]
    assert project.run("cache", "gc", "--max-size", "1MB").returncode == 0
    assert [(build.communicate()[1], build.returncode)[1] for build in builds] == [0] * 8
    assert all(each.contents("net") == references[2 - number % 2] for number, each in enumerate(projects))
    assert project.run("cache", "verify").returncode == 0


def test_an_input_swapped_mid_build_is_never_cached_under_the_other_ones_key(project):
    """`swap` runs after `in` was hashed for `first`, and before `second` reads it."""
    project.write("in", "old")
    project.write(
        "BUILD",
        f"""genrule(name = "swap", outs = ["s"], cmd = "echo -n new > '{project.root}/in'; touch $@")\n"""
        'genrule(name = "second", srcs = ["in", "s"], outs = ["o"], cmd = "cat $(SRCS) > $@")',
    )
    project.build()
    assert project.out("o").read_text() == "new"
    project.write("in", "old")
    project.build()
    assert project.out("o").read_text() == "old"


@pytest.mark.parametrize(
    "text",
    [
        'x = "x" * 2000000000',
        "x = list(range(2000000000))",
        "def f():\n  s = 'x'\n  for _ in range(60): s += s\nf()",
        "x = " + "[" * 100_000 + "]" * 100_000,
        "def f():\n  a = []\n  for _ in range(1000000): a = [a]\n  return a\nmodel(name = 'm', src = f())",
        "[cpu_target(name = 'x' * 1000000) for _ in range(1000)]",
        "fail('x' * 10000000)",
        "def f():\n  for _ in range(2000000000):\n    for _ in range(2000000000): pass\nf()",
        pytest.param(
            "def f():\n  a = [1]\n  for _ in range(99): a = [a, a]\n  return a\nstr(f())", marks=pytest.mark.long
        ),
    ],
    ids=["string", "list", "doubling", "brackets", "nesting", "attributes", "message", "loop", "tree"],
)
def test_a_runaway_build_file_is_refused(warm_project, text):
    warm_project.write("BUILD", text)
    message = warm_project.error()
    assert message.startswith("error: BUILD") and len(message) < 5000


def test_only_the_external_data_changed_keeping_its_size_and_mtime(warm_project):

    warm_project.add(split(tiny())[0])
    for seed in (0, 1):
        os.utime(warm_project.write("data", split(tiny(seed))[1]), (1e9, 1e9))
        warm_project.build()
        assert_right("//:net", tiny(seed))
