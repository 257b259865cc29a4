"""The files that are made from a run's rows when it ends."""

import logging

from runner.core.errors import describe
from runner.results import runs
from runner.results.runs import Results
from runner.results.store import REPORT, Run


def write(run: Run, results: Results) -> None:
    runs.export(run, results)
    try:
        from runner.report import page  # it is slow to import

        html = page.of_run(results.rows, results)
    except (Exception, KeyboardInterrupt) as error:  # the table is still to be shown
        logging.getLogger(__name__).warning(
            f"no page was drawn ({describe(error)}); `report {run.name}` tries again"
        )
    else:
        run.write(REPORT, html)
