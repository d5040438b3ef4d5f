"""examples/packing, from text files as users save them."""

import json
import re
import runpy

import datasets
import numpy as np
import pyarrow.parquet
import pytest
from transformers import ByT5Tokenizer

from tests.jobs import losses
from tests.runtime.launcher import ROOT, outputs, started, wait_until

EXAMPLE = ROOT / "examples/packing/train.py"


def checksums(output):
    found = re.findall(r"step (\d+) loss \S+ tokens ([0-9a-f]{8})", output)
    return {int(step): int(checksum, 16) for step, checksum in found}


@pytest.mark.slow
def test_it_is_killed_and_gets_the_same_tokens_on_half_the_hosts(tmp_path, monkeypatch):
    lines = [json.dumps({"text": "très " * (n % 40)}, ensure_ascii=False) for n in range(300)]
    (tmp_path / "a.jsonl").write_bytes("\r\n".join([*lines, "", ""]).encode("utf-8-sig"))
    texts = pyarrow.table({"text": [str(n) * n for n in range(30)]})
    pyarrow.parquet.write_table(texts, tmp_path / "b.parquet")
    (tokenizer := ByT5Tokenizer()).save_pretrained(tmp_path / "bytes")
    sources = [(str(tmp_path / "a.jsonl"), "3"), (str(tmp_path / "b.parquet"), "1")]
    command = [EXAMPLE, "--tokenizer", tmp_path / "bytes"]
    command += [word for source in sources for word in ("--source", *source)]
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", cache := tmp_path / "cache")
    variables = {"SPMD_CHECKPOINT_DIR": str(tmp_path / "run"), "HF_DATASETS_CACHE": str(cache)}

    with started([*command, f"--steps={10**9}"], 2, environment=variables) as hosts:
        wait_until(lambda: 25 in checksums(hosts[0].output), hosts)
        before = hosts[0].output
    saved = max(int(path.parent.name) for path in tmp_path.glob("run/*/commit_success.txt"))
    [after] = outputs([*command, f"--steps={saved + 20}"], 1, environment=variables)

    assert list(checksums(after)) == list(range(saved + 1, saved + 20))
    assert losses(after)[saved + 19] < losses(before)[0] - 1
    mixture = runpy.run_path(str(EXAMPLE))["mixture"](sources, tokenizer)
    for step, checksum in (*checksums(before).items(), *checksums(after).items()):
        rows = [mixture[8 * step + row]["tokens"] for row in range(8)]
        assert checksum == np.ravel(rows) @ np.arange(1, 8 * 64 + 1)
        digits = [bool(re.search(r"\d", tokenizer.decode(row))) for row in rows]
        assert sum(digits) == 2
