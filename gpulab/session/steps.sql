-- Run once for each pass, with the names in braces filled in.

-- The steps that count: a thread's outermost finished ranges named "step", "step 12" or
-- "ProfilerStep#12". A process that was captured from its start and marks no warm-up of its own
-- gives up its first ones, though never its last; where a loader had a head start, the hook says
-- which ones count. A process with no such marks has the steps that the hook found since its last
-- warm-up: it starts over when training follows an evaluation.
CREATE OR REPLACE TABLE {schema}.steps AS
WITH marks AS (
    SELECT process, thread, start_ns, duration_ns, name
    FROM {schema}.ranges LEFT JOIN (
        SELECT process, max(start_ns) AS warmup_ns FROM {schema}.ranges
        WHERE name = '{names.FOUND_WARMUP}' GROUP BY process
    ) USING (process)
    WHERE regexp_full_match(name, '(?i){names.STEP}|{names.FOUND_STEP}')
      AND duration_ns IS NOT NULL AND NOT EXISTS (FROM {schema}.load)
      AND (name <> '{names.FOUND_STEP}' OR coalesce(start_ns >= warmup_ns, true))
    QUALIFY name <> '{names.FOUND_STEP}' OR bool_and(name = '{names.FOUND_STEP}') OVER (PARTITION BY process)
), outermost AS (
    FROM marks
    QUALIFY coalesce(start_ns + duration_ns > max(start_ns + duration_ns) OVER (
        PARTITION BY process, thread ORDER BY start_ns, duration_ns DESC
        ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
    ), true)
), numbered AS (
    SELECT *, row_number() OVER (PARTITION BY process ORDER BY start_ns) AS step,
           count(*) OVER (PARTITION BY process) AS siblings
    FROM outermost
), warmed AS (
    SELECT process FROM {schema}.ranges WHERE regexp_full_match(name, '(?i){names.WARMUP}')
    UNION SELECT process FROM {schema}.processes WHERE capture <> 'all'
), marked AS (
    SELECT process, thread, step, start_ns, duration_ns,
           coalesce(
               start_ns + duration_ns // 2 < measured_from_ns,
               step <= {warmup} AND step < siblings AND process NOT IN (FROM warmed)
               AND NOT regexp_matches(name, '^(ProfilerStep|auto)')
           ) AS is_warmup,
           name = '{names.FOUND_STEP}' AS is_found, duration_ns AS time_ns, 'cpu' AS clock,
           start_ns + duration_ns // 2 < measured_until_ns AS is_in_time
    FROM numbered
    LEFT JOIN (FROM {schema}.processes WHERE measured_from_ns IS NOT NULL) USING (process)
)
-- Where the hook ends the steps, it may take a few more than were asked for.
SELECT * EXCLUDE (is_in_time) FROM marked
QUALIFY is_found OR coalesce(
    is_in_time,
    count(*) FILTER (NOT is_warmup) OVER (PARTITION BY process ORDER BY step) <= {most},
    true
);
