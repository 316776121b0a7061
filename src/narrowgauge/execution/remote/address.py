"""Reads the address that `--on` names, and works out how `ssh` must be called to reach it."""

import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from narrowgauge.errors import OptionError

# ssh puts the user and the host into a ProxyCommand, so they hold nothing that a shell would read.
_FORM = re.compile(
    r"(?i:ssh)://(?:(?P<user>\w[\w.@+-]*)@)?"
    r"(?:(?P<host>\w[\w.-]*)|\[(?P<ipv6>[0-9A-Fa-f:.]+(?:%[\w.-]+)?)\])"
    r"(?::(?P<port>[0-9]{1,5}))?(?P<python>/[^\x00-\x1f]*)?"
)

_NO_TERMINAL_OR_FORWARDING = ("-T", "-x", "-a")
# The user's config decides how to log in. These override its settings for what happens afterwards.
_OVERRIDES = {
    # A port that is already in use would end the login, and the link needs none.
    "ClearAllForwardings": "yes",
    # Each of these would replace our command, or take its input away.
    "RemoteCommand": "none",
    "SessionType": "default",
    "StdinNull": "no",
    "ForkAfterAuthentication": "no",
    # A LocalCommand shares ssh's input and output, which carry the frames.
    "PermitLocalCommand": "no",
    # QUIET would hide why a login failed. Higher levels bury it under the banner and debug lines.
    "LogLevel": "ERROR",
}
_UNKNOWN_OPTION = re.compile(r"command-line.*Bad configuration option: (\w+)")


@dataclass(frozen=True)
class SshSetup:
    """Holds what this machine's `ssh` needs for one address, given its version and its config."""

    options: tuple[str, ...]
    has_control_master: bool
    """Whether a shared connection is already open, through which ssh would go."""


@dataclass(frozen=True)
class Address:
    """The parsed value of --on."""

    text: str
    ssh_arguments: tuple[str, ...]
    """The arguments of `ssh` that name the destination."""
    python: str
    """A program name or a path on the device, where `~/` stands for the home folder."""

    @staticmethod
    def parse(given: object) -> "Address":
        text = str(given).strip()
        if re.match(r"\w+://[^/@]*:[^/]*@", text):
            raise OptionError(
                "--on takes no password. Leave it out: ssh asks for it, or uses a key."
            )
        if not (parts := _FORM.fullmatch(text)) or not 0 < int(parts["port"] or 22) < 2**16:
            is_bare = "://" not in text and _FORM.fullmatch(f"ssh://{text}")
            raise OptionError(
                f"Cannot read --on {text!r}. Write "
                + (f"ssh://{text}." if is_bare else "ssh://[user@]host[:port].")
            )
        user = ("-l", parts["user"]) if parts["user"] else ()
        port = ("-p", parts["port"]) if parts["port"] else ()
        path = (parts["python"] or "").rstrip("/")
        python = path[1:] if path.startswith("/~/") else path or "python3"
        return Address(text, (*user, *port, "--", parts["host"] or parts["ipv6"]), python)

    def __str__(self) -> str:
        return self.text

    def ssh_command(self, *options: str) -> str:
        """Spell an `ssh` command for this address as a user would type it, for messages."""
        return " ".join(["ssh", *options, *(word for word in self.ssh_arguments if word != "--")])

    def ssh_setup(self, seconds: float) -> SshSetup:
        """Ask `ssh` about its settings for this address, without connecting.

        Raises OSError if ssh does not start, and TimeoutExpired if it takes over `seconds`.
        """
        overrides = {name.lower(): f"-o{name}={value}" for name, value in _OVERRIDES.items()}
        # An older client refuses the options that it lacks, so its config cannot set them either.
        # IgnoreUnknown is no way round that, since it would replace the user's own list.
        while True:
            answer = self._ask_ssh([*overrides.values(), "-G"], seconds)
            unknown = _UNKNOWN_OPTION.search(answer.stderr)
            if not unknown or not overrides.pop(unknown[1].lower(), None):
                break
        settings = dict(line.partition(" ")[::2] for line in answer.stdout.splitlines())
        options = [*_NO_TERMINAL_OR_FORWARDING, *overrides.values()]
        if "controlpath" not in settings:
            return SshSetup(tuple(options), has_control_master=False)
        if settings.get("controlpersist") == "no":
            # Our own process would be the master, and ending it would end the user's other
            # sessions. It still goes through a master that is already there.
            options.append("-oControlMaster=no")
        check = self._ask_ssh([*options, "-O", "check"], seconds)
        return SshSetup(tuple(options), has_control_master=check.returncode == 0)

    def _ask_ssh(self, options: Sequence[str], seconds: float) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            ["ssh", *options, *self.ssh_arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=seconds,
        )
