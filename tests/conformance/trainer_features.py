"""Each function is a row of the Trainer's table in docs/features.md. It returns what must equal the reference."""

import copy
import os
import signal

import torch
from lightning.pytorch import callbacks
from lightning.pytorch.core.hooks import CheckpointHooks, DataHooks, ModelHooks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader, grad_norm
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader
from torchmetrics import MeanSquaredError

from tests import models
from tests.conformance.bench import (
    LARGE,
    LIMIT,
    RATE,
    Features,
    Stream,
    WithIdleBlock,
    WithStatistics,
    named,
    probe,
    sgd,
    step_by_hand,
)
from tests.conformance.trainer_bench import Manual, Model, change
from tests.pytorch.test_hooks import recording

FEATURES = feature = Features()


# Optimisation


@feature
def accumulation(bench):
    """Gradient accumulation"""
    return bench.fit(Model(), accumulate_grad_batches=2)


@feature
def schedulers(bench):
    """Schedulers by step, by epoch and on a plateau"""
    results = {}
    for name, make, config in (
        ("step", lambda o: lr_scheduler.ExponentialLR(o, 0.6), {"interval": "step"}),
        ("epoch", lambda o: lr_scheduler.StepLR(o, 1, 0.1), {}),
        ("plateau", lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0, threshold=0.99), {"monitor": "val_loss"}),
    ):

        class Scheduled(Model):
            def configure_optimizers(self, make=make, config=config):
                optimizer = super().configure_optimizers()
                return {"optimizer": optimizer, "lr_scheduler": {"scheduler": make(optimizer), **config}}

        results |= named(name, bench.fit(Scheduled(), validate=True, max_epochs=3))
    return results


@feature
def trainer_clipping(bench):
    """`gradient_clip_val`, by norm and by value"""
    by_value = bench.fit(Model(), gradient_clip_val=LIMIT / 10, gradient_clip_algorithm="value")
    return bench.fit(Model(), gradient_clip_val=LIMIT) | named("by value", by_value)


@feature
def own_clipping(bench):
    """`self.clip_gradients`"""

    class InSomeSteps(Model):
        def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
            if self.global_step % 2:
                self.clip_gradients(optimizer)

    class ByHand(Manual):
        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers()
            self.manual_backward(self.loss(batch))
            self.clip_gradients(optimizer, LIMIT / (1, 10, 1)[batch_idx], ("norm", "value", "norm")[batch_idx])
            if batch_idx != 0:  # the first batch's clipped gradient is added to
                optimizer.step()
                optimizer.zero_grad()

    return bench.fit(InSomeSteps(), gradient_clip_val=LIMIT) | named("manual", bench.fit(ByHand()))


@feature
def reading_gradients(bench):
    """Logging `grad_norm`"""

    class Logging(Model):
        def on_before_optimizer_step(self, optimizer):
            self.log_dict(grad_norm(self, 2))

    results = bench.fit(Logging(), accumulate_grad_batches=2)
    norms = dict(sorted(bench.last.callback_metrics.items()))
    return results | {"names": list(norms), "norms": torch.stack([norm.float() for norm in norms.values()])}


@feature
def editing_gradients(bench):
    """Editing gradients in `on_before_optimizer_step`"""

    class Editing(Model):
        def on_before_optimizer_step(self, optimizer):
            self.net.blocks[0].up.weight.grad.mul_(-3)
            self.net.first.weight.grad.data = self.net.first.weight.grad.data * -2
            self.net.last.weight.grad.div_(self.net.last.weight.grad.norm() * 2)
            nn.utils.clip_grad_norm_(self.parameters(), LIMIT)

    return bench.fit(Editing())


@feature
def gradient_hooks(bench):
    """`register_hook` on parameters"""

    class Hooked(Model):
        def __init__(self):
            super().__init__()
            self.net.first.weight.register_hook(lambda gradient: gradient * -2)
            self.net.blocks[0].up.weight.register_hook(torch.tril)

        def on_train_start(self):
            self.net.blocks[1].up.weight.register_hook(torch.triu)

    return bench.fit(Hooked(), accumulate_grad_batches=2)


@feature
def manual_optimization(bench):
    """Manual optimisation with one optimizer"""

    class Twice(Manual):
        def training_step(self, batch):
            optimizer = self.optimizers()
            for _ in range(2):
                optimizer.zero_grad()
                self.manual_backward(self.loss(batch) / 2)
                self.manual_backward(self.loss(batch[::-1]) / 2)
                optimizer.step()

    return bench.fit(Twice(), max_epochs=1)


