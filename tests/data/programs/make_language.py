"""How `language.llm` and its pickle were made, with format version 3. Never make them again.

The tokens in `language.json` are those of `transformers`.
"""

import json
import pickle
import sys
import tempfile
from pathlib import Path

import transformers

import matmill as mm

HERE = Path(__file__).parent
sys.path.append(str(HERE.parents[1]))
from language_models import greedy, write_chat_model  # noqa: E402

with tempfile.TemporaryDirectory() as folder:
    sizes = {"hidden_size": 16, "intermediate_size": 16, "tie_word_embeddings": True}
    reference = write_chat_model(folder, "gpt_oss", head_dim=8, **sizes)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = mm.llm.load(folder, cache="f32")
model.save(HERE / "language.llm")
(HERE / "language.pickle").write_bytes(pickle.dumps(model))
chat = [{"role": "user", "content": "Hi"}]
ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
cases = [(chat, ids), ("Once", tokenizer.encode("Once"))]
(HERE / "language.json").write_text(json.dumps([(x, greedy(reference, y, 8)) for x, y in cases]))
