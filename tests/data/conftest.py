import pytest

from finetune.config.compose import compose
from finetune.prepare.pipeline import read_data
from tests.support import tiny


@pytest.fixture
def read():
    """Prepares a data file for a tiny model. The result has `.report`, `.ids` and `.answers`."""

    def prepare(path, **overrides):
        from types import SimpleNamespace

        keys = {key.replace("__", "."): value for key, value in overrides.items()}
        _, _, data = read_data(compose(None, {"model.name": str(tiny()), "data.path": path and str(path)} | keys))
        examples, decode = list(data.corpus.everything()), data.setup.tokenizer.decode
        return SimpleNamespace(
            report=data.report,
            corpus=data.corpus,
            notes=" ".join(data.report.notes),
            ids=[example.ids.tolist() for example in examples],
            texts=[decode(example.ids) for example in examples],
            answers=[decode(example.ids[example.supervised]).removesuffix("</s>") for example in examples],
        )

    return prepare
