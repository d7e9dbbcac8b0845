"""Reference outputs of transformers 5.19 in float32, for the checkpoints of `checkpoints.py` and two real models."""

import json
from pathlib import Path

TRANSFORMERS_OUTPUTS = json.loads(Path(__file__).with_suffix(".json").read_bytes())
