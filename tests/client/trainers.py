"""Training scripts for test_launchers.py: `trainers.py NAME URL FOLDER`.

Starting one takes seconds, so each tries many things, and notes what every rank saw in a file.
"""

import gc
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # loaded later, it would keep the process group for good
from torch.utils.data import DataLoader

import recordfeed
from recordfeed.torch import Dataset, Loader
from tests.support.gloo import check_that_gloo_has_ended
from tests.support.manual import run_example

NAME, URL, FOLDER = sys.argv[1], sys.argv[2], Path(sys.argv[3])
FEATURES = {"id": "int64", "ids": {"dtype": "int64", "kind": "ragged", "key": "id"}}
seen = {}


def dataset(**options):
    return Dataset(URL, "ids", **{"features": FEATURES, "batch_size": 4, "num_epochs": 1} | options)


def note(case, batch):
    """It fails if the batch has lost its attributes or its parts."""
    assert batch.size == len(batch["id"]) and batch["ids"].values.equal(batch["id"])
    seen.setdefault(case, []).append(batch["id"].tolist())


def note_all(case, loader, epochs=2):
    for _ in range(epochs):
        for batch in loader:
            note(case, batch)


def note_error(case, batches):
    try:
        next(iter(batches))
    except recordfeed.Error as error:
        seen[case] = str(error)


def report(rank, name=NAME):
    (FOLDER / f"{name}-{rank}.json").write_text(json.dumps(seen))


def leave_group():
    gc.collect()  # the frameworks' models hold the group, in cycles
    dist.destroy_process_group()
    check_that_gloo_has_ended()


def with_accelerate():
    from accelerate import Accelerator, DataLoaderConfiguration

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    model, loader = accelerator.prepare(torch.nn.Linear(1, 1), Loader(dataset(), num_workers=2))
    seen["synced"] = []
    for _ in range(3):
        for batch in loader:
            note("accelerate", batch)
            with accelerator.accumulate(model):
                seen["synced"].append(accelerator.sync_gradients)
            if len(seen["accelerate"]) in (9, 14):
                accelerator.save_state(FOLDER / f"state-{len(seen['accelerate'])}")
    accelerator.wait_for_everyone()
    for done in (9, 14):
        accelerator = Accelerator(cpu=True)
        _, loader = accelerator.prepare(torch.nn.Linear(1, 1), Loader(dataset()))
        accelerator.load_state(FOLDER / f"state-{done}")
        note_all(f"accelerate after {done}", loader, 3 - done // 7)

    for dispatch in (True, False):
        config = DataLoaderConfiguration(dispatch_batches=dispatch)
        plain = DataLoader(dataset(), batch_size=None, num_workers=int(dispatch))
        note_error(
            f"dispatch {dispatch}", Accelerator(cpu=True, dataloader_config=config).prepare(plain)
        )


def with_hugging_face():
    """A subclass of the stock Trainer, which resumes by skipping batches."""
    from accelerate import skip_first_batches
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, **batch):
            return {"loss": super().forward(batch["id"].float()[:, None]).sum()}

    class Resuming(Trainer):
        def get_train_dataloader(self):
            return Loader(self.train_dataset)

        def compute_loss(self, model, inputs, **options):
            note(self.case, inputs)
            return super().compute_loss(model, inputs, **options)

        def get_resumed_dataloader(self, loader, batches):
            loader.set_epoch(int(self.state.epoch))
            return super().get_resumed_dataloader(loader, batches)

    def train(kind, case, checkpoint=None):
        arguments = TrainingArguments(
            FOLDER / case,
            use_cpu=True,
            ddp_backend="gloo",
            num_train_epochs=3,
            save_steps=1,
            save_strategy="no" if checkpoint else "steps",
            disable_tqdm=True,
            report_to=[],
        )
        trainer = kind(Model(1, 1), arguments, train_dataset=dataset())
        trainer.case = case
        trainer.train(checkpoint and str(FOLDER / "trainer" / f"checkpoint-{checkpoint}"))
        dist.barrier()

    train(Resuming, "trainer")
    for done in (9, 14):
        train(Resuming, f"trainer after {done}", done)
    unsized = Loader(dataset(on_error="skip"))
    unsized.set_epoch(0)
    note_error("skipping with no length", skip_first_batches(unsized, 2))
    note_error("skipping with no epoch", skip_first_batches(Loader(dataset()), 2))


