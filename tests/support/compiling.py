"""Watches what torch.compile really compiles and runs."""

from dataclasses import dataclass


@dataclass
class CompiledGraph:
    operators: set[str]
    runs: int = 0


def watch_inductor(monkeypatch, generate_code=False):
    """The list of the graphs that reach inductor from now on.

    Its code generation takes a minute on the CPU, so unless asked for it each graph runs as traced.
    """
    # This takes seconds to import.
    from torch._inductor import compile_fx

    graphs, real = [], compile_fx.compile_fx

    def compile_and_count(module, inputs, **settings):
        graph = CompiledGraph({str(node.target) for node in module.graph.nodes})
        graphs.append(graph)
        compiled = module.forward
        if generate_code:
            # It calls itself by name.
            with monkeypatch.context() as patch:
                patch.setattr(compile_fx, "compile_fx", real)
                compiled = real(module, inputs, **settings)

        def run(*arguments):
            graph.runs += 1
            return compiled(*arguments)

        return run

    monkeypatch.setattr(compile_fx, "compile_fx", compile_and_count)
    return graphs
