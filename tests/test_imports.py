"""The import contracts in pyproject.toml compare folders. This looks at single modules."""

from graphlib import TopologicalSorter

import grimp


def test_no_modules_import_each_other_even_for_annotations():
    graph = grimp.build_graph("cli", "ledger", "projections", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # a CycleError names the cycle
    assert order.index("ledger.gate.run") < order.index("ledger.api")
