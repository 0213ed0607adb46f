import os
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

import support

WORKFLOW = support.EXAMPLES / "rag/github-workflow.yml"


def test_the_example_workflow_passes_actionlint():
    done = subprocess.run([support.program("actionlint"), WORKFLOW], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_its_audit_step_fails_on_the_samples_and_still_leaves_the_comment():
    job = yaml.safe_load(WORKFLOW.read_text())["jobs"]["audit"]
    (command,) = (step["run"] for step in job["steps"] if step.get("name") == "Audit")
    shutil.copy(support.EXAMPLES / "rag/traces.jsonl", job["env"]["TRACES"])
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    done = subprocess.run(["sh", "-c", command], env=os.environ | job["env"] | {"PATH": path}, capture_output=True)
    assert done.returncode == 1 and b"found 1 injection" in done.stderr
    assert "8 traces" in Path("rag.md").read_text()
