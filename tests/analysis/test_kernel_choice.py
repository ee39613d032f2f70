"""Which kernels the ncu pass measures."""

from gpulab.analysis.kernel_choice import kernels_to_measure
from tests.support.sessions import session_from


def test_a_name_with_many_shapes_gives_way_when_launches_are_scarce():
    def fill(tables):
        work = [("many shapes", grid, 10) for grid in range(5)] + [("a", 1, 30), ("b", 1, 20)]
        for start, (name, grid, ns) in enumerate(work):
            span = {"start_ns": 100 * start, "duration_ns": ns, "correlation": start}
            tables.add("kernels", process=0, device=0, name=name, grid_x=grid, **span)

    def names(most_launches, costliest_first):
        chosen = kernels_to_measure(session_from(trace=fill), most_launches, costliest_first)
        return [kernel.name for kernel in chosen]

    assert names(4, costliest_first=False) == ["a", "b"]
    assert names(7, costliest_first=False) == ["a", "b", "many shapes"]
    assert names(6, costliest_first=True) == ["many shapes", "a"]


def test_kernels_that_wait_for_other_ranks_are_never_chosen():
    waiting = ["deep_ep::intranode::dispatch<8>", "kuserbuffers_pushsend", "multimem_all_gather"]
    waiting += ["c10d::symmetric_memory::barrier_kernel", "ncclDevKernel_ReduceScatter"]

    def fill(tables):
        for start, name in enumerate([*waiting, "vectorized_gather_kernel"]):
            span = {"start_ns": 100 * start, "duration_ns": 10, "correlation": start}
            tables.add("kernels", process=0, device=0, name=name, **span)

    chosen = kernels_to_measure(session_from(trace=fill), 99, costliest_first=True)

    assert [kernel.name for kernel in chosen] == ["vectorized_gather_kernel"]
