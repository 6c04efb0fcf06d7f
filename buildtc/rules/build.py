"""One build: from patterns to every rule that they need, built in parallel and then put in buildtc-out."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from buildtc import stages
from buildtc.engine.engine import Engine
from buildtc.engine.tasks import Future
from buildtc.errors import BuildtcError
from buildtc.rules import tree
from buildtc.rules.genrule import build_genrule
from buildtc.rules.graph import Graph, Needs, Patterns, load_graph
from buildtc.rules.http_file import build_http_file
from buildtc.rules.model import build_model
from buildtc.rules.model_test import build_model_test
from buildtc.rules.outputs import Published, publish
from buildtc.rules.rule import Artifact, File, Product, Rule
from buildtc.rules.targets import RESOLVERS, build_scope_policy, build_target
from buildtc.workspace.labels import Label
from buildtc.workspace.root import Workspace

_BUILDERS = {
    **dict.fromkeys(RESOLVERS, build_target),
    "scope_policy": build_scope_policy,
    "genrule": build_genrule,
    "http_file": build_http_file,
    "model_test": build_model_test,
}
# What a model goes through. `pack` comes before `plan`, since it needs part of the same and new weights need it alone.
MODEL_STAGES = (stages.IMPORT, stages.PACK, stages.PLAN, stages.KERNEL, stages.LINK, stages.BUNDLE)


class Built:
    """`products` has every rule that was built, and `published` the outputs of those that were asked for."""

    def __init__(self, graph: Graph, products: dict[Label, Product], published: dict[Label, Published]) -> None:
        self.graph, self.products, self.published = graph, products, published


async def build(
    workspace: Workspace,
    engine: Engine,
    patterns: Patterns,
    only: Sequence[str] = (),
    before_publishing: Callable[[], None] = lambda: None,
) -> Built:
    """Nothing in buildtc-out changes until every action has ended, and then only if none failed or the engine keeps
    going. `only` narrows models to those targets."""
    graph = await load_graph(workspace, engine, patterns, only)
    for needs in graph.needs.values():  # Noted first, so that a build that fails early still knows all its sources.
        for label in (label for label, producer in needs.items() if producer is None):
            tree.version(workspace, label.path)
    futures: dict[Rule, Future] = {}
    for rule, needs in graph.needs.items():
        futures[rule] = engine.spawn(_build_rule(workspace, engine, rule, needs, futures, only))
    products = {}
    for rule, future in futures.items():
        try:
            products[rule.label] = await future
        except (BuildtcError, OSError) as error:
            engine.tolerate(error)
    if engine.dry_run:
        return Built(graph, products, {})
    before_publishing()
    published = publish(workspace, engine.store, products)
    shown = [rule.labels("model")[0] if rule.kind == "model_test" else rule.label for rule in graph.wanted]
    return Built(graph, products, {label: published[label] for label in shown if label in published})


async def _build_rule(
    workspace: Workspace, engine: Engine, rule: Rule, needs: Needs, futures: dict[Rule, Future], only: Sequence[str]
) -> Product:
    dependencies: dict[Label, Product] = {}
    for label, producer in needs.items():
        if producer is None:
            _, executable = tree.version(workspace, label.path)
            dependencies[label] = [File(label.path, engine.source(workspace.path(label.path)), executable)]
        elif label == producer.label:
            dependencies[label] = await futures[producer]
        else:  # One output of a genrule.
            dependencies[label] = [(await futures[producer])[0].siblings[label.path]]
    if rule.kind == "model":
        product = await build_model(workspace, engine, rule, dependencies, only)
    else:
        product = await _BUILDERS[rule.kind](workspace, engine, rule, dependencies)
    if not engine.dry_run and isinstance(product, Artifact):
        await engine.bring(product.files.values())
    elif not engine.dry_run and isinstance(product, list):
        await engine.bring(file.blob for file in product)
    return product
