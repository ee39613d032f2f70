"""Reading a page in the browser, and sessions that have much to link and fold."""

import functools

from gpulab.analysis.summary import summarise
from gpulab.report.page import render
from tests.support.scenes import MS, US, launch, span
from tests.support.sessions import session_from

ADD = "void at::apply<{}, at::AddFunctor<float>>(int)"
SOURCE = ["def forward(x):", "    y = x @ w", "    # <b>then</b>", "    return y + x", "", "done()"]


def html_of(session, **changed):
    """The report, with these keys of its summary replaced."""
    return render(session, summarise(session) | changed)


def rows(page, section):
    found = page.locator(f"#{section} .scroller > table > tbody > tr:visible").all_inner_texts()
    return [" ".join(row.split()) for row in found]


def frames(page, which="button"):
    return page.eval_on_selector_all(f"#flame .frames {which}", "all => all.map(b => b.ariaLabel)")


def picked(page, section="timeline"):
    """The first line of what a picture says of the thing that was picked."""
    return page.locator(f"#{section} .picked div").first.text_content()


def follow(page, within, text):
    """Click a link to a place in the same page, and wait until the page has gone there."""
    page.evaluate("window.gone = new Promise(go => addEventListener('hashchange', go)), null")
    page.locator(within).get_by_role("link", name=text, exact=True).first.click()
    page.evaluate("window.gone")


def finding(name="blocking-sync", **more):
    texts = {"id": name, "title": "The CPU waits", "evidence": "", "advice": "Wait less."}
    return texts | {"most_saved_ns": 5 * MS, "source": None} | more


@functools.cache
def model_session():
    """Two steps of 10 ms. In a module, line 2 runs gemm, and line 4 two kernels that read alike."""

    def fill(tables):
        for frame, caller, file, function, line in [
            (1, None, "/project/train.py", "main", 30),
            (2, 1, "", "nn.Module: Block_0", None),
            (3, 2, "/project/model.py", "forward", 2),
            (4, 2, "/project/model.py", "forward", 4),
            (5, 3, "", "aten::mm", None),
        ]:
            tables.add(
                "frames", frame=frame, caller=caller, file=file, function=function, line=line
            )
        for line, text in enumerate(SOURCE, 1):
            tables.add("source_lines", file="/project/model.py", line=line, text=text)
        for step in range(2):
            at = step * 10 * MS
            tables.add("ranges", name=f"ProfilerStep#{step}", **span(at, 10 * MS))
            tables.add("operators", name="aten::mm", self_ns=MS, **span(at + MS // 2, MS))
            launch(tables, 10 * step, "gemm", at + MS, 4 * MS, stack=5)
            launch(tables, 10 * step + 1, ADD.format(2), at + 6 * MS, 2 * MS, stack=4)
            launch(tables, 10 * step + 2, ADD.format(4), at + 8 * MS, MS, stack=4)

    return session_from(torch=fill)


@functools.cache
def ranks_session(count=8, slow=5, threads=2):
    """Three steps of 10 ms on each rank, whose second thread is autograd's."""

    def fill(tables):
        for rank in range(count):
            own = {"process": rank, "device": rank}
            tables.add("processes", process=rank, rank=rank, capture="all")
            tables.add("threads", process=rank, thread=2, name="thread 2 (pt_autograd_0)")
            for step in range(3):
                at, work = step * 10 * MS, (6 if rank == slow else 2) * MS
                tables.add("ranges", name=f"ProfilerStep#{step}", **span(at, 10 * MS, **own))
                launch(tables, 100 * step, "forward", at + MS, MS, **own)
                launch(tables, 100 * step + 1, "backward", at + 2 * MS, work, thread=2, **own)
                begins, waits = at + 2 * MS + work, 7 * MS - work
                launch(tables, 100 * step + 2, "ncclAllReduce", begins, waits, thread=2, **own)
                for n in range(3, threads + 1):
                    launch(tables, 100 * step + n, "other", at + n * US, US, thread=n, **own)

    return session_from(torch=fill)
