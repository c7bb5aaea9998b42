"""Adapters that PEFT saved, and tokenizers that outgrow their model, judged by PEFT and Transformers."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from lightning.pytorch import Callback
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_hpu import GaudiConfig, SingleHPUStrategy, emulator
from lightning_hpu_recipes.common.errors import RecipeError
from lightning_hpu_recipes.llm import LLMDataModule, LLMModule
from tests.models import trainer
from tests.processes import fork_ranks
from tests.recipes import tiny as others
from tests.recipes.llm import tiny
from tests.recipes.tiny import metrics, predictions, weights

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

TEXT, PROMPT, NEW = "w1 w5 w2 w7 w7 w3 w9 w4", "w3 w1 w4", ["<calm>", "<storm>"]
ADAPTER, DATA = "--model.model_name_or_path=adapter", ("--data.validation_file=text.jsonl", "--data.max_length=16")
FIT = *DATA, "--data.train_file=text.jsonl", "--model.learning_rate=1e-2", "--trainer.max_steps=2"
TARGETS, ENDS = ["q_proj", "down_proj"], ["embed_tokens", "lm_head"]
TIED = {"tie_word_embeddings": True}


def lora(**options):
    return lambda: peft.LoraConfig(**{"task_type": "CAUSAL_LM", "r": 2, "target_modules": TARGETS, **options})


def other(name, **options):
    return lambda: getattr(peft, f"{name}Config")(task_type="CAUSAL_LM", **options)


# For each kind: PEFT's config, and the arguments of `save`. The first ones can be trained further.
TRAINABLE = {
    "patterns": (lora(use_rslora=True, rank_pattern={"q_proj": 3}, alpha_pattern={"down_proj": 3}), {}),
    "gaussian": (lora(init_lora_weights="gaussian", layers_to_transform=[1], task_type=None), {"as_bin": True}),
    "orthogonal": (lora(init_lora_weights="orthogonal"), {}),
    "eva": (lora(init_lora_weights="eva", eva_config=peft.EvaConfig()), {}),
    "pissa": (lora(init_lora_weights="pissa"), {}),
    "olora": (lora(init_lora_weights="olora"), {}),
    "converted": (lora(init_lora_weights="pissa_niter_2"), {"converts": True}),
    "dora": (lora(use_dora=True), {}),
    "bias": (lora(bias="all"), {"attention_bias": True}),
    "conv1d": (lora(target_modules=["c_attn", "lm_head"], fan_in_fan_out=True), {"kind": "gpt2", **TIED}),
    "tied head": (lora(target_modules=["q_proj", "lm_head"]), TIED),
    "tied embedding": (lora(target_modules=["q_proj", "embed_tokens"]), TIED),
    "tied, head saved": (lora(modules_to_save=["lm_head", "norm"]), TIED),
    "tied, saved as one": (lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True), TIED),
    "new tokens": (lora(), {"rows": 26}),
    "new tokens, saved": (lora(modules_to_save=ENDS), {"rows": 26}),
    "new tokens, padded": (lora(modules_to_save=ENDS), {"rows": 32, **TIED}),
    "new tokens, shrunk": (lora(), {"rows": 26, "vocab_size": 32}),
    "new tokens alone": (lora(trainable_token_indices=[24, 25]), {"rows": 26, "embeddings": False, **TIED}),
    "new tokens, adapted": (lora(target_modules=ENDS), {"rows": 26}),
}
KINDS = TRAINABLE | {
    "ensure_weight_tying": (lora(target_modules=ENDS, ensure_weight_tying=True), TIED),
    "lora_bias": (lora(lora_bias=True), {}),
    "layer_replication": (lora(layer_replication=[(0, 2), (1, 2)]), {}),
    "target_parameters": (
        lora(target_parameters=["experts.down_proj"], target_modules=["q_proj"]),
        {"kind": "mixtral"},
    ),
    "IA3": (other("IA3", target_modules=TARGETS, feedforward_modules=["down_proj"]), {}),
    "LOHA": (other("LoHa", target_modules=[*TARGETS, "lm_head"]), TIED),
    "LOKR": (other("LoKr", target_modules=TARGETS), {}),
    "VERA": (other("Vera", r=4, target_modules=TARGETS), {}),
    "OFT": (other("OFT", oft_block_size=4, target_modules=TARGETS), {}),
}


def cases(names, *quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.exhaustive) for name in names]


def write_text(text):
    Path("text.jsonl").write_text(json.dumps({"text": text}) + "\n")
    return text


def save(config, rows=None, as_bin=False, converts=False, embeddings="auto", **model):
    """Save an adapter whose weights have all moved, and a text for it. Return PEFT's model, tokenizer and text."""
    tokenizer = tiny.save(**model)[1]
    base = AutoModelForCausalLM.from_pretrained("tiny")
    if rows:
        tokenizer.add_tokens(NEW)
        base.resize_token_embeddings(rows)
    adapted = peft.get_peft_model(base, config())
    if converts:
        adapted.peft_config["default"].init_lora_weights = True
        adapted.save_pretrained("start")
        adapted.peft_config["default"].init_lora_weights = config().init_lora_weights
    with torch.no_grad():
        for weight in {weight.data_ptr(): weight for weight in adapted.parameters() if weight.requires_grad}.values():
            weight.add_(0.1 * torch.randn_like(weight))
    start = {"path_initial_model_for_weight_conversion": "start"} if converts else {}
    adapted.save_pretrained("adapter", safe_serialization=not as_bin, save_embedding_layers=embeddings, **start)
    tokenizer.save_pretrained("adapter")
    return adapted.eval(), tokenizer, write_text(f"<calm> {TEXT} <storm>" if rows else TEXT)


