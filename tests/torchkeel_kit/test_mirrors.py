"""A mirror that works for the user's pip, uv or conda works for the kit, and no other is asked."""

import contextlib
import io
import json
import os
import shutil
import ssl
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
import trustme

from mirror import LOGIN, new_user, serving
from projects import REPOSITORY
from torchkeel_kit import cache, conda, vendor
from torchkeel_kit.build import frontend
from torchkeel_kit.matrix import conda_forge, pypi

pytestmark = pytest.mark.lengthy

PIP_CONF, UV_TOML = ".config/pip/pip.conf", ".config/uv/uv.toml"
# By name: the server's quirks, and the user's variables and files.
INDEXES = {
    "a redirect": (["redirect"], {"PIP_INDEX_URL": "{url}"}),
    "one 503": (["503"], {"PIP_INDEX_URL": "{url}"}),
    "a slow page": (["slow"], {"PIP_INDEX_URL": "{url}"}),
    "a login": (["login"], {PIP_CONF: "[global]\nindex-url = {login}"}),
    "PIP_CERT": (["tls"], {"PIP_INDEX_URL": "{url}", "PIP_CERT": "{home}/ca.pem"}),
    "a self-signed one": (["self-signed"], {"PIP_INDEX_URL": "{url}", "PIP_CERT": "{home}/ca.pem"}),
    "trusted-host": (["tls"], {PIP_CONF: "[global]\nindex-url = {url}\ntrusted-host = 127.0.0.1"}),
    "proxy": (["proxy"], {"NO_PROXY": "", PIP_CONF: "[global]\nindex-url = {url}\nproxy = {url}"}),
    "find-links": ([], {PIP_CONF: "[install]\nno-index = yes\nfind-links = {url}/library/"}),
    "a folder": ([], {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "{home}/site/library {home}/gone"}),
    "extra-index-url": ([], {"PIP_INDEX_URL": "{url}/none", "PIP_EXTRA_INDEX_URL": "{url}"}),
    "one is down": (
        [],
        {"PIP_INDEX_URL": "{url}", "PIP_EXTRA_INDEX_URL": "{url}/down", "PIP_RETRIES": "0"},
    ),
    "no ranges, for pip": (["no ranges"], {"PIP_INDEX_URL": "{url}"}),
    "no ranges, for uv": (["no ranges"], {"UV_DEFAULT_INDEX": "{url}"}),
    "a named index": ([], {"UV_DEFAULT_INDEX": "mirror={url}"}),
    "a login by name": (
        ["login"],
        {
            "UV_DEFAULT_INDEX": "mirror={url}",
            "UV_INDEX_MIRROR_USERNAME": LOGIN.split(":")[0],
            "UV_INDEX_MIRROR_PASSWORD": LOGIN.split(":")[1],
        },
    ),
    "uv.toml": (
        [],
        {
            UV_TOML: '[[index]]\nurl = "{url}"\ndefault = true',
            PIP_CONF: "[global]\nindex-url = {url}/none",
        },
    ),
    "the project's uv.toml": ([], {"uv.toml": 'index-url = "{url}"'}),
}
# With these, the headers come out of a whole download.
WHOLE = {
    "a self-signed one",
    "one is down",
    "no ranges, for pip",
    "no ranges, for uv",
    "a login by name",
}
CHANNELS = {
    "a redirect": (["redirect"], {"KEEL_CONDA_CHANNEL": "{url}/conda-forge"}),
    "one 503": (["503"], {"KEEL_CONDA_CHANNEL": "{url}/conda-forge"}),
    "channel_alias": (["login"], {".condarc": "channel_alias: {login}"}),
    "custom_channels": ([], {".condarc": "custom_channels:\n  conda-forge: {url}"}),
    "channels": ([], {".config/conda/condarc": "channels: [defaults, '{url}/conda-forge/']"}),
    "mamba's": ([], {".mambarc": "mirrored_channels:\n  conda-forge: ['{url}/conda-forge']"}),
    "a certificate": (["tls"], {".condarc": "channel_alias: {url}\nssl_verify: {home}/ca.pem"}),
    "no check": (["tls"], {".condarc": "channel_alias: {url}\nssl_verify: false"}),
    "proxy_servers": (
        ["proxy"],
        {"NO_PROXY": "", ".condarc": "channel_alias: {url}\nproxy_servers:\n  http: {url}"},
    ),
}


