"""Builds machines from Linux namespaces, on a network with no route to anywhere else.

Each has its own processes, name, address, accounts, home and temporary folders. Nothing is added
to the real machine, and all of it ends when this process does, however that happens.
"""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import psutil
import pytest

CHECKOUT = Path(__file__).resolve().parents[3]
LOGIN = "trainer"
HOME = "/srv/home"  # The same path on every machine, but never the same folder.
SUBNET = "192.0.2"  # Reserved for documentation.
PATIENCE_SECONDS = 400

_PROGRAMS = {
    "unshare": "util-linux",
    "nsenter": "util-linux",
    "ip": "iproute2",
    "sshd": "openssh-server",
    "ssh": "openssh-client",
    "rsync": "rsync",
    "uptime": "procps",
}
_NAMESPACES = ["--net", "--pid", "--mount", "--uts", "--ipc"]
_PACKAGES = Path(sysconfig.get_path("purelib"))
_ENVIRONMENT = {
    "HOME": HOME,
    "PATH": "/srv/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "LANG": "C.UTF-8",
    # With no index to reach, pip finds the dependencies installed and builds only our package.
    "PYTHONPATH": "/srv/site-packages",
    "PIP_CONFIG_FILE": os.devnull,
    "PIP_NO_INDEX": "1",
    "PIP_NO_BUILD_ISOLATION": "false",  # pip inverts this variable.
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    # One CPU each, so that two workers need two hosts however large the real machine is.
    "RAY_OVERRIDE_RESOURCES": '{"CPU": 1}',
    # Ray gives a silent host up after about 40 s instead of 65, still long after a stall is seen.
    "RAY_health_check_failure_threshold": "3",
    "CUDA_VISIBLE_DEVICES": "",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    **{name: value for name, value in os.environ.items() if name.startswith("OPENBLAS_")},
}

# The disk may lie in /tmp, and the packages in the checkout, so the order matters.
_BOOT = """
set -e
hostname "$1"
mount --bind -o ro "$3" "$2/venv/site-packages"
if [ "$5" = laptop ]; then mount --bind -o ro "$4" "$2/checkout"; fi
mount --rbind "$2" /srv
cd /
if [ -d "$4" ]; then mount -t tmpfs hidden "$4"; fi
mount --bind /srv/tmp /tmp
for folder in /run /dev/shm /etc/profile.d; do mount -t tmpfs private $folder; done
for file in /srv/etc/*; do mount --bind $file /etc/${file##*/}; done
mkdir /run/sshd
ip link set lo up
echo up
cat  # Until the test process is gone. Meanwhile this shell reaps orphans, as an init must.
exit
"""

_SSHD = (
    "$(command -v sshd) -f /dev/null -E /tmp/sshd.log -h ~/.ssh/host_key -o UsePAM=no "
    "-o StrictModes=no -o PasswordAuthentication=no -o PermitRootLogin=prohibit-password"
)


def skip_unless_possible():
    """Skip the test if namespaces cannot be created, and fail it if a program is missing."""
    if not hasattr(os, "geteuid") or os.geteuid() != 0:
        pytest.skip("Building hosts from Linux namespaces needs root")
    path = "/usr/sbin:/usr/bin:/sbin:/bin"
    if missing := {deb for name, deb in _PROGRAMS.items() if not shutil.which(name, path=path)}:
        pytest.fail(f"First run: apt-get install {' '.join(sorted(missing))}", pytrace=False)
    trial = subprocess.run(
        ["unshare", "--net", "--pid", "--fork", "--mount-proc", "true"], capture_output=True
    )
    if trial.returncode:
        pytest.skip(f"This root may not create namespaces: {trial.stderr.decode().strip()}")