@feature
def discarding_gradients(bench):
    """`zero_grad` between `manual_backward` and the step"""

    class Discarding(Manual):
        def training_step(self, batch):
            optimizer = self.optimizers()
            for pair in (batch[::-1], batch):
                optimizer.zero_grad()
                self.manual_backward(self.loss(pair))
            optimizer.step()

    return bench.fit(Discarding())


@feature
def several_optimizers(bench):
    """Manual optimisation with several optimizers"""

    class Alternating(Manual):
        def training_step(self, batch):
            for sign, optimizer in zip((1, -0.5), self.optimizers(), strict=True):
                self.toggle_optimizer(optimizer)
                self.manual_backward(sign * self.loss(batch))
                optimizer.step()
                optimizer.zero_grad()
                self.untoggle_optimizer(optimizer)

        def configure_optimizers(self):
            second = [*self.net.first.parameters(), *self.net.blocks[1].parameters()]
            first = [p for p in self.parameters() if all(p is not other for other in second)]
            return torch.optim.SGD(first, RATE), torch.optim.SGD(second, RATE)

    return bench.fit(Alternating())


@feature
def lbfgs(bench):
    """L-BFGS"""

    class QuasiNewton(Model):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), 0.3, max_iter=2)

    return bench.fit(QuasiNewton(), bench.loader(1), max_epochs=1)


@feature
def zero_redundancy(bench):
    """`ZeroRedundancyOptimizer`"""

    class Partitioned(Model):
        def configure_optimizers(self):
            optimizer = make(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.6)]

    with bench.redundancy_free_sgd() as make:
        bench.fit(Partitioned(), max_epochs=1, gradient_clip_val=LIMIT)
        bench.last.save_checkpoint("partitioned.ckpt")
        return bench.fit(Partitioned(), ckpt_path="partitioned.ckpt", gradient_clip_val=LIMIT)


@feature
def gradient_penalty(bench):
    """A gradient penalty"""

    class Penalised(Model):
        def training_step(self, batch):
            x = batch[0].requires_grad_()
            (slope,) = torch.autograd.grad(self(x).float().square().sum(), x, create_graph=True)
            return self.loss(batch) + slope.float().square().mean() / 50

    return bench.fit(Penalised())


@feature
def weight_penalty(bench):
    """A penalty on the weights in the loss"""

    class Penalised(Model):
        def training_step(self, batch):
            return self.loss(batch) + sum(p.float().square().sum() for p in self.parameters()) / 50

    return bench.fit(Penalised())


@feature
def clamping(bench):
    """Changing parameters in place"""

    class Clamping(Model):
        def training_step(self, batch):
            with torch.no_grad():
                self.net.last.bias.clamp_(-0.05, 0.05)
                self.net.scale.clamp_(min=0.45)
            self.net.first.weight.data.clamp_(-0.2, 0.2)
            self.net.blocks[0].up.weight.data.clamp_(-0.1, 0.1)
            self.net.first.bias.data = self.net.first.bias.data / 2
            return self.loss(batch)

        def on_train_batch_end(self, *_):
            self.net.blocks[1].down.weight.data.mul_(0.9)
            self.net.blocks[1].up.weight.data = self.net.blocks[1].up.weight.data * 0.8

    return bench.fit(Clamping())


@feature
def freezing(bench):
    """Freezing layers midway"""

    class Freezing(Model):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                for part in (self.net.first, self.net.blocks[0]):
                    part.requires_grad_(False)

    return bench.fit(Freezing())


@feature
def unfreezing(bench):
    """Unfreezing layers midway"""

    class Unfreezing(Model):
        def __init__(self):
            super().__init__()
            for part in (self.net.first, self.net.blocks, self.net.scale):
                part.requires_grad_(False)

        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                self.net.blocks[0].requires_grad_()
                self.net.scale.requires_grad_()

        def training_step(self, batch):
            if self.global_step == 1:
                self.net.first.requires_grad_()
            return self.loss(batch)

    return bench.fit(Unfreezing())


@feature
def idle_layer(bench):
    """A layer that gets no gradient"""

    class Skipping(Model):
        kind = WithIdleBlock

    return bench.fit(Skipping())


@feature
def outside_the_optimizer(bench):
    """A parameter that no optimizer holds"""

    class ByHand(Model):
        def on_before_optimizer_step(self, optimizer):
            step_by_hand(self.net.blocks[1].parameters())

        def configure_optimizers(self):
            return sgd(p for name, p in self.named_parameters() if "blocks.1" not in name)

    return bench.fit(ByHand())


