"""From an experiment's settings to a run that is ready for any rank to train."""

import logging
import math
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

from lmtrain import stages
from lmtrain.checks import BUDGETS, Settings, build_additions, build_section, defaults, fill, inherit
from lmtrain.core import hardware, memory, ranks
from lmtrain.core.budget import Batching, flops_per_example, rounded_up
from lmtrain.core.data import TaskData
from lmtrain.core.errors import UserError
from lmtrain.core.files import user_path, write_text
from lmtrain.core.history import EarlyStopping
from lmtrain.core.module import TaskModule
from lmtrain.core.run_folder import Run, digest
from lmtrain.core.settings import flatten
from lmtrain.core.stored import weights_fingerprint
from lmtrain.core.summary import summarise
from lmtrain.core.trainer import resolve_hardware
from lmtrain.core.training import Training
from lmtrain.loading import load_model
from lmtrain.overrides import is_path
from lmtrain.stages import Request

log = logging.getLogger(__name__)

# Compiling takes a minute or two, and saves a tenth to a quarter. Either of these is several minutes of training.
COMPILE_FROM_STEPS, COMPILE_FROM_WEIGHT_STEPS = 10_000, 8e9
# Changing these does not make it another run. Paths count through the fingerprints of what they hold.
_INCIDENTAL = ("checkpoint_every", "data.workers", "trainer.log_every_n_steps")
# These may change as a run goes on, within rules of their own.
_DIVISION = ("trainer.devices", "trainer.num_nodes", "trainer.strategy", "trainer.accumulate_grad_batches")
_STOPPING = ("early_stopping.patience", "early_stopping.target")


