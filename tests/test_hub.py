"""Downloads that fail, and libraries that change what loads."""

import http.server
import shutil
import threading
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub.errors import XetDownloadError

import finetune
from finetune.common.hub import locate
from finetune.data import sources
from finetune.data.tokens.tokenizer import load_tokenizer
from tests.support import command, settings, tiny


@pytest.mark.slow
def test_a_proxy_that_refuses_is_explained():
    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_CONNECT(self):
            self.send_error(407)

    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{proxy.server_port}"
        env = {"HTTPS_PROXY": address, "https_proxy": address, "NO_PROXY": "", "no_proxy": "", "HF_HUB_OFFLINE": "0"}
        said = command("fetch", "model.name=someone/model", code=2, env=env | {"HF_ENDPOINT": "https://hub.invalid"})
        proxy.shutdown()
    assert "ProxyError" in said.stderr and "HTTPS_PROXY" in said.stderr


@pytest.mark.parametrize("error", [XetDownloadError("cut"), RuntimeError("CAS service error"), OSError(28, "No space")])
def test_a_transfer_that_breaks_is_explained(monkeypatch, error):
    def breaking(*_, **__):
        raise error

    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: f"snapshots/{'0' * 40}/config.json")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", breaking)
    with pytest.raises(finetune.UsageError, match=f"(?s)download of a/b failed.*{type(error).__name__}.*DISABLE_XET"):
        locate("a/b")
    monkeypatch.setattr(sources, "hub_layout", lambda *_: {"train": ["hf://datasets/a/b/train.csv"]})
    monkeypatch.setattr(huggingface_hub.HfFileSystem, "resolve_path", breaking)
    with pytest.raises(finetune.DataError, match="download of a/b failed"):
        finetune.data(overrides=settings(data__path="a/b"))


def test_an_installed_mistral_common_does_not_change_the_tokenizer(monkeypatch):
    from transformers import AutoTokenizer
    from transformers.integrations.mistral import tokenizer as mistral
    from transformers.models.auto import tokenization_auto as auto

    shutil.copytree(tiny("mistral"), "model")
    Path("model/tekken.json").write_text("{}")
    by_name, theirs = auto.tokenizer_class_from_name, type("Theirs", (), {"from_pretrained": lambda *_, **__: "theirs"})
    monkeypatch.setitem(auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    monkeypatch.setattr(auto, "tokenizer_class_from_name", lambda name: theirs if "Mistral" in name else by_name(name))
    monkeypatch.setattr(mistral, "is_mistral_common_available", lambda: True)
    assert AutoTokenizer.from_pretrained("model") == "theirs"
    assert load_tokenizer(Path("model")).is_fast
