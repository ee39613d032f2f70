"""The pages in a real browser."""

import re
from pathlib import Path

import pytest

from gpulab import open_session
from gpulab.analysis.summary import summarise
from gpulab.report.comparison import print_comparison
from gpulab.report.page import render
from gpulab.report.terminal import print_summary
from gpulab.session.manifest import Plan, Workload
from playbooks import sweep
from playbooks.compare import compare
from tests.support.pages import frames, html_of, rows
from tests.support.scenes import MS, full_session, launch, span
from tests.support.sessions import FIXTURES, session_from
from tests.support.stories import story
from tests.support.timed_sessions import steps, stored, traced

HOSTILE = "</script></td><img src=x onerror=alert(1)><!--\"'`<b>`{{7*7}}\u2028[bold]\x1b[2J"


@pytest.fixture(scope="module")
def full_page():
    return html_of(full_session())


def sections(page):
    return [
        link.removeprefix("#")
        for link in page.eval_on_selector_all("nav a", "all => all.map(a => a.hash)")
    ]


@story
def shown(record, browse, full_page):
    """What the page of a session with every pass shows, before and after a hover and a click."""
    page = browse(full_page)
    tables = ("kernels", "ranges", "waits", "operators")
    record.rows = {section: rows(page, section) for section in tables}
    record.text = {
        at: page.inner_text(at) for at in ("header", "#kernels", "#telemetry", "#session")
    }
    record.charts = page.locator("#telemetry figcaption").all_inner_texts()
    record.memory_chart = page.text_content("#memory svg")

    page.locator("#roofline circle").first.hover()
    record.roofline_tooltip = page.inner_text("#tooltip")
    page.click("#kernels summary")
    record.opened_kernel = page.inner_text("#kernels")


def test_kernels_have_the_traces_times_and_ncus_counters(shown):
    assert shown.rows["kernels"] == [
        "gemm 75% 3 ms 1 3 ms 12% 70% 20%",
        "relu 25% 1 ms 2 500 µs \N{EN DASH} \N{EN DASH} \N{EN DASH}",
    ]
    assert "stand for 75% of kernel time" in shown.text["#kernels"]


def test_ranges_have_their_own_time_and_the_gpus(shown):
    assert shown.rows["ranges"] == [
        "step 17.3 ms 1 17.3 ms 17.3 ms 4 ms",
        "activate 2 ms 1 2 ms 2 ms 1 ms",
    ]


def test_waits_come_from_the_nsys_pass(shown):
    assert [row.split()[0] for row in shown.rows["waits"]] == ["cudaMalloc", "pthread_cond_wait"]


def test_operators_and_memory_come_from_the_torch_pass(shown):
    assert shown.rows["operators"][0].startswith("aten::mm float[8, 512] 100%")
    assert "2 GB" in shown.memory_chart


def test_telemetry_comes_from_the_baseline(shown):
    assert "sw_power_cap in 20% of the samples" in shown.text["#telemetry"]
    assert shown.charts == ["GPU utilisation", "Power", "Host CPUs"]


def test_an_incomplete_pass_is_named_at_the_top(shown):
    assert "The ncu pass is incomplete. It ran out of time." in shown.text["header"]


def test_a_file_that_is_not_safe_to_share_is_named(shown):
    assert "not safe to share: nsys/report.nsys-rep" in shown.text["#session"]


def test_a_point_of_the_roofline_tells_its_figures(shown):
    assert "20 TFLOP/s at 60 FLOP a byte" in shown.roofline_tooltip


def test_a_kernel_opens_to_ncus_advice(shown):
    assert "up to 40% of this kernel's time. Use more blocks." in shown.opened_kernel


def test_tables_sort_and_filter(browse, full_page):
    page = browse(full_page)

    def names_after_sorting_by(heading):
        page.locator("#kernels thead").get_by_role("button", name=heading).press("Enter")
        return [row.split()[0] for row in rows(page, "kernels")]

    assert names_after_sorting_by("Count") == ["relu", "gemm"]
    assert names_after_sorting_by("Mean each") == ["gemm", "relu"]  # 3 ms before 500 µs
    assert names_after_sorting_by("Mean each") == ["relu", "gemm"]
    assert (
        names_after_sorting_by("Compute") == names_after_sorting_by("Compute") == ["gemm", "relu"]
    )
    page.fill("#kernels input", "REL")
    assert [row.split()[0] for row in rows(page, "kernels")] == ["relu"]


