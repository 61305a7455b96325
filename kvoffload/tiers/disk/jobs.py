"""The long jobs on a large index, which an engine runs as `python -m kvoffload.tiers.disk.jobs JOB STORE ...`."""

import sys
from pathlib import Path

from kvoffload.tiers.disk.catalog import Catalog
from kvoffload.tiers.disk.crashes import check_pages
from kvoffload.tiers.disk.layout import Layout
from kvoffload.tiers.disk.rebuild import Limits, Rebuild


def main(job: str, root: str, disk_size: str = "0", min_free: str = "None") -> None:
    catalog = Catalog(Layout(Path(root)), writable=True)
    if job == "check":
        check_pages(catalog)
    else:
        Rebuild(catalog, catalog, Limits(int(disk_size), None if min_free == "None" else int(min_free))).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
