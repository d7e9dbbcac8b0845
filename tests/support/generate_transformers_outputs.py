"""Regenerates `transformers_outputs.json`, and prints the reference values of the encoder tests.

Run it from the repository's root, in an environment with torch and transformers 5.19:

    python -m tests.support.generate_transformers_outputs
"""

import json
import tempfile
from pathlib import Path

import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from tests.support import checkpoints

ARCHITECTURE_OVERRIDES = {
    "llama": {},
    "qwen3": checkpoints.QWEN3_OVERRIDES,
    "granite": checkpoints.GRANITE_OVERRIDES,
    "granite_hybrid": checkpoints.GRANITE_HYBRID_OVERRIDES,
}
EMBEDDING_TEXTS = ["The Café opens at 9, naïvely.", "A gateway shares open-weight models between teams. " * 20]


def compute_logits(model, token_ids):
    return model(torch.tensor([token_ids]), use_cache=False, logits_to_keep=1).logits[0, -1]


def decode_greedily(model, prompt_ids, token_count):
    output_ids = []
    for _ in range(token_count):
        output_ids.append(int(compute_logits(model, prompt_ids + output_ids).argmax()))
    return output_ids


def round_vector(vector, digits=6):
    return [round(value, digits) for value in vector.tolist()]


def normalize_vector(vector):
    return torch.nn.functional.normalize(vector, dim=0)


def run_random_decoder(directory, overrides):
    checkpoints.write_decoder_checkpoint(directory, **overrides)
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    prompt_ids = list(range(100))
    logits = round_vector(compute_logits(model, prompt_ids)[:4], digits=4)
    return {"logits": logits, "greedy_ids": decode_greedily(model, prompt_ids, 32)}


def print_random_encoder_outputs(directory):
    model = AutoModel.from_pretrained(checkpoints.write_encoder_checkpoint(directory))
    hidden_states = model(torch.tensor([list(range(20))])).last_hidden_state[0]
    print("mean:", round_vector(hidden_states.mean(0)[:4]))
    print("normalized mean:", round_vector(normalize_vector(hidden_states.mean(0))[:4]))
    print("normalized CLS:", round_vector(normalize_vector(hidden_states[0])[:4]))


def run_embedding_model(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModel.from_pretrained(name)
    cases = []
    for text in EMBEDDING_TEXTS:
        hidden_states = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0]
        embedding = round_vector(normalize_vector(hidden_states.mean(0)))
        cases.append({"text": text, "token_count": len(hidden_states), "embedding": embedding})
    return cases


def run_chat_model(name):
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompt_ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return {"prompt_ids": prompt_ids, "greedy_ids": decode_greedily(model, prompt_ids, 48)}


def main():
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as directory:
        outputs = {
            name: run_random_decoder(Path(directory, name), overrides)
            for name, overrides in ARCHITECTURE_OVERRIDES.items()
        }
        print_random_encoder_outputs(Path(directory, "bert"))
    outputs["minilm"] = run_embedding_model("sentence-transformers/all-MiniLM-L6-v2")
    outputs["granite-4.0-350m"] = run_chat_model("ibm-granite/granite-4.0-350m")
    lines = [f"  {json.dumps(name)}: {json.dumps(value, ensure_ascii=False)}" for name, value in outputs.items()]
    Path(__file__).with_name("transformers_outputs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