def test_the_flame_graph_folds_searches_and_zooms(browse, full_page):
    page = browse(full_page)
    assert [frame.split(",")[0] for frame in frames(page)] == [
        "All",
        "main",
        "forward",
        "gemm",
        "relu",
    ]

    page.check("[name=framework]")
    page.check("[name=lines]")
    assert {"_call_impl:1500, 4 ms, 100% of all", "forward:9, 1 ms, 25% of all"} < {*frames(page)}

    page.fill(".flame input", "model.py")
    assert page.inner_text(".flame output") == "Matches: 4 ms, 100% of all"
    assert page.locator(".frames .match").count() == 2

    page.focus(".frames button")
    for key in ["ArrowDown", "ArrowDown", "ArrowDown", "ArrowRight", "Enter"]:
        page.keyboard.press(key)
    relu = page.locator(".frames").get_by_role("button", name="relu")
    assert relu.bounding_box()["width"] == page.locator("#flame .frames").bounding_box()["width"]
    assert not [frame for frame in frames(page) if "gemm" in frame]
    page.keyboard.press("Escape")
    assert "gemm, 3 ms, 75% of all" in frames(page)


def test_the_timeline_opens_on_the_median_step_and_shows_its_gaps(browse, full_page):
    page = browse(full_page)
    canvas = page.locator("canvas")
    box = canvas.bounding_box()

    def pointed_at(share, rows_from_below):
        x, y = 104 + share * (box["width"] - 112), box["height"] + 8 - 24 * rows_from_below
        canvas.hover(position={"x": x, "y": y})
        return page.inner_text("#tooltip").splitlines()

    assert page.inner_text(".timeline output") == "Showing 12 ms of 52 ms"
    assert pointed_at(2 / 12, 2) == ["gemm", "3 ms, at 1 ms", "model.py:7 forward"]
    assert pointed_at(5 / 12, 1) == ["Idle", "1.5 ms, at 4 ms"]

    before = canvas.evaluate("canvas => canvas.toDataURL()")
    canvas.press("+")
    assert page.inner_text(".timeline output") == "Showing 6 ms of 52 ms"
    assert canvas.evaluate("canvas => canvas.toDataURL()") != before


def test_a_narrow_dark_page_fits_and_prints(browse, full_page):
    page = browse(full_page)
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)

    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")

    assert page.evaluate(background) != light
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.emulate_media(media="print")
    assert page.evaluate(background) == "rgb(255, 255, 255)"
    assert not page.is_visible("nav")


def test_names_stay_text_on_the_page_and_in_the_terminal(browse, capsys):
    session = full_session(HOSTILE)
    summary = summarise(session)

    page = browse(render(session, summary))
    print_summary(summary)

    page.locator("#flame .frames button").last.hover()
    assert f"relu{HOSTILE}" in page.text_content("#tooltip")
    assert f"gemm{HOSTILE}" in page.text_content("#kernels")
    assert page.text_content("h1") == f"python train.py{HOSTILE}"
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
    assert sections(page)[-1] == "session"
    printed = capsys.readouterr().out
    assert "[bold]" in printed
    assert "\x1b" not in printed


def test_a_comparison_draws_the_difference_and_names_stay_text(tmp_path, browse, capsys):
    def side(name, ms):
        trace = traced(1, [("/net.py", 1, HOSTILE, ms)])
        return stored(tmp_path / name, {"command": HOSTILE + name}, trace=trace, baseline=steps(ms))

    result = compare(side("a", 10), side("b", 30), out=str(tmp_path / "out"))
    print_comparison(result)

    printed = capsys.readouterr().out
    assert "Slower: step time 10 ms -> 30 ms, 0.33x as fast" in printed
    assert "[bold]" in printed and "\x1b" not in printed
    page = browse(Path(result["page"]).read_text())
    assert page.locator(".frames button", has_text="forward").count() == 1
    assert "<img src=x" in page.inner_text("#environment") and page.locator("img").count() == 0


