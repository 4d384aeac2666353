"""Whole jobs for test_jobs.py: `jobs.py URL OTHER_URL FOLDER`.

Importing the frameworks takes far longer than the jobs do. So this process imports them once, and
forks the ranks of each world size with the variables that torchrun sets. Each rank notes what it
saw in a file.
"""

import gc
import json
import os
import socket
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import lightning
import torch
import torch._dynamo
import torch.distributed as dist
import transformers
from accelerate import Accelerator, ParallelismConfig
from accelerate.state import AcceleratorState
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

import recordfeed
from recordfeed.huggingface import Trainer, causal_lm
from recordfeed.torch import Dataset, Loader

URL, OTHER_URL, FOLDER = sys.argv[1], sys.argv[2], Path(sys.argv[3])
COUNTS = [int(path.name) for path in (FOLDER / "root/counts").iterdir()]
PACKED = {
    "features": {"input_ids": {"dtype": "int64", "kind": "ragged"}},
    "pack": {"length": 16, "method": "best_fit"},
    "batch_size": 2,
}
seen = {}


def records(count, url=URL, **options):
    options = {"features": {"id": "int64"}, "batch_size": 8, "num_epochs": 1} | options
    return Dataset(url, f"counts/{count}", **options)


def ids_in(batches):
    return [batch["id"].tolist() for batch in batches]


def error_of(function):
    try:
        function()
    except recordfeed.Error as error:
        return str(error)


def evaluate_by_hand():
    for count in COUNTS:
        totals = torch.zeros(2, dtype=torch.int64)
        for batch in Loader(records(count)):
            totals += torch.stack([batch["id"].sum(), torch.tensor(batch.size)])
        dist.all_reduce(totals)
        seen[f"by hand {count}"] = totals.tolist()


def evaluate_with_accelerate():
    accelerator = Accelerator(cpu=True)
    for count in COUNTS:
        for name, options in {"accelerate": {}, "padded": {"pad_remainder": True}}.items():
            loader = accelerator.prepare(Loader(records(count, **options), int(count == 35)))
            gathered = [accelerator.gather_for_metrics(batch["id"]) for batch in loader]
            seen[f"{name} {count}"] = torch.cat(gathered).tolist()
        loader = accelerator.prepare_data_loader(Loader(records(count)))
        seen[f"copies {count}"] = sum(len(batch["id"]) - batch.size for batch in loader)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.ids = torch.nn.Linear(1, 1), []

    def validation_step(self, batch):
        self.ids.append(batch["id"].tolist())
        values = batch["id"].view(len(batch["id"]), -1).float()  # fails on an empty batch
        self.log("mean", values.mean(), sync_dist=True, batch_size=batch.size)

    def predict_step(self, batch):
        return batch["id"].tolist()

    def configure_model(self):
        pass


def lightning_trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    return lightning.Trainer(accelerator="cpu", devices=dist.get_world_size(), **quiet, **options)


def evaluate_with_lightning():
    trainer = lightning_trainer(strategy="ddp")
    for count in COUNTS:
        plain = DataLoader(records(count), None, num_workers=int(count == 1))
        loaders = Loader(records(count)), plain
        results = [trainer.validate(Module(), each, verbose=False)[0] for each in loaders]
        seen[f"lightning {count}"] = [result["mean"] for result in results]
        seen[f"predicted {count}"] = trainer.predict(Module(), Loader(records(count)))


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor(2.0))

    def forward(self, id, labels):
        guesses = self.scale * id.view(len(id), -1)[:, 0]
        return {"loss": (guesses - labels).mean(), "logits": guesses}


def labelled(batch):
    return {"id": batch["id"], "label": batch["id"].float(), "unused": batch["id"]}


def hf_trainer(model, name="unused", kind=Trainer, arguments=None, **objects):
    backend = "gloo" if dist.get_world_size() > 1 else None
    quiet = {"disable_tqdm": True, "report_to": [], "logging_strategy": "no"}
    folder = FOLDER / f"{name}-{dist.get_world_size()}"
    arguments = TrainingArguments(
        folder, use_cpu=True, ddp_backend=backend, **quiet, **arguments or {}
    )
    return kind(model, arguments, **objects)


def language_model():
    torch.manual_seed(0)
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 16, "initializer_range": 0.5}
    return GPT2LMHeadModel(GPT2Config(vocab_size=50, bos_token_id=0, eos_token_id=0, **sizes))


def evaluate_with_hugging_face():
    def count_labels(prediction):
        return {"count": len(prediction.label_ids), "sum": prediction.label_ids.sum()}

    trainer = hf_trainer(Regression(), compute_metrics=count_labels)
    for count in COUNTS:
        dataset = records(count, transform=labelled, num_epochs=None)
        metrics = trainer.evaluate(dataset)
        seen[f"trainer {count}"] = [metrics[f"eval_{name}"] for name in ("loss", "count", "sum")]
        seen[f"trainer predicted {count}"] = trainer.predict(dataset).predictions.tolist()

    documents = Dataset(URL, "documents", transform=causal_lm, **PACKED)
    seen["language loss"] = hf_trainer(language_model()).evaluate(documents)["eval_loss"]


class Noting(Trainer):
    def training_step(self, model, inputs, *args):
        self.cursors.append([self.state.global_step, inputs.cursor])
        return super().training_step(model, inputs, *args)