class Experiment:
    """Making one prepares the data and refuses what cannot run, but leaves the run folder alone.

    It holds no module, so that it can be sent to each rank, which builds its own.
    """

    def __init__(self, request: Request) -> None:
        self.name, self.settings, self.swept = request.experiment, request.settings, request.swept
        self.source = load_model(self.settings["init_from"]) if self.settings["init_from"] else None
        if self.source:
            inherit(self.settings, self.source, request.typed)
        self.tokenizer = stages.named_tokenizer(self.settings, self.source) if request.first_stage else None
        if self.tokenizer and not self.source:
            fill(self.settings, "data", self.tokenizer.inherited_settings()["data"], request.typed)
        self.first_stage = stages.first_stage(request) if request.first_stage and not self.tokenizer else None
        for section in ("model", "optim", "schedule"):  # to refuse them before the data takes its time
            build_section(self.settings[section])
        self.data: TaskData = build_section(self.settings["data"], seed=self.settings["seed"])
        if self.source:
            self.data.follow(self.source)
        if self.tokenizer:
            self.data.follow(self.tokenizer)
            stages.report_changed_tokens(self.source, self.tokenizer, self.data)
        asked = self._all_that_decides_the_result()
        if self.first_stage:
            self.tokenizer = stages.untrained_tokenizer(self.first_stage)
        module = self._build_module()

        self.run = Run(user_path(self.settings["run_dir"] or Path("runs", self.name, digest(asked))))
        self.resumed_step: int | None = 0
        self._before = self.run.plan
        self._plan = self._make_plan(asked, module)
        if self.first_stage:
            self.first_stage.settings["run_dir"] = str(self.run.path / "tokenizer")
            if self._before:
                self.build_on(self.run)  # its checkpoints hold the tokenizer
        if self.settings["trainer"]["strategy"] == "fsdp":
            module.shardable_layers()
        self.training(module)  # Lightning has checks of its own
        self._baseline, self._next_verb = module.baseline, module.next_verb(str(self.run), self.data)

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Hold the run folder. Afterwards `resumed_step` says where training starts, or is None if it is over."""
        with self.run.claim(self._plan, self._before) as self.resumed_step:
            if self.resumed_step is None:
                log.info("This run is already complete. A larger budget with its run_dir extends it.")
            else:
                write_text(self.run.path / "config.yaml", OmegaConf.to_yaml(self.settings | {"run_dir": str(self.run)}))
                self._announce_changes()
            yield

    def build_on(self, run: Run) -> None:
        """Take the tokenizer of a finished first stage."""
        self.tokenizer, self.first_stage = stages.tokenizer_of(run), None

    def training(self, module: TaskModule | None = None) -> Training:
        return Training(
            experiment=self.name,
            run=self.run,
            module=module or self._build_module(),
            data=self.data,
            trainer_settings=self.settings["trainer"],
            eval_every=self.settings["eval_every"],
            checkpoint_every=self.settings["checkpoint_every"],
            early_stopping=EarlyStopping(**self.settings["early_stopping"]),
            compile=self.settings["compile"],
            fine_tune=self.source is not None,
            resumed_step=self.resumed_step or 0,
            swept=self.swept or {},
            callbacks=build_additions(self.settings, "callbacks", str(self.run)),
            loggers=build_additions(self.settings, "loggers", str(self.run)),
        )

    def summary(self) -> str:
        return summarise(self.run.results, self._baseline, str(self.run), self._next_verb)

    def memory_advice(self) -> str:
        accumulation = self._plan["batching"]["on_device"]["data.batch_size"] // self.data.batch_size
        return memory.advice(self.data.batch_sizes(), accumulation, str(self.run))

    def _build_module(self) -> TaskModule:
        settings, decided_by_data = self.settings, self.data.for_module()
        if self.tokenizer:
            decided_by_data |= {"tokenizer": self.tokenizer}
        torch.manual_seed(settings["seed"])
        parts = [build_section(settings[section]) for section in ("model", "optim", "schedule")]
        try:
            module = pkgutil.resolve_name(settings["module"])(*parts, seed=settings["seed"], **decided_by_data)
        except Exception as error:
            if memory.ran_out(error):
                raise UserError("The model alone does not fit in memory. Lower model.width or model.layers.") from error
            raise
        module.data = self.data  # a FLOP count takes the losses before any Trainer has set the module up
        if self.source:
            module.start_from(self.source)
        return module

    def _all_that_decides_the_result(self) -> Settings:
        """As JSON would give it back. An `auto` stays, so a run can change machines."""
        asked = {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in flatten(self.settings).items()
            if name not in _INCIDENTAL and not is_path(name) and not name.startswith("loggers.")
        }
        if self.tokenizer:
            asked |= {
                "the tokenizer's fingerprint": weights_fingerprint(self.tokenizer.network),
                "tokenizer_steps": None,
            }
        return asked | {
            "experiment": self.name,
            "the data's fingerprint": self.data.record()["fingerprint"],
            "init_from's fingerprint": weights_fingerprint(self.source.network) if self.source else None,
        }

    def _make_plan(self, asked: Settings, module: TaskModule) -> dict[str, Any]:
        """Resolve each `auto`, and refuse what the run in the folder cannot go on with."""
        before, trainer = self._before, self.settings["trainer"]
        free = {*BUDGETS, *_DIVISION, *_STOPPING, *self.data.batch_sizes()}
        identity = {name: value for name, value in asked.items() if name not in free}
        if before:
            left_out = defaults(self.settings)  # as is a setting that came after the run's version of lmtrain
            self.run.refuse_changes(left_out | before["identity"], left_out | identity)
        trainer |= resolve_hardware(**trainer)
        batching = self._divide_batch()
        self._resolve_steps(module)
        self._resolve_compile(module)
        steps, stopping = trainer["max_steps"], {name: asked[name] for name in _STOPPING}
        if before and steps <= before["steps"]:
            was = before["stopping"] | {"trainer.max_steps": before["steps"]}
            self.run.refuse_changes(was, stopping | {"trainer.max_steps": steps})
        return {"identity": identity, "steps": steps, "stopping": stopping, "batching": asdict(batching)}

    def _divide_batch(self) -> Batching:
        trainer, data = self.settings["trainer"], self.data
        devices = ranks.count(trainer)
        batching = Batching.of(data.batch_sizes(), trainer["accumulate_grad_batches"], devices)
        if self._before:
            batching = batching.going_on_from(Batching(**self._before["batching"]))
        examples = batching.effective["data.batch_size"]
        data.batches_per_step = examples / data.batch_size
        trainer["accumulate_grad_batches"] = math.ceil(data.batches_per_step / devices)
        if examples < devices * trainer["accumulate_grad_batches"]:
            raise UserError(f"A step of this run has {examples} {data.unit}, too few for {devices} devices. Use fewer.")
        return batching

    def _resolve_steps(self, module: TaskModule) -> None:
        settings, trainer, train = self.settings, self.settings["trainer"], self.data.splits["train"]
        per_step = self.data.examples_per_step()
        epoch = len(train) / per_step
        if trainer["max_steps"] is None and settings["flops"]:
            trainer["max_steps"] = rounded_up(settings["flops"] / per_step / flops_per_example(module, train))
        if trainer["max_steps"] is None:
            if settings["epochs"] is None:
                raise UserError("The run has no budget. Set trainer.max_steps or epochs.")
            trainer["max_steps"] = rounded_up(settings["epochs"] * epoch)
        if settings["epoch_limit"]:
            trainer["max_steps"] = min(trainer["max_steps"], rounded_up(settings["epoch_limit"] * epoch))
        for name in ("eval_every", "checkpoint_every"):
            if settings[name] == "epoch":
                settings[name] = rounded_up(epoch)

    def _resolve_compile(self, module: TaskModule) -> None:
        settings, trainer = self.settings, self.settings["trainer"]
        if settings["compile"] == "auto":
            weights = sum(weight.numel() for weight in module.network.parameters())
            repays = trainer["max_steps"] >= min(COMPILE_FROM_STEPS, COMPILE_FROM_WEIGHT_STEPS / weights)
            spoils_resume = trainer["accelerator"] == "cpu" and not module.has_steady_shapes(self.data)
            settings["compile"] = repays and not spoils_resume and hardware.has_compiler()
        elif settings["compile"] and trainer["accelerator"] == "cpu" and not hardware.has_compiler():
            raise UserError("compile=true needs a C++ compiler. Install g++, or set compile=false.")

    def _announce_changes(self) -> None:
        settings, before, trainer = self.settings, self._before, self.settings["trainer"]
        if self.source:
            log.info(f"Fine-tuning {settings['init_from']}, with its sizes, at a rate of {settings['optim']['lr']:g}")
        if before and before["steps"] < trainer["max_steps"]:
            log.info(f"Extending the budget from {before['steps']:,} steps, on a schedule fitted to the new one")
        on_device, effective = (sizes["data.batch_size"] for sizes in self._plan["batching"].values())
        if on_device * ranks.count(trainer) != effective:
            log.info("The number of devices has changed, and the run keeps its effective batch")
