import gzip
import hashlib
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from aegislib import InputError, catalog
from aegislib.cli import main


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A manifest whose two files come from a server on loopback."""
    (folder := tmp_path / "served").mkdir()
    (folder / "a.csv").write_bytes(b"a,b\n")
    (folder / "b.gz").write_bytes(gzip.compress(b"digits"))
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    sha, md5 = hashlib.sha256(b"a,b\n").hexdigest(), hashlib.md5(b"digits").hexdigest()
    (tmp_path / "manifest.tsv").write_text(
        f"file\tchecksum\turl\nmnist/a.csv\tsha256:{sha}\t{address}/a.csv\nmnist/b.gz\tunpacked-md5:{md5}\t{address}/b.gz\n"
    )
    monkeypatch.setattr(catalog, "MANIFEST", tmp_path / "manifest.tsv")
    monkeypatch.setenv("AEGIS_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield folder
    server.shutdown()
    server.server_close()


def test_fetch_verify_and_repair(served, tmp_path, capsys):
    with pytest.raises(InputError, match="aegis data fetch mnist"):
        catalog.files("mnist")
    assert [main(["data", action, "mnist"]) for action in ("verify", "fetch", "verify", "list")] == [2, 0, 0, 0]
    assert "present" in capsys.readouterr().out
    (tmp_path / "data/mnist/b.gz").write_bytes(b"spoilt")
    assert catalog.verify("mnist") == {"mnist/a.csv": "ok", "mnist/b.gz": "corrupt"}
    (served / "a.csv").unlink()  # a good file is not fetched again
    assert gzip.decompress(catalog.fetch("mnist")[1].read_bytes()) == b"digits"


def test_a_wrong_or_failed_download_leaves_nothing(served, tmp_path, capsys):
    (served / "a.csv").write_bytes(b"something else")
    assert main(["data", "fetch", "mnist"]) == 1 and "checksum" in capsys.readouterr().err
    (served / "a.csv").unlink()
    assert main(["data", "fetch", "mnist"]) == 1 and "could not download" in capsys.readouterr().err
    assert not list((tmp_path / "data/mnist").iterdir())
    assert main(["data", "fetch", "imagenet"]) == 2


def test_the_real_data_matches_the_manifest(real_data):
    assert main(["data", "verify", "--data", str(real_data)]) == 0
