"""What "@apt", "@pip" and "@conda" mean on this machine, and how a sandbox is told."""

import ast
import json
import os
import platform
import shutil
import ssl
import sys
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from heldout.errors import InputError
from heldout_images import tools

KIT = "/.heldout"  # there during the set-up, and not in the image
_CERTIFICATE_VARIABLES = ["SSL_CERT_FILE", "PIP_CERT", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"]
_CERTIFICATE_VARIABLES += ["GIT_SSL_CAINFO", "CONDA_SSL_VERIFY", "MAMBA_SSL_VERIFY"]
_PIP_DEFAULTS = (
    "from pip._internal.models.index import PyPI as i; print(i.simple_url, i.file_storage_domain)"
)


@dataclass
class Access:
    allowed: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)  # by their paths in the kit
    lent: dict[str, str] = field(default_factory=dict)

    def admit(self, url: str) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or "@" in parts.netloc or "/t/" in parts.path:
            raise InputError(
                f"this machine's mirror on {parts.hostname} needs a password or is not HTTP, and "
                "a set-up script is given no secret. Name an open mirror in the recipe's network."
            )
        host = f"[{parts.hostname}]" if "[" in parts.netloc else parts.hostname
        self.allowed.append(f"{host}:{parts.port or (443 if parts.scheme == 'https' else 80)}")


def access(network: list[str]) -> Access:
    found = Access()
    for name in network:
        if expand := {"@apt": _apt, "@pip": _pip, "@conda": _conda}.get(name):
            expand(found)
        else:
            found.allowed.append(name.lower())
    found.allowed = sorted(set(found.allowed))
    if network and (bundle := ssl.get_default_verify_paths().cafile):
        text = Path(bundle).read_bytes()
        if b"PRIVATE KEY" in text:
            raise InputError(f"{bundle} holds a private key. Set $SSL_CERT_FILE to plain ones.")
        found.files["certificates.pem"] = text
        found.env |= dict.fromkeys(_CERTIFICATE_VARIABLES, f"{KIT}/certificates.pem")
    return found


def _apt(found: Access) -> None:
    release = platform.freedesktop_os_release().get("VERSION_CODENAME", "")
    ask = ["indextargets", "--no-release-info", "--format", "$(REPO_URI) $(RELEASE) $(COMPONENT)"]
    listed = tools.call(["apt-get", *ask], "list this machine's apt sources").splitlines()
    rows = [row for row in map(str.split, sorted(set(listed))) if len(row) == 3]
    suites = {release + end for end in ("", "-updates", "-security")}
    # Other vendors' sources need keys that the image lacks.
    if not (rows := [row for row in rows if row[1] in suites]):
        raise InputError(f"this machine has no apt source for {release!r}. Add Debian's.")
    for url, _, _ in rows:
        found.admit(url)
    found.files["sources.list"] = "".join(f"deb {' '.join(row)}\n" for row in rows).encode()
    settings = {
        "Dir::Etc::SourceList": f"{KIT}/sources.list",
        "Dir::State::Lists": f"{KIT}/lists",
        "Dir::Cache": KIT,
        "Acquire::https::CaInfo": f"{KIT}/certificates.pem",
        "Acquire::Languages": "none",
        "APT::Sandbox::User": "root",
        "APT::Get::Assume-Yes": "true",
        "Dpkg::Use-Pty": "false",
        "Dpkg::Options::": "--force-unsafe-io",
    }
    found.files["apt.conf"] = "".join(f'{k} "{v}";\n' for k, v in settings.items()).encode()
    found.files |= {"lists/partial/.keep": b"", "archives/partial/.keep": b""}
    found.env |= {"APT_CONFIG": f"{KIT}/apt.conf", "DEBIAN_FRONTEND": "noninteractive"}


def _pip(found: Access) -> None:
    purpose = "read this machine's pip settings"
    settings: dict[str, list[str]] = {}
    lines = tools.call([sys.executable, "-P", "-m", "pip", "config", "list"], purpose).splitlines()
    for section in ("global.", "install.", ":env:."):
        pairs = (
            line.removeprefix(section).split("=", 1) for line in lines if line.startswith(section)
        )
        settings |= {name: ast.literal_eval(value).split() for name, value in pairs}
    default, storage = tools.call([sys.executable, "-P", "-c", _PIP_DEFAULTS], purpose).split()
    extra = [url for url in settings.get("extra-index-url", []) if url.startswith("http")]
    index = settings.get("index-url", [default])[0]
    for url in (index, *extra):
        found.admit(url)
        if urlsplit(url).hostname == urlsplit(default).hostname:
            found.admit(f"https://{storage}")
    folders = [place for place in settings.get("find-links", []) if os.path.isdir(place)]
    found.lent |= {f"{KIT}/wheels/{n}": os.path.realpath(f) for n, f in enumerate(folders)}
    found.env |= {
        "PIP_INDEX_URL": index,
        "UV_DEFAULT_INDEX": index,
        "PIP_EXTRA_INDEX_URL": " ".join(extra),
        "PIP_FIND_LINKS": " ".join(found.lent),
        "PIP_BREAK_SYSTEM_PACKAGES": "1",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "PIP_CACHE_DIR": f"{KIT}/pip",
        "PIP_ROOT_USER_ACTION": "ignore",
    }


def _conda(found: Access) -> None:
    program = shutil.which("micromamba", path=tools.search_path())
    if program is None:
        raise InputError('the recipe\'s "@conda" needs micromamba. Put it on PATH.')
    said = tools.call([program, "config", "list", "--json", "--all"], "read conda's settings")
    settings = json.loads(said)
    alias, channels = settings["channel_alias"], settings.get("channels") or ["conda-forge"]
    for url in (alias, *(channel for channel in channels if "://" in channel)):
        found.admit(url)
    found.files["bin/micromamba"] = Path(program).read_bytes()
    found.env |= {
        "CONDA_CHANNEL_ALIAS": alias,
        "CONDA_CHANNELS": ",".join(channels),
        "CONDA_PKGS_DIRS": f"{KIT}/conda",
        "MAMBA_ROOT_PREFIX": "/opt/micromamba",
    }