@feature
def buffers(bench):
    """Buffers, saved or not, follow rank 0"""

    class Normalising(Model):
        kind = WithStatistics

        def validation_step(self, batch):
            self.seen["evaluated"] = self(probe().to(batch[0])).float().cpu()
            self.seen["mean"] = self.net.norm.running_mean.to("cpu", copy=True)

    return bench.fit(Normalising(), validate=True)


@feature
def wide_batch(bench):
    """Mixed precision leaves the batch in float32"""

    class Reading(Model):
        def training_step(self, batch):
            self.seen["training"] = batch[2].tolist()
            return self.loss(batch)

        def validation_step(self, batch):
            self.seen["validation"] = batch[2].tolist()

    model, loader = Reading(), models.loader([[*batch, torch.tensor(LARGE)] for batch in bench.batches(1)])
    bench.trainer(max_epochs=1).fit(model, loader, loader)
    return model.seen


# Callbacks


@feature
def finetuning(bench):
    """`BaseFinetuning`, `BackboneFinetuning`"""

    class Tuned(Model):
        backbone = property(lambda self: self.net.blocks)

        def configure_optimizers(self):
            return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], RATE)

    return bench.fit(Tuned(), callbacks=callbacks.BackboneFinetuning(1, backbone_initial_ratio_lr=1.0), max_epochs=3)


@feature
def weight_averaging(bench):
    """`WeightAveraging`, `EMAWeightAveraging`"""
    if not hasattr(callbacks, "WeightAveraging"):  # it is new in Lightning 2.6
        return {}
    saver = callbacks.ModelCheckpoint("averaged", "{epoch}", save_top_k=-1)
    options = {"validate": True, "enable_checkpointing": True}
    results = bench.fit(Model(), callbacks=[callbacks.EMAWeightAveraging(decay=0.8), saver], **options)
    saved = change(Model.load_from_checkpoint("averaged/epoch=0.ckpt"))
    resumed = bench.fit(Model(), callbacks=callbacks.EMAWeightAveraging(decay=0.8), ckpt_path="averaged/epoch=0.ckpt")
    uniform = bench.fit(Model(), callbacks=callbacks.WeightAveraging(), validate=True)
    return results | {"saved": saved} | named("resumed", resumed) | named("uniform", uniform)


@feature
def stochastic_weight_averaging(bench):
    """`StochasticWeightAveraging`"""
    return bench.fit(Model(), callbacks=callbacks.StochasticWeightAveraging(0.5, 1, 1), max_epochs=3)


@feature
def pruning(bench):
    """`ModelPruning`"""
    model = Model()
    # Within a step of the first weights, no rounding can change which are the smallest.
    model.net.blocks[0].up.weight.data[:2] /= 100
    model.net.blocks[0].up.weight.data[2:] += model.net.blocks[0].up.weight.data[2:].sign()
    parts = [(model.net.blocks[0].up, "weight")]
    amount = {"amount": lambda epoch: 16 if epoch == 0 else 0, "use_lottery_ticket_hypothesis": False}
    return bench.fit(model, callbacks=callbacks.ModelPruning("l1_unstructured", parts, **amount))


@feature
def accumulation_scheduler(bench):
    """`GradientAccumulationScheduler`"""
    return bench.fit(Model(), callbacks=callbacks.GradientAccumulationScheduler({0: 3, 1: 1}))


@feature
def learning_rate_finder(bench):
    """`Tuner.lr_find`, `LearningRateFinder`"""
    model, trainer = Model(), bench.trainer()
    options = {"min_lr": 0.1, "max_lr": 1, "num_training": 6, "early_stop_threshold": None, "update_attr": False}
    found = Tuner(trainer).lr_find(model, bench.loader(), **options)
    trainer.fit(model, bench.loader())
    return {"rates": torch.tensor(found.results["lr"]), "change": change(model)}


@feature
def batch_size_finder(bench):
    """`BatchSizeFinder`"""

    class Sized(Model):
        batch_size = 2

        def train_dataloader(self):
            return DataLoader([[torch.ones(8), torch.zeros(8)]] * 16, self.batch_size)

        val_dataloader = train_dataloader

    finder = callbacks.BatchSizeFinder("power", 1, 2, 2)
    model, trainer = Sized(), bench.trainer(callbacks=finder, max_epochs=1)
    trainer.fit(model)
    return {"size": model.batch_size, "change": change(model)}


