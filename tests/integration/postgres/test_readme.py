import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support.processes import PROJECT
from tests.support.servers import fresh_database
from tests.support.sources import Source


def test_the_quick_start_runs_as_written(postgres, shared_postgres, tmp_path):
    section = (PROJECT / "README.md").read_text(encoding="utf-8").partition("## Quick start")[2]
    script = re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1]
    postgres.sql("CREATE TABLE t (id int PRIMARY KEY, v text)", "INSERT INTO t VALUES (1, 'a'), (2, NULL)")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    with fresh_database(shared_postgres.url) as url:
        environment = os.environ | {"SOURCE": postgres.url, "TARGET": url, "PATH": path}
        done = subprocess.run(
            ["sh", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        assert Source(url).rows("t") == postgres.rows("t")
    assert done.stdout.endswith("REP1: source and target are equal.\n")


def test_every_link_in_the_docs_leads_somewhere():
    broken = []
    for page in [PROJECT / "README.md", *(PROJECT / "docs").glob("*.md")]:
        for link, anchor in re.findall(
            r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
        ):
            found = page.parent / link if link else page
            headings = (
                re.findall(r"^#+ (.*)", found.read_text("utf-8"), re.MULTILINE) if found.is_file() else []
            )
            anchors = {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
            if not found.exists() or (anchor and anchor not in anchors):
                broken.append((page.name, link, anchor))
    assert broken == []
