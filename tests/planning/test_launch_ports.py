"""Launches that begin on one machine at the same moment never choose the same port."""

import dataclasses

from tests import free_ports
from trtd._launchers.interface import LauncherProgram
from trtd._launchers.mpirun.launcher import MpirunJob
from trtd._planning.blocks import PlacementConstraints
from trtd._planning.inventory import Gpu, Inventory
from trtd._planning.model_facts import Shape
from trtd._planning.names import Generation, Scratch
from trtd._planning.planner import plan
from trtd._servers.vllm.command import master_port
from trtd._spec.reader import read_spec
from trtd._spec.schema import MAX_SLOTS, CopySettings


def spec_at(folder, base):
    path = folder / "m.toml"
    path.write_text(f"model_repository = '/m'\nhosts = '127.0.0.[2-9]'\nport_base = {base}\n")
    return read_spec(path)


def test_mpirun_has_its_port_to_itself_for_as_long_as_its_job_exists(tmp_path):
    def prepared(host):
        inventory = Inventory(gpus=(Gpu(id="0", index=0),), shape=Shape(kind="engine", tp=1, pp=1))
        layout = plan({host: inventory}, PlacementConstraints(None, None)).layout
        scratch = Scratch.of(spec.path, host, Generation(1, host, 1))
        job = MpirunJob(spec, layout, host, scratch, LauncherProgram("/absent/mpirun", "4.1"))
        job.prepare({})
        return job

    with free_ports.reserved() as base:
        spec = spec_at(tmp_path, base)
        jobs = [prepared(host) for host in ("127.0.0.2", "127.0.0.2", "127.0.0.3")]
        assert [job.port for job in jobs] == [base + 39, base + 38, base + 37]
        del jobs[0]
        assert prepared("127.0.0.2").port == base + 39


def test_each_head_and_slot_on_loopback_has_its_own_master_port(tmp_path):
    spec = spec_at(tmp_path, 8000)
    copy = CopySettings(id="a", replica=1, slot=0, gpus=())
    copies = [
        dataclasses.replace(spec, copy=copy, ports=spec.ports.of_slot(slot))
        for slot in range(MAX_SLOTS)
    ]
    ports = {master_port(each, head) for each in copies for head in spec.hosts}
    assert len(ports) == MAX_SLOTS * len(spec.hosts)
    assert ports <= set(range(8010, 8080))
    assert [master_port(spec, "127.0.0.3"), master_port(copies[2], "gpu01")] == [8010, 8012]
