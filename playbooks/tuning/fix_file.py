"""The one file that applies some fixes. Trials run it, and users are given the same text."""

import re
from collections.abc import Collection

from gpulab.project import project_root
from playbooks.tuning.fixes import FIXES, INNERMOST

HEAD = '''"""Makes a PyTorch program faster: {names}.

Put this file beside your script, and import it right after torch. It needs only PyTorch.
"""
'''
IMPORT = re.compile(r"^(import \w+|from [\w.]+ import .+)\n", re.MULTILINE)


def source(names: Collection[str]) -> str:
    ordered = sorted(names, key=[*INNERMOST, *FIXES].index)
    base = (project_root() / "workloads/gpulab_hook/fixes/base.py").read_text()
    # Fixes can share a helper, which must run only once.
    parts = dict.fromkeys([base, *(part for name in ordered for part in FIXES[name].sources)])
    imports = {line for part in parts for line in IMPORT.findall(part) if "gpulab" not in line}
    bodies = (re.sub(r"\n{4,}", "\n\n\n", IMPORT.sub("", part)).strip() for part in parts)
    head = HEAD.format(names=", ".join(ordered))
    listed = "\n".join(sorted(imports, key=lambda line: ("torch" in line, line[0] == "f", line)))
    return f"{head}\n{listed}\n\n" + "\n\n\n".join(bodies) + "\n"
