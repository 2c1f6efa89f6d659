"""Fine-tunes distilgpt2 with LoRA on a text file, with transformers' own Trainer. It needs peft.

troupe run -n 1:3 -- python lora.py
"""

import argparse
from pathlib import Path

import peft
import transformers
import troupe.transformers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path, default=Path("/usr/share/common-licenses/GPL-3"))
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--out", default="adapter")
    args = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    paragraphs = [" ".join(each.split()) for each in args.text.read_text().split("\n\n")]
    texts = [tokenizer(each, truncation=True, max_length=64) for each in paragraphs if len(each) > 40]

    transformers.set_seed(0)
    adapter = peft.LoraConfig(r=8, lora_dropout=0.05, fan_in_fan_out=True, task_type="CAUSAL_LM")
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(args.model), adapter)
    arguments = transformers.TrainingArguments(
        args.out,
        num_train_epochs=args.epochs,
        per_device_train_batch_size=2,
        learning_rate=2e-3,
        eval_strategy="epoch",
        eval_on_start=True,
        save_strategy="no",
        disable_tqdm=True,
    )
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainer = troupe.transformers.Trainer(model, arguments, collate, texts[:-12], texts[-12:])
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
