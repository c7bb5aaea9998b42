"""Where ranks learn who they are and where to meet."""

import os

from typing_extensions import override

from lightning_hpu._core.environment import environment_at_start

from .._lightning import ClusterEnvironment, LightningEnvironment, SLURMEnvironment

_BRIDGE_DEFAULTS = {"MASTER_ADDR": "localhost", "MASTER_PORT": "12345"}


def choose_environment(detected: ClusterEnvironment) -> ClusterEnvironment:
    """Return `mpirun`'s environment where Lightning has detected none."""
    is_default = type(detected) is LightningEnvironment
    return OpenMPIEnvironment() if is_default and OpenMPIEnvironment.detect() else detected


def undo_bridge_defaults(environment: ClusterEnvironment, num_nodes: int) -> None:
    """Take back the localhost:12345 that the bridge fills in as it loads, where Lightning knows better.

    Under SLURM it would make every node its own master, and on one host two jobs would share the port.
    """
    if not (
        isinstance(environment, SLURMEnvironment) or (type(environment) is LightningEnvironment and num_nodes == 1)
    ):
        return
    at_start = environment_at_start()
    for name, default in _BRIDGE_DEFAULTS.items():
        if os.environ.get(name) == default:
            if name in at_start:
                os.environ[name] = at_start[name]
            elif isinstance(environment, SLURMEnvironment) or not environment.creates_processes_externally:
                del os.environ[name]


class OpenMPIEnvironment(LightningEnvironment):
    """Ranks started by `mpirun`, one per card. Unlike Lightning's `MPIEnvironment`, it needs no mpi4py."""

    @staticmethod
    @override
    def detect() -> bool:
        return int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1)) > 1

    @property
    @override
    def creates_processes_externally(self) -> bool:
        return True

    @override
    def world_size(self) -> int:
        return _from_mpirun("SIZE")

    @override
    def global_rank(self) -> int:
        return _from_mpirun("RANK")

    @override
    def local_rank(self) -> int:
        return _from_mpirun("LOCAL_RANK")

    @override
    def node_rank(self) -> int:
        return self.global_rank() // _from_mpirun("LOCAL_SIZE", default=self.world_size())

    @override
    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        if num_devices * num_nodes != self.world_size():
            raise ValueError(
                f"mpirun started {self.world_size()} ranks, but the script has `devices={num_devices}` and"
                f" `num_nodes={num_nodes}`. Start one rank per card."
            )
        if num_nodes > 1 and "MASTER_ADDR" not in environment_at_start() and self.main_address == "localhost":
            raise ValueError("Several nodes need the first one's address: `mpirun -x MASTER_ADDR=<host> ...`.")


def _from_mpirun(name: str, default: int = 0) -> int:
    return int(os.environ.get(f"OMPI_COMM_WORLD_{name}", default))