def by_peft(folder, rows=None):
    if rows is None or rows == len(AutoTokenizer.from_pretrained(folder)) > 24 == tiny_size():
        return peft.AutoPeftModelForCausalLM.from_pretrained(folder)
    base = AutoModelForCausalLM.from_pretrained("tiny")
    base.resize_token_embeddings(rows)
    return peft.PeftModel.from_pretrained(base, folder)


def tiny_size():
    return json.loads(Path("tiny/config.json").read_text())["vocab_size"]


def loss(model, tokenizer, text):
    tokens = torch.tensor([[*tokenizer.encode(text), tiny.END]])
    return pytest.approx(model.eval()(input_ids=tokens, labels=tokens).loss.item(), rel=2e-4)


def validate(*words, **options):
    tiny.run("validate", *DATA, "--overwrite", *words, folder="validated", **options)
    return metrics("validated")["val_loss"]


def predict(*words, **options):
    words += f"--data.prompt={PROMPT}", "--model.max_new_tokens=6", "--overwrite"
    tiny.run("predict", *words, folder="answers", **options)
    return predictions("answers")


def edit_config(**changes):
    file = Path("adapter/adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    "kind", cases(KINDS, "patterns", "olora", "tied head", "new tokens, padded", "new tokens alone", "LOHA")
)
def test_an_adapter_gives_the_loss_and_the_tokens_of_peft(kind):
    config, options = KINDS[kind]
    adapted, tokenizer, text = save(config, **options)
    assert validate(ADAPTER) == loss(adapted, tokenizer, text)
    assert predict(ADAPTER) == tiny.records(adapted, tokenizer, [PROMPT], 6)
    if kind not in TRAINABLE:
        with pytest.raises(RecipeError, match=f"with {kind}, so it cannot be trained"):
            tiny.run("fit", ADAPTER, *FIT)


@pytest.mark.parametrize("kind", cases(TRAINABLE, "pissa", "tied head", "new tokens, saved"))
def test_an_adapter_is_trained_further_and_its_exports_give_what_it_gave(kind):
    config, options = KINDS[kind]
    adapted, tokenizer, text = save(config, **options)
    tiny.run("fit", ADAPTER, *FIT)
    assert metrics("out")["val_loss_before"] == loss(adapted, tokenizer, text)
    assert (trained := metrics("out")["val_loss"]) < metrics("out")["val_loss_before"]
    assert trained == loss(AutoModelForCausalLM.from_pretrained("out/model"), tokenizer, text)
    assert trained == loss(by_peft("out/model/adapter", options.get("rows")), tokenizer, text)
    assert validate(ADAPTER, "--ckpt_path=out/checkpoints/last.ckpt") == pytest.approx(trained)


@pytest.mark.hpu
@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [kind for kind in TRAINABLE if kind.startswith(("dora", "tied", "new tokens"))])
def test_a_card_trains_an_adapter_further_without_waiting_or_compiling_anew(kind, lazy):
    config, options = KINDS[kind]
    adapted, tokenizer, text = save(config, **options)
    readings = []

    class Read(Callback):
        def on_train_batch_start(self, *_):
            readings.append(emulator.counts())

    Path("train.jsonl").write_text(Path("text.jsonl").read_text() * 6)
    module = LLMModule("adapter", learning_rate=1e-2)
    data = LLMDataModule(train_file="train.jsonl", validation_file="text.jsonl", max_length=16, batch_size=1)
    strategy = SingleHPUStrategy(gaudi_config=GaudiConfig(use_fused_adam=True))
    run = trainer(max_steps=6, callbacks=Read(), strategy=strategy, limit_val_batches=1)
    assert run.validate(module, data, verbose=False)[0]["val_loss"] == loss(adapted, tokenizer, text)
    run.fit(module, data)
    used = readings[-1] - readings[3]
    assert (used.compilations, used.host_syncs) == (0, 0)
    module.export("out")
    trained = run.validate(module, data, verbose=False)[0]["val_loss"]
    assert trained == loss(AutoModelForCausalLM.from_pretrained("out"), tokenizer, text)
    assert trained == loss(by_peft("out/adapter", options.get("rows")), tokenizer, text)


