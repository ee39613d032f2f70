"""Where the project's folders are."""

from pathlib import Path


def project_root() -> Path:
    """The folder that holds Pulumi.yaml, tasks.py, native/ and workloads/."""
    return Path(__file__).resolve().parent.parent


def read_sources(folder: str, *patterns: str) -> dict[str, str]:
    """Text files of the project, by their path inside `folder`, ready to send to a host."""
    root = project_root() / folder
    paths = sorted(path for pattern in patterns for path in root.glob(pattern))
    return {path.relative_to(root).as_posix(): path.read_text(encoding="utf-8") for path in paths}
