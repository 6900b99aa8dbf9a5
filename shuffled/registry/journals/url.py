"""The address of a database, which shows no password."""

import urllib.parse

_SCHEMES = ("postgresql", "postgres")


class DatabaseUrl:
    """This class holds the URL of a database, and shows it without its password."""

    def __init__(self, text: str) -> None:
        """No error repeats the text. One that is misread could show a part of the password."""
        try:
            parts = urllib.parse.urlsplit(text)
            hosts = parts.netloc.rpartition("@")[2]
            for host in hosts.split(","):
                _ = urllib.parse.urlsplit(f"//{host}").port
            urllib.parse.parse_qs(parts.query, strict_parsing=bool(parts.query))
        except ValueError:
            parts = None
        if (
            parts is None
            or parts.scheme not in _SCHEMES
            or text.count("@") > ("@" in parts.netloc)
            or "=" in hosts + parts.path  # options without their "?"
            or ("," in hosts and "" in hosts.split(","))
        ):
            raise ValueError(
                "--journal must be postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with special "
                "characters percent-encoded, such as %40 for @"
            )
        self.with_password = text
        self._shown = f"postgresql://{hosts}{parts.path}"

    def __repr__(self) -> str:
        return self._shown
