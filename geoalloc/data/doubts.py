"""What runs of earlier releases were warned of about their corpus. It still taints their losses."""

from collections.abc import Sequence

from geoalloc.errors import UserError
from geoalloc.runs import Run
from geoalloc.store import as_record, read_json

RUN_WARNINGS = "data_warnings.json"


def warnings_of_runs(runs: Sequence[Run]) -> list[str]:
    found: list[str] = []
    for path in (run.folder / RUN_WARNINGS for run in runs):
        try:
            if path.exists():
                found += as_record(read_json(path, format=1).get("warnings"), list[str], path)
        except (UserError, OSError) as error:
            found.append(str(error))
    return list(dict.fromkeys(found))
