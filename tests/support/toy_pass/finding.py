from gpulab.analysis.findings.case import Finding, rule
from gpulab.analysis.sources import Sources


@rule("heap-grows", needs=["heap_blocks"])
def heap_grows(case):
    (worst,) = case.session.query("FROM heap_blocks ORDER BY bytes DESC LIMIT 1")
    line = Sources(case.session, case.session.pass_for("heap_blocks")).line(worst["stack"])
    return Finding(
        "The heap grows", "It does.", "Stop.", source=line, most_saved_bytes=worst["bytes"]
    )
