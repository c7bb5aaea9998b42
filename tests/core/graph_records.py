import torch


def record_graphs():
    """Collect the operators of each graph that reaches the bridge's compiler. Call it in a fork."""

    def note(graph, inputs):
        values = (
            [node.meta.get("example_value") for node in graph.graph.nodes] if torch._guards.detect_fake_mode() else []
        )
        shapes = [size for value in values if isinstance(value, torch.Tensor) for size in value.shape]
        assert not any(isinstance(value, torch.SymInt) for value in (*inputs, *shapes))
        graphs.append(" ".join(str(node.target) for node in graph.graph.nodes if node.op != "placeholder"))
        return stock(graph, inputs)

    graphs, stock = [], torch._dynamo.lookup_backend("hpu_backend")
    torch._dynamo.backends.registry._COMPILER_FNS["hpu_backend"] = note
    return graphs