def under_torchrun():
    note_all("variables", DataLoader(dataset(), batch_size=None, num_workers=1))
    with_accelerate()
    with_hugging_face()
    for library in ("accelerate", "transformers"):
        run_example(library, URL)
    report(dist.get_rank())


def forked_rank(rank, made_before):
    dist.init_process_group("gloo", f"file://{FOLDER}/group", rank=rank, world_size=2)
    for turn in range(2):  # one after the other, so that a shared position would show
        if turn == rank:
            how = {"multiprocessing_context": "spawn" if rank else "fork", "num_workers": 1}
            note_all("forked", DataLoader(made_before, None, persistent_workers=True, **how))
        dist.barrier()
    report(rank, "forks")
    dist.destroy_process_group()


def alone_with_accelerate():
    from accelerate import Accelerator

    note_error("prepared alone", Accelerator(cpu=True).prepare(DataLoader(dataset(), None)))


class Unsized(Loader):
    """As that of a packed or endless stream is."""

    def __len__(self):
        raise TypeError


def under_lightning():
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Model(lightning.LightningModule):
        def __init__(self, case):
            super().__init__()
            self.case, self.layer = case, torch.nn.Linear(1, 1)

        def training_step(self, batch):
            note(self.case, batch)
            return self.layer(batch["id"].to(self.dtype)[:, None]).sum()

        def validation_step(self, batch):
            note(f"{self.case}, validation", batch)

        def predict_step(self, batch):
            note(self.case, batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0)

    def trainer(**options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        saves = {"enable_checkpointing": "callbacks" in options}
        return lightning.Trainer(accelerator="cpu", **{"max_epochs": 3} | quiet | saves | options)

    def fit_and_resume(case, make, **options):
        """From within the second epoch, from its last batch, and from its end."""
        folder, loader = FOLDER / case, make()
        each_step = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
        each_epoch = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
        trainer(callbacks=[each_step, each_epoch], **options).fit(Model(case), loader)
        steps = options.get("limit_train_batches", 7)
        for name in (f"step={steps + 2}", f"step={2 * steps}", "epoch=1"):
            resumed = trainer(**options)
            resumed.fit(Model(f"{case} after {name}"), make(), ckpt_path=folder / f"{name}.ckpt")

    def alone(kind=Loader, **options):
        return lambda: kind(dataset(batch_size=8, **options))

    if "LOCAL_RANK" not in os.environ:  # the launcher has yet to start the second process
        torch.multiprocessing.start_processes(forked_rank, (dataset(),), 2, start_method="fork")
        alone_with_accelerate()
        for library in ("torchdata", "lightning"):
            run_example(library, URL)
        fit_and_resume("unsized", alone(Unsized))
        fit_and_resume("stretches", alone(num_epochs=0, max_batches=7))
        fit_and_resume("limited", alone(), limit_train_batches=3)
        for case, make, rest in [
            ("stopped", alone(), {}),
            ("stopped by steps", alone(), {"max_steps": 21, "max_epochs": -1}),
            ("endless", alone(num_epochs=0), {"max_steps": 21}),
        ]:
            (first := trainer(max_steps=9)).fit(Model(case), make())
            first.save_checkpoint(FOLDER / "stopped.ckpt")
            trainer(**{"max_epochs": 4} | rest).fit(
                Model(case), make(), ckpt_path=FOLDER / "stopped.ckpt"
            )
        trainer(max_epochs=1, precision="bf16-true").fit(Model("half"), alone()(), alone()())
        trainer().predict(Model("predict"), alone()())
        for workers in (0, 1):
            plain = DataLoader(dataset(batch_size=8), None, num_workers=workers)
            trainer(limit_train_batches=3).fit(Model(f"limited, {workers} workers"), plain)
        other = trainer()
        other.fit_loop._load_combined_loader_states = lambda: None
        del other.fit_loop._combined_loader_states_to_load  # as if a release had renamed it
        try:
            other.fit(Model("other"), alone()())
        except recordfeed.Error as error:
            seen["other Lightning"] = str(error)

    two = {"devices": 2, "strategy": "ddp"}
    made_before = DataLoader(dataset(), batch_size=None, num_workers=1)
    trainer(**two).fit(Model("plain"), made_before)
    fit_and_resume("ddp", lambda: Loader(dataset(), num_workers=2), **two)
    report(dist.get_rank())


if __name__ == "__main__":
    {"torchrun": under_torchrun, "lightning": under_lightning}[NAME]()
    leave_group()
