"""What `--on` names."""

import re
from dataclasses import dataclass

from narrowgauge.errors import OptionError

# ssh puts the user and the host into a ProxyCommand, so they hold nothing that a shell would read.
_FORM = re.compile(
    r"(?i:ssh)://(?:(?P<user>\w[\w.@+-]*)@)?"
    r"(?:(?P<host>\w[\w.-]*)|\[(?P<ipv6>[0-9A-Fa-f:.]+(?:%[\w.-]+)?)\])"
    r"(?::(?P<port>[0-9]{1,5}))?(?P<python>/[^\x00-\x1f]*)?"
)


@dataclass(frozen=True)
class Address:
    text: str
    ssh_arguments: tuple[str, ...]
    """Those that name the destination."""
    python: str

    @staticmethod
    def parse(given: object) -> "Address":
        text = str(given).strip()
        if re.match(r"\w+://[^/@]*:[^/]*@", text):
            raise OptionError(
                "--on takes no password. Leave it out: ssh asks for it, or uses a key."
            )
        if not (found := _FORM.fullmatch(text)) or not 0 < int(found["port"] or 22) < 2**16:
            is_bare = "://" not in text and _FORM.fullmatch(f"ssh://{text}")
            raise OptionError(
                f"Cannot read --on {text!r}. Write "
                + (f"ssh://{text}." if is_bare else "ssh://[user@]host[:port].")
            )
        user = ("-l", found["user"]) if found["user"] else ()
        port = ("-p", found["port"]) if found["port"] else ()
        path = (found["python"] or "").rstrip("/")
        # A command starts in the home folder.
        python = f".{path[2:]}" if path.startswith("/~/") else path or "python3"
        return Address(text, (*user, *port, "--", found["host"] or found["ipv6"]), python)

    def __str__(self) -> str:
        return self.text
