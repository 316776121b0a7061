"""A device on loopback: a real OpenSSH server with its own keys, behind a link that can be cut."""

import getpass
import os
import shlex
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil

CACHE = Path(__file__).parents[2] / ".cache"
ARM_PYTHON = CACHE / "arm64/bin/python3"
OLD_PYTHON = CACHE / "old-python/bin/python3"
SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
BANNER = "Authorized users only"
RUNTIMES = ("numpy", "onnxruntime", "openvino", "ai_edge_litert", "flatbuffers")


def bare_python(folder, packages=RUNTIMES, before="", first=None):
    """This Python with nothing but those packages.

    `before` is a line of shell, and `first` a module that runs at its start.
    """
    site = folder / "site"
    site.mkdir(parents=True)
    for each in Path(np.__file__).parents[1].iterdir():
        if each.name.partition("-")[0].removesuffix(".libs") in packages:
            (site / each.name).symlink_to(each)
    if first:
        (site / "sitecustomize.py").symlink_to(first)
    python = f"{shlex.quote(str(Path(sys.executable).resolve()))} {'-s' if first else '-S'}"
    command = f'PYTHONPATH={shlex.quote(str(site))} exec {python} "$@"'
    return script(folder / "python3", f"{before}\n{command}")


def script(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"#!/bin/sh\n{text}\n")
    file.chmod(0o755)
    return file


class Device:
    """`environment` gives `ssh` a config in which the host `board` leads through the link."""

    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.link = Link(self.port)
        self.cache = folder / "home/.cache/narrowgauge/models"
        self.scratch = folder / "home/tmp"
        self.reset()
        bare_python(folder / "bin")
        for name in ("host_key", "user_key"):
            command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name]
            subprocess.run(command, check=True)
        self._configure()
        self.environment = {"PATH": f"{folder / 'client'}{os.pathsep}{os.environ['PATH']}"}
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)
        self._server = psutil.Popen([SSHD, "-D", "-f", folder / "sshd", "-E", folder / "log"])
        while not listens(self.port):
            assert self._server.poll() is None, (folder / "log").read_text()
            time.sleep(0.02)

    def _configure(self):
        folder, home = self.folder, self.folder / "home"
        (folder / "sshd").write_text(f"""
            ListenAddress 127.0.0.1:{self.port}
            HostKey {folder}/host_key
            AuthorizedKeysFile {folder}/user_key.pub
            AllowUsers {getpass.getuser()}
            PasswordAuthentication no
            KbdInteractiveAuthentication no
            StrictModes no
            PidFile none
            Banner {folder}/banner
            ForceCommand . {folder}/start-up; eval "exec $SSH_ORIGINAL_COMMAND"
            SetEnv HOME={home} TMPDIR={home}/tmp PATH={folder}/bin:/usr/bin:/bin DEVICE={folder}
        """)
        (folder / "banner").write_text(f"{BANNER}\n")
        (folder / "known_hosts").write_text(f"board {(folder / 'host_key.pub').read_text()}")
        (folder / "ssh").write_text(f"""
            Include {folder}/settings
            Host board
                Port {self.link.port}
            Host stranger
                HostKeyAlias stranger
            Host *
                HostName 127.0.0.1
                Port {self.port}
                HostKeyAlias board
                IdentityFile {folder}/user_key
                IdentitiesOnly yes
                UserKnownHostsFile {folder}/known_hosts
                StrictHostKeyChecking yes
                BatchMode yes
        """)
        script(folder / "client/ssh", f'exec {shutil.which("ssh")} -F {folder}/ssh "$@"')

    def reset(self):
        shutil.rmtree(self.folder / "home", ignore_errors=True)
        self.scratch.mkdir(parents=True)
        self.link.mend()
        self.set_ssh_config("")
        self.set_start_up_file("")

    def set_ssh_config(self, text):
        """Put these lines at the top of the user's SSH config, where they win over the others."""
        (self.folder / "settings").write_text(f"{text}\n")

    def set_start_up_file(self, text):
        """Have the device's shell run these lines before each command, as it would a .bashrc."""
        (self.folder / "start-up").write_text(f"{text}\n")

    def logins(self):
        """Count the logins that the server has accepted so far."""
        return (self.folder / "log").read_text().count("Accepted publickey")

    def processes(self):
        """Those that were started through it, wherever their parents went."""
        found = []
        for each in psutil.process_iter():
            with suppress(psutil.Error):
                found += [each] * (each.environ().get("DEVICE") == str(self.folder))
        return found

    def wait_until_idle(self, seconds=30):
        deadline = time.monotonic() + seconds
        while left := self.processes():
            assert time.monotonic() < deadline, [each.cmdline() for each in left]
            time.sleep(0.02)

    def close(self):
        self.link.close()
        self._server.terminate()
        self._server.wait()


class Link:
    """Relays TCP. At `cut_at` bytes to the device it is cut, and with `stays_down` for good."""

    def __init__(self, port):
        self._target, self._sockets = port, []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.mend()
        threading.Thread(target=self._accept, daemon=True).start()

    def mend(self, cut_at=None, stays_down=False):
        self.sent, self.cuts, self.is_down, self.is_silent = 0, 0, False, False
        self._cut_at, self._stays_down = cut_at, stays_down

    def cut(self):
        self.cuts, self.is_down, self._cut_at = self.cuts + 1, self._stays_down, None
        while self._sockets:
            with suppress(OSError), self._sockets.pop() as each:
                each.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.cut()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                if self.is_down:
                    client.close()
                    continue
                self.is_silent = False
                server = socket.create_connection(("127.0.0.1", self._target))
                self._sockets += [client, server]
                for pair in ((client, server, True), (server, client, False)):
                    pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._relay, args=pair, daemon=True).start()

    def _relay(self, source, sink, counts):
        with suppress(OSError):
            while data := source.recv(2**16):
                if self.is_silent:  # as when a cable is pulled, neither end is told
                    return
                self.sent += len(data) * counts
                if self._cut_at is not None and self.sent >= self._cut_at:
                    self.cut()
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as each:
        return each.getsockname()[1]


def listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


@contextmanager
def serving(folder):
    device = Device(folder)
    try:
        yield device
    finally:
        device.close()
