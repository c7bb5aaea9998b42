"""Registers `hccl`, and changes the environment as the bridge does when it loads."""

import os

from lightning_hpu.emulator import cards, collectives

_FROM_OPEN_MPI = {
    "WORLD_SIZE": "OMPI_COMM_WORLD_SIZE",
    "RANK": "OMPI_COMM_WORLD_RANK",
    "LOCAL_RANK": "OMPI_COMM_WORLD_LOCAL_RANK",
}


def initialize_distributed_hpu(
    world_size: int | None = None, rank: int | None = None, local_rank: int | None = None
) -> tuple[int, int, int]:
    env = os.environ
    if None not in (world_size, rank, local_rank):
        env.update(WORLD_SIZE=str(world_size), RANK=str(rank), LOCAL_RANK=str(local_rank))
    elif not env.keys() >= _FROM_OPEN_MPI.keys():
        if env.keys() >= set(_FROM_OPEN_MPI.values()):
            env.update({name: env[source] for name, source in _FROM_OPEN_MPI.items()})
        env.setdefault("MASTER_ADDR", "localhost")
        env.setdefault("MASTER_PORT", "12345")

    world_size = int(env.get("WORLD_SIZE", 1))
    rank, local_rank = int(env.get("RANK", -1)), int(env.get("LOCAL_RANK", -1))
    if "HLS_MODULE_ID" not in env and world_size != 1 and local_rank != -1:
        visible = cards.visible_modules()
        if visible is not None and local_rank >= len(visible):
            raise AssertionError(f"HABANA_VISIBLE_MODULES lists no module for local rank {local_rank}.")
        env["HLS_MODULE_ID"] = str(local_rank if visible is None else visible[local_rank])
    if rank != -1:
        env["ID"] = str(rank)
    return world_size, rank, local_rank


initialize_distributed_hpu()
collectives.register()
