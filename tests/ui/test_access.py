"""The page lets no one else in, and reads and runs nothing that it should not."""

import os
import re
import shutil
from pathlib import Path

import httpx
import psutil
import pytest

import finetune
from finetune.ui import data_files
from finetune.ui.access import Roots
from finetune.ui.app import make_app
from finetune.ui.new_run import propose
from tests.seeing import picture, seeing
from tests.support import ROOT, tickets, tiny, write_csv

STORED = ROOT / "tests/run/format1"
ATTACK = '<img src=x onerror="alert(1)">'


@pytest.fixture
def outside(tmp_path, monkeypatch):
    """The working directory becomes a folder beside it."""
    for name in ("work", "outside"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    write_csv(tmp_path / "outside/secret.csv", [{"question": "a secret", "answer": "b"}])
    write_csv("rows.csv", tickets(20))
    return tmp_path / "outside"


@pytest.fixture
def client(outside):
    shutil.copytree(STORED / "prompted", "runs/one")
    with finetune.ui(port=0, background=True) as page:
        url = httpx.URL(page.url)
        with httpx.Client(base_url=url.copy_with(query=None), params=url.params, timeout=120) as made:
            yield made


def test_no_address_answers_without_the_token(client):
    routes = make_app(Roots(Path(), Path()), "").routes
    addresses = [(method, route.path) for route in routes for method in getattr(route, "methods", ())]
    assert ("PUT", "/upload") in addresses
    for method, address in [*addresses, ("GET", "/static/page.js"), ("GET", "/nothing")]:
        for token in ("", "wrong", client.params["token"][:-1], "é"):
            response = client.request(method, address, params={"token": token, "path": "one"})
            assert response.status_code == 403 and "finetune ui" in response.text
    assert client.get("/").status_code == 200 and not client.cookies


def test_it_listens_on_loopback_and_refuses_another_host_or_origin(client):
    port = client.base_url.port
    listening = {each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"}
    assert [address.ip for address in listening if address.port == port] == ["127.0.0.1"]
    for headers, status in [
        ({"Host": "example.invalid"}, 403),
        ({"Host": f"127.0.0.1.example.invalid:{port}"}, 403),
        ({"Origin": "http://example.invalid"}, 403),
        ({"Origin": f"http://127.0.0.1:{port + 1}"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:9999", "Origin": "http://localhost:9999"}, 200),  # through a tunnel
    ]:
        assert client.get("/", headers=headers).status_code == status, headers


def test_the_key_is_the_token_and_a_notebook_gets_a_frame(monkeypatch):
    monkeypatch.setenv("FINETUNE_API_KEY", "a long&secret")
    with finetune.ui(port=0, background=True) as page:
        assert page.url.endswith("/?token=a+long%26secret") and page.url in page._repr_html_()
        response = httpx.get(page.url)
    assert "There are no runs here yet" in response.text
    assert "x-frame-options" not in response.headers and "frame-" not in response.headers["content-security-policy"]


def test_nothing_outside_its_folders_is_read(client, outside):
    shutil.copytree(STORED / "prompted", outside / "run")
    Path("runs/link").symlink_to(outside / "run")
    assert "link" not in re.findall(r'name="path" value="(\w+)"', client.get("/").text)
    for path in ("link", "../../outside/run", outside / "run", "one/\0"):
        assert "There is no run" in client.get("/run", params={"path": str(path)}).text

    for folder, status in ((outside, 400), (Path.cwd(), 200)):
        assert client.get("/image", params={"file": picture(folder / "a.png")}).status_code == status

    Path("runs/one/predictions").mkdir()
    for name in ("a.csv", "a.csv.log"):
        Path("runs/one/predictions", name).symlink_to(outside / "secret.csv")
    assert "a secret" not in client.get("/run", params={"path": "one"}).text
    for name in ("a.csv", "../job.json", "../../../../outside/secret.csv"):
        assert client.get("/download", params={"path": "one", "name": name}).status_code == 400
    response = client.post("/predict", params={"path": "one", "data": str(outside / "secret.csv")})
    assert "lies outside" in response.text and not list(Path("runs/one/predictions").glob("secret*"))


@pytest.mark.parametrize(
    "word",
    [
        "model.trust_remote_code=true",
        "++model.trust_remote_code=true",
        "model.chat_template=own.jinja",
        "reward.functions=json,own.py:f",
        "eval.metrics=[own.py:f]",
        "rollout.tools=own.py:f",
        "recipe=own.yaml",
        "hydra.searchpath=.",
        "--config-dir=.",
        "output=elsewhere",
        "track.wandb=project",
        "launch.address=elsewhere",
        "'data.mix=[{path: ../outside/secret.csv}]'",
        "data.eval_path=../outside/secret.csv",
        "data.path=link.csv",
        "data.path=linking",
        "data.path=../out*/*.csv",
        "model.name=../outside",
        "teacher.name=../outside",
    ],
)
def test_the_form_takes_no_key_that_runs_code_or_reads_outside(outside, word, monkeypatch):
    Path("link.csv").symlink_to(outside / "secret.csv")
    Path("linking").mkdir()
    Path("linking/a.csv").symlink_to(outside / "secret.csv")
    monkeypatch.setattr("subprocess.run", lambda *_, **__: pytest.fail("a process was started"))
    proposal = propose(Roots(Path("runs").absolute(), Path.cwd()), {"data.path": "rows.csv", "more": word})
    assert proposal.run is None and word.strip("'+").partition("=")[0] in proposal.error.what


@pytest.mark.slow
def test_a_value_is_not_interpolated_and_a_table_cannot_name_an_image_outside(outside):
    roots = Roots(Path("runs").absolute(), Path.cwd())
    shutil.copytree(tiny(), "base")
    proposal = propose(roots, {"data.path": "rows.csv", "model.name": "base", "data.system": "${oc.env:PATH}"})
    assert "${oc.env:PATH}" in str(proposal.preview["rows"]) and os.environ["PATH"] not in str(proposal.preview)

    shutil.copytree(seeing("smolvlm"), "seeing")
    write_csv("images.csv", [{"image": picture(outside / "a.png"), "question": "What?", "answer": "That."}])
    proposal = propose(roots, {"data.path": "images.csv", "model.name": "seeing", "more": "data.image_size=64"})
    assert "lies outside" in proposal.error.what and proposal.wrong_field == "data.path"


def test_an_upload_is_limited_and_replaces_nothing(client, monkeypatch):
    def upload(name, content):
        return client.put("/upload", params={"name": name}, content=content).json()

    first, second = upload("../../a b.csv", b"q,a\n1,2\n"), upload("../../a b.csv", b"q,a\n3,4\n")
    assert Path(first["path"]).read_text() == "q,a\n1,2\n" and Path(second["path"]).read_text() == "q,a\n3,4\n"
    assert Path(first["path"]).parents[1] == Path("runs/.uploads") and first["path"] in client.get("/new").text
    assert "no kind of data file" in upload("tools.py", b"")["what"]
    forged = Path(upload("job.json", Path("runs/one/job.json").read_bytes())["path"]).parent.relative_to("runs")
    assert "There is no run" in client.post("/resume", params={"path": str(forged)}).text

    monkeypatch.setattr(data_files, "MOST_UPLOAD_BYTES", 1 << 20)
    for content in (b"x" * ((1 << 20) + 1), iter([b"x" * (1 << 20), b"x"])):  # with its length, and without
        assert "1 MiB at most" in upload("large.csv", content)["what"]
    assert len([path for path in Path("runs/.uploads").rglob("*") if path.is_file()]) == 3


def test_names_stay_text_and_old_and_damaged_runs_have_their_pages(client):
    for name, stored in {ATTACK: "finished", "stopped": "stopped", "broken": "prompted"}.items():
        shutil.copytree(STORED / stored, Path("runs", name))
    Path("runs/broken/job.json").write_text("{")
    pages = [
        client.get("/", params={"q": "", "sort": "-score"}),
        client.get("/run", params={"path": ATTACK, "q": ATTACK}),
        client.get("/compare", params={"path": [ATTACK, "one", "stopped", "broken"]}),
        client.get("/try", params={"path": ATTACK}),
    ]
    for page in pages:
        assert page.status_code == 200 and "&lt;img" in page.text and ATTACK not in page.text
    assert "Resume" in client.get("/run", params={"path": "stopped"}).text
    assert "job.json is damaged" in client.get("/run", params={"path": "broken"}).text
    assert "has no model to try" in client.get("/try", params={"path": "stopped"}).text
