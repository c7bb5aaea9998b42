"""The names of Inductor and Dynamo that we need to keep a card's graphs from Inductor."""

from collections.abc import Callable
from typing import Any

from torch import fx

DYNAMO, INDUCTOR_CONFIG = "torch._dynamo", "torch._inductor.config"


def before_tracing(action: Callable[[], None]) -> None:
    from torch._dynamo import on_compile_start

    on_compile_start(lambda _: action())


def compile_with_inductor(
    graph: fx.GraphModule, inputs: list[Any], mode: str | None, options: dict[str, Any] | None
) -> Callable[..., Any]:
    from torch import _inductor

    settings = _inductor.list_mode_options(mode) if mode else options or {}
    return _inductor.compile(graph, inputs, {key.replace("-", "_"): value for key, value in settings.items()})


def skip_in_inductor(when: Callable[[fx.Graph], bool]) -> None:
    """Have the code of such graphs run uncompiled, unless the user has given Inductor a first pass of their own."""
    from torch._dynamo.exc import SkipFrame
    from torch._inductor import config
    from torch._inductor.custom_graph_pass import CustomGraphPass

    class Skip(CustomGraphPass):
        def __call__(self, graph: fx.Graph) -> None:
            if when(graph):
                raise SkipFrame("Inductor cannot compile for this device.")

        def uuid(self) -> str:
            return __name__  # it changes no graph, so Inductor's caches stay valid

    if config.pre_grad_custom_pass is None:
        config.pre_grad_custom_pass = Skip()
