"""Headless Chromium that can reach nothing but loopback, and axe-core to run in it.

    with chromium() as browser, Tab(browser, served.console_link()) as tab:
        tab.go("/console/runs/1")  # `tab.page` is Playwright's
        assert tab.complaints == tab.serious_findings() == []

Pages keep their content security policy, under which `wait_for_function` fails. Use `expect`.
"""

import base64
import functools
import hashlib
import os
import shutil
import tarfile
from contextlib import closing, contextmanager
from urllib.parse import urljoin

from playwright.sync_api import sync_playwright

from heldout_images import tools

AXE = "axe-core@4.14.1"
AXE_SHA512 = (
    "FHfa+lmNjQZfJz1q8wKqIDwC6DExcHt/pkjNQb09a3NPjCKg2rhu5qb2S4r76ASyFNNtuFooJpZe37OgudVGtQ=="
)
_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def _program():
    """Chromium and its environment: from PATH, or else Debian's, unpacked in the cache."""
    if found := shutil.which("chromium") or shutil.which("chromium-browser"):
        return found, dict(os.environ)
    root = tools.debian(["chromium", "chromium-common", "fonts-dejavu-core"])
    # Debian's launcher and font settings name the host's folders.
    fonts = f"""<fontconfig>
        <dir>{root}/usr/share/fonts</dir> <cachedir prefix="xdg">fontconfig</cachedir>
        <alias><family>monospace</family><prefer><family>DejaVu Sans Mono</family></prefer></alias>
    </fontconfig>"""
    settings = tools.cached(
        tools.entry_name("fonts", fonts), lambda folder: (folder / "fonts.conf").write_text(fonts)
    )
    libraries = [*root.glob("usr/lib/*-linux-*"), *root.glob("usr/lib/*-linux-*/pulseaudio")]
    return root / "usr/lib/chromium/chromium", os.environ | {
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
        "FONTCONFIG_FILE": str(settings / "fonts.conf"),
    }


@contextmanager
def chromium():
    """Playwright runs an event loop in this thread meanwhile, so keep it to one test module."""
    program, env = _program()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_OFFLINE, env=env)
        with closing(browser):
            yield browser


@functools.cache
def _axe():
    def fill(folder):
        tools.call(["npm", "pack", "--ignore-scripts", AXE], f"fetch {AXE}", cwd=folder)
        (package,) = folder.glob("*.tgz")
        digest = base64.b64encode(hashlib.sha512(package.read_bytes()).digest()).decode()
        assert digest == AXE_SHA512, f"{AXE} is not the package that was pinned"
        with tarfile.open(package) as archive:
            (folder / "axe.js").write_bytes(archive.extractfile("package/axe.min.js").read())
        package.unlink()

    return (tools.cached(tools.entry_name("axe", AXE_SHA512), fill) / "axe.js").read_text()


class Tab:
    """A page with cookies of its own, opened at `link`. `options` are those of a browser context.

    `complaints` gathers dialogs, errors of scripts and of the policy, and requests to elsewhere.
    """

    def __init__(self, browser, link, width=1440, scheme="light", **options):
        self._origin, self.complaints = urljoin(link, "/"), []
        size = {"width": width, "height": 900}
        self.context = browser.new_context(viewport=size, color_scheme=scheme, **options)
        self.page = self.context.new_page()
        self.page.on("dialog", self._dialog)
        self.page.on("console", self._logged)
        self.page.on("pageerror", lambda error: self.complaints.append(f"script: {error}"))
        self.context.on("request", self._requested)
        self.page.goto(link)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.context.close()

    def _dialog(self, dialog):
        self.complaints.append(f"dialog: {dialog.message}")
        dialog.dismiss()

    def _logged(self, message):
        if message.type == "error":
            self.complaints.append(f"console: {message.text}")

    def _requested(self, request):
        if not request.url.startswith(self._origin):
            self.complaints.append(f"request: {request.url}")

    def go(self, path):
        return self.page.goto(urljoin(self._origin, path))

    def scrolls_sideways(self):
        return self.page.evaluate("document.documentElement.scrollWidth > window.innerWidth")

    def serious_findings(self):
        """axe-core's serious and critical findings on the page as it stands."""
        if not self.page.evaluate("'axe' in window"):
            self.page.evaluate(_axe() + ";null")
        found = self.page.evaluate("axe.run({resultTypes: ['violations']}).then(r => r.violations)")
        return [
            f"{finding['id']}: {node['html'][:200]}: {node['failureSummary']}"
            for finding in found
            for node in finding["nodes"]
            if node["impact"] in ("serious", "critical")
        ]