@pytest.mark.hpu
@pytest.mark.exhaustive
def test_fp8_weights_are_those_of_the_model_that_peft_merged():
    adapted, tokenizer, _ = save(lora(init_lora_weights="pissa", modules_to_save=ENDS), rows=32)
    adapted.merge_and_unload().save_pretrained("merged")
    tokenizer.save_pretrained("merged")
    ours, theirs = (
        predict(model, "--model.fp8_weights=true", accelerator="hpu")
        for model in (ADAPTER, "--model.model_name_or_path=merged")
    )
    assert [row["prediction"] for row in ours] == [row["prediction"] for row in theirs]


def test_what_peft_would_pass_over_or_cannot_repeat_is_refused_by_name():
    save(lora())
    shutil.copytree("adapter", "intact")
    saved = load_file(file := "intact/adapter_model.safetensors")
    file, first = file.replace("intact", "adapter"), next(iter(saved))
    faults = {
        "pissa_niter_4": lambda: edit_config(init_lora_weights="pissa_niter_4"),
        "corda": lambda: edit_config(init_lora_weights="corda"),
        "activated LoRA": lambda: edit_config(alora_invocation_tokens=[4]),
        "SEQ_CLS": lambda: edit_config(task_type="SEQ_CLS"),
        "use_later_idea": lambda: edit_config(use_later_idea=True),
        "LATER": lambda: edit_config(peft_type="LATER"),
        "'/no/such/model'": lambda: edit_config(base_model_name_or_path="/no/such/model"),
        "'intact'": lambda: edit_config(base_model_name_or_path="intact"),
        "does not fit tiny.*size mismatch": lambda: edit_config(r=3),
        "does not fit tiny.*c_attn": lambda: edit_config(target_modules=["c_attn"]),
        "no place for 4 weights": lambda: edit_config(target_modules=["q_proj"]),
        "lacks 1 weights": lambda: save_file({key: saved[key] for key in saved if key != first}, file),
        "no weights that PEFT can read": lambda: Path(file).write_bytes(Path(file).read_bytes()[:99]),
        "both a model and an adapter": lambda: shutil.copytree("tiny", "adapter", dirs_exist_ok=True),
        "PROMPT_TUNING": lambda: other("PromptTuning", num_virtual_tokens=2)().save_pretrained("adapter"),
        "PREFIX_TUNING": lambda: other("PrefixTuning", num_virtual_tokens=2)().save_pretrained("adapter"),
    }
    for name, spoil in faults.items():
        shutil.rmtree("adapter")
        shutil.copytree("intact", "adapter")
        spoil()
        with pytest.raises(RecipeError, match=name):
            validate(ADAPTER)


def test_an_adapter_may_lie_beside_its_models_config():
    adapted, tokenizer, text = save(lora(init_lora_weights="pissa"))
    shutil.copy("tiny/config.json", "adapter")
    assert validate(ADAPTER) == loss(adapted, tokenizer, text)


def test_a_run_does_not_replace_the_model_that_its_adapter_names():
    tiny.save()
    write_text(TEXT)
    shutil.copytree("tiny", "out/model")
    with pytest.raises(RecipeError, match="which its adapter needs"):
        tiny.run("fit", *FIT, "--model.model_name_or_path=out/model", "--model.lora_rank=2", "--overwrite")


def larger_tokenizer(**model):
    base, tokenizer = tiny.save(**model)
    tokenizer.add_tokens(NEW)
    tokenizer.save_pretrained("larger")
    return base, tokenizer, "--data.tokenizer_name_or_path=larger"


def test_tokens_that_the_model_lacks_are_refused_only_where_the_data_has_them():
    base, tokenizer, larger = larger_tokenizer()
    write_text(TEXT)
    tiny.run("fit", *FIT, larger, "--model.lora_rank=2")
    assert metrics("out")["val_loss_before"] == loss(base, tokenizer, TEXT)
    assert len(weights("out")["lm_head.weight"]) == 24
    write_text("w1 <storm>")
    with pytest.raises(RecipeError, match="26 tokens and the model only 24, so it lacks '<storm>'"):
        validate(larger)
    with pytest.raises(RecipeError, match="lacks '<calm>'"):
        tiny.run("predict", larger, "--data.prompt=<calm>")
    save(lora(modules_to_save=ENDS))
    write_text("w1 <storm>")
    with pytest.raises(RecipeError, match="cannot grow to 26"):
        tiny.run("fit", *FIT, ADAPTER, larger, "--overwrite")


