"""Opens a model's tokenizer for preprocess and postprocess."""

from tokenizers import Tokenizer, set_max_threads

from tokenbus.storage.tokenizer_store import TokenizerFiles

# Splitting one prompt over threads costs more CPU, and workers scale as processes.
set_max_threads(1)


def open_tokenizer(files: TokenizerFiles) -> Tokenizer:
    tokenizer = Tokenizer.from_str(files["tokenizer.json"].decode("utf-8-sig"))
    # Some published files contain training settings, which would silently truncate or pad prompts.
    tokenizer.truncation = None
    tokenizer.padding = None
    return tokenizer
