"""From a table of texts to predictions and to ONNX."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pandas as pd
import pytest
import torch
from pytorch_lightning import Trainer
from safetensors.torch import load_file

from pstl_lightning import InputError, ParameterSearch, TextClassifier, TextDataModule, cli
from tests.text_samples import needs_text_export, text_table, tiny_backbone, tiny_sentence_model

CONFIG = Path(__file__).parents[3] / "configs" / "texts" / "table.yaml"
SECRET = "xylophonist"
NEW = ["cat a " * 40, "", "rome", "=1+1\r\n这 APPLE", "b pear " * 500, "a " * 21 + "dog oslo", " c cat "]
SERVE = """
import json, sys
sys.modules.update(dict.fromkeys(["pstl_lightning", "torch", "transformers"]))
import numpy as np, onnxruntime, tokenizers

session = onnxruntime.InferenceSession("model.onnx")
metadata = session.get_modelmeta().custom_metadata_map
tokenizer = tokenizers.Tokenizer.from_str(metadata["tokenizer"])
fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}

def run(texts):
    encoded = tokenizer.encode_batch([text if isinstance(text, str) else tuple(text) for text in texts])
    names = [it.name for it in session.get_inputs()]
    inputs = {name: np.array([getattr(own, fields[name]) for own in encoded]) for name in names}
    return session.run(None, inputs)[0].tolist()

texts = json.load(sys.stdin)
print(json.dumps([json.loads(metadata["classes"]), run(texts), [run([text])[0] for text in texts]]))
"""


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = text_table(120).assign(other=text_table(120, seed=1).text.sample(frac=1, random_state=0).values)
    table.loc[::7, "label"] = table.label[::7].values[::-1]  # So that no probability is near 1.
    table.loc[::10, "text"] += f" {SECRET}" + " a cat dog" * 9
    table.to_csv("train.csv", index=False)


def fit(*args, command="fit"):
    given = ["--data.train=train.csv", "--model.backbone=encoder", "--output=out"]
    cli.main([command, f"--config={CONFIG}", *given, *args])
    return json.loads(Path("out/results.json").read_text())["runs"]


def use(command, *args):
    cli.main([command, "--config=out/config.yaml", "--ckpt_path=out/model.ckpt", *args])


@pytest.mark.parametrize("pairs", [False, True])
def test_onnx_and_its_tokenizer_give_the_predictions_with_no_backbone_or_training_file(pairs, capsys):
    needs_text_export()
    tiny_sentence_model("encoder", dense=True, prompt="query: ")
    fit("--model.max_tokens=200", *["--data.text_column=[text,other]"] * pairs)
    assert load_file("out/model.safetensors")["tap_weight"].any()
    shutil.rmtree("encoder")
    Path("train.csv").unlink()
    pd.DataFrame({"text": NEW, "other": NEW[::-1]}).to_csv("new.csv", index=False)

    capsys.readouterr()
    use("predict", "--data.predict=new.csv", "--output=answers.csv")
    assert "only the first 200 tokens are read" in "".join(capsys.readouterr())
    answers = pd.read_csv("answers.csv")
    assert answers.row.tolist() == list(range(len(NEW))) and answers.probability.min() < 0.9

    use("export", "--output=model.onnx")
    texts = json.dumps(list(zip(NEW, NEW[::-1], strict=True)) if pairs else NEW)
    done = subprocess.run([sys.executable, "-c", SERVE], input=texts, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    classes, together, alone = json.loads(done.stdout)
    for logits in (together, alone):
        probability, best = torch.tensor(logits).softmax(1).max(1)
        assert [classes[index] for index in best] == answers["class"].tolist()
        assert probability.tolist() == pytest.approx(answers.probability.tolist(), abs=1e-3)
    assert SECRET.encode() not in Path("model.onnx").read_bytes()


def test_every_method_runs_and_no_text_reaches_a_checkpoint():
    tiny_backbone("encoder")
    methods = ["scratch", "zero_shot", "linear_probe", "finetune", "lp_ft", "search"]
    options = ["--trainer.max_epochs=1", "--model.learning_rate=1e-3", "--seeds=1"]
    runs = fit(f"--methods=[{','.join(methods)}]", *options, command="compare")
    scores = {run["method"]: run["test_full"] for run in runs if run["strategy"] != "Greedy"}
    assert scores.keys() == set(methods) and min(scores["search"], scores["linear_probe"]) > 0.65
    checkpoints = list(Path("out").rglob("*.ckpt"))
    assert checkpoints
    for path in checkpoints:
        with zipfile.ZipFile(path) as archive:
            assert not any(SECRET.encode() in archive.read(name) for name in archive.namelist())


def test_exported_weights_start_another_run_that_tests_on_none_of_their_texts():
    tiny_backbone("encoder", "gpt2")
    [first] = fit()
    Path("out").rename("first")
    shutil.rmtree("encoder")
    [again] = fit("--source_weights=first/model.safetensors", "--method=zero_shot")
    assert again["test_full"] == first["test_full"] > 0.65


def test_a_plain_trainer_fits_and_answers_in_the_order_of_the_file():
    table = text_table(40, seed=2, longest=20)
    table[["text"]].to_csv("new.csv", index=False)
    data = TextDataModule("train.csv", predict="new.csv", split="enough")
    model = TextClassifier(tiny_backbone("encoder"))
    trainer = Trainer(max_epochs=2, callbacks=[ParameterSearch()], devices=1, barebones=True)
    trainer.fit(model, data)
    trainer.save_checkpoint("model.ckpt")
    [answers] = trainer.predict(model, data)

    restored = TextClassifier.load_from_checkpoint("model.ckpt", map_location="cpu").eval()
    alone = torch.cat([restored([text]) for text in table.text]).softmax(1).max(1)
    assert answers["class"] == [restored.classes[index] for index in alone.indices]
    assert answers["probability"] == pytest.approx(alone.values.tolist(), abs=1e-3)
    assert (table.label == answers["class"]).mean() > 0.8
    with pytest.raises(InputError, match="built for single texts"):
        restored.attach_to(TextDataModule("train.csv", text_column=["text", "other"]))