def train_and_resume(name, dataset, model, resumes, **arguments):
    """Note the batches of each step and the last weights, unbroken and from some checkpoints."""

    def train(run, checkpoint=None):
        saving = {"save_steps": 1, "save_strategy": "no" if checkpoint else "steps"}
        trainer = hf_trainer(model(), name, Noting, arguments | saving, train_dataset=dataset)
        trainer.cursors = []
        trainer.train(checkpoint and f"{trainer.args.output_dir}/checkpoint-{checkpoint}")
        weights = torch.cat([each.flatten() for each in trainer.model.parameters()])
        seen.setdefault(name, {})[run] = {"cursors": trainer.cursors, "weights": weights.tolist()}
        dist.barrier()
        return Path(trainer.args.output_dir)

    folder = train("unbroken")
    for step in resumes:
        with patch("recordfeed.huggingface._loaders._read_past", None):  # nothing is replayed
            train(str(step), step)
    if dist.get_rank() == 0:  # make it a checkpoint of the stock Trainer's, with no cursor
        path = folder / f"checkpoint-{resumes[-1]}/trainer_state.json"
        state = json.loads(path.read_text())
        del state["stateful_callbacks"]["RecordfeedPosition"]
        path.write_text(json.dumps(state))
    dist.barrier()
    train(f"{resumes[-1]} with no cursor", resumes[-1])


def resume_with_hugging_face():
    packed = partial(Dataset, URL, "documents", transform=causal_lm, **PACKED)
    steps_per_pass = len(list(packed(num_epochs=1)))
    seen["steps per pass"] = steps_per_pass
    resumes, steps = [steps_per_pass, steps_per_pass + 1], 2 * steps_per_pass + 1
    train_and_resume("finite", packed(num_epochs=1), language_model, resumes, max_steps=steps)
    accumulating = {"max_steps": 5, "gradient_accumulation_steps": 2, "dataloader_num_workers": 1}
    train_and_resume("endless", packed(), language_model, [3], **accumulating)
    sized = records(49, transform=labelled)
    train_and_resume("sized", sized, Regression, [4, 6], num_train_epochs=3)


def refusals():
    packed = Dataset(URL, "documents", num_epochs=1, **PACKED)
    seen["no causal_lm"] = error_of(lambda: hf_trainer(language_model()).evaluate(packed))
    bloom = transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=50, n_layer=1))
    separated = Dataset(URL, "documents", transform=causal_lm, **PACKED)
    seen["no position_ids"] = error_of(lambda: hf_trainer(bloom).evaluate(separated))
    dataset = records(35, transform=labelled)
    collating = hf_trainer(Regression(), data_collator=dict)
    seen["collator"] = error_of(lambda: collating.evaluate(dataset))
    stock = hf_trainer(Regression(), kind=transformers.Trainer)
    seen["stock trainer"] = error_of(lambda: stock.evaluate(dataset))


def read_from_two_servers():
    """The other server has a copy of `counts/35`, and one more file in `counts/49`."""
    for count in (35, 49):
        for workers in (0, 1):
            dataset = records(count, OTHER_URL if dist.get_rank() else URL, batch_size=5)
            loader = DataLoader(dataset, None, num_workers=workers)
            for turn in range(2):
                if turn == dist.get_rank():
                    seen[f"replicas {count} {workers}"] = error_of(partial(list, loader))
                dist.barrier()


def split_the_model():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    seen["own mesh"] = error_of(lambda: list(Loader(records(49))))
    given = {"rank": mesh["dp"].get_local_rank(), "world_size": mesh["dp"].size()}
    seen["own mesh, told"] = ids_in(Loader(records(44, **given)))

    for name, loader in {
        "lightning": Loader(records(44)),
        "lightning, DataLoader": DataLoader(records(44), None, num_workers=1),
    }.items():
        strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=2)
        lightning_trainer(strategy=strategy).validate(module := Module(), loader, verbose=False)
        seen[name] = module.ids

    dataset = records(49, transform=labelled, **given)
    seen["trainer, told"] = hf_trainer(Regression()).predict(dataset).predictions.tolist()
    AcceleratorState._reset_state()

    # accelerate builds its mesh on CPUs too, but then insists on accelerators.
    with patch.object(Accelerator, "multi_device", True):
        config = ParallelismConfig(dp_shard_size=2, tp_size=2)
        accelerator = Accelerator(cpu=True, parallelism_config=config)
    seen["accelerate"] = ids_in(accelerator.prepare_data_loader(Loader(records(44), 1)))


EVALUATIONS = [
    evaluate_by_hand,
    evaluate_with_lightning,
    evaluate_with_accelerate,
    evaluate_with_hugging_face,
]
JOBS = {
    1: [evaluate_with_hugging_face, refusals],
    2: [*EVALUATIONS, read_from_two_servers, resume_with_hugging_face],
    3: EVALUATIONS,
    4: [split_the_model],
}


def run_rank(rank, world_size, port):
    variables = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "TORCHELASTIC_RUN_ID": "test"}
    variables |= {"WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": world_size}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in variables.items()})
    dist.init_process_group("gloo")
    for job in JOBS[world_size]:
        job()
    (FOLDER / f"seen-{world_size}-{rank}.json").write_text(json.dumps(seen))
    dist.barrier()
    os._exit(0)  # gloo's threads can abort an orderly exit


if __name__ == "__main__":
    gc.freeze()  # the frameworks collect garbage often, which would walk all that was imported
    for size in JOBS:
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = free.getsockname()
        torch.multiprocessing.start_processes(
            run_rank, (size, address[1]), size, start_method="fork"
        )
