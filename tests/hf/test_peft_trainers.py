"""transformers' Trainer and TRL's trainers, on a packed model with PEFT's adapters."""

import pytest
import torch
from peft import get_peft_model_state_dict
from support.tiny import byte_tokenizer, token_ids
from test_hf import build
from test_peft import EVERYTHING, adapted, config, models
from transformers import Trainer, TrainingArguments

import qmoe.hf

torch.manual_seed(0)  # the fixture that seeds each test comes after this import
TEXTS = [{"input_ids": ids, "labels": ids} for ids in token_ids(8, 9).tolist()]
OPTIONS = {
    "max_steps": 4,
    "per_device_train_batch_size": 2,
    "learning_rate": 1e-2,
    "logging_steps": 1,
    "use_cpu": True,
    "disable_tqdm": True,
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    build("granitemoe").save_pretrained(folder := tmp_path_factory.mktemp("base"))
    return folder


def trained(model, folder, resume=None, **options):
    arguments = TrainingArguments(folder, save_steps=2, **OPTIONS | options)
    trainer = Trainer(model, arguments, train_dataset=TEXTS, eval_dataset=TEXTS)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_trainer_follows_the_float_model(tmp_path):
    ours, theirs = (losses(trained(adapted(m, **EVERYTHING), tmp_path)) for m in models())
    assert ours == pytest.approx(theirs, rel=1e-4)


@pytest.mark.parametrize(
    ("saved", "options"),
    [(None, {"activation_checkpointing": True}), (["o_proj"], {"bf16": True})],
    ids=["checkpointing", "autocast"],
)
def test_a_resumed_run_equals_the_uninterrupted_one(saved, options, base, tmp_path):
    def new_model():
        model = qmoe.hf.from_pretrained(base, "w4a8")
        return adapted(model, **EVERYTHING, modules_to_save=saved)

    whole = trained(new_model(), tmp_path, **options)
    resumed = trained(new_model(), tmp_path / "again", tmp_path / "checkpoint-2", **options)
    states = [get_peft_model_state_dict(trainer.model) for trainer in (whole, resumed)]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    start = get_peft_model_state_dict(new_model())
    assert not any(torch.equal(start[key], value) for key, value in states[0].items())


def test_the_best_adapter_is_loaded_at_the_end(base, tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    # The highest loss counts as the best, so that the best is not the last.
    trainer = trained(
        adapted(qmoe.hf.from_pretrained(base, "w4a8"), **EVERYTHING),
        tmp_path,
        greater_is_better=True,
        **options,
    )
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-2")
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric


@pytest.mark.recipe
@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["lm_head"]}])
def test_sft_follows_the_float_model(options, tmp_path):
    """TRL reads the head's weight, and does not call the head."""
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    found = []
    for model in models():
        torch.manual_seed(1)
        trainer = SFTTrainer(
            model,
            SFTConfig(tmp_path, bf16=False, **OPTIONS),
            train_dataset=Dataset.from_list(TEXTS),
            processing_class=byte_tokenizer(),
            peft_config=config(**EVERYTHING, **options, task_type="CAUSAL_LM"),
        )
        trainer.train()
        found.append(losses(trainer))
    assert found[0] == pytest.approx(found[1], rel=1e-4)


@pytest.mark.recipe
def test_dpo_takes_the_packed_model_as_its_reference(tmp_path):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    pairs = [{"prompt": f"{n} is", "chosen": " even", "rejected": " odd"} for n in (2, 4, 6, 8)]
    found = []
    for model in models():
        torch.manual_seed(1)
        trainer = DPOTrainer(
            model,
            args=DPOConfig(tmp_path, bf16=False, **OPTIONS | {"max_steps": 2}),
            train_dataset=Dataset.from_list(pairs),
            processing_class=byte_tokenizer(),
            peft_config=config(**EVERYTHING, modules_to_save=["lm_head"], task_type="CAUSAL_LM"),
        )
        trainer.train()
        found.append(losses(trainer))
    assert found[0] == pytest.approx(found[1], rel=1e-3)


@pytest.mark.recipe
def test_grpo_follows_the_float_model_but_cannot_cast_a_packed_head(tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def reward(completion_ids, **_):
        return [float(sum(ids)) for ids in completion_ids]

    def rewards(model, **options):
        torch.manual_seed(1)
        options |= OPTIONS | {"max_steps": 2, "num_generations": 2, "max_completion_length": 4}
        trainer = GRPOTrainer(
            model,
            reward_funcs=reward,
            args=GRPOConfig(tmp_path, bf16=False, **options),
            train_dataset=Dataset.from_list([{"prompt": "ab"}] * 4),
            processing_class=byte_tokenizer(),
            peft_config=config(**EVERYTHING, task_type="CAUSAL_LM"),
        )
        trainer.train()
        return [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]

    ours, theirs = map(rewards, models("qwen2_moe"))
    assert len(ours) == 2
    assert ours == theirs
    with pytest.raises(ValueError, match="cast_lm_head_to_fp32"):
        rewards(models("qwen2_moe")[0], cast_lm_head_to_fp32=True)
