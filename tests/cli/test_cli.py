import io
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

import finetune
from finetune.cli.arguments import COMMANDS, HELP
from finetune.cli.main import main
from tests.support import command, settings, tiny, words, write_csv
from tests.test_real_models import QUICK, assert_learned

WITHOUT_TORCH = (
    "import sys; from finetune.cli.main import main; code = main(); assert 'torch' not in sys.modules; sys.exit(code)"
)


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        ("--help", 0, "usage:"),
        ("recipes", 0, "quickstart"),
        ("train.lrr=1", 2, "Did you mean train.lr?"),
        ("data.path=broken.jsonl model.name={model} hardware=cpu", 2, "broken.jsonl, line 2"),
    ],
)
def test_quick_answers_never_import_torch(arguments, code, said):
    Path("broken.jsonl").write_text('{"text": "a"}\n{"text": \n')
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_TORCH, *arguments.format(model=tiny()).split()], capture_output=True, text=True
    )
    assert done.returncode == code and said in done.stdout + done.stderr and "Traceback" not in done.stderr


def test_help_fits_a_screen_and_names_every_command():
    assert len(HELP.splitlines()) <= 24 and max(map(len, HELP.splitlines())) <= 80
    assert all(f"  {name} " in HELP for name in COMMANDS[1:])


def test_an_ascii_terminal_is_no_obstacle(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main(["data", *words(settings())]) == 0
    assert b"11 kept" in sys.stdout.buffer.getvalue()


def test_no_control_character_of_the_data_reaches_the_terminal(inline, capsys):
    codes = "\x1b[2J\x9b31m\x07"
    rows = [{"q": f"Why {number}{codes}?", "a": f"So{codes}", f"note{codes}": "x"} for number in range(4)]
    keys = words(settings(data__path=write_csv(f"rows{codes}.csv", rows), output=f"run{codes}", eval__samples=1))
    commands = [["data", *keys], keys, ["eval", f"run{codes}", f"data.path=rows{codes}.csv"], [*keys, "data.text=x"]]
    for arguments in commands:
        assert main(arguments) == 2 * (arguments is commands[-1])
        said = "".join(capsys.readouterr())
        assert "\\x9b31m" in said and not set(said) & set("\x1b\x9b\x07")


def test_json_is_one_object_and_nothing_else(capsys):
    assert main(["plan", "model=llama2_70b", "--json", "hardware=1x3080"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["fits"], plan["precision"]["compute"]) == (False, "bf16")
    assert {"weights_gib", "peak_gib", "required_gib", "host_gib"} <= plan["memory"].keys()
    assert main(["data", *words(settings()), "--json"]) == 0
    assert json.loads(capsys.readouterr().out).items() >= {"rows": 11, "kept": 11, "dropped": 0, "truncated": 0}.items()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("paln", "Did you mean plan"),
        ("plan --jsno", "--help"),
        ("eval nowhere", "not a run folder"),
        ("recipes quik", "quickstart"),
    ],
)
def test_usage_errors_exit_2(capsys, arguments, said):
    assert main(arguments.split()) == 2
    assert said in capsys.readouterr().err


def test_a_gpu_recipe_without_a_gpu_names_the_alternatives_and_on_other_gpus_replans(monkeypatch):
    from finetune.config.compose import compose
    from finetune.plan.hardware import described, this_cpu
    from finetune.prepare import pipeline as prepare

    monkeypatch.setattr(prepare, "detect", lambda **_: this_cpu())
    with pytest.raises(finetune.UsageError, match="(?s)no GPU.*miniature=true.*finetune plan"):
        finetune.train("mistral7b_qlora_4x3080")
    monkeypatch.setattr(prepare, "detect", lambda **_: described("2xt4"))
    plan = prepare.prepare(compose("mistral7b_qlora_4x3080", {"model.name": tiny()}), prepare.Topology()).plan
    assert (plan.world_size, plan.precision.compute) == (2, "fp16") and "replanned for 2 × T4" in plan.notes[0]


def test_remote_code_stays_off_unless_asked_for(capsys):
    import shutil

    shutil.copytree(tiny(), "custom")
    config = json.loads(Path("custom/config.json").read_text())
    auto_map = {"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"}
    Path("custom/config.json").write_text(json.dumps(config | {"model_type": "custom", "auto_map": auto_map}))
    Path("custom/code.py").write_text("open('ran', 'w')")
    assert main(words(settings(model__name="custom"))) == 2
    assert "model.trust_remote_code=true" in capsys.readouterr().err and not Path("ran").exists()


@pytest.fixture
def hub():
    """A Hub on this machine that refuses everything, as the real one does."""
    requests = []

    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(401 if "gated" in self.path else 404)
            self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

    server = HTTPServer(("127.0.0.1", 0), Refusing)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_TOKEN": "hf_" + "s" * 30}, requests
    server.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "offline", "said"),
    [
        ("me/gated", "0", "gated model"),
        ("me/misspelt", "0", "spelling"),
        ("me/uncached", "1", "config.json of me/uncached"),
    ],
)
def test_model_access_is_explained(hub, name, offline, said):
    err = command(f"model.name={name}", code=2, env=hub[0] | {"HF_HUB_OFFLINE": offline}).stderr
    assert said in err and "hf_sss" not in err and bool(hub[1]) == (offline == "0")


@pytest.mark.slow
def test_after_fetch_a_real_model_learns_quietly_with_no_network_call(hub):
    job = words(QUICK | {"model.name": "distilbert/distilgpt2", "method": "qlora", "output": "run"})
    command("fetch", *job)
    done = command(*job, env=hub[0] | {"HF_HUB_OFFLINE": "1"})
    assert (done.stderr, hub[1]) == ("", [])
    assert "step 8/8" in done.stdout and "finetune generate run" in done.stdout and len(done.stdout.splitlines()) < 33
    assert_learned(finetune.Run("run"))


@pytest.mark.slow
def test_doctor(monkeypatch):
    from finetune.guards import doctor

    monkeypatch.setattr(doctor, "_DEEPSPEED", "raise ImportError('no nvcc')")
    diagnosis = finetune.doctor()
    checks = {check.name: check for check in diagnosis.checks}
    assert checks["4-bit product"].status == "ok"
    assert (checks["DeepSpeed"].detail, diagnosis.exit_code) == ("ImportError: no nvcc", 2) and "pip install" in str(
        diagnosis
    )
