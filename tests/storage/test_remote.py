"""Reading from a server on loopback that drops connections and answers 503."""

import hashlib
import itertools
import json
import re
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import quote, unquote, urlparse

import pytest
from data_files import FILES, ROWS, opened, parquet, read
from harness import TRAIN, assert_identical, checkpoints, cli, curve, run
from samples import sentences

from trainer import InputError
from trainer.checkpoint.manifest import find_damage
from trainer.sources import source

COMMIT = "c0ffee" * 6 + "beef"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        server, path = self.server, unquote(urlparse(self.path).path)
        if path.startswith("/api/datasets/"):
            return self.reply(200, json.dumps(self.hub_answer(path)).encode())
        body, trouble = server.files.get(re.sub(r"^/(datasets/.*/resolve/\w+/)?", "", path)), next(server.troubles)
        body = server.files.get(self.path[1:], body)
        server.requests.append(f"{self.command} {path}")
        if trouble == "gated" and not path.endswith("README.md"):
            return self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        if trouble == 429:
            return self.reply(429, b"", {"Retry-After": 7})
        if body is None or trouble == 503:
            return self.reply(404 if body is None else 503, b"", {"X-Error-Code": "EntryNotFound"})
        headers = server.marks(body) | {"X-Repo-Commit": COMMIT}
        if server.ranges and (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")):
            first, last = int(asked[1]), min(int(asked[2] or len(body)), len(body) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(body) if server.ranges is True else server.ranges}"
            return self.reply(206, body[first : last + 1], headers, trouble)
        return self.reply(200, body, headers, trouble)

    do_HEAD = do_POST = do_GET

    def hub_answer(self, path):
        files = [
            {"type": "file", "path": n, "size": len(b), "oid": hashlib.sha1(b).hexdigest()}
            for n, b in self.server.files.items()
        ]
        if "/paths-info/" in path:
            asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            return [file for file in files if file["path"] in asked]
        if "/tree/" in path:
            return files
        return {"id": "owner/rows", "sha": COMMIT, "siblings": [{"rfilename": file["path"]} for file in files]}

    def reply(self, status, body, headers=None, trouble=None):
        self.send_response(status)
        for name, value in (({"Content-Length": len(body)} if self.server.lengths else {}) | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if trouble == "drop" else body)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(
        "trainer.storage.retries.time",
        SimpleNamespace(monotonic=time.monotonic, sleep=(waits := []).append, time=time.time),
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.ranges, server.troubles = dict(FILES), True, itertools.repeat(None)
        server.waits, server.lengths, server.requests = waits, True, []
        server.marks = lambda body: {"ETag": f'"{hashlib.sha1(body).hexdigest()}"'}
        server.url, server.handle_error = f"http://127.0.0.1:{server.server_port}", lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("ranges", [False, True])
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.zst", "A.PARQUET", "a.csv.gz", "a.tar"])
def test_a_troubled_server_gives_the_same_rows(name, ranges, streaming, server, monkeypatch):
    monkeypatch.setattr(source, "UNIT_BYTES", 700)
    server.ranges, server.troubles = ranges, itertools.cycle([503, "drop", "drop", None])
    assert read(f"{server.url}/{name}?signature=secret", streaming=streaming) == ROWS


def test_numbered_shards_and_a_missing_one(server):
    server.files |= {f"s-{n:02d}.jsonl": FILES["a.jsonl"] for n in range(8, 11)}
    assert read(server.url + "/s-{08..10}.jsonl", streaming=True) == ROWS * 3
    with pytest.raises(InputError, match=r"s-11.jsonl\?\*\*\* answered 404") as refusal:
        read(server.url + "/s-{08..11}.jsonl?signature=secret", streaming=True)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("streaming", [False, True])
def test_awkward_servers_and_addresses_are_read(streaming, server):
    server.files["données d'été 100%.jsonl"] = server.files["a.jsonl?key=a%2Fb%3D"] = FILES["a.jsonl"]
    for name in ("données d'été 100%25.jsonl", quote("données d'été 100%.jsonl")):
        assert read(f"{server.url}/{name}", streaming=streaming) == ROWS
    server.files["a.jsonl"] = b"not what the signature is for"
    assert read(f"{server.url}/a.jsonl?key=a%2Fb%3D", streaming=streaming) == ROWS
    server.ranges = "*"
    for server.lengths in (True, False):
        assert read(f"{server.url}/A.PARQUET?{server.lengths}", streaming=streaming) == ROWS
    assert not server.waits


def test_a_server_that_asks_for_a_pause_gets_it(server):
    server.troubles = itertools.chain([429] * 4, itertools.repeat(None))
    assert read(f"{server.url}/a.jsonl") == ROWS and set(server.waits) == {7}


@pytest.mark.parametrize("streaming", [False, True])
def test_replicas_with_marks_of_their_own_serve_one_file(streaming, server, capsys):
    replicas = itertools.count()
    server.marks = lambda body: {"ETag": f'"{next(replicas)}"'}
    assert read(f"{server.url}/a.jsonl.gz", streaming=streaming) == ROWS
    assert capsys.readouterr().err.count("several ETags") == 1


def test_the_cache_never_gives_another_files_or_an_older_copy(server):
    other, date = FILES["a.jsonl"].replace(b"001", b"999"), {"Last-Modified": "Mon, 05 Jan 2026 10:00:00 GMT"}
    server.files |= {"get?id=a": FILES["a.jsonl"], "get?id=b": other}
    server.marks = lambda body: date
    assert [read(f"{server.url}/get?id={name}")[1]["code"] for name in "ab"] == ["001", "999"]
    server.marks = lambda body: {}
    assert read(f"{server.url}/a.jsonl") == ROWS
    server.files["a.jsonl"] = other
    assert read(f"{server.url}/a.jsonl")[1]["code"] == "999"


@pytest.mark.parametrize("changed", [FILES["a.jsonl"].replace(b"001", b"999"), b""], ids=["rewritten", "emptied"])
def test_a_file_that_changes_under_the_reader_is_refused(changed, server):
    (unit,) = opened(f"{server.url}/a.jsonl", streaming=True)[0].units
    server.files["a.jsonl"] = changed
    with pytest.raises(InputError, match="changed on the server"):
        list(unit.rows())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["text.txt", "text.parquet"])
def test_a_server_that_goes_away_stops_the_run_which_then_resumes(name, server, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(source, "UNIT_BYTES", 1000)
    server.files = {
        "text.txt": "\n".join(sentences(300)).encode(),
        "text.parquet": parquet([{"text": s} for s in sentences(300)]),
    }
    command = [
        "train",
        "lm",
        "--data",
        f"{server.url}/{name}",
        "--streaming",
        "--layers",
        1,
        "--width",
        16,
        "--context",
        32,
    ]
    command += ["--batch-size", 4, "--steps", 40, "--save-every", 5, "--log-every", 1, "--shuffle-units", 2]
    command += ["--shuffle-window", 1 if name == "text.txt" else 20]
    cli(*command, "--out", tmp_path / "a")
    server.troubles = type("Locked", (), {"__next__": lambda _: 503 if checkpoints(tmp_path / "b") else None})()
    cli(*command, "--out", tmp_path / "b", "--no-background-save", code=1)
    assert f"cannot read {server.url}/{name}: 503" in capsys.readouterr().err
    assert not any(map(find_damage, (tmp_path / "b" / "checkpoints").iterdir()))
    server.troubles = itertools.cycle([None, "drop", 503])
    cli(*command, "--out", tmp_path / "b")
    assert_identical(tmp_path / "b", tmp_path / "a")


@pytest.mark.slow
@pytest.mark.parametrize("streaming", ["--streaming", "--no-streaming"])
def test_a_hub_name_with_its_subset_and_split(streaming, server, tmp_path):
    card = [
        {
            "config_name": name,
            "data_files": [{"split": split, "path": f"{name}-{split}.parquet"} for split in ("most", "test")],
        }
        for name in ("long", "short")
    ]
    server.files = {"README.md": f"---\nconfigs: {json.dumps(card)}\n---\n".encode()}
    for name, text in (("long", "abcdefgh"), ("short", "ab")):
        server.files |= {
            f"{name}-{split}.parquet": parquet([{"text": text}] * n) for split, n in (("most", 40), ("test", 7))
        }
    env = {"HF_ENDPOINT": server.url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_XET": "1"}
    command = [sys.executable, TRAIN, "lm", "--data", "owner/rows", "--subset", "short", "--split", "most", streaming]
    run(*command, "--lines", "--layers", 1, "--width", 16, "--steps", 2, "--out", tmp_path / "run", env=env)
    assert curve(tmp_path / "run", "val/count") == [7 * 3]


def on_the_hub(server, home, script, **env):
    """In a process of its own, since the Hub's client reads its address on import."""
    env = {"HF_ENDPOINT": server.url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(home), "HF_HUB_DISABLE_XET": "1"} | env
    script = f"import trainer\ntry:\n    {script}\nexcept trainer.TrainerError as error:\n    print(error)"
    return run(sys.executable, "-c", script, env=env | {"TRAINER_CACHE": str(home / "cache")})


@pytest.mark.slow
def test_the_hub_is_read_in_few_requests_through_dropped_connections_and_then_offline(server, tmp_path):
    server.files = {"train.jsonl": (json.dumps({"text": "x" * (2**14 - 13)}) + "\n").encode() * 1024}
    count = "print(sum(1 for _ in trainer.source('owner/rows', streaming={})), 'rows')"
    assert "1024 rows" in on_the_hub(server, tmp_path, count.format(True))
    assert server.requests.count(f"GET /datasets/owner/rows/resolve/{COMMIT}/train.jsonl") < 16
    assert "HF_HUB_OFFLINE is set" in on_the_hub(server, tmp_path, count.format(False), HF_HUB_OFFLINE="1")
    server.troubles = itertools.cycle([None, None, "drop"])
    assert "1024 rows" in on_the_hub(server, tmp_path, count.format(False))
    server.requests.clear()
    assert "1024 rows" in on_the_hub(server, tmp_path, count.format(False), HF_HUB_OFFLINE="1") and not server.requests


@pytest.mark.slow
def test_a_gated_dataset_or_model_names_the_token(server, tmp_path):
    server.files, server.troubles = {"train.jsonl": FILES["a.jsonl"]}, itertools.repeat("gated")
    model = "from trainer.sources.pretrained import *; from_pretrained('AutoConfig', 'owner/model')"
    for script in ("list(trainer.source('owner/rows'))", model):
        assert "HF_TOKEN" in on_the_hub(server, tmp_path, script)
