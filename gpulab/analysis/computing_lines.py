"""The lines of a program without a GPU that do little but run PyTorch's operators.

Outside a module, the sampler cannot tell `x @ w` from other code in C. torch.profiler can.
"""

from collections import Counter

from gpulab.analysis.scope import while_measuring
from gpulab.analysis.sources import Sources
from gpulab.session.session import Session, once_per_session

Line = tuple[str | None, int | None]
MOSTLY = 0.8
TIMES = "SELECT stack, sum(duration_ns) AS ns FROM {} GROUP BY stack"


@once_per_session
def computing_lines(session: Session) -> set[Line]:
    schema = session.pass_with("operators")
    if session.work.lanes or not schema or schema == session.pass_for("samples"):
        return set()
    sources, total, in_operators = Sources(session, schema), Counter[Line](), Counter[Line]()
    for row in session.query(TIMES.format(while_measuring(f"{schema}.samples", schema))):
        if line := line_of(sources, row["stack"]):
            total[line] += row["ns"]
            if sources.frames[row["stack"]]["function"].startswith("aten::"):
                in_operators[line] += row["ns"]
    return {line for line, ns in in_operators.items() if ns >= MOSTLY * total[line]}


def line_of(sources: Sources, stack: int | None) -> Line | None:
    place = sources.line(stack)
    return (place["file"], place["line"]) if place else None
