"""The log of a run that has more to report: a GPU's MFU, a curriculum's stage, samples, or trackers."""

from contextlib import suppress

from configurator import Values
from model import Transformer
from parts.data.batches import Data
from parts.devices import flops_per_token
from parts.errors import UserError
from parts.training.folder import RunFolder
from parts.training.log import Log
from parts.training.progress import Progress


class FullLog(Log):
    def __init__(self, settings: Values, folder: RunFolder, progress: Progress, data: Data, model: Transformer) -> None:
        super().__init__(settings, folder, progress, data)
        self.model = model
        self.tokenizer = data.tokenizer if settings["sample_tokens"] else None  # now, so that a failure costs no steps
        self.peak_tokens_per_s = self.trackers = None
        if data.world.device.type == "cuda" and settings["dtype"] != "float32" and not settings["variants"]:
            from parts.gpus import peak_flops

            self.peak_tokens_per_s = peak_flops(data.world.device) * data.world.size / flops_per_token(model)
        if self.writes and (settings["tensorboard_log"] or settings["wandb_log"]):
            from parts.training.trackers import Trackers

            self.trackers = Trackers(folder, settings, progress.step)

    def step(self, measured: dict[str, float], seconds: float) -> dict[str, float]:
        record = super().step(measured, seconds)
        if self.peak_tokens_per_s:
            record["mfu"] = record["tokens_per_s"] / self.peak_tokens_per_s
        if self.data.mixture and self.settings["curriculum"]:
            record["stage"] = self.data.mixture.stage(self.progress.step - 1)
        return record

    def _show(self, record: dict[str, float]) -> None:
        super()._show(record)
        if self.trackers:
            self.trackers.write(record)

    def _review(self, record: dict[str, float]) -> None:
        if self.tokenizer:
            from parts.generation import Generator

            generator = Generator(self.model.eval(), self.tokenizer, seed=self.progress.step)
            with suppress(UserError):  # weights too broken to sample from are reported as a divergence
                self._say("sample: " + "".join(texts[0] for texts in generator.stream(self.settings["sample_tokens"])))
            self.model.train()
        super()._review(record)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        super().__exit__(kind, error, traceback)
        if self.trackers:
            self.trackers.close(failed=bool(error or self.ruin))
