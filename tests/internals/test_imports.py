"""import-linter finds circles among siblings, but none between a module and its own package."""

import grimp


def test_no_module_imports_itself_through_others():
    graph = grimp.build_graph("torch_metalq", cache_dir=None)
    assert "torch_metalq._nn.dense" in graph.modules
    circles = [
        (module, *chain)
        for module in graph.modules
        for imported in graph.find_modules_directly_imported_by(module)
        if (chain := graph.find_shortest_chain(imported, module))
    ]
    assert circles == []
