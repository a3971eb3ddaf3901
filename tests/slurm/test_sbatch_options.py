"""The successor's command line, from what Slurm 22.05 shows of a job."""

import pytest

from trtd._findings import TrtdError
from trtd._slurm import sbatch_options

SHOWN = """\
JobId=41 JobName=a Account=b
   UserId=owner(2001) GroupId=owner(2001) MCS_label=N/A
   Priority=4294901759 Nice=0 Account=lab QOS=(null)
   Requeue=0 Restarts=0 BatchFlag=1 Reboot=0 ExitCode=0:0
   RunTime=00:00:01 TimeLimit=1-08:00:00 TimeMin=N/A
   Partition=gpu AllocNode:Sid=login:0
   ReqNodeList=(null) ExcNodeList=gpu[03,07]
   NodeList=gpu[01-02]
   NumNodes=2 NumCPUs=2 NumTasks=2 CPUs/Task=1 ReqB:S:C:T=0:0:*:*
   MinCPUsNode=1 MinMemoryNode=1.50G MinTmpDiskNode=0
   Features=h100&ib DelayBoot=00:00:00
   OverSubscribe=NO Contiguous=0 Licenses=(null) Network=(null)
   Command=/home/owner/serve.sbatch QOS=x.toml
   WorkDir=/home/owner/my 41
   Comment=x Reservation=y
   StdErr=/home/owner/my 41/100%-41-410.out
   StdIn=/dev/null
   StdOut=/home/owner/my 41/100%-41-410.out
   TresPerNode=gres:gpu:h100:8,gres:nic:1
"""
ENV = {"SLURM_JOB_NAME": "a Account=b", "SLURM_JOB_NUM_NODES": "2"}


def test_the_successor_asks_for_what_its_predecessor_did():
    assert set(sbatch_options.options(SHOWN, ENV)) == {
        *("--job-name=a Account=b", "--account=lab", "--partition=gpu", "--time=1-08:00:00"),
        *("--nodes=2", "--exclude=gpu[03,07]", "--constraint=h100&ib", "--gres=gpu:h100:8,nic:1"),
        *("--mem=1536M", "--exclusive", "--no-requeue", "--comment=x Reservation=y"),
        *("--chdir=/home/owner/my 41", "--output=/home/owner/my 41/100%%-%j-410.out"),
        "--open-mode=append",
    }


def test_it_uses_the_options_that_the_script_may_have_and_none_that_would_clash_with_them():
    env = ENV | {"SLURM_GPUS_PER_NODE": "h100:8", "SLURM_MEM_PER_GPU": "1024"}
    options = set(sbatch_options.options(SHOWN, env))
    assert {"--gpus-per-node=h100:8", "--gres=nic:1", "--mem-per-gpu=1024"} <= options
    assert "--mem=1536M" not in options


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("BatchFlag=1", "BatchFlag=0"),
        ("JobId=41", "JobId=41 ArrayJobId=40 ArrayTaskId=1"),
        ("JobId=41", "JobId=41 HetJobId=40 HetJobOffset=1"),
    ],
)
def test_only_a_plain_batch_job_is_submitted_again(old, new):
    with pytest.raises(TrtdError, match="array"):
        sbatch_options.options(SHOWN.replace(old, new), ENV)


def test_the_successor_gets_the_users_variables_and_none_of_the_jobs():
    own = {"HF_HOME": "/hf", "SLURM_CONF": "/c", "PMIX_MCA_gds": "hash", "TMPDIR": "/tmp/410"}
    of_job = {"SLURM_RESTART_COUNT": "1", "SLURMD_NODENAME": "a", "CUDA_VISIBLE_DEVICES": "0"}
    assert sbatch_options.environment(own | of_job, 41) == own
    grown = {"PATH": "/a:/a:/bin", "TMPDIR": "/scratch/job.41"}
    assert sbatch_options.environment(grown, 41) == {"PATH": "/a:/bin"}
