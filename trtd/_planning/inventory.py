"""What a member reports of its host."""

from typing import Literal

import msgspec

from trtd._findings import Finding
from trtd._planning.model_facts import Needs, Shape

# Whether an IMEX channel opens. It is "unknown" outside an NVLink domain, and "unused" where NCCL
# is told to do without NVLink between hosts.
Imex = Literal["unknown", "open", "closed", "unused"]


class Gpu(msgspec.Struct, frozen=True, kw_only=True):
    """One GPU that a host may use."""

    id: str  # what CUDA_VISIBLE_DEVICES gets: a UUID, since indices can change at a reboot
    index: int
    name: str = ""
    memory: int = 0  # in bytes; 0 if unknown
    cpu_mask: str = "0"  # the CPUs near it, in hex; 0 if unknown
    taken: bool = False  # by another deployment, or by a test
    tested: bool = False  # `check --collective` has taken it
    capability: str = ""  # such as 9.0
    no_peers: tuple[int, ...] = ()  # indices of the GPUs whose memory it cannot address
    held: int = 0  # bytes that other processes hold, if that is enough to wait for
    holders: tuple[str, ...] = ()
    exclusive: bool = False  # only one process may use it: Exclusive Process, with no MPS
    shares_memory: bool = False  # with its host, as on GH200, GB200 and GB10
    nvlink_domain: str = ""  # its cluster's UUID and its clique's id, if NVLink may span hosts


class Versions(msgspec.Struct, frozen=True, kw_only=True):
    """The releases of a host's software. Each is empty if it is unknown."""

    driver: str = ""
    mpi: str = ""
    triton: str = ""
    tensorrt_llm: str = ""  # looked for only if the model uses it
    vllm: str = ""
    trtd: str = "0.1.0"  # the only release that does not send this field


class Inventory(msgspec.Struct, frozen=True, kw_only=True):
    """A host's GPUs, network, software and model, with what is wrong with them."""

    gpus: tuple[Gpu, ...] = ()  # only those that the spec and the environment allow
    slots: int | None = None
    interface: str | None = None
    shape: Shape | None = None
    revision: str = ""
    mpi_major: int = 0
    findings: tuple[Finding, ...] = ()  # an error keeps the host out of every plan
    head_findings: tuple[Finding, ...] = ()  # what matters only if it gets rank 0
    versions: Versions = Versions()
    needs: Needs = Needs()
    pools: tuple[tuple[int, int], ...] = ()  # CUDA pools that server_args sizes: ordinal, bytes
    rdma: tuple[str, ...] | None = None  # the ports that NCCL can use; None if it needs none
    imex: Imex = "unknown"
    waived: tuple[str, ...] = ()
    assumed_like: str = ""  # for a host that was not seen, the one that this is a copy of

    @property
    def free_gpus(self) -> tuple[Gpu, ...]:
        return tuple(gpu for gpu in self.gpus if not gpu.taken and not gpu.held)
