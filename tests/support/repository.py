"""Real apt repositories of tiny packages, served on loopback: Ubuntu's, and NVIDIA's."""

import functools
import hashlib
import http.server
import platform
import subprocess
import threading

from gpulab.hosts import nsight

DRIVER = "libnvidia-compute-580"


def package(folder, name, version="1", files=(), depends=None):
    tree = folder / "trees" / f"{name}-{version}"
    control = f"Package: {name}\nVersion: {version}\nArchitecture: all\n"
    control += "Maintainer: Tests <tests@example.com>\nDescription: for tests\n"
    control += f"Depends: {depends}\n" if depends else ""
    for path, text in {"/DEBIAN/control": control, **dict(files)}.items():
        file = tree / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(0o755)
    deb = folder / f"{name}_{version}_all.deb"
    subprocess.run(["dpkg-deb", "-Znone", "--build", tree, deb], check=True, capture_output=True)
    with (folder / "Packages").open("a") as index:
        index.write(f"{control}Filename: ./{deb.name}\n")
        index.write(f"Size: {deb.stat().st_size}\nSHA256: {_sha256(deb)}\n\n")


def build(folder):
    """In `hazard`, nvtop and Nsight Compute depend on another build of the driver."""
    nvtop = {"/usr/bin/nvtop": "#!/bin/sh\necho nvtop\n"}
    gxx = {"/usr/bin/g++": '#!/bin/sh\nexec /usr/bin/g++.away "$@"\n'}
    systems, compute = nsight.tools_for("580.1", 9.0, platform.machine())
    for side, needs in [("usual", None), ("hazard", f"{DRIVER} (>= 2)")]:
        ubuntu = folder / side / "ubuntu"
        nvidia = folder / side / "ubuntu2404" / nsight.MACHINES[platform.machine()][0]
        package(ubuntu, "nvtop", files=nvtop, depends=needs)
        package(ubuntu, "g++", files=gxx)
        package(ubuntu, "libglib")
        package(ubuntu, DRIVER, "1")
        package(ubuntu, DRIVER, "2")
        package(nvidia, DRIVER, "3")
        package(nvidia, systems.package, files={systems.program: "#!/bin/sh\n"}, depends="libglib")
        package(nvidia, compute.package, files={compute.program: "#!/bin/sh\n"}, depends=needs)
        _sign(nvidia, folder / "g")
    subprocess.run(["gpgconf", "--homedir", folder / "g", "--kill", "all"], check=True)


def serve(folder):
    class Quiet(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    handler = functools.partial(Quiet, directory=folder)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def _sign(repository, keys):
    gpg = ["gpg", "--homedir", keys, "--batch", "--quiet", "--passphrase", ""]
    if not keys.exists():
        keys.mkdir(0o700)
        subprocess.run([*gpg, "--quick-generate-key", "tests@example.com", "ed25519"], check=True)
    index = repository / "Packages"
    release = f"Date: Mon, 01 Jan 2024 00:00:00 UTC\nSHA256:\n {_sha256(index)} "
    release += f"{index.stat().st_size} Packages\n"
    signed = [*gpg, "--output", repository / "InRelease", "--clearsign"]
    subprocess.run(signed, input=release.encode(), check=True)
    subprocess.run([*gpg, "--output", repository / "3bf863cc.pub", "-a", "--export"], check=True)


def _sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()
