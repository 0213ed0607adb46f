"""Text that is neither UTF-8 nor UTF-16 is refused, and never guessed at."""

import gzip
from pathlib import Path

import pytest

from support.commands import run

FILES = {
    "lint": ("plan.yaml", "nodes:\n  - {idx: 0, kind: tool_call, reads: [café]}\n"),
    "analyze": ("run.jsonl", '{"role": "user", "content": "hi"}\n{"role": "assistant", "content": "café"}\n'),
    "calibrate": ("labels.csv", "run_id,failed\ncafé,true\n"),
}


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("command", FILES)
def test_a_file_in_a_windows_code_page_is_refused_with_its_line_and_the_remedy(tmp_path, command, pack):
    name, text = FILES[command]
    Path(tmp_path, name).write_bytes(pack(text.encode("cp1252")))
    assert "line 2: this is not UTF-8 text. Save it as UTF-8." in run(command, tmp_path / name, exit=2)
