-- Run once for each pass, with {pass} replaced by its name.

-- The steps that count: finished ranges named "step", "step 12" or "ProfilerStep#12". A process
-- that was captured from its start and marks no warm-up of its own gives up its first one.
CREATE OR REPLACE TABLE {pass}.steps AS
WITH marked AS (
    SELECT process, start_ns, duration_ns, name,
           row_number() OVER (PARTITION BY process ORDER BY start_ns) AS position,
           count(*) OVER (PARTITION BY process) AS siblings
    FROM {pass}.ranges
    WHERE regexp_full_match(name, '(?i)(profiler)?step[ _#:-]*\d*') AND duration_ns IS NOT NULL
)
SELECT process, position AS step, start_ns, duration_ns
FROM marked
WHERE position > 1 OR siblings = 1 OR name LIKE 'ProfilerStep%'
   OR process IN (SELECT process FROM {pass}.ranges WHERE regexp_matches(name, '(?i)^warm.?up'))
   OR process IN (SELECT process FROM {pass}.processes WHERE capture <> 'all');

-- Everything that occupied a GPU, with its launch. Work belongs to the step during which any
-- thread of its process launched it, so autograd's thread needs no marks of its own.
CREATE OR REPLACE VIEW {pass}.work AS
WITH gpu AS (
    SELECT process, device, start_ns, duration_ns, correlation, 'kernel' AS kind, name
    FROM {pass}.kernels
    UNION ALL
    SELECT process, device, start_ns, duration_ns, correlation, 'copy', direction
    FROM {pass}.copies
    UNION ALL
    SELECT process, device, start_ns, duration_ns, correlation, 'memset', NULL
    FROM {pass}.memsets
), launches AS (
    SELECT process, correlation, min(start_ns) AS launched_ns,
           any_value(thread) AS thread, any_value(stack) AS stack
    FROM {pass}.calls
    GROUP BY ALL
), launched AS (
    SELECT gpu.*, thread, stack, coalesce(launched_ns, start_ns) AS launched_ns
    FROM gpu LEFT JOIN launches USING (process, correlation)
)
SELECT launched.*,
       CASE WHEN launched_ns <= steps.start_ns + steps.duration_ns THEN step END AS step
FROM launched ASOF LEFT JOIN {pass}.steps
    ON launched.process = steps.process AND launched_ns >= steps.start_ns;