@pytest.mark.parametrize("start", cases(["new adapter", "saved adapter", "all weights"], "new adapter"))
def test_fit_grows_the_embedding_as_transformers_does_and_learns_the_new_rows(start):
    base, tokenizer, larger = larger_tokenizer()
    words = larger, {"new adapter": "--model.lora_rank=2", "saved adapter": ADAPTER}.get(start, "--model.lora_rank=0")
    if start == "saved adapter":
        base = save(lora())[0]
    text = write_text(f"<calm> {TEXT} <storm>")
    base.resize_token_embeddings(26)
    tiny.run("fit", *FIT, *words)
    assert metrics("out")["val_loss_before"] == loss(base, tokenizer, text)
    merged = AutoModelForCausalLM.from_pretrained("out/model")
    assert metrics("out")["val_loss"] == loss(merged, tokenizer, text)
    for get in ("get_input_embeddings", "get_output_embeddings"):
        moved = getattr(merged, get)().weight - getattr(base, get)().weight
        assert moved[24:].abs().amax(1).min() > 5e-3
    if start != "all weights":
        assert metrics("out")["val_loss"] == loss(by_peft("out/model/adapter"), tokenizer, text)
    assert predict(*words, "--ckpt_path=out/checkpoints/last.ckpt") == tiny.records(merged, tokenizer, [PROMPT], 6)
    tiny.run("fit", *FIT, *words, "--trainer.max_steps=1", folder="resumed")
    tiny.run("fit", *FIT, *words, "--resume", folder="resumed")
    torch.testing.assert_close(weights("resumed"), weights("out"))


@pytest.mark.parametrize("tied", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("strategy", cases(["deepspeed_stage_3", "fsdp", "ddp"], "deepspeed_stage_3"))
def test_two_cards_grow_and_resume_an_adapter_as_one_process_does(strategy, tied):
    save(lora(init_lora_weights="orthogonal"), rows=26, tie_word_embeddings=tied)
    tokenizer = AutoTokenizer.from_pretrained("adapter")
    tokenizer.add_tokens(["<fog>"])
    tokenizer.save_pretrained("larger")
    text = write_text(f"<calm> {TEXT} <fog>")
    words = *FIT, ADAPTER, "--data.tokenizer_name_or_path=larger"
    tiny.run("fit", *words, folder="one")

    def fit(part):
        tiny.run("fit", *words, part, f"--trainer.strategy={strategy}", accelerator="hpu", folder="two")

    fork_ranks(lambda: fit("--trainer.max_steps=1"), ranks=2)
    fork_ranks(lambda: fit("--resume"), ranks=2)
    torch.testing.assert_close(weights("two"), weights("one"), atol=2e-4, rtol=0)
    assert metrics("two")["val_loss"] == loss(by_peft("two/model/adapter"), tokenizer, text)


@pytest.mark.parametrize("kind", cases(["tied head", "pissa", "new tokens, padded", "lora_bias"], "tied head"))
def test_a_split_model_gives_the_tokens_of_peft(kind):
    config, options = KINDS[kind]
    adapted, tokenizer, _ = save(config, **options)
    words = ADAPTER, f"--data.prompt={PROMPT}", "--model.max_new_tokens=6", "--model.tensor_parallel=2"

    def run():
        tiny.run("predict", *words, accelerator="hpu")

    fork_ranks(run, ranks=2)
    assert predictions("out") == tiny.records(adapted, tokenizer, [PROMPT], 6)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["dora", "tied head"])
def test_what_cannot_be_sharded_is_refused_by_name(kind):
    save(KINDS[kind][0], **KINDS[kind][1])

    def fit():
        with pytest.raises(RecipeError, match=r"(use_dora|LoRA on lm_head), so it cannot be sharded"):
            tiny.run("fit", *FIT, ADAPTER, "--trainer.strategy=deepspeed_stage_3", accelerator="hpu")

    fork_ranks(fit, ranks=2)


@pytest.mark.parametrize("recipe", ["t5", "bert"])
def test_the_other_recipes_refuse_an_adapter_and_tokens_that_the_model_lacks(recipe):
    model, tokenizer = others.make_model(recipe)
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q", "query"])).save_pretrained("adapter")
    tokenizer.add_tokens(NEW)
    tokenizer.save_pretrained("larger")
    Path("text.jsonl").write_text(json.dumps({"text": f"<calm> {TEXT}", "summary": "w1"}) + "\n")
    words = "validate", *others.arguments(recipe, "--data.validation_file=text.jsonl", "--output_dir=out")
    for tokens in ("null", "tiny"):
        with pytest.raises(RecipeError, match="holds an adapter"):
            others.run(recipe, *words, ADAPTER, f"--data.tokenizer_name_or_path={tokens}")
    with pytest.raises(RecipeError, match="The tokenizer has"):
        others.run(recipe, *words, "--data.tokenizer_name_or_path=larger")