def test_a_sweep_marks_the_best_of_each_measure_and_names_stay_text(modelled_sessions, browse):
    workload = Workload(model="flan-t5", steps=4, options={"note": HOSTILE})
    request = sweep.Request(["batch=1,100,8"], ["latency=1s"], price="0.72", out="out")

    sweep.run(workload, Plan(timeout_seconds=1), request)

    page = browse(Path("out/sweep.html").read_text(encoding="utf-8"))
    assert (page.locator("tbody tr").count(), page.locator("img").count()) == (3, 0)
    assert page.locator(".best").all_inner_texts() == ["400 ms", "200", "1 GB", "1"]
    assert page.inner_text(".verdict").startswith("batch=8 is the cheapest that meets the goal")
    assert HOSTILE in page.text_content("main")


def test_the_policy_stops_a_script_that_is_not_ours(chromium, full_page):
    page = chromium.new_page(offline=True)

    page.set_content(full_page.replace("<main>", "<main><script>window.ran = true</script>"))

    assert page.evaluate("[window.ran, document.querySelector('nav a') !== null]") == [None, True]
    page.close()


def timing(tables):
    tables.add("ranges", name="step", **span(0, 5 * MS))


def on_cpu(tables):
    tables.add("ranges", name="step", **span(2 * MS, 50 * MS))  # with no operator inside it
    tables.add("operators", name="aten::mm", self_ns=MS, **span(0, MS))


def counters_alone(tables):
    tables.add("kernels", process=0, correlation=0, name="gemm", duration_ns=MS)
    tables.add("counters", process=0, correlation=0, compute_percent=5, memory_percent=5)


def two_ranks(tables):
    for rank in range(2):
        tables.add("processes", process=rank, rank=rank, capture="all")
        launch(tables, 1, "ncclDevKernel_AllReduce", 100, MS, process=rank, device=rank)


def server(tables):
    tables.add("load", start_ns=0, duration_ns=900 * MS, per_second=250, p50_ns=4 * MS)


KINDS = {
    "timing": ({"baseline": timing}, "timeline ranges", "A step took 5 ms"),
    "nothing": ({"baseline": lambda tables: None}, "", "No GPU work was profiled"),
    "cpu": ({"torch": on_cpu}, "flame timeline ranges operators", "Operators take only 1 ms"),
    "ncu": ({"ncu": counters_alone}, "flame kernels roofline", "100% of kernel time goes to gemm"),
    "totals": (
        {"nsys": lambda tables: tables.add("kernel_totals", name="gemm", count=3, total_ns=MS)},
        "flame kernels",
        "no timeline",
    ),
    "ranks": (
        {"torch": two_ranks},
        "budget flame timeline gpus collectives kernels waits",
        "Rank 1, GPU 1",
    ),
    "server": ({"baseline": server}, "server", "250.0/s"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_sections_without_data_are_left_out(browse, kind):
    passes, expected, said = KINDS[kind]

    page = browse(html_of(session_from(**passes)))

    assert [s for s in sections(page) if s != "findings"] == [*expected.split(), "session"]
    assert said in page.inner_text("main")
    assert not re.search(r"\b(None|NaN|undefined|null)\b", page.inner_text("main"))


def test_a_stored_session_of_a_real_gpu(browse):
    page = browse(html_of(open_session(FIXTURES / "session-v1")))

    assert page.inner_text(".verdict").startswith("The GPU waits for the CPU to launch kernels")
    assert any(frame.startswith("T5LayerFF.forward, ") for frame in frames(page))
    assert len(rows(page, "kernels")) == 12
    page.click("#kernels .more")
    assert len(rows(page, "kernels")) == 69
    page.click("[name=close]")
    assert re.match(r"Showing \d+ µs of 563 ms", page.inner_text(".timeline output"))