@feature
def stopping(bench):
    """`EarlyStopping`, `Timer`, `SpikeDetection`"""
    early = [callbacks.EarlyStopping("val_loss", min_delta=10, patience=1), callbacks.SpikeDetection(warmup=100)]
    results = bench.fit(Model(), callbacks=early, validate=True, max_epochs=5) | {"epochs": bench.last.current_epoch}
    timer = callbacks.Timer({"hours": 1}, "epoch")
    an_hour_passes = callbacks.LambdaCallback(
        on_train_epoch_start=lambda *_: timer.load_state_dict({"time_elapsed": {"train": 3600}})
    )
    return results | named("timer", bench.fit(Model(), callbacks=[timer, an_hour_passes]))


@feature
def monitors(bench):
    """Monitors, model summaries, progress bars, `LambdaCallback`"""
    results = {}
    for bar, summary in (
        (callbacks.TQDMProgressBar, callbacks.ModelSummary),
        (callbacks.RichProgressBar, callbacks.RichModelSummary),
    ):
        watchers = [callbacks.LearningRateMonitor(log_momentum=True), callbacks.DeviceStatsMonitor(), bar(), summary()]
        watchers.append(callbacks.ThroughputMonitor(batch_size_fn=lambda batch: len(batch[0])))
        watchers.append(callbacks.LambdaCallback(on_train_end=lambda _, model: model.seen.update(ended=True)))
        shown = {"enable_progress_bar": True, "enable_model_summary": True, "logger": CSVLogger("logs", version=0)}
        model = Model()
        model.example_input_array = torch.ones(1, 8)
        results |= named(bar.__name__, bench.fit(model, callbacks=watchers, log_every_n_steps=1, **shown))
        results[f"rate {bar.__name__}"] = float(bench.last.callback_metrics["lr-SGD"])
    return results


@feature
def prediction_writer(bench):
    """`BasePredictionWriter`"""
    written = torch.zeros(6, 8)

    class Writer(callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, indices, *_):
            written[indices] = prediction.cpu()

    samples = list(zip(*models.batches(1, size=6, of_rank=0)[0], strict=True))
    trainer = bench.trainer(callbacks=Writer(), use_distributed_sampler=True)
    trainer.predict(Model(), DataLoader(samples, 2))
    return {"written": trainer.strategy.reduce(written, reduce_op="sum")}


# Checkpoints


@feature
def best_checkpoint(bench):
    """`ModelCheckpoint` with `load_from_checkpoint` and `ckpt_path="best"`"""
    saver, model = callbacks.ModelCheckpoint("best", monitor="val_loss", mode="max"), Model()
    bench.fit(model, callbacks=saver, validate=True, enable_checkpointing=True)
    (tested,) = bench.last.test(model, bench.loader(), ckpt_path="best", verbose=False)
    return {
        "change": change(Model.load_from_checkpoint(saver.best_model_path)),
        "loss": torch.tensor(tested["test_loss"]),
    }


@feature
def resuming(bench):
    """Resuming"""
    bench.fit(Model(), max_epochs=1)
    bench.last.save_checkpoint("resumed.ckpt")
    return bench.fit(Model(), ckpt_path="resumed.ckpt", max_epochs=3)


@feature
def exception_checkpoint(bench):
    """`OnExceptionCheckpoint`"""

    class Failing(Model):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                raise ZeroDivisionError

    try:
        bench.fit(Failing(), callbacks=callbacks.OnExceptionCheckpoint("failed"), enable_checkpointing=True)
    except ZeroDivisionError:
        return {"change": change(Model.load_from_checkpoint("failed/on_exception.ckpt"))}


@feature
def checkpoint_edits(bench):
    """Editing the weights in `on_save_checkpoint`"""

    class Editing(Model):
        strict_loading = False

        def __init__(self):
            super().__init__()
            self.net.blocks[0].requires_grad_(False)

        def on_save_checkpoint(self, checkpoint):
            weights = checkpoint["state_dict"]
            del weights["net.blocks.0.up.weight"]
            weights.update({"net.last.bias": torch.full((8,), 0.5), "extra": torch.ones(1)})

        def on_load_checkpoint(self, checkpoint):
            self.seen["keys"] = sorted(checkpoint["state_dict"])

    bench.fit(Editing(), max_epochs=1)
    bench.last.save_checkpoint("edited.ckpt")
    (validated,) = bench.trainer().validate(Editing(), bench.loader(), ckpt_path="edited.ckpt", verbose=False)
    loaded = change(Editing.load_from_checkpoint("edited.ckpt", strict=False))
    results = {"loss": torch.tensor(validated["val_loss"]), "loaded": loaded}
    return results | bench.fit(Editing(), ckpt_path="edited.ckpt")


