"""Hugging Face's Trainer, for datasets that are already batched and split among the ranks."""

from typing import Any

import torch
import transformers
from accelerate.utils import gather_object, recursively_apply

from recordfeed._core.wire_json import plain_option
from recordfeed._errors import Error
from recordfeed.huggingface._loaders import ModelInputs, RecordfeedPosition, TrainerLoader
from recordfeed.torch import Dataset


class _Evaluation:
    """Gathers one evaluation's batches, which may differ in size, and sums its loss."""

    def __init__(self, accelerator: Any, rank: int) -> None:
        self._accelerator, self._rank = accelerator, rank
        self._real_rows: list[int] = []  # of each process's batch in this step
        self.rows = 0
        self.tokens: Any = None  # the labels in this batch, if the model's loss is their mean
        self._loss_and_weight = torch.zeros(2, dtype=torch.float64)

    def add(self, real_rows: int, loss: torch.Tensor | None) -> None:
        own = torch.tensor([[self._rank, real_rows]], device=self._accelerator.device)
        counted_ranks = set()
        self._real_rows = []
        # The processes that hold parts of one model have the same rank, and the same batch.
        for rank, rows in self._accelerator.gather(own).tolist():
            self._real_rows.append(0 if rank in counted_ranks else rows)
            counted_ranks.add(rank)
        self.rows += sum(self._real_rows)
        weight = float(real_rows if self.tokens is None else self.tokens.sum())
        if loss is not None and real_rows and weight:
            self._loss_and_weight += torch.tensor([float(loss), 1], dtype=torch.float64) * weight
        self.tokens = None

    def gather(self, outputs: Any) -> Any:
        """Return the real rows of all processes, in the stream's order."""
        return recursively_apply(self._gather_rows, outputs)

    def _gather_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        # Repeating rows gives every process the same shape. It also gives the loss, which comes
        # as copies of one number, a copy for each row.
        tensor = tensor if tensor.ndim else tensor[None]
        rows = torch.arange(max(self._real_rows), device=tensor.device)
        gathered: torch.Tensor = self._accelerator.gather(tensor[rows % len(tensor)])
        return gathered[torch.cat([rows < real for real in self._real_rows]).to(gathered.device)]

    def mean_loss(self) -> float:
        # Lists of numbers keep their 64 bits on devices whose tensors cannot.
        totals = gather_object([self._loss_and_weight.tolist()])
        loss, weight = torch.tensor(totals, dtype=torch.float64).sum(0)
        return float(loss / weight)


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """The stock Trainer, which also takes a `recordfeed.torch.Dataset` wherever it takes a dataset.

    The batch size is the dataset's. Checkpoints hold the stream's cursor, so a resume goes on at
    the next batch and replays nothing. Evaluation counts each record once, on any number of ranks.
    """

    _evaluation: _Evaluation | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.add_callback(RecordfeedPosition)

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, Dataset):
            return super().get_train_dataloader()
        return self._loader_for(self.train_dataset)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, TrainerLoader):
            return dataloader  # RecordfeedPosition has already put it at the next batch
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        if not isinstance(dataset, Dataset):
            return super().get_eval_dataloader(eval_dataset)
        return self.get_test_dataloader(dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, Dataset):
            return super().get_test_dataloader(test_dataset)
        options = test_dataset._options
        has_end = any(plain_option(options, name, 0) for name in ("num_epochs", "max_batches"))
        return self._loader_for(test_dataset, **({} if has_end else {"num_epochs": 1}))

    def _loader_for(self, dataset: Dataset, **options: Any) -> TrainerLoader:
        """The loader has a copy of the dataset, so that each call starts at the same batch."""
        collator, args = self.data_collator, self.args
        is_padding = type(collator) is transformers.DataCollatorWithPadding  # a tokenizer's default
        if collator is not transformers.default_data_collator and not is_padding:
            message = "the batches are already collated, so data_collator would not run"
            raise Error(f"{message}; give the dataset a `transform` instead", "invalid_argument")
        if plain_option(dataset._options, "pad_remainder", False):
            message = "the model's loss would count the copies that pad_remainder adds"
            raise Error(f"{message}; leave it out, as this Trainer needs none", "invalid_argument")
        if args.dataloader_drop_last:
            options["drop_remainder"] = True
        model = self.accelerator.unwrap_model(self.model)
        label_names = [*self.label_names, *(["labels"] if self.compute_loss_func else [])]
        loader = TrainerLoader(
            dataset._copy_with(**options),
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory,
            persistent_workers=args.dataloader_persistent_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=args.dataloader_multiprocessing_context,
            collate_fn=ModelInputs(model, label_names, args.remove_unused_columns),
            # Workers seeded from the global generator would change dropout after a resume.
            generator=torch.Generator().manual_seed(args.seed + args.process_index),
        )
        self.accelerator.prepare_data_loader(loader)
        return loader

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if self._evaluation:
            # The model takes the mean over this rank's labels, and the evaluation weighs it.
            self._evaluation.tokens = num_items_in_batch
            num_items_in_batch = num_items_in_batch if self.compute_loss_func else None
        result = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        # A rank that has no record in an epoch's last step holds a copy, which must teach nothing.
        is_copy = getattr(inputs, "size", None) == 0
        return result * 0 if is_copy and not return_outputs else result

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        loss, logits, labels = super().prediction_step(model, inputs, *args, **kwargs)
        if self._evaluation:
            self._evaluation.add(inputs.size, loss)
        return loss, logits, labels

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        arguments = dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not isinstance(dataloader, TrainerLoader):
            return super().evaluation_loop(*arguments)
        rank = plain_option(dataloader.dataset._ranked_options(), "rank", 0)
        evaluation = self._evaluation = _Evaluation(self.accelerator, rank)
        was_averaging = self.args.average_tokens_across_devices
        self.args.average_tokens_across_devices, self.gather_function = False, evaluation.gather
        try:
            output = super().evaluation_loop(*arguments)
        finally:
            self.args.average_tokens_across_devices = was_averaging
            self._evaluation, self.gather_function = None, self.accelerator.gather_for_metrics
        if (name := f"{metric_key_prefix}_loss") in output.metrics:
            output.metrics[name] = evaluation.mean_loss()
        return output._replace(num_samples=evaluation.rows)