def certificates(home, quirks):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    if "tls" in quirks:
        authority = trustme.CA()
        authority.cert_pem.write_to_path(home / "ca.pem")
        authority.issue_cert("127.0.0.1").configure_cert(context)
        return context
    if "self-signed" in quirks:
        request = (
            "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=mirror -keyout key -out ca.pem"
        )
        subprocess.run([*request.split(), "-addext", "subjectAltName=IP:127.0.0.1"], check=True)
        context.load_cert_chain(home / "ca.pem", home / "key")
        return context
    return None


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Starts a mirror of tmp_path/site, and gives a new user the settings for it."""

    def start(quirks, settings):
        tls = certificates(tmp_path, quirks)
        server = stack.enter_context(serving(tmp_path / "site", *quirks, tls=tls))
        words = {"url": server.url, "login": server.url.replace("//", f"//{LOGIN}@")}
        for name, text in settings.items():
            if name.isupper():
                monkeypatch.setenv(name, text.format(**words, home=tmp_path))
            else:
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_text(text.format(**words, home=tmp_path))
        return server

    with new_user(tmp_path, monkeypatch), contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def pin(tmp_path):
    """That of the headers in a wheel, which the site has."""
    (tmp_path / "site/library").mkdir(parents=True)
    with zipfile.ZipFile(tmp_path / "site/library/library-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("include/lib/lib.h", "// 1.0")
        wheel.writestr("huge.so", bytes(9 << 20))
        info = "library-1.0.dist-info"
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: library\nVersion: 1.0\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "".join(f"{name},,\n" for name in wheel.namelist()))
        wheel.extract("include/lib/lib.h", tmp_path)
    digest = vendor.digest(tmp_path / "include", ("lib",))
    return vendor.Pin("library", "1.0", "include", ("lib",), "lib/lib.h", digest, wheel="library")


@pytest.mark.parametrize("case", INDEXES)
def test_headers_build_tools_and_the_matrix_come_from_the_users_index(tmp_path, pin, mirror, case):
    server = mirror(*INDEXES[case])
    headers = vendor.resolve(pin, tmp_path)
    assert (headers.include / pin.probe).read_text() == "// 1.0"
    assert case in WHOLE or server.sent < 1 << 20
    # The origin is what a manifest records.
    assert headers.origin == "download"

    pypi.create(tmp_path / "cell", "{}.{}".format(*sys.version_info))
    pypi.install(tmp_path / "cell", ["library"])
    for prefix in (tmp_path / "cell", frontend.environment(["library"])):
        assert any(prefix.glob("lib/python3.*/site-packages/huge.so"))


def publish_conda(site, name, files):
    index = {"name": name, "version": "1.0", "build": "0", "build_number": 0, "depends": []}
    paths = [{"_path": path, "path_type": "hardlink"} for path in files]
    info = {"index.json": index, "paths.json": {"paths": paths, "paths_version": 1}}
    for subdir in ("linux-64", "noarch"):
        (site / subdir).mkdir(parents=True)
        (site / subdir / "repodata.json").write_text('{"packages": {}}')
    with tarfile.open(site / "linux-64" / f"{name}-1.0-0.tar.bz2", "w:bz2") as package:
        for path, text in {
            **files,
            **{f"info/{k}": json.dumps(v) for k, v in info.items()},
        }.items():
            member = tarfile.TarInfo(path)
            member.size = len(text)
            package.addfile(member, io.BytesIO(text.encode()))
    listed = {f"{name}-1.0-0.tar.bz2": {**index, "subdir": "linux-64"}}
    (site / "linux-64/repodata.json").write_text(json.dumps({"packages": listed}))


@pytest.mark.parametrize("case", CHANNELS)
def test_toolchains_and_the_matrix_come_from_the_users_channel(tmp_path, mirror, case):
    publish_conda(tmp_path / "site/conda-forge", "tool", {"bin/tool": "ours"})
    mirror(*CHANNELS[case])
    conda.create(tmp_path / "toolchain", ["tool"], dependencies=False)
    conda_forge.install(tmp_path / "cell", ["tool"])
    for prefix in ("toolchain", "cell"):
        assert (tmp_path / prefix / "bin/tool").read_text() == "ours"


@pytest.fixture
def real_cache():
    """The user's, with what ci/pixi installs."""
    subprocess.run([REPOSITORY / "ci/pixi", "--version"], env=without_pixi(), check=True)
    return cache.root()


def without_pixi():
    return {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"}


@pytest.mark.parametrize("case", ["a redirect", "channel_alias", "a certificate"])
def test_ci_pixi_installs_an_environment_from_the_users_channel(tmp_path, real_cache, mirror, case):
    publish_conda(tmp_path / "site/conda-forge", "tool", {"bin/tool": "ours"})
    mirror(*CHANNELS[case])
    clone = tmp_path / "clone"
    shutil.copytree(REPOSITORY / "ci", clone / "ci")
    (clone / "src").symlink_to(REPOSITORY / "src")
    workspace = '[workspace]\nchannels = ["conda-forge"]\nplatforms = ["linux-64"]\n'
    (clone / "pixi.toml").write_text(f'{workspace}[dependencies]\ntool = "*"\n')
    variables = {**without_pixi(), "KEEL_CACHE": str(real_cache)}
    subprocess.run(["ci/pixi", "install"], cwd=clone, env=variables, check=True)
    assert (clone / ".pixi/envs/default/bin/tool").read_text() == "ours"
    assert LOGIN not in (clone / "pixi.lock").read_text()
