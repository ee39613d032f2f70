import json

from playbooks.passes.kind import PassKind, workload_run


def _read(folder, tables):
    rows = [row for path in folder.glob("heap-*.json") for row in json.loads(path.read_bytes())]
    for frame, (file, line, count, size) in enumerate(rows, 1):
        tables.add("frames", frame=frame, file=file, line=line, function="allocate")
        tables.add("heap_blocks", stack=frame, count=count, bytes=size)


HEAP = PassKind(
    lambda context, folder: {"runs": [workload_run(context, folder)]},
    _read,
    probes=["heap"],
    is_extra=True,
)
