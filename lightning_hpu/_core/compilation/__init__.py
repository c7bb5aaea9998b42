"""`torch.compile` for any model, with the results of plain eager mode.

`choice` says which modules are regions, and `regions` when one is traced. `checked` compiles a traced graph, and uses
it once `trial` has compared it with the plain operators. `backward` adds what a compiled backward pass lacks, and
`cuts` says where a graph must end for autograd's sake.
"""

from lightning_hpu._core.compilation.regions import CompiledRegions

__all__ = ["CompiledRegions"]
