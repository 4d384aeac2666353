"""The loaders that the Trainer iterates, and the callback that saves the training one's place."""

import inspect
from collections.abc import Mapping
from itertools import islice
from typing import Any

import transformers

from recordfeed._errors import Error
from recordfeed.torch import Loader
from recordfeed.torch._share import Fill
from recordfeed.torch._tensors import TensorBatch, as_tensor, mapped


class TrainerLoader(Loader):
    """The Trainer's epochs may differ from the stream's passes, as after a resume on more ranks.

    So this loader ignores the Trainer's epoch numbers, and always gives the next batch.
    """

    def set_epoch(self, epoch: int) -> None:
        pass

    def _goes_on_after_break(self) -> bool:
        return True

    def _fill(self, accelerator: Any) -> Fill:
        """Models fail on an empty batch, and the Trainer here can gather unequal ones."""
        return Fill.NO_EMPTY_BATCH


class ModelInputs:
    """Does for a whole batch what the stock Trainer's collator does for a list of examples."""

    def __init__(self, model: Any, label_names: list[str], remove_unused: bool) -> None:
        model = model.get_base_model() if hasattr(model, "get_base_model") else model  # under PEFT
        parameters = inspect.signature(model.forward).parameters
        self._names = {*parameters, *label_names}
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        self._keeps_all = takes_any or not remove_unused
        self._is_from_transformers = isinstance(model, transformers.PreTrainedModel)

    def __call__(self, batch: Any) -> TensorBatch:
        if not isinstance(batch, TensorBatch):
            message = f"the transform must return a dict, not a {type(batch).__name__}"
            raise Error(message, "invalid_argument")
        if self._is_from_transformers:
            self._check_documents_stay_apart(batch)
        wants_labels = "labels" in self._names and "label" not in self._names
        if wants_labels and "label" in batch and "labels" not in batch:
            batch["labels"] = batch.pop("label")
        kept = {name: batch[name] for name in batch if self._keeps_all or name in self._names}
        return batch._with(mapped(kept, as_tensor))

    def _check_documents_stay_apart(self, batch: Mapping[str, Any]) -> None:
        is_packed = "segment_ids" in batch and "positions" in batch
        if is_packed and "position_ids" not in batch and "attention_mask" not in batch:
            advice = "give the dataset transform=recordfeed.huggingface.causal_lm"
        elif "cu_seq_lens_q" in batch and "position_ids" not in self._names:
            advice = "it takes no position_ids, so use padded features in place of `pack`"
        else:
            return
        message = f"the model would attend across the documents of a packed row; {advice}"
        raise Error(message, "invalid_argument")


class RecordfeedPosition(transformers.TrainerCallback):  # type: ignore[misc]
    """Keeps the training loader's state in `trainer_state.json`, beside the step that it follows.

    Checkpoints hold it under this class's name, so the name must not change.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        loader = objects["train_dataloader"]
        if not isinstance(loader, TrainerLoader) or not state.global_step or args.ignore_data_skip:
            return
        if saved := state.stateful_callbacks.get("RecordfeedPosition"):
            loader.load_state_dict(saved["loader"])
        else:
            _read_past(loader, state.global_step, args.gradient_accumulation_steps)

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if isinstance(loader := objects["train_dataloader"], TrainerLoader):
            state.stateful_callbacks["RecordfeedPosition"] = {"loader": loader.state_dict()}


def _read_past(loader: Loader, steps: int, batches_per_step: int) -> None:
    """Find the place of a checkpoint that another Trainer wrote, which holds no cursor."""
    while steps:
        batches, steps_before = iter(loader), steps
        while steps and sum(1 for _ in islice(batches, batches_per_step)):
            steps -= 1
        if steps == steps_before:
            raise Error("the training dataset has no batches", "invalid_argument")
