"""Fine-tune a tiny language model on prompts and replies, with Hugging Face's Trainer.

    python examples/fine_tune.py chats.jsonl --tokenizer tokenizer.json --eos 50256

Each line of the file is like {"prompt": "What is 2 + 2?", "reply": " 4"}. It needs no server.
Kill the script and run it again, and it ends with the same weights.
"""

import argparse
import json
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import tokenizers
import transformers

import recordfeed
from recordfeed.huggingface import Trainer, causal_lm
from recordfeed.torch import Dataset

ROW_LENGTH = 128
REPLY = 2  # the reply's place in `join`, counted from 1


def prepare(chats: Path, tokenizer: Path, folder: Path) -> None:
    """Put the records and the tokenizer in the folder that the server will read."""
    if not any(folder.glob("chats-*")):  # shards appear only once all of them are written
        convert = [sys.executable, "-m", "recordfeed_server", "convert", chats, folder / "chats"]
        subprocess.run(convert, check=True)
    shutil.copy(tokenizer, folder / "tokenizer.json")


def packed_chats(client: recordfeed.Client, eos: int, split: str) -> Dataset:
    """The server tokenizes each prompt and reply, joins them, and packs several into a row."""
    input_ids = {
        "dtype": "string",
        "kind": "ragged",
        "join": ["prompt", "reply"],
        "decode": {"tokenizer": "tokenizer.json"},
    }
    return Dataset(
        client,
        "chats-*",
        split=split,
        features={"input_ids": input_ids},
        pack={"length": ROW_LENGTH, "method": "best_fit", "eos": {"input_ids": eos}},
        batch_size=4,
        transform=partial(causal_lm, train_on=[REPLY]),
    )


def tiny_model(tokenizer: Path, eos: int) -> transformers.PreTrainedModel:
    """For a real job, use `transformers.AutoModelForCausalLM.from_pretrained` instead."""
    transformers.set_seed(0)
    vocabulary = tokenizers.Tokenizer.from_file(str(tokenizer)).get_vocab_size()
    sizes = {"n_positions": ROW_LENGTH, "n_embd": 32, "n_layer": 1, "n_head": 2}
    special = {"bos_token_id": eos, "eos_token_id": eos}
    config = transformers.GPT2Config(vocab_size=vocabulary, **sizes, **special)
    return transformers.GPT2LMHeadModel(config)


def last_whole_checkpoint(folder: Path) -> str | None:
    """The Trainer writes `trainer_state.json` last, so a kill can leave it missing or cut short."""
    steps = {}
    for state in folder.glob("checkpoint-*/trainer_state.json"):
        try:
            steps[json.loads(state.read_text())["global_step"]] = str(state.parent)
        except json.JSONDecodeError:
            continue
    return steps[max(steps)] if steps else None


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("chats", type=Path, help="a JSON Lines file with `prompt` and `reply`")
    parser.add_argument("--tokenizer", type=Path, required=True, help="a tokenizer.json")
    parser.add_argument("--eos", type=int, required=True, help="the id that ends a reply")
    parser.add_argument("--output", type=Path, default=Path("fine-tuned"))
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=50)
    args = parser.parse_args()

    arguments = transformers.TrainingArguments(
        args.output,
        max_steps=args.steps,  # a packed stream has no length
        save_steps=args.save_every,
        learning_rate=1e-2,
        disable_tqdm=True,
    )
    data = args.output / "data"
    with arguments.main_process_first():
        if arguments.local_process_index == 0:
            prepare(args.chats, args.tokenizer, data)

    with recordfeed.local(data) as client:
        trainer = Trainer(
            tiny_model(args.tokenizer, args.eos),
            arguments,
            train_dataset=packed_chats(client, args.eos, split="[:90%]"),
            eval_dataset=packed_chats(client, args.eos, split="[90%:]"),
        )
        if checkpoint := last_whole_checkpoint(args.output):
            print(f"resuming from {checkpoint}", flush=True)
        trainer.train(resume_from_checkpoint=checkpoint)
        trainer.save_model()
        print(f"loss on the held-out replies: {trainer.evaluate()['eval_loss']:.3f}")


if __name__ == "__main__":
    main()
