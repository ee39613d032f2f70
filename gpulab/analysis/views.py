"""Derived tables that several analyses share."""

from importlib import resources

from gpulab.session.folder import Session

# Without step marks the whole run is measured, as one step.
MEASURED = """
CREATE OR REPLACE TABLE measured AS
WITH marks AS (SELECT count(*) > 0 AS used FROM work WHERE step IS NOT NULL)
SELECT work.* REPLACE (coalesce(step, 0) AS step) FROM work, marks
WHERE step IS NOT NULL OR NOT used
"""


def add_views(session: Session) -> None:
    """Adds `steps` and `work` to every pass, and `measured`: the profile's work in its steps."""
    script = resources.files("gpulab.analysis").joinpath("views.sql").read_text()
    for name in ["main", *session.passes]:
        session.query(script.replace("{pass}", name))
    session.query(MEASURED)
