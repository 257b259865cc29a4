"""A private Slurm of one node, on loopback."""

import contextlib
import ctypes
import getpass
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support import unavailable
from tests.support.command import wait_for

SEARCH_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"])
PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun", "squeue", "scancel", "sinfo")
PR_SET_PDEATHSIG = 1
CONFIG = """\
ClusterName=opsweep
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.sock
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
MessageTimeout=60
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4 RealMemory=1000
PartitionName=main Nodes=localhost Default=YES State=UP
PartitionName=other Nodes=localhost State=UP
PartitionName=closed Nodes=localhost State=DOWN
"""


class Slurm:
    def __init__(self, folder):
        ours = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SBATCH"))}
        self.env = {"SLURM_CONF": str(folder / "slurm.conf")}
        self.whole_env = ours | self.env

    def call(self, *command):
        return subprocess.run(command, env=self.whole_env, capture_output=True, text=True).stdout

    def queue(self):
        """The jobs that wait or run."""
        return self.call("squeue", "--noheader", "--array", "--format=%i").split()

    def clear(self):
        self.call("scancel", f"--user={getpass.getuser()}")
        wait_for(lambda: not self.queue())


def require(missing):
    if missing:
        unavailable(f"needs {missing}")


@contextlib.contextmanager
def running():
    require(", ".join(name for name in PROGRAMS if not shutil.which(name, path=SEARCH_PATH)))
    with contextlib.ExitStack() as stack:
        # A socket's path must be short, which pytest's folders are not.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        folder.chmod(0o755)
        for name in ("state", "spool"):
            (folder / name).mkdir()
        (folder / "munge.key").write_bytes(os.urandom(1024))
        (folder / "munge.key").chmod(0o400)
        config = CONFIG.format(folder=folder, user=getpass.getuser(), ports=_free_ports())
        (folder / "slurm.conf").write_text(config)
        slurm, daemons = Slurm(folder), {}

        def start(name, *options):
            with (folder / f"{name}.out").open("w") as log:
                daemons[name] = subprocess.Popen(
                    [shutil.which(name, path=SEARCH_PATH), *options], env=slurm.whole_env, cwd=folder,
                    stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True,
                    preexec_fn=lambda: ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL),
                )  # fmt: skip
            stack.callback(_stop, daemons[name])

        def all_alive():
            for name, daemon in daemons.items():
                assert daemon.poll() is None, (folder / f"{name}.out").read_text()
            return True

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.sock", *files)
        wait_for(lambda: all_alive() and (folder / "munge.sock").exists())
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", "localhost")
        state = ("sinfo", "--noheader", "--partition=main", "--format=%t")
        wait_for(lambda: all_alive() and slurm.call(*state).split() == ["idle"])
        stack.callback(slurm.clear)
        yield slurm


def _free_ports():
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        return one.getsockname()[1], other.getsockname()[1]


def _stop(daemon):
    daemon.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        daemon.wait(10)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(daemon.pid, signal.SIGKILL)
    daemon.wait()
