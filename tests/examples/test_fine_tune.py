"""The fine-tuning example learns the replies, and a kill changes nothing."""

import json
import re
import sys
from importlib.util import find_spec

import pytest

from tests.support.launching import launch
from tests.support.network import isolated
from tests.support.reference import PROJECT
from tests.support.tokenizers import write_tokenizer

# The three runs are forks of one process, since the imports take longer than the training.
RUNS = """
import multiprocessing, os, runpy, signal, sys, transformers.models.gpt2.modeling_gpt2
main = runpy.run_path(sys.argv[1])["main"]

def run(output, killed_at):
    stock_step = transformers.Trainer.training_step

    def step(trainer, *args):
        if trainer.state.global_step == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return stock_step(trainer, *args)

    transformers.Trainer.training_step = step
    sys.argv[1:] = ["chats.jsonl", "--tokenizer=tokenizer.json", "--eos=1", f"--output={output}"]
    sys.argv += ["--steps=60", "--save-every=20"]
    main()

for output, killed_at in [("unbroken", None), ("broken", 27), ("broken", None)]:
    process = multiprocessing.get_context("fork").Process(target=run, args=(output, killed_at))
    process.start()
    process.join()
    assert process.exitcode == (-signal.SIGKILL if killed_at else 0)
"""


@pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers")
def test_killed_and_resumed_it_ends_with_the_same_weights(tmp_path):
    digits = "0123456789"
    write_tokenizer(tmp_path / "tokenizer.json", [*digits, "after", "comes"])
    chats = [
        {"prompt": f"{n * n % 7} after {n % 10} comes", "reply": f"{(n + 1) % 10}"}
        for n in range(1000)
    ]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    with isolated():
        launch([sys.executable, "-c", RUNS, PROJECT / "examples/fine_tune.py"], tmp_path)

    log = (tmp_path / "log").read_text()
    assert re.findall(r"resuming from (\S+)", log) == ["broken/checkpoint-20"]
    unbroken, resumed = (tmp_path / run / "model.safetensors" for run in ("unbroken", "broken"))
    assert unbroken.read_bytes() == resumed.read_bytes()
    first, second = map(float, re.findall(r"held-out replies: (\S+)", log))
    assert first == second < 1  # guessing the digit at random would give 1.15