def wait_until(condition, what):
    """Return the condition's first true value. `what` is a text, or a function that gives it."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Still waiting for {what() if callable(what) else what}")
        time.sleep(0.2)
    return value


class Command:
    """A command that runs on a machine, with its output in a log file."""

    def __init__(self, arguments, folder):
        # A file, not a pipe, which a daemon that the command starts would hold open.
        with tempfile.NamedTemporaryFile(dir=folder, suffix=".log", delete=False) as log:
            self._log, self._line = Path(log.name), arguments[-1]
            self._process = subprocess.Popen(
                arguments,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=_ENVIRONMENT,
                start_new_session=True,  # Else ssh would take over the terminal.
            )

    def __str__(self):
        return f"`{self._line}`, which has printed:\n{self.output[-6000:]}"

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    @property
    def running(self):
        return self._process.poll() is None

    def wait(self):
        wait_until(lambda: not self.running, self.__str__)
        return self._process.returncode

    def succeed(self):
        """Wait for the command, check that it has succeeded, and return its output."""
        assert self.wait() == 0, str(self)
        return self.output


class Machine:
    """A host, or without `laptop` the laptop itself, which has the checkout and the bridge."""

    def __init__(self, name, number, folder, laptop=None):
        self.name, self.address = name, f"{SUBNET}.{number}"
        self.disk, self.home = folder / name, folder / name / "home"
        self._laptop, self._unshare = laptop, None
        self._install()

    @property
    def is_on(self):
        return self._unshare is not None

    def boot(self):
        """Create the machine's namespaces, connect it to the network, and start sshd on a host."""
        role = "host" if self._laptop else "laptop"
        unshare = ["unshare", *_NAMESPACES, "--fork", "--kill-child", "--mount-proc"]
        arguments = [self.name, self.disk, _PACKAGES, CHECKOUT, role]
        self._unshare = subprocess.Popen(
            [*unshare, "bash", "-c", _BOOT, "boot", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=_ENVIRONMENT,
        )
        assert self._unshare.stdout.readline() == b"up\n", f"{self.name} did not boot"
        (self._init,) = psutil.Process(self._unshare.pid).children()
        if self._laptop:
            self._laptop._network(
                f"link add {self.name} up master eth0 type veth peer eth0 netns {self._init.pid}"
            )
        else:
            self._network("link add eth0 type bridge")
        # No default route: nothing but this subnet can be addressed.
        self._network(f"address add {self.address}/24 dev eth0", "link set eth0 up")
        if self._laptop:
            self.run(_SSHD)

    def power_off(self):
        """Kill the machine as a power cut would: its peers see no connection close."""
        if self._unshare is None:
            return
        try:
            if self._laptop and self._laptop.is_on:
                self._laptop._network(f"link delete {self.name}")
        finally:
            for init in psutil.Process(self._unshare.pid).children():
                init.send_signal(signal.SIGKILL)  # The kernel ends the rest of its namespace.
            self._unshare.communicate()
            self._unshare = None

    def cut_off(self):
        """Silently drop every packet to or from the machine, whose processes keep running."""
        self._laptop._network(f"link set {self.name} nomaster")

    def reconnect(self):
        self._laptop._network(f"link set {self.name} master eth0")

    def start(self, line):
        """Run a shell command in the laptop's checkout, or in a host's home as a login would."""
        prelude = "cd && . ~/.bashrc" if self._laptop else "cd /srv/checkout"
        enter = ["nsenter", f"--target={self._init.pid}", *_NAMESPACES]
        return Command([*enter, "bash", "-c", f"{prelude} && {line}"], self.disk / "logs")

    def run(self, line):
        return self.start(line).succeed()

    def _network(self, *commands):
        subprocess.run(
            ["nsenter", f"--target={self._init.pid}", "--net", "ip", "-batch", "-"],
            input="\n".join(commands).encode(),
            env=_ENVIRONMENT,
            check=True,
        )

    def _install(self):
        """Write the machine's disk: its accounts, its Python environment and its ssh keys."""
        exports = (f"export {name}={shlex.quote(value)}\n" for name, value in _ENVIRONMENT.items())
        files = {
            # ssh takes `~` from the account. Its uid is 0, since Python may lie in /root.
            "etc/passwd": f"{LOGIN}:*:0:0::{HOME}:/bin/bash\nsshd:*:99:99::/run/sshd:/bin/false\n",
            # As on Debian, the machine's name leads to loopback, where no peer can reach it.
            "etc/hosts": f"127.0.0.1 localhost\n127.0.1.1 {self.name}\n",
            "etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
            "home/.profile": "".join(exports),
            "home/.bashrc": "",
            # Without this file Ray asks cloud metadata addresses where it runs.
            "home/ray_bootstrap_config.yaml": "{}",
            # pip would have made this, had it installed Ray itself.
            "bin/ray": "#!/usr/bin/env python3\nfrom ray.scripts.scripts import main\nmain()\n",
        }
        folders = "bin etc home/.ssh tmp logs checkout site-packages venv/site-packages"
        for name in folders.split():
            (self.disk / name).mkdir(parents=True)
        for name, text in files.items():
            (self.disk / name).write_text(text)
        (self.disk / "bin/ray").chmod(0o755)
        (self.disk / "bin/python3").symlink_to(Path(sys.executable).resolve())
        for entry in os.listdir(_PACKAGES):
            if "raytrainer" not in entry:
                (self.disk / "site-packages" / entry).symlink_to(f"/srv/venv/site-packages/{entry}")
        key = self.home / ".ssh" / ("host_key" if self._laptop else "id_ed25519")
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        if self._laptop:
            public = (self._laptop.home / ".ssh/id_ed25519.pub").read_text()
            (self.home / ".ssh/authorized_keys").write_text(public)
