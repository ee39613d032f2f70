from gpulab.analysis.stacks import Measure

ROWS = "SELECT stack, count AS calls, bytes AS total FROM heap_blocks"
HEAP = Measure("heap", "Memory held", "bytes", "allocations", "heap_blocks", ROWS)