@feature
def loading_midway(bench):
    """`load_state_dict` during or after a run"""
    halved = {name: value / 2 for name, value in copy.deepcopy(Model().net.state_dict()).items()}

    class Reloading(Model):
        def on_train_epoch_end(self):
            if self.current_epoch == 0:
                self.net.load_state_dict(halved)

    results = bench.fit(model := Reloading())
    model.net.load_state_dict(halved)
    return results | {"afterwards": change(model)}


# The loops


@feature
def hooks(bench):
    """Every hook, in its order"""
    calls = []
    names = [name for kind in (ModelHooks, DataHooks, CheckpointHooks, callbacks.Callback) for name in vars(kind)]
    names = [name for name in names if name.startswith("on_")] + ["setup", "teardown", "transfer_batch_to_device"]
    names += ["backward", "optimizer_step", "optimizer_zero_grad", "configure_gradient_clipping"]
    model, callback = recording(Model, calls, names)(), recording(callbacks.Callback, calls, names)()
    results = bench.fit(model, callbacks=callback, validate=True, accumulate_grad_batches=2, num_sanity_val_steps=1)
    bench.last.save_checkpoint("hooks.ckpt")
    for stage in (bench.last.validate, bench.last.test, bench.last.predict):
        stage(model, bench.loader(1))
    return results | {"calls": calls}


@feature
def gathering(bench):
    """`all_gather`, also with gradients, and `sync_dist`"""

    class Contrastive(Model):
        def __init__(self):
            super().__init__()
            self.error = MeanSquaredError()

        def training_step(self, batch):
            rows = self.all_gather(self(batch[0]).float(), sync_grads=True).reshape(-1, 8)
            return self.loss(batch) + (rows[:, None] - rows).square().mean() / 20

        def validation_step(self, batch):
            super().validation_step(batch)
            self.error.update(self(batch[0]).float(), batch[1].float())
            self.log("val_error", self.error)
            self.log("val_rows", float(len(batch[0])), reduce_fx="sum", sync_dist=True)

    return bench.fit(Contrastive(), validate=True)


@feature
def combined_loader(bench):
    """`CombinedLoader`"""

    class Combining(Model):
        def training_step(self, batch):
            return sum(map(self.loss, batch.values())) / 2

    results = {}
    for mode in ("min_size", "max_size_cycle"):
        results |= named(
            mode, bench.fit(Combining(), CombinedLoader({"a": bench.loader(2), "b": bench.loader()}, mode))
        )
    return results


@feature
def repeated_runs(bench):
    """Several runs in one process"""
    model = Model()
    (before,) = bench.trainer().validate(model, bench.loader(), verbose=False)
    first = bench.fit(model, max_epochs=1)
    (tested,) = bench.last.test(model, bench.loader(), verbose=False)
    losses = torch.tensor([before["val_loss"], tested["test_loss"]])
    return named("first", first) | bench.fit(model, max_epochs=1) | {"losses": losses}


@feature
def unequal_training(bench):
    """Training data of unequal length"""
    own, options = bench.unequal_batches(), {"accumulate_grad_batches": 2, "validate": True}
    streamed = bench.fit(Model(), models.loader(Stream(own)), **options)
    return named("streamed", streamed) | bench.fit(Model(), models.loader(own), **options)


@feature
def unequal_evaluation(bench):
    """Evaluation data of unequal length"""
    batches, results = models.batches(5, of_rank=0), {}
    for name, cut in (("short", 2), ("empty", 0)):
        rest = batches[cut:] if bench.shares == 2 else batches  # ranks that split the layers must start alike
        own = batches if bench.ranks == 1 else (batches[:cut], rest)[models.rank()]
        (validated,) = bench.trainer().validate(Model(), models.loader(Stream(own)), verbose=False)
        results[name] = torch.tensor(validated["val_loss"])
    parts = [batches[:2], batches[2:3], batches[3:]]
    if bench.ranks == 2:
        parts = [part[models.rank() :: 2] for part in parts]

    class Several(Model):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            super().validation_step(batch)

    validated = bench.trainer().validate(Several(), [models.loader(Stream(part)) for part in parts], verbose=False)
    results["several"] = torch.tensor([value for metrics in validated for value in metrics.values()])
    return results


@feature
def sigterm(bench):
    """SIGTERM"""

    class Signalled(Model):
        def on_after_backward(self):
            if self.global_step == 1 and self.global_rank == bench.ranks - 1:
                os.kill(os.getpid(), signal.SIGTERM)

    try:
        bench.fit(model := Signalled(), log_every_n_steps=2)
    except SIGTERMException:
        return {"change": change(model), "steps": bench.last.global_step}
