-- Run once for each pass, with {pass} replaced by its name.

-- The steps that count: a thread's outermost finished ranges named "step", "step 12" or
-- "ProfilerStep#12". A process that was captured from its start and marks no warm-up of its own
-- gives up its first one.
CREATE OR REPLACE TABLE {pass}.steps AS
WITH outermost AS (
    SELECT process, thread, start_ns, duration_ns, name
    FROM {pass}.ranges
    WHERE regexp_full_match(name, '(?i)(profiler)?step[ _#:-]*\d*') AND duration_ns IS NOT NULL
    QUALIFY coalesce(start_ns + duration_ns > max(start_ns + duration_ns) OVER (
        PARTITION BY process, thread ORDER BY start_ns, duration_ns DESC
        ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
    ), true)
), numbered AS (
    SELECT *, row_number() OVER (PARTITION BY process ORDER BY start_ns) AS step,
           count(*) OVER (PARTITION BY process) AS siblings
    FROM outermost
)
SELECT process, thread, step, start_ns, duration_ns,
       step = 1 AND siblings > 1 AND name NOT LIKE 'ProfilerStep%'
       AND process NOT IN (SELECT process FROM {pass}.ranges WHERE name ILIKE 'warm%up%')
       AND process NOT IN (SELECT process FROM {pass}.processes WHERE capture <> 'all') AS is_warmup
FROM numbered;

-- Everything that occupied a GPU, with its launch. Work belongs to the step of the thread that
-- launched it. A thread with no marks of its own, such as autograd's, takes its process's.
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
), marking AS (
    SELECT DISTINCT process, thread, thread AS lane FROM {pass}.steps
), launched AS (
    SELECT gpu.*, thread, stack, coalesce(launched_ns, start_ns) AS launched_ns,
           coalesce(lane, -1) AS lane
    FROM gpu LEFT JOIN launches USING (process, correlation) LEFT JOIN marking USING (process, thread)
), lanes AS (
    SELECT *, thread AS lane FROM {pass}.steps UNION ALL SELECT *, -1 FROM {pass}.steps
)
SELECT launched.* EXCLUDE (lane),
       CASE WHEN launched_ns <= lanes.start_ns + lanes.duration_ns AND NOT is_warmup THEN step END AS step
FROM launched ASOF LEFT JOIN lanes
    ON launched.process = lanes.process AND launched.lane = lanes.lane
    AND launched_ns >= lanes.start_ns;
